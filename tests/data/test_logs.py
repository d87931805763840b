"""CSV and JSON logs as people save them give the numbers that were written, or a clear error."""

import json

import numpy as np
import pytest

import rlzoo
from rlzoo import RlzooError, limits
from rlzoo.data.reading import read_observations
from tests.support import lively

OBS = np.random.default_rng(0).normal(size=(12, 4)).round(3)
TIME = (0.02 * np.arange(12) + np.random.default_rng(1).uniform(0, 0.002, 12)).round(4)
NAMES = ["x", "v", "angle", "spin"]
TIMED = np.c_[TIME, OBS]


def table(rows=TIMED, header=("time", *NAMES), separator=",", cell="{}", decimal="."):
    lines = [[str(x).replace(".", decimal) for x in row] for row in rows]
    lines = [header, *lines] if header else lines
    return "".join(separator.join(map(cell.format, line)) + "\n" for line in lines)


def records(step):
    return [step(t, row) for t, row in zip(TIME.tolist(), OBS.tolist(), strict=True)]


@pytest.fixture(scope="module")
def model():
    return lively("mlp", "4", "2", options={"encoder.hiddens": [8]})


@pytest.fixture
def read(model, tmp_path):
    def run(content, columns=None, name="log.csv", model=model):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / (name if text is content else "log.json")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        stream = read_observations(model, path, columns=columns)
        return {name: x.numpy() for name, x in stream.rows().items()}, " ".join(stream.notes)

    return run


SAME = {
    "bare": table(OBS, None),
    "header": table(OBS, NAMES),
    "time": table(),
    "time last, with its unit": table(np.c_[OBS, TIME], (*NAMES, "Time (ms)")),
    "bom": table(OBS, None).encode("utf-8-sig"),
    "excel's unicode text": table(separator="\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": table(header=("t", "x", "v", "ángulo °", "giro")).encode("cp1252"),
    "semicolons": table(separator=";"),
    "decimal commas": table(OBS, None, ";", decimal=","),
    "quoted decimal commas": table(cell='"{}"', decimal=","),
    "spaces": table(OBS, None, "  "),
    "padded": table(separator=", "),
    "blank ends": table().replace("\n", ",\n") + ",,,,,\n\n  \n",
    "title": "sep=;\nRun 7\n\n# robot: go2; firmware: 3\n" + table(separator=";"),
    "savetxt": "# " + table(),
    "savetxt with spaces": "# " + table(OBS[:, ::-1], ("obs3", "obs2", "obs1", "obs0"), " "),
    "first step commented out": "#9,9,9,9\n" + table(OBS, None),
    "pandas json with sorted keys": {
        name: {row: x[int(row)] for row in sorted(map(str, range(12)))}
        for name, x in zip(NAMES, OBS.T.tolist(), strict=True)
    },
    "pandas": table([[n, *row] for n, row in enumerate(OBS)], ("", *"0123")),
    "pandas without index": table(OBS, tuple("0123")),
    "dates": table([[f"2024-03-01 10:00:{n:02}", *row] for n, row in enumerate(OBS)], None),
    "with actions": table(np.c_[TIMED, OBS[:, :2]], ("step", *NAMES, "action", "reward")),
    "obs by number": table(np.c_[OBS[:, ::-1], TIME], ("obs_3", "obs_2", "Obs 1", "obs[0]", "u")),
    "rows": OBS.tolist(),
    "arrays": {"obs": OBS.tolist(), "robot": "go2", "t": TIME.tolist()},
    "columns": dict(zip(["time", *NAMES], TIMED.T.tolist(), strict=True)),
    "pandas json": {n: dict(enumerate(x)) for n, x in zip(NAMES, OBS.T.tolist(), strict=True)},
    "pandas json by row": {n: dict(zip(NAMES, x, strict=True)) for n, x in enumerate(OBS.tolist())},
    "pandas json, split": {"columns": NAMES, "index": list(range(12)), "data": OBS.tolist()},
    "pandas json of an array": {n: dict(enumerate(x)) for n, x in enumerate(OBS.T.tolist())},
    "pandas json, the end of an array": {
        n: dict(enumerate(x, 16)) for n, x in enumerate(OBS.T.tolist())
    },
    "pandas json by time": {
        n: dict(zip(TIME.tolist(), x, strict=True))
        for n, x in zip(NAMES, OBS.T.tolist(), strict=True)
    },
    "rows from 1, with sorted keys": {
        row: dict(zip(NAMES, OBS[int(row) - 1].tolist(), strict=True))
        for row in sorted(map(str, range(1, 13)))
    },
    "steps": records(lambda t, row: {"t": t, "volts": 24.0, "observation": row}),
    "nested": {"steps": records(lambda t, row: {"t": t, "imu": {"q": row[:2]}, "dq": row[2:]})},
}


@pytest.mark.parametrize("name", SAME)
def test_a_log_as_it_was_saved_gives_its_numbers(read, name):
    np.testing.assert_array_equal(read(SAME[name])[0]["obs"], OBS.astype(np.float32))


def test_a_first_step_of_ones_beside_a_missing_action_is_no_row_of_units(read):
    found, _ = read("a,b,c,d,action\n1,1,1,1,None\n0,1,1,1,0\n")
    assert found["obs"].tolist() == [[1, 1, 1, 1], [0, 1, 1, 1]]


def test_json_lines(read):
    text = "\n".join(map(json.dumps, records(lambda t, row: {"obs": row})))
    np.testing.assert_allclose(read(text, name="log.jsonl")[0]["obs"], OBS, 1e-6)
    with pytest.raises(RlzooError, match=r"line 2: .* name it \.jsonl"):
        read(text, name="log.json")


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ("x..spin", [1, 2, 3, 4]),
        (" Spin, x .. angle", [4, 1, 2, 3]),
        ("2..5", [2, 3, 4, 5]),
        ("q,x,x", [6, 5, 1, 1]),
        (["v", 1, "q_1..q_0"], [2, 1, 5, 6]),
    ],
)
def test_columns_are_chosen_by_name_range_and_position(read, columns, wanted):
    rows = np.c_[TIMED, 2 * OBS[:, :2]]
    found, notes = read(table(rows, ("time", *NAMES, "q_1", "q_0")), columns)
    np.testing.assert_allclose(found["obs"], rows[:, wanted], 1e-6)
    assert not notes


