"""Exported C on a Cortex-M: its size, its emulated run and its self-test."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import rlzoo
from rlzoo import RlzooError, limits
from rlzoo.compression.flash import flash_of
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.runtime.export.cortex_m import emulating
from rlzoo.runtime.export.cortex_m.building import CORES, GCC, QEMU, flash_bytes
from tests.runtime.test_c_export import STRICT, run
from tests.support import NARROW, Calls, lively, narrow, plain

needs_tools = pytest.mark.skipif(
    not (shutil.which(GCC) and shutil.which(QEMU)), reason="there are no tools for a Cortex-M"
)
M4 = CORES["cortex-m4"].compiler


def doubles_in(path):
    """The helpers for double in a program with all that the file calls in libm and libgcc."""
    linking = ("-nostartfiles", "--specs=nano.specs", f"-Wl,--entry={path.stem}_step", "-lm")
    run(path.parent, *M4, "-O2", *STRICT, "-Wdouble-promotion", path, *linking, "-o", "a.elf")
    symbols = run(path.parent, "arm-none-eabi-nm", "a.elf")
    assert f"{path.stem}_step" in symbols
    return re.findall(r"__aeabi_(?:c?d\w+|\w+2d)\b|\b(?:exp|log|tanh|sqrt|pow|rint)\b", symbols)


def with_float64_statistics(name, obs, act, **options):
    options |= {"encoder.normalize": True, "encoder.normalize_double": True}
    model = lively(name, obs, act, options=options)
    for layer in (layer for layer in model.modules() if isinstance(layer, Standardize)):
        layer.mean.fill_(1000.1), layer.var.fill_(1e-6)
    return model


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    """One export with all that a board could get wrong, and what the emulator was given."""
    act = "Dict(gear=Discrete(3), whole=Box(-9, 9, (2,), int64), turn=Box(-2, 2, (2,), float64))"
    options = {"encoder.hiddens": [5], "core.size": 4, "core.prev_action": True}
    model = with_float64_statistics("mlp-lstm", "Box(-inf, inf, (3,), float64)", act, **options)
    path, given = tmp_path_factory.mktemp("firmware") / "robot.c", []
    with pytest.MonkeyPatch.context() as patched:
        emulate = emulating.emulate
        patched.setattr(emulating, "emulate", lambda *both: given.append(both[0]) or emulate(*both))
        told = rlzoo.export(model, path, mask=True, self_test=True, target="cortex-m4")
    return path, told, given[0]


def edited(firmware, old, new):
    text, count = re.subn(old, new, firmware.source.text, count=1)
    assert count
    return replace(firmware, source=replace(firmware.source, text=text))


@needs_tools
def test_flash_counts_constants_and_code_but_not_libm_or_variables():
    table = '#include "size.h"\nconst char table[SIZE] = {1}; char variable[999];'
    assert flash_bytes(table, {"size.h": "#define SIZE 1000"}) == 1000
    # One branch instruction.
    assert flash_bytes("#include <math.h>\nfloat f(float x) { return tanhf(x); }") == 4
    with pytest.raises(RlzooError, match=r"policy\.c:1.*error"):
        flash_bytes("no C")


@needs_tools
def test_a_small_int8_policy_has_under_450_bytes_of_code():
    options = {"encoder.hiddens": [24, 24], "encoder.activation": "relu", "encoder.normalize": True}
    options |= {"encoder.normalize_clip": 10, "head.kind": "deterministic"}
    model = lively("mlp", "8", "Box(-2, 2, (2,))", options=options)
    constants = (8 + 24 + 2) * 24 + 8 * (24 + 24 + 2) + 8 * 8
    assert constants - 64 < flash_of(model, "int8").total < constants + 450


@needs_tools
def test_the_command_reports_a_step_within_its_budget(cli, tmp_path):
    spaces, path = ("--obs", 25, "--act", 6), tmp_path / "a.c"
    told = cli("export", "sb3-mlp", *spaces, "-o", path, "--target", "cortex-m4", "--json").json
    report, products = told["target"], 25 * 64 + 64 * 64 + 64 * 6
    assert report["ran"] is True and report["name"] == "cortex-m4"
    assert 3 * products < report["instructions"] <= 30_000
    run(tmp_path, *M4, "-O2", "-fstack-usage", "-c", path)
    assert report["flash_bytes"] == int(run(tmp_path, "arm-none-eabi-size", "a.o").split()[6])
    frames = [int(size) for size in re.findall(r"\t(\d+)\t", (tmp_path / "a.su").read_text())]
    assert max(frames) <= report["stack_bytes"] <= sum(frames)
    assert report["ram_bytes"] == told["ram_bytes"]


@needs_tools
def test_a_target_leaves_no_double(firmware):
    path, told, _ = firmware
    assert told.target.ran and told.target.ram_bytes > 2 * told.ram_bytes
    assert "double" not in told.function and not doubles_in(path)
    (control := path.with_name("control.c")).write_text(
        "double control_step(double x) { return x*x; }"
    )
    assert doubles_in(control)


@needs_tools
@pytest.mark.parametrize("core", CORES)
def test_instructions_and_stack_are_counted_exactly(firmware, core):
    def with_assembly(*lines):
        text = "; ".join(lines)
        changed = edited(
            firmware[2], "state->running = true;", rf'\g<0> __asm__ volatile("{text}");'
        )
        return emulating.emulate(changed, CORES[core])

    usual = with_assembly("nop")
    more = with_assembly("sub sp, #4000", "push {r0}", "pop {r0}", "add sp, #4000", *["nop"] * 20)
    assert more.instructions - usual.instructions == 23
    assert 4004 < more.stack_bytes <= 4004 + usual.stack_bytes


@needs_tools
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("state->running = true;", "__builtin_trap();", "faulted"),
        ("state->running = true;", "for (;;) {}", "hangs"),
        ("state->running = true;", "", "step 2 of 6 gives other results"),
        (r"memset\(state, 0, sizeof \*state\);", "(void)state;", "step 1 of 6"),
        ("crc = ~crc;", "", "self-test gives 1"),
        ("uint32_t crc = 0;", "uint32_t crc = 0; for (;;) {}", "did not finish"),
    ],
)
def test_a_run_that_fails_never_passes(firmware, monkeypatch, old, new, said):
    monkeypatch.setattr(limits, "BOARD_INSTRUCTIONS", 100_000)
    if said == "did not finish":
        monkeypatch.setattr(limits, "BOARD_SECONDS", 0.3)
    with pytest.raises(RlzooError, match=said):
        emulating.emulate(edited(firmware[2], old, new), CORES["cortex-m4"])


@needs_tools
def test_a_file_that_is_too_large_is_measured_and_fails(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(emulating, "_MEMORY", 1000)
    policy = ("mlp(encoder.hiddens=[99])", "--obs", 3, "--act", 2, "--target", "cortex-m7")
    ran = cli("export", *policy, "-o", tmp_path / "a.c", status=1)
    assert "did not run" in ran.err and "of flash" in ran.err
    assert "Not run" in ran.out and "instructions" not in ran.out


def test_missing_tools_are_named_before_the_model_is_read(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    export = ("export", "mlp(no_such_option=1)", "--target")
    said = cli(*export, "cortex-m4", "-o", tmp_path / "a.c", status=2).err
    assert all(x in said for x in ("gcc-arm-none-eabi", "qemu-system-arm", "libnewlib-arm-none"))
    assert "cortex-m7" in cli(*export, "avr", "-o", tmp_path / "a.c", status=2).err
    assert "no effect on .onnx" in cli(*export, "cortex-m4", "-o", "a.onnx", status=2).err
    said = cli("export", "mlp", "--self-test", "-o", tmp_path / "a.pt", status=2).err
    assert "--self-test has no effect" in said


def self_test(path, text, *flags):
    """What the function returns, in a program that was built from this text of the file."""
    (path.parent / "copy.c").write_text(text)
    (path.parent / "main.c").write_text(
        f'#include "{path.stem}.h"\nint main(void) {{ return {path.stem}_self_test(); }}\n'
    )
    run(path.parent, "cc", *flags, "main.c", "copy.c", "-lm", "-o", "main")
    return subprocess.run(path.parent / "main").returncode


@needs_tools
def test_the_self_test_passes_under_other_roundings_and_fails_where_it_matters(firmware):
    path, text = firmware[0], firmware[0].read_text()
    assert self_test(path, text, *STRICT) == self_test(path, text, "-O2", "-march=native") == 0
    assert self_test(path, text, "-x", "c++", "-Wall", "-Werror") == 0
    # The least change that there is, and in a weight that no recorded step need show.
    first = re.search(r"weight\W+static const float constant\d+\[\d+\] = \{\s+([^,]+)f,", text)
    nudged = float(torch.tensor(float(first[1])).nextafter(torch.tensor(9.0)))
    assert self_test(path, text.replace(first[1], repr(nudged), 1)) == 1
    # It joins the two parts of the mean, which was split to keep its digits.
    assert self_test(path, text, "-O2", "-ffast-math") == 2
    for result in ("x", "NAN"):
        wrong = text.replace("<string.h>", f"<string.h>\n#define tanhf(x) {result}")
        assert self_test(path, wrong, "-O1", "-ffinite-math-only") == 2
    ignores_mask = (
        "const bool starts = ",
        "action_mask = (const bool[]){1, 1, 1};const bool starts = ",
    )
    assert self_test(path, text.replace(*ignores_mask)) == 2


def test_without_a_compiler_the_steps_are_recorded_from_the_model(tmp_path, monkeypatch):
    model, path = plain(Calls(lambda x: x[:, :2].sin())), tmp_path / "a.c"
    with monkeypatch.context() as patched:
        patched.setenv("CC", "no-such-compiler")
        with pytest.raises(RlzooError, match="int8 file are recorded by running it"):
            rlzoo.export(model, path, self_test=True, dtype="int8")
        assert rlzoo.export(model, path, self_test=True).self_test == "int a_self_test(void)"
    assert self_test(path, path.read_text(), *STRICT) == 0
    # The action is still the same, so only the logits show this.
    assert self_test(path, path.read_text().replace("sinf(", "1.001f * sinf(")) == 2


@needs_tools
@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "most"), [("float32", 290_000), ("int8", 250_000)])
def test_a_wide_network_stays_within_its_instructions(tmp_path, dtype, most):
    drift = {"allow_drift": True} if dtype == "int8" else {}
    told = rlzoo.export(
        lively("mlp", "25", "6"), tmp_path / "a.c", dtype=dtype, target="cortex-m4", **drift
    )
    assert told.target.instructions <= most


@needs_tools
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", NARROW)
def test_each_family_runs_on_the_board_without_double(tmp_path, name, dtype):
    drift = {"allow_drift": True} if dtype == "int8" else {}
    path, settings = tmp_path / "a.c", {"self_test": True, "target": "cortex-m4"}
    assert rlzoo.export(narrow(name), path, dtype=dtype, **settings, **drift).target.ran
    assert not doubles_in(path)
