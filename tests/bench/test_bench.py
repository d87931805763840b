"""What bench does and reports. How fast things are is the business of benchmarks/."""

import csv
import itertools
import json
import re
import sys
import weakref

import pytest
import torch

import rlzoo
from rlzoo import memory
from rlzoo.bench import conclusions, matmul_rate, plots, storage, timing
from rlzoo.bench.environment import describe_environment
from rlzoo.bench.results import Case, Run
from rlzoo.bench.workloads import CountedModel, Workload
from tests.bench.rows import CASE, result
from tests.support import close, write

QUICK = ("--device", "cpu", "--threads", "1", "--seconds", "0.01")


def test_a_sweep_and_its_files(cli, tmp_path):
    files = [tmp_path / f"run.{suffix}" for suffix in ("json", "csv", "md")]
    saves = [word for file in files for word in ("--save", file)]
    run = cli(
        "bench",
        "?l?",
        "temperature",
        *QUICK,
        "--batch",
        "1,4",
        "--seq",
        3,
        *saves,
        "--plot",
        tmp_path / "a.png",
        "--json",
    ).json
    assert len(run["results"]) == 2 * 5 * 2 and json.loads(files[0].read_text()) == run
    for row in run["results"]:
        steps = 1 if row["mode"] == "act" else 3
        assert row["samples_per_s"] == pytest.approx(row["batch"] * steps / row["median_s"])
        assert (row["p99_s"] is not None) == (row["mode"] == "act") and row["setup_s"] > 0
    train = run["results"][9]
    assert train["gflops"] == pytest.approx(3 * 2 * 67_328 * 4 * 3 / train["median_s"] / 1e9)
    assert 2 * 4 * 67_843 < train["peak_bytes"] < 3 * 4 * 67_843
    assert {"torch", "cpu", "threads", "tf32"} <= run["environment"].keys()
    rows = list(csv.DictReader(files[1].open()))
    assert [float(row["median_s"]) for row in rows] == [row["median_s"] for row in run["results"]]
    assert files[2].read_text().count("\n| mlp |") == 10
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "20 same" in cli("compare", files[0], files[0], "--fail-slower", 0).out


def test_what_cannot_run_is_a_row_and_the_sweep_goes_on(cli):
    flags = ("--mode", "act", "--backend", "eager,cudagraph", "--dtype", "float32,bfloat16,int8")
    rows = cli("bench", "vision", *QUICK, *flags, "--batch", "1,16000000", "--json").json["results"]
    status = {(row["backend"], row["dtype"], row["batch"]): row["status"] for row in rows}
    assert status["eager", "float32", 1] == status["eager", "bfloat16", 1] == "ok"
    assert "out of memory" in status["eager", "float32", 16_000_000]
    assert "CUDA" in status["cudagraph", "float32", 1] and "onnx" in status["eager", "int8", 1]
    assert [row["dtype"] for row in rows if row["drift"]] == ["bfloat16"]
    assert "not a policy" in cli("bench", "icm", *QUICK, "--mode", "act", status=1).out


def test_peak_memory_is_weights_inputs_and_the_layers_alive_together(cli):
    flags = ("--mode", "act", "--backend", "eager,onnx")
    rows = cli("bench", "mlp", *QUICK, *flags, "--batch", "1,4096", "--json").json["results"]
    peak = {(row["backend"], row["dtype"], row["batch"]): row["peak_bytes"] for row in rows}
    weights, two_layers = 67_586, 2 * 4096 * 256
    for backend in ("eager", "onnx"):
        assert peak[backend, "float32", 1] == pytest.approx(4 * weights, rel=0.02)
        assert peak[backend, "float32", 4096] == pytest.approx(4 * (weights + two_layers), rel=0.02)


def test_peak_memory_holds_the_state(cli):
    flags = ("--mode", "act", "--backend", "eager", "--batch", 64, "--set", "core.layers=20")
    (row,) = cli("bench", "gru", *QUICK, *flags, "--set", "core.size=8", "--json").json["results"]
    # The state, each layer's new one, and those stacked.
    assert row["peak_bytes"] > 3 * 4 * 64 * 20 * 8


def test_a_row_is_timed_when_there_is_no_room_to_watch_its_memory(cli, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2 * 4 * 67_843)
    flags = ("--mode", "act", "--backend", "onnx", "--batch", 1)
    (row,) = cli("bench", "mlp", *QUICK, *flags, "--json").json["results"]
    assert (row["status"], row["peak_bytes"]) == ("ok", None)


def test_onnx_in_float16_is_not_held_against_the_rate_of_torch(cli):
    flags = ("--mode", "act", "--backend", "eager,onnx", "--dtype", "float16", "--batch", 1)
    eager, onnx = cli("bench", "mlp", *QUICK, *flags, "--json").json["results"]
    assert eager["matmul_share"] > 0 and onnx["gflops"] > 0 and onnx["matmul_share"] is None


