"""bench --rate, on a made-up clock where the right figures are known."""

import itertools

import pytest

import rlzoo
from rlzoo.bench import conclusions, storage, timing
from rlzoo.bench.results import Case
from rlzoo.bench.workloads import CountedModel, Workload
from tests.bench.rows import CASE
from tests.support import ROOT


@pytest.fixture
def at_1000_hz(monkeypatch):
    """Measures a call that takes 0.1 ms, or after a pause the next of `durations`, for 1 s."""

    def measure(durations, oversleep=0.0):
        now, slept, starts, cold = [0.0], [False], [], itertools.cycle(durations)

        def sleep(seconds):
            now[0], slept[0] = now[0] + seconds + oversleep, True

        def call():
            if slept[0]:
                starts.append(now[0])
            now[0] += next(cold) if slept[0] else 1e-4
            slept[0] = False

        monkeypatch.setattr(timing, "prepare", lambda *_: Workload(call, 0, 0, "onnx"))
        monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
        monkeypatch.setattr(timing.time, "sleep", sleep)
        monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1.0)
        models = {"m": CountedModel(rlzoo.create_model("mlp"), 0, 0, 0)}
        (row,), _ = timing.measure(models, [Case(**CASE, rate_hz=1000)], 1.0, lambda *_: None)
        return row, starts, conclusions.conclude([row], {})[0]

    return measure


def test_calls_start_on_the_ticks_and_the_pause_is_not_timed(at_1000_hz):
    row, starts, says = at_1000_hz([3e-4, 6e-4, 3e-4])
    assert (row.back_to_back_s, row.median_s, row.max_s) == pytest.approx((1e-4, 3e-4, 6e-4))
    assert (row.calls, row.missed) == (1000, 0) and "missed none of 1,000 deadlines" in says
    assert [b - a for a, b in itertools.pairwise(starts[:100])] == pytest.approx([1e-3] * 99)


def test_a_stall_is_one_missed_deadline_and_no_burst_follows(at_1000_hz):
    row, starts, says = at_1000_hz([3e-4] * 500 + [4.5e-3])
    assert (row.missed, row.calls) == (1, 996) and "woke" not in says
    assert row.max_s == pytest.approx(4.5e-3) and row.p99_s < row.p999_s < row.max_s
    assert min(b - a for a, b in itertools.pairwise(starts)) == pytest.approx(1e-3)


@pytest.mark.parametrize(("duration", "oversleep"), [(1.2e-3, 0), (3e-4, 8e-4)])
def test_a_slow_call_and_a_late_start_both_miss(at_1000_hz, duration, oversleep):
    row, _, says = at_1000_hz([duration], oversleep)
    assert row.missed == row.calls == 500 and ("woke it late" in says) == bool(oversleep)


def test_the_command_and_what_its_rows_compare_with(cli, tmp_path):
    quick = ("bench", "mlp", "--device", "cpu", "--backend", "eager", "--threads", 1)
    quick += ("--seconds", 0.01)
    paced, plain = tmp_path / "paced.json", tmp_path / "plain.json"
    shown = cli(*quick, "--rate", 500, "--save", paced).out
    assert "at 500 Hz" in shown and max(map(len, shown.splitlines())) <= 80
    (row,) = storage.read_run(paced).results
    assert (row.mode, row.batch, row.rate_hz) == ("act", 1, 500) and row.missed <= row.calls
    for row in cli(*quick, "--batch", 1, "--save", plain, "--json").json["results"]:
        assert row["median_s"] <= row["p999_s"] <= row["max_s"] and row["missed"] is None
    assert "1 same" in cli("compare", paced, paced).out
    assert "no measured case in common" in cli("compare", plain, paced, status=1).err


def test_a_released_run_has_no_rate():
    rows = storage.read_run(ROOT / "tests/released/files/bench-1.json").results
    assert {(row.rate_hz, row.max_s) for row in rows} == {(None, None)}


@pytest.mark.parametrize("flags", [(0,), (-5,), ("nan",), ("inf",), (50, "--mode", "train")])
def test_a_rate_that_cannot_be_kept_is_refused(cli, flags):
    assert "--rate" in cli("bench", "mlp", "--rate", *flags, status=2).err