def test_what_is_left_out_and_a_clock_that_is_chosen_are_told(read):
    assert "x..spin of" in read(table())[1] and "without time" in read(table())[1]
    assert "includes time, which looks like a clock" in read(table(), "time..angle")[1]
    assert "includes 0, which" in read(table(header=None), "0..3")[1]
    assert not read(table(OBS, NAMES))[1]


@pytest.mark.parametrize(
    ("content", "columns", "says"),
    [
        (table(header=None), None, r"(?s)Column 0 rises steadily.*--columns 1\.\.4"),
        (table(TIMED[:, :4], None), None, "Column 0 rises steadily"),
        (table(np.c_[OBS[:, :3], TIME], (*NAMES[:3], "Zeit")), None, "Column Zeit rises"),
        (TIMED[:, :4].tolist(), None, "Column 0 rises steadily"),
        (
            table(TIMED[:, :4], ("t", *NAMES[:3])),
            None,
            "3 columns besides t, and the model takes 4",
        ),
        (table(OBS, (*NAMES[:3], "reward")), None, "3 columns besides reward"),
        (table(np.c_[OBS, OBS[:, 0]], (*NAMES, "volts")), None, "are x, v, angle, spin, volts"),
        (table(OBS, ("q1", "q10", "q2", "q3")), None, "not in the order of their numbers"),
        (table(OBS, ("obs_0", "obs_1", "obs_2", "u")), None, "has 3 columns"),
        (table(), "x..angel", "no column 'angel'. Did you mean angle"),
        (table(), "spin..x", "runs backwards"),
        (table(), "x,v", "names 2 columns"),
        (table(header=None), "2..5", "called 0 to 4"),
        (SAME["pandas"], "1..4", "no column '4'"),
        (table(header=("t", "x", "x", "a", "b")), "x,x,a,b", "several columns called x"),
        (table() + "0.3,1.0,2", None, "line 14 has 3 cells, but line 1 has 5"),
        (table(decimal=","), None, "decimal commas need semicolons"),
        (table() + "0.3,1,,2,3\n", None, "line 14: column v is empty"),
        (table() + "0.3,1,n/a,2,3\n", None, "line 14: column v holds 'n/a'"),
        ("n/a,4,2,3\n" + table(OBS, None), None, "line 1: column 0 holds 'n/a'"),
        (table(header=("t", *"1234")), "1..4", "line 1 counts from 1"),
        (table(OBS, tuple("1234")), None, "line 1 counts from 1"),
        (table() + "#0.3,9,9,9,9\n0.4,1,1,1,1\n", None, "line 14 starts with #"),
        (table() + "mean,0,0,0,0\nstd,1,1,1,1\n", None, "sums up the others"),
        (
            {**dict(zip(NAMES, OBS.T.tolist(), strict=True)), "v": OBS[1:, 1].tolist()},
            "0..3",
            "row 11: column v is empty",
        ),
        (table() + "Total,1,2,3,4\n", None, "sums up the others"),
        ("1,234;5;6;7\n8;9;10;11\n", None, "line 1: column 0 holds '1,234', whose mark"),
        ("1.234;5,5;6;7\n", None, "holds '1.234', whose mark"),
        ('t,obs\n0,"[1, 2, 3, 4]"\n', None, "Give each cell one plain number"),
        (table() + "0.3,1_0,2,3,4\n", None, "line 14: column x holds '1_0'"),
        (table([["s", *"1111"], *TIMED]), None, "line 2 seems to hold units"),
        (table([["s", "m", "m/s", "rad", "rad/s"], *TIMED]), None, "line 2: column x holds 'm'"),
        ({n: dict(enumerate(x)) for n, x in enumerate(OBS[:4].tolist())}, None, "either may be"),
        ({n: dict(enumerate(x)) for n, x in enumerate(OBS.tolist())}, "0..3", "either may be"),
        ({"columns": NAMES, "data": [[1, 2, 3, 4], [1, 2]]}, None, "row 1 of the data"),
        ({"columns": list("xxyz"), "data": OBS.tolist()}, None, "two columns of one name"),
        ("a,b,c,d\n", None, "no rows"),
        ("\n", None, "no rows"),
        ([[1, 2, 3, 4], [1, 2]], None, "row 1"),
        ([[1, 2, 3, 4], [1, 2, None, 4]], None, "row 1: column 2 is empty"),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value)[:20],
)
def test_what_is_unclear_is_refused_with_its_cause(read, content, columns, says):
    with pytest.raises(RlzooError, match=says):
        read(content, columns)


