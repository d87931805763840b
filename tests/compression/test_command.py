"""`rlzoo shrink`: its files, its budget of flash and its verdict."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo.bench.latency import Latency
from rlzoo.catalog.budgets import read_share, read_size
from rlzoo.compression import flash, sources
from rlzoo.compression.learner import product_weights, round_to_int8
from rlzoo.runtime.export.cortex_m.building import GCC, SIZE
from tests.support import ROOT

TEACHER, ENV = ROOT / "examples" / "cartpole.safetensors", ("--env", "CartPole-v1")
SHORT = ("--rounds", 2, "--max-steps", 100, "--episodes", 5)
needs_gcc = pytest.mark.skipif(not shutil.which(GCC), reason="there is no compiler for a Cortex-M")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "_ROUND_STEPS", 1024)
    monkeypatch.setattr("rlzoo.runtime.backends.table._FASTEST_FIRST", ("eager",))
    monkeypatch.chdir(tmp_path)


def built_size(name):
    cpu = ("-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard")
    subprocess.run([GCC, *cpu, "-std=c99", "-Os", "-c", name, "-o", "built.o"], check=True)
    return sum(map(int, subprocess.check_output([SIZE, "built.o"]).split()[6:8]))


@needs_gcc
def test_the_file_is_within_its_flash_and_is_what_was_judged(cli, tmp_path):
    files = ("-o", "policy.c", "-o", "policy.safetensors", "--plot", "sizes.png")
    found = cli("shrink", TEACHER, *ENV, "--flash", "1.5KB", *SHORT, *files, "--json").json
    assert 1400 < built_size("policy.c") == found["student"]["flash_bytes"] <= 1536
    assert (found["paths"], found["judged"]) == (["policy.c", "policy.safetensors"], "policy.c")
    played = cli("eval", TEACHER, "policy.c", *ENV, *SHORT[2:], "--json").json["models"]
    for role, model in zip(("teacher", "student"), played, strict=True):
        assert (found[role]["mean"], found[role]["interval"]) == (model["mean"], model["interval"])
    assert found["kept"] > 0.9 and (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "later").mkdir()
    cli("export", "policy.safetensors", "--dtype", "int8", "-o", "later/policy.c")
    assert (tmp_path / "later/policy.c").read_text() == (tmp_path / "policy.c").read_text()


def test_a_share_that_is_not_kept_fails_and_claims_nothing(cli, monkeypatch):
    monkeypatch.setattr("rlzoo.compression.shrink.flash_if_any", lambda *_: None)
    monkeypatch.setattr("rlzoo.compression.learner.LEARNING_RATE", 0.0)
    flags = ("--keep", "95%", "--params", 20, "-o", "policy.safetensors")
    ran = cli("shrink", TEACHER, *ENV, *SHORT, *flags, status=1)
    assert "falls short of 95%" in ran.err and "policy.safetensors keeps" not in ran.out
    assert "seeds 0 to 4, of at most 100 steps" in ran.out


@needs_gcc
@pytest.mark.exhaustive
def test_the_closing_sentence_gives_the_bytes_as_the_table_does(cli):
    said = cli("shrink", TEACHER, *ENV, *SHORT, "--flash", 1500, "-o", "policy.c").out
    assert said.count(f"{built_size('policy.c'):,} B") == 2


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("a.c", {"compression.files.why_nothing_compiles": lambda: "no compiler"}, "must run here"),
        ("a.onnx", {"errors.installed": lambda module: module != "onnx"}, "the onnx extra"),
        ("math.c", {}, "would hide C's own"),
    ],
)
def test_a_file_that_cannot_be_had_is_refused_before_the_training(
    cli, monkeypatch, tmp_path, name, changes, cause
):
    monkeypatch.setattr("rlzoo.compression.search.StudentSearch.run", pytest.fail)
    for target, function in changes.items():
        monkeypatch.setattr(f"rlzoo.{target}", function)
    ran = cli("shrink", TEACHER, *ENV, *SHORT, "--params", 99, "-o", name, status=2)
    assert cause in " ".join(ran.err.split()) and not list(tmp_path.iterdir())


def test_a_log_gives_no_return(cli, monkeypatch):
    monkeypatch.setattr("rlzoo.compression.shrink.flash_if_any", lambda *_: None)
    log = np.c_[np.arange(500) / 50, np.random.default_rng(0).normal(0, 0.1, (500, 4))]
    np.savetxt("log.csv", log, delimiter=",", header="time,x,v,angle,spin", comments="")
    flags = ("--data", "log.csv", "--columns", "x..spin", "-o", "policy.safetensors")
    said = " ".join(cli("shrink", TEACHER, "--params", 100, "--rounds", 2, *flags).out.split())
    assert "the last 50 steps of the log, held out" in said and "No return was measured" in said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((*ENV,), "say how small"),
        ((*ENV, "--flash", "1KB", "--params", "9"), "only one of"),
        ((*ENV, "--flash", "16 kilos"), "a size such as 16KB"),
        ((*ENV, "--keep", "95"), "such as 95% or 0.95"),
        ((*ENV, "--params", "99", "--seconds", "1", "--rounds", "1"), "either --seconds"),
        ((*ENV, "--params", "99", "--seconds", "nan"), "positive number"),
        ((*ENV, "--params", "99", "--dtype", "float16"), "int8"),
        ((*ENV, "--params", "99", "-o", "taken.onnx"), "--force"),
        ((*ENV, "--params", "99", "-o", "policy.txt"), "must end in"),
        ((*ENV, "--params", "99", "-o", TEACHER, "--force"), "is the input"),
        ((*ENV, "--params", "99", "--student", "icm"), "not a policy"),
        (("--params", "99"), "Add --env ID"),
        (("--keep", "90%", "--data", "[0,0,0,0]"), "--keep needs returns"),
        (("--params", "99", "--data", "[0,0,0,0]"), "too few"),
    ],
)
def test_refusals_come_before_any_work(cli, tmp_path, flags, cause):
    (tmp_path / "taken.onnx").touch()
    assert cause in cli("shrink", TEACHER, "-o", "policy.safetensors", *flags, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["taken.onnx"]


def test_sizes_and_shares_as_people_write_them():
    sizes = [read_size("", x) for x in ("16KB", "16 KiB", "16kb", "16,384", 16384, "1.5MB")]
    assert sizes == [*[16384] * 5, 3 * 2**19]
    assert [read_share("", x) for x in ("95%", "95 %", "0.95", 0.95)] == [0.95] * 4


@needs_gcc
@pytest.mark.parametrize(
    ("name", "obs"),
    [
        ("sb3-mlp", "17"),
        pytest.param("mlp-lstm", "5", marks=pytest.mark.exhaustive),
        pytest.param("nature-cnn", "36x36x3", marks=pytest.mark.exhaustive),
    ],
)
def test_without_the_compiler_the_estimate_is_safe(name, obs, monkeypatch):
    model = rlzoo.create_model(name, obs, "box:3", options={"encoder.hiddens": [19, 11]})
    built = flash.flash_of(model, "int8")
    monkeypatch.setenv("PATH", "")
    estimated = flash.flash_of(model, "int8")
    assert estimated.is_estimate and built.total < estimated.total < built.total + 2048


def test_an_export_in_int8_leaves_rounded_weights_as_they_are(tmp_path):
    """Also where one input has far smaller weights than the others."""
    model = rlzoo.create_model("td3", "4", "box:2", options={"head.hiddens": [16]})
    with torch.no_grad():
        product_weights(model)[0][:, 0] *= 0.05
    round_to_int8(product_weights(model))
    assert rlzoo.export(model, tmp_path / "a.onnx", dtype="int8").drift.max_abs < 1e-5


def test_the_latency_that_was_reached_is_told(cli, monkeypatch):
    def microsecond_each(model):
        return Latency(1e-6 * sum(p.numel() for p in model.parameters()), "eager")

    monkeypatch.setattr("rlzoo.compression.students.measure_latency", microsecond_each)
    flags = ("--latency", "200us", "-o", "policy.safetensors", "--force")
    found = cli("shrink", TEACHER, *ENV, *SHORT, *flags, "--json").json
    assert 200e-6 >= found["latency_s"] == pytest.approx(1e-6 * found["student"]["params"])
