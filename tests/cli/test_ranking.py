"""list's sorting and filters, and how budgets are written."""

import pytest

from rlzoo.catalog.budgets import read_count, read_time
from rlzoo.errors import RlzooError


def test_budgets_as_people_write_them():
    counts = {"250k": 250_000, "1.5M": 1_500_000, "1.1K": 1100, "2e6": 2 * 10**6, "1,000": 1000}
    counts |= {"2 G": 2 * 10**9, "10_000": 10_000, ".5m": 500_000, 2e6: 2 * 10**6, 7: 7}
    assert {text: read_count("it", text) for text in counts} == counts
    times = {"40us": 4e-5, "40 µs": 4e-5, "2ms": 0.002, "1.5S": 1.5, 5e-5: 5e-5}
    assert {text: read_time("it", text) for text in times} == times
    for text in ("", "0", "-5", "1,5M", "2.5", "nan", "inf", "2MB", "k", "1e99", True, 0.0):
        with pytest.raises(RlzooError, match="250k"):
            read_count("it", text)
    for text in ("50", "0ms", "fast", float("nan")):
        with pytest.raises(RlzooError, match="with its unit"):
            read_time("it", text)


@pytest.mark.parametrize("key", ["params", "macs"])
def test_sorting_and_filtering_by_a_count(cli, key):
    given = ["list", "sb3-*", "--obs", 8, "--json"]
    every = {row["name"]: row[key] for row in cli(*given).json["models"]}
    most = sorted(every.values())[-2]
    ranked = cli(*given, "--sort", key, f"--max-{key}", most).json
    assert [row[key] for row in ranked["models"]] == sorted(every.values())[:-1]
    assert ranked["over_budget"] == [max(every, key=every.get)]


def test_latency_is_measured_for_policies_within_the_other_limits(cli):
    ran = cli("list", "[im][lc]?", "--max-latency", "10s", "--backend", "eager", "--json")
    (row,) = ran.json["models"]
    assert (row["name"], row["backend"]) == ("mlp", "eager") and row["latency_s"] > 0
    assert "icm is not a policy" in ran.json["unfit"][0]["reason"]
    none = cli(
        "list", "[im][lc]?", "--max-latency", "1ns", "--max-params", "70k", "--backend", "eager"
    )
    assert "No model is within" in none.out and "Over the budget: mlp, icm." in none.out


def test_slips(cli):
    assert "Did you mean params?" in cli("list", "--sort", "param", status=2).err
    assert "no effect" in cli("list", "--backend", "eager", status=2).err
    assert (
        "unknown back end"
        in cli("list", "mlp", "--sort", "latency", "--backend", "x", status=2).err
    )
