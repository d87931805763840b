"""Building C for a Cortex-M with arm-none-eabi-gcc, and the sizes of what it builds."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rlzoo.errors import RlzooError, choose
from rlzoo.toolchain import folder_with, run_tool

GCC, SIZE, QEMU = "arm-none-eabi-gcc", "arm-none-eabi-size", "qemu-system-arm"
_PACKAGES = {GCC: "gcc-arm-none-eabi", SIZE: "binutils-arm-none-eabi", QEMU: "qemu-system-arm"}
_NEWLIB = "libnewlib-arm-none-eabi"


@dataclass(frozen=True)
class Processor:
    name: str
    fpu: str
    #: QEMU's name for a board with this core.
    machine: str

    @property
    def compiler(self) -> list[str]:
        cpu = [f"-mcpu={self.name}", f"-mfpu={self.fpu}", "-mthumb", "-mfloat-abi=hard"]
        return [GCC, "-std=c99", *cpu]


CORES = {
    "cortex-m4": Processor("cortex-m4", "fpv4-sp-d16", "mps2-an386"),
    "cortex-m7": Processor("cortex-m7", "fpv5-d16", "mps2-an500"),
}


def target_name(given: str | None) -> str | None:
    return None if given is None else choose("target", str(given), CORES)


def require_tools(purpose: str, *, emulator: bool = False) -> None:
    """Raise an error with the packages to install, unless all that is needed is there."""
    programs = [GCC, SIZE, QEMU] if emulator else [GCC, SIZE]
    missing = {name: _PACKAGES[name] for name in programs if not shutil.which(name)}
    # GCC gives the bare name back for a file that it cannot find.
    if GCC in missing or not Path(run_tool([GCC, "-print-file-name=libm.a"]).strip()).is_absolute():
        missing["newlib"] = _NEWLIB
    if missing:
        raise RlzooError(
            f"{purpose} needs {', '.join(missing)}.\n"
            f"On Debian or Ubuntu: apt install {' '.join(missing.values())}"
        )


def flash_bytes(source: str, headers: Mapping[str, str] = {}) -> int:
    """The constants and code of a C file, built with -Os for a Cortex-M4, without libm's.

    `headers` has the text of each file that it includes, by name.
    """
    require_tools("counting the flash of a Cortex-M4")
    with folder_with({**headers, "policy.c": source}) as folder:
        run_tool([*CORES["cortex-m4"].compiler, "-Os", "-c", "policy.c"], folder)
        return sizes_of(folder / "policy.o")[0]


def sizes_of(built: Path) -> tuple[int, int]:
    """The bytes of flash, and those of RAM, that an object file takes."""
    text, data, bss = map(int, run_tool([SIZE, built.name], built.parent).split()[6:9])
    return text + data, data + bss
