"""Several models: their ranking, their plot and their table."""

import pytest

from rlzoo.bench import conclusions, plots, storage
from rlzoo.bench.ranking import ranking, unlike_work
from rlzoo.bench.results import Run
from tests.bench.rows import result

MACHINE = {"cpu": "a CPU", "gpus": [], "torch": "2"}
RESULTS = [
    result(8.0, 0.0, model="_$slow$"),
    result(6.0, 4.8, model="_$slow$", backend="onnx"),
    result(None, None, "too large", model="_$slow$", batch=8),
    result(2.0, 1.2, model="quick"),
    result(3.0, model="quick", batch=8),
    result(0.1, model="quick", device="cuda"),
]


def test_each_model_runs_its_fastest_way_against_like_cases():
    first, second = ranking(RESULTS)
    assert (first.model, first.rank, first.ratio, first.ratio_error) == ("quick", 1, 1, 0)
    assert (second.model, second.backend, second.rank, second.ratio) == ("_$slow$", "onnx", 2, 3)
    # Half of each IQR is 40% and 30% of its median, which together make 50%.
    assert second.ratio_error == pytest.approx(1.5)
    assert "quick is the fastest: 3.00 ± 1.50 times" in conclusions.conclude(RESULTS, {})[-1]


def test_a_lead_within_the_noise_and_unlike_spaces_are_named():
    close = [result(1.0, 0.2, model="a"), result(1.05, 0.2, model="b")]
    assert "too close to tell apart" in conclusions.conclude(close, {})[-1]
    ways = [result(1.0, 0.2, backend="onnx"), result(1.05, 0.2, backend="eager")]
    assert "too close to tell apart" in conclusions.conclude(ways, {})[0]
    spaces = {"obs": "4", "act": "2"}
    assert not list(unlike_work(close, {"a": spaces, "b": spaces}))
    assert "different spaces" in next(unlike_work(close, {"a": spaces, "b": spaces | {"obs": "5"}}))


@pytest.mark.parametrize("rows", [RESULTS, [row for row in RESULTS if row.batch == 1]])
def test_models_share_one_pair_of_axes(rows, tmp_path):
    plots.save_plot(Run(results=rows, environment=MACHINE), tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text("utf-8")
    assert drawn.count('id="axes_') == 1
    assert all(name in drawn for name in ("_$slow$, cpu", "quick, cpu", "quick, cuda"))


def test_the_command_ranks_and_saves(cli, tmp_path):
    flags = ("--mode", "forward", "--backend", "eager", "--device", "cpu", "--batch", 1)
    files = [tmp_path / name for name in ("a.json", "a.md", "a.tex")]
    saves = (f"--save={file}" for file in files)
    printed = cli("bench", "mlp", "temperature", *flags, "--seconds", 0.001, *saves).out
    run = storage.read_run(files[0])
    fast, slow = sorted(row.median_s for row in run.results)
    assert [rank.ratio for rank in run.ranking] == [1, slow / fast]
    table = printed.partition("Ranking: forward on cpu")[2].splitlines()[1:4]
    assert run.ranking[1].ratio_text() in table[2] and max(map(len, table)) <= 80
    for file in files[1:]:
        text = file.read_text("utf-8")
        header = next(line for line in text.splitlines() if "ratio" in line and "IQR" in line)
        assert "mode: forward. device: cpu." in text
        assert not any(column in header for column in ("device", "batch", "p99", "status"))
