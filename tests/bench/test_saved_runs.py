"""Saved runs: writing, reading and comparing them."""

import csv
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlzoo import RlzooError
from rlzoo.bench import storage
from rlzoo.bench.results import Run
from tests.bench.rows import result
from tests.support import ROOT, write


def saved(folder, name, *results):
    storage.save_run(Run(results=list(results)), folder / name)
    return folder / name


@pytest.mark.parametrize(
    ("new", "verdict", "status"),
    [
        (result(1.5), "slower", 1),
        (result(1.08), "slower", 0),
        (result(1.5, iqr=0.6), "same", 0),
        (result(0.5), "faster", 0),
        (result(1.5, threads=64), "slower", 1),
        (result(None, None, "out of memory"), "broken", 1),
    ],
)
def test_compare(cli, tmp_path, new, verdict, status):
    files = saved(tmp_path, "old.json", result()), saved(tmp_path, "new.json", new)
    assert (
        cli("compare", *files, "--fail-slower", 10, "--json", status=status).json["results"][0][
            "verdict"
        ]
        == verdict
    )


def test_an_interrupted_row_is_neither_broken_nor_mended(cli, tmp_path):
    cut = result(None, None, "interrupted before it was measured")
    files = (
        saved(tmp_path, "a.json", cut, result(batch=2)),
        saved(tmp_path, "b.json", result(), result(batch=2)),
    )
    for order in (files, files[::-1]):
        assert cli("compare", *order, "--json").json["results"][0]["verdict"] == "unmeasured"


def test_runs_with_nothing_in_common_do_not_pass(cli, tmp_path):
    files = saved(tmp_path, "old.json", result()), saved(tmp_path, "new.json", result(batch=2))
    assert "1 only in the old run" in cli("compare", *files, status=1).out


def test_text_stays_text_in_csv_and_markdown(tmp_path):
    row = result(model="=1+1|*x*,\n<b>")
    assert next(csv.DictReader(saved(tmp_path, "a.csv", row).open()))["model"] == "'=1+1|*x*,\n<b>"
    assert r"| =1+1\|\*x\*, \<b\> |" in saved(tmp_path, "a.md", row).read_text()


SCHEMA_1 = ROOT / "tests/released/files/bench-1.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_run_opens_whole_however_it_was_stored(tmp_path, encoding):
    path = tmp_path / "résultats 1.json"
    path.write_bytes(SCHEMA_1.read_text().replace("\n", "\r\n").encode(encoding))
    stored, read = json.loads(SCHEMA_1.read_text()), storage.read_run(path).document()
    assert all(
        row.items() <= again.items()
        for row, again in zip(stored.pop("results"), read["results"], strict=True)
    )
    assert stored.items() <= read.items()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"batch": 1', '"batch": "one"', "batch"),
        ('"batch": 1', '"batch" 1', "not valid JSON"),
        ('"batch": 1', '"batch": 1, "batch": 2', "two values"),
        ('"schema": 1', '"schema": 2', "schema 2"),
        ('"schema": 1', '"schema": "1"', "in quotes. It must be the number 1"),
    ],
)
def test_a_broken_run_is_named_with_its_cause(tmp_path, old, new, cause):
    text = SCHEMA_1.read_text()
    with pytest.raises(RlzooError, match=f"a.json.*{cause}"):
        storage.read_run(write(tmp_path, "a.json", text.replace(old, new, 1)))


def test_a_fault_in_a_late_row_is_named_by_its_path(tmp_path):
    rows = [result(batch=size).model_dump() for size in (1, 2, 3)]
    del rows[0]["calls"]
    rows[1] |= {"extra": {"calls": 1, "status": 2}}
    rows[2] |= {"calls": "many"}
    text = json.dumps({"schema": 1, "models": {"results": {"calls": 1}}, "results": rows}, indent=1)
    with pytest.raises(RlzooError, match=r"a\.json: results\.2\.calls"):
        storage.read_run(write(tmp_path, "a.json", text))


@pytest.mark.parametrize("char", "\x1b\n\r\x07\x85\x9b\u202e\u2066\u2028\ud800", ids=ascii)
def test_compare_prints_no_control_character_from_a_file(cli, tmp_path, char):
    name = f"a{char}FORGED"
    row = result().model_dump() | dict.fromkeys(("model", "device", "backend", "dtype"), name)
    sound = {"schema": 1, "results": [result().model_dump()]}
    other = write(tmp_path, "other.json", json.dumps(sound))
    for change, status in [
        ({"environment": {"cpu": name}}, 0),
        ({"results": [*sound["results"], row]}, 0),
        ({"schema": name}, 2),
        ({"models": {name: 1}}, 2),
    ]:
        path = write(tmp_path, "a.json", json.dumps(sound | change))
        for old, flags in itertools.product((path, other), ([], ["--json"], ["--debug"])):
            ran = cli("compare", old, path, *flags, status=status, columns=500)
            assert (ran.out + ran.err).replace("\n", "").isprintable()
            assert "\nFORGED" not in ran.out + ran.err


@settings(max_examples=300)
@given(
    st.integers(0, 3000),
    st.integers(0, 9),
    st.sampled_from(["", "null", "[]", "{", "-", '"', "1e999", "NaN"]),
)
def test_a_damaged_run_is_read_or_refused(tmp_path_factory, at, length, inserted):
    text = SCHEMA_1.read_text()
    text = text[:at] + inserted + text[at + length :]
    path = write(tmp_path_factory.getbasetemp(), "run.json", text)
    try:
        run = storage.read_run(path)
    except RlzooError as error:
        assert str(error).startswith(str(path))
    else:
        assert [r.status for r in run.results] == [r["status"] for r in json.loads(text)["results"]]