def test_defaults_from_zoo_toml_and_the_better_thread_count(cli, tmp_path):
    config = write(
        tmp_path,
        "zoo.toml",
        '[bench]\nbatch = [2]\nmode = "act"\nbackend = "eager"\n'
        'threads = [1, 2]\nseconds = 0.01\ndevice = "cpu"',
    )
    run = cli("bench", "mlp", "--config", config, "--json").json
    assert [(row["batch"], row["threads"]) for row in run["results"]] == [(2, 1), (2, 2)]
    best = min(run["results"], key=lambda row: row["median_s"])
    assert f"fastest with eager on {best['threads']} CPU thread" in run["conclusions"][0]


def test_rounds_interleave_and_the_clock_is_read_around_each_call(monkeypatch):
    now, order = [0.0], []

    def prepare(_, case):
        def call():
            now[0] += case.batch * 1e-3
            order.append(case.batch)

        now[0] += 5
        return Workload(call, 0, 0, "onnx")

    monkeypatch.setattr(timing, "prepare", prepare)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1.0)
    subject = CountedModel(rlzoo.create_model("mlp"), 0, 0, 0)
    results, _ = timing.measure(
        {"m": subject}, [Case(**CASE | {"batch": b}) for b in (1, 2)], 0.2, lambda *_: None
    )
    assert [(r.median_s, r.setup_s) for r in results] == [
        pytest.approx((1e-3, 5.001)),
        pytest.approx((2e-3, 5.002)),
    ]
    assert sum(a != b for a, b in itertools.pairwise(order)) == 2 * timing.ROUNDS - 1


def test_ctrl_c_prints_and_saves_what_was_measured(cli, tmp_path, monkeypatch):
    prepare = timing.prepare

    def interrupted(subject, case):
        if case.mode == "train":
            raise KeyboardInterrupt
        return prepare(subject, case)

    monkeypatch.setattr(timing, "prepare", interrupted)
    ran = cli(
        "bench",
        "mlp",
        *QUICK,
        "--mode",
        "forward,train",
        "--batch",
        1,
        "--save",
        tmp_path / "a.json",
        status=130,
    )
    assert "mlp: forward on cpu" in ran.out
    assert [r.measured for r in storage.read_run(tmp_path / "a.json").results] == [True, False]


@pytest.mark.parametrize(
    ("gpu", "says"),
    [
        ((3, 3, 3), "from batch 64 on"),
        ((0.5, 3, 3), "from batch 64 on"),
        ((9, 9, 9), "never beats"),
        ((0.5, 1, 1), "from batch 1 on"),
    ],
)
def test_the_crossover_is_named_and_drawn(gpu, says, tmp_path):
    results = [
        result(t, batch=b, model="$a_^$") for b, t in zip((1, 8, 64), (1, 2, 8), strict=True)
    ]
    results += [
        result(t, batch=b, model="$a_^$", device="cuda")
        for b, t in zip((1, 8, 64), gpu, strict=True)
    ]
    assert says in conclusions.conclude(results, {})[-1]
    plots.save_plot(Run(results=results, environment=describe_environment()), tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    assert "$a_^$: acting" in drawn and ("CUDA wins" in drawn) == ("never" not in says)


@pytest.mark.cuda
def test_both_devices_are_measured(cli):
    run = cli("bench", "lstm", "--batch", "1,64", "--seconds", 0.05, "--json").json
    assert {row["status"] for row in run["results"]} == {"ok"}
    assert {("cuda", "cudagraph"), ("cpu", "eager")} <= {
        (row["device"], row["backend"]) for row in run["results"]
    }
    assert any("for training, CUDA" in sentence for sentence in run["conclusions"])


@pytest.mark.parametrize("device", ["mps", "xpu:1"])
def test_another_gpu_goes_by_its_own_name(device):
    environment, kind = {"no_cuda_reason": "torch is CPU-only"}, device[:3]
    alone = conclusions.conclude([result(device=device)], environment)
    both = conclusions.conclude([result(2.0), result(device=device)], environment)
    assert f"--device cpu,{kind}" in alone[-1] and f"{kind.upper()} beats the CPU" in both[-1]
    assert "CUDA" not in " ".join(alone + both)


@pytest.mark.parametrize(
    ("model", "flags", "told"),
    [
        ("gru", ["--mode", "train"], True),
        ("gru", ["--mode", "forward", "--seq", 2], False),
        ("gru", ["--mode", "act", "--backend", "eager"], False),
        ("mlp", ["--mode", "train"], False),
    ],
)
def test_single_steps_of_a_model_with_memory_name_seq(cli, model, flags, told):
    assert ("cuDNN" in (shown := cli("bench", model, *QUICK, "--batch", 1, *flags).out)) == told
    assert ("--seq" in shown) == told


def test_the_reference_rate_is_the_best_call_of_the_best_library(monkeypatch):
    now, calls = [0.0], itertools.count()

    def product(size, gflops):
        # The machine is in a slow spell for the first hundred calls.
        now[0] += 2 * size**3 / (gflops * 1e9) * (3 if next(calls) < 100 else 1)

    def products(matrix):
        size = len(matrix)
        return [lambda: product(size, 50), lambda: product(size, 80 if size == 256 else 40)]

    monkeypatch.setattr(matmul_rate, "_products", products)
    monkeypatch.setattr(matmul_rate.time, "perf_counter", lambda: now[0])
    assert matmul_rate.matmul_gflops(torch.device("cpu"), torch.float32, 1) == pytest.approx(80)


def test_a_rate_from_a_slow_spell_gives_way_to_a_better_one(cli, monkeypatch):
    rates = itertools.chain([1e3, 4e3], itertools.repeat(2e3))
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: next(rates))
    flags = ("--mode", "forward", "--batch", "1,2", "--json")
    for row in cli("bench", "mlp", *QUICK, *flags).json["results"]:
        assert row["matmul_share"] == pytest.approx(row["gflops"] / 4e3)