@pytest.mark.parametrize("limit", ["LOG_BYTES", "LOG_LINES", "LOG_COLUMNS"])
def test_limits(read, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 4)
    with pytest.raises(RlzooError, match="the limit is 4"):
        read(table())


def test_a_single_column(read):
    model = rlzoo.create_model("mlp", "discrete:9", "2", options={"encoder.hiddens": [8]})
    assert read("0\n4\n8\n7\n", model=model)[0]["obs"].tolist() == [0, 4, 8, 7]


def test_the_keys_of_a_dict_and_the_other_inputs(read):
    options = {"encoder.hiddens": [8], "core.size": 8, "core.prev_action": True}
    model = rlzoo.create_model("mlp-lstm", "Dict(goal=1, arm=3)", "box:1", options=options)
    episode = np.arange(12) // 5
    header = ("goal", "arm.0", "arm.1", "arm.2", "action", "episode")
    found, _ = read(table(np.c_[OBS, TIME, episode], header), model=model)
    np.testing.assert_allclose(np.c_[found["obs.goal"], found["obs.arm"]], OBS, 1e-6)
    np.testing.assert_allclose(found["prev_action"][1:, 0], TIME[:-1], 1e-6)
    assert found["reset"].nonzero()[0].tolist() == [0, 5, 10]
    flagged = table([[*row, n == 3] for n, row in enumerate(OBS)], (*header[:4], "terminated"))
    assert read(flagged, model=model)[0]["reset"].nonzero()[0].tolist() == [0, 4]
    with pytest.raises(RlzooError, match="3 for arm, 1 for goal"):
        read(table(), model=model)
    assert "arm from x..angle, goal from spin" in read(table(), "x..spin", model=model)[1]


def test_every_command_and_function_takes_columns(model, cli, tmp_path):
    log, saved = tmp_path / "log.csv", tmp_path / "m.safetensors"
    log.write_text(table(header=None))
    np.save(tmp_path / "log.npy", TIMED)
    rlzoo.save(model, saved)
    wanted = cli("forward", saved, "--data", json.dumps(OBS.tolist()), "--json").json["values"]
    for data in (log, tmp_path / "log.npy"):
        flags = ("--data", data, "--columns", "1,2", "--columns", "3..4", "--json")
        assert cli("forward", saved, *flags).json["values"] == wanted
    for command in (["diagnose"], ["diff", saved], ["export", "-o", tmp_path / "x.safetensors"]):
        assert (
            "no column 'z'" in cli(*command, saved, "--data", log, "--columns", "z", status=2).err
        )
        assert "without --data" in cli(*command, saved, "--columns", "1..4", status=2).err
    assert rlzoo.diagnose(model, log, columns="1..4") == rlzoo.diagnose(model, OBS)
    assert rlzoo.diff(model, model, TIMED, columns=[1, 2, 3, 4]).failure(0) is None
    actor = rlzoo.Actor(model, backend="eager", dtype="bfloat16", data=log, columns="1..4")
    assert actor.drift.observations == 12
    with pytest.raises(RlzooError, match="no column 'z'"):
        rlzoo.export(model, tmp_path / "x.safetensors", data=log, columns="z")
