"""Running an exported file's recorded steps in QEMU, and what a step takes there."""

import re
import subprocess
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from rlzoo import limits
from rlzoo.compiler.c_text import function
from rlzoo.errors import RlzooError, shorten
from rlzoo.runtime.export.c_ports import Interface
from rlzoo.runtime.export.c_recording import Recording
from rlzoo.runtime.export.c_self_test import recorded_steps
from rlzoo.runtime.export.c_source import CSource
from rlzoo.runtime.export.cortex_m.building import QEMU, Processor, sizes_of
from rlzoo.runtime.export.format import TargetReport
from rlzoo.text import size_text
from rlzoo.toolchain import folder_with, run_tool

#: Each of the two boards has this much memory for code, and as much for data.
_MEMORY = 4 * 2**20
# QEMU's clock advances by 2^7 ns with each instruction, and the board's timer ticks every 40 ns.
_CLOCK_SHIFT, _TICKS_PER_INSTRUCTION = 7, 128 / 40
_LINKING = ("-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections", "-lm")


@dataclass(frozen=True)
class Firmware:
    """An exported file, with the steps that it must repeat."""

    interface: Interface
    source: CSource
    header: str
    recording: Recording


def emulate(firmware: Firmware, core: Processor) -> TargetReport:
    """Raises if the run fails. A file that is too large for the board is only measured."""
    interface = firmware.interface
    files = {name: _text(name) for name in ("board.h", "board.ld")}
    files["main.c"] = _program(firmware)
    # Apart from the board's files, since the user names the header.
    exported = {"policy.c": firmware.source.text, interface.header_name: firmware.header}
    compiler = [*core.compiler, "-O2"]
    with folder_with(files) as folder, folder_with(exported) as own:
        run_tool([*compiler, "-c", str(own / "policy.c")], folder)
        flash, variables = sizes_of(folder / "policy.o")
        kept = [f"-Wl,--undefined={name}" for name in interface.functions]
        entry = f"-Wl,--entry={interface.functions[0]}"
        run_tool([*compiler, "policy.o", entry, *kept, *_LINKING, "-o", "alone.elf"], folder)
        library = sizes_of(folder / "alone.elf")[0] - flash
        report = TargetReport(core.name, flash, library, firmware.source.state.itemsize + variables)
        program = ["-include", str(own / interface.header_name), "main.c", "policy.o"]
        run_tool([*compiler, *program, "-T", "board.ld", *_LINKING, "-o", "board.elf"], folder)
        for kind, needed in zip(("flash", "RAM"), sizes_of(folder / "board.elf"), strict=True):
            if needed > _MEMORY:
                return replace(
                    report,
                    obstacle=f"with the test around it, it needs {size_text(needed)} of {kind}, "
                    f"and the emulated board has {size_text(_MEMORY)}",
                )
        reported = _run(folder / "board.elf", core)
    _require_success(reported, firmware)
    instructions = round(reported["ticks"] / _TICKS_PER_INSTRUCTION)
    return replace(report, stack_bytes=reported["stack"], instructions=instructions, ran=True)


def _program(firmware: Firmware) -> str:
    interface = firmware.interface
    timed = "{{ const uint32_t start = start_measuring(); {}; stop_measuring(start); }}"
    lines = [
        f"static {interface.name}_state state;",
        # The first reset must clear this.
        "memset(&state, 1, sizeof state);",
        'report("wrong_step", first_mismatch(&state));',
    ]
    if interface.has_self_test:
        lines.append(f'report("self_test", {interface.name}_self_test());')
    parts = [
        f"#define MOST_TICKS {int(limits.BOARD_INSTRUCTIONS * _TICKS_PER_INSTRUCTION)}u",
        '#include <math.h>\n#include "board.h"',
        recorded_steps(interface, firmware.source, firmware.recording, timed),
        function("static void run(void)", lines),
    ]
    return "\n\n".join(parts) + "\n"


def _run(program: Path, core: Processor) -> dict[str, int]:
    """The numbers that the program reports, by name."""
    command = [
        *(QEMU, "-machine", core.machine, "-nodefaults", "-display", "none", "-serial", "stdio"),
        *("-no-reboot", "-icount", f"shift={_CLOCK_SHIFT},sleep=off", "-kernel", program.name),
    ]
    try:
        ran = subprocess.run(
            command,
            cwd=program.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=limits.BOARD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RlzooError(f"QEMU did not finish in {limits.BOARD_SECONDS:,} seconds.") from None
    except OSError as error:
        raise RlzooError(f"{QEMU} cannot be started: {error.strerror}.") from error
    found = re.findall(rb"(\w+) ([0-9a-f]{8})\n", ran.stdout)
    reported = {name.decode(): int(number, 16) for name, number in found}
    if ran.returncode or not reported.keys() & {"fault", "overran", "stack"}:
        lines = ran.stderr.decode(errors="replace").splitlines()
        causes = (line for line in lines if line and "warning" not in line)
        cause = next(causes, f"status {ran.returncode}")
        raise RlzooError(f"QEMU stopped before the steps were done: {shorten(cause, 200)}.")
    return reported


def _require_success(reported: dict[str, int], firmware: Firmware) -> None:
    if "fault" in reported:
        raise RlzooError("the processor faulted.")
    if "overran" in reported:
        raise RlzooError(
            f"a step hangs, or takes more than {limits.BOARD_INSTRUCTIONS:,} instructions."
        )
    if step := reported["wrong_step"]:
        steps = len(firmware.recording.starts)
        raise RlzooError(f"step {step} of {steps} gives other results than on this machine.")
    if failure := reported.get("self_test"):
        raise RlzooError(f"its self-test gives {failure}.")


def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