def test_each_library_does_the_whole_product():
    matrix = torch.rand(16, 16)
    matrix = matrix + matrix.T
    products = list(matmul_rate._products(matrix))
    assert len(products) == 3 + torch.backends.mkldnn.is_available()
    for product in reversed(products):
        close(product().to_dense(), (matrix.double() @ matrix.double()).float())


def test_a_row_that_beats_the_product_is_held_at_its_rate_and_said_to(cli, monkeypatch):
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1e-9)
    run = cli("bench", "mlp", *QUICK, "--mode", "forward", "--batch", 1, "--json").json
    assert run["results"][0]["matmul_share"] == 1 and "held at 100%" in run["warnings"][-1]


def test_a_broken_onnxruntime_costs_only_the_share_of_mm(cli, tmp_path, monkeypatch):
    write(tmp_path, "onnxruntime.py", "raise ImportError('libcudnn.so.9 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    run = cli("bench", "mlp", *QUICK, "--backend", "eager", "--batch", 1, "--json").json
    assert [(row["status"], row["matmul_share"]) for row in run["results"]] == [("ok", None)] * 3
    assert all(row["gflops"] > 0 for row in run["results"])
    (note,) = run["notes"]
    assert "`of mm` is left out" in note and "libcudnn.so.9" in note


def test_a_long_sweep_frees_each_group_of_rows_and_keeps_a_model_together(monkeypatch):
    alive, together = weakref.WeakKeyDictionary(), set()

    def prepare(_, case):
        def call():
            together.add((len(alive), "".join(sorted(set(alive.values())))))

        call.cycle, alive[call] = call, case.model
        return Workload(call, 0, 0, "onnx")

    monkeypatch.setattr(timing, "prepare", prepare)
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1.0)
    rows = {"a": 30, "b": 30, "c": 30, "d": 100}
    cases = [Case(**CASE | {"model": m, "batch": b + 1}) for m in rows for b in range(rows[m])]
    subjects = dict.fromkeys(rows, CountedModel(rlzoo.create_model("mlp"), 0, 0, 0))
    results, _ = timing.measure(subjects, cases, 1e-4, lambda *_: None)
    assert [r.key() for r in results if r.measured] == [case.key() for case in cases]
    assert {(60, "ab"), (30, "c"), (64, "d")} <= together and max(together)[0] == 64


def test_every_note_and_warning_is_in_the_json(cli, tmp_path):
    flags = ("--env", "CartPole-v1", "--mode", "forward", "--batch", 1, "--json")
    ran = cli("bench", "gru", "gru", "nature-*", *QUICK, *flags, "--save", tmp_path / "a.md")
    printed = re.findall(r"(?m)^(?:note|warning): (.*)", ran.err)
    assert ran.json["notes"] == printed
    for words in ("more than once", "left out: nature-cnn"):
        assert words in " ".join(printed) and words in (tmp_path / "a.md").read_text()


def test_one_failed_file_does_not_skip_the_others(cli, tmp_path, monkeypatch):
    folder, prepare = tmp_path / "gone", timing.prepare
    folder.mkdir()
    monkeypatch.setattr(timing, "prepare", lambda *case: folder.rmdir() or prepare(*case))
    files = [folder / "a.json", tmp_path / "b.csv", folder / "c.svg", tmp_path / "d.svg"]
    flags = [f"--{'plot' if file.suffix == '.svg' else 'save'}={file}" for file in files]
    ran = cli("bench", "mlp", *QUICK, "--mode", "forward", "--batch", 1, *flags, status=2)
    assert [file.exists() for file in files] == [False, True, False, True]
    for file, line in zip(files, ran.err.splitlines(), strict=True):
        assert line.startswith(f"saved {file}" if file.exists() else f"error: cannot write {file}")


def test_a_wide_spread_is_warned_of():
    assert conclusions.warn([result(iqr=0.5)]) and not conclusions.warn([result()])


def test_list_flags_repeat_and_a_bad_default_has_its_line(cli, tmp_path):
    flags = ("--mode", "forward", "--batch", 2, "--batch", 1, "--json")
    assert [row["batch"] for row in cli("bench", "mlp", *QUICK, *flags).json["results"]] == [1, 2]
    config = write(tmp_path, "zoo.toml", '[bench]\nmode = "fwd"')
    assert "line 2: unknown mode" in cli("bench", "mlp", "--config", config, status=2).err
