"""fit of several models, and --save, which loses nothing that a zoo.toml holds."""

import shutil
import tomllib

import pytest

import rlzoo
from rlzoo.errors import RlzooError
from rlzoo.files import appending
from tests.support import count, write

OWN = """# Café robots
[bench]
batch = [1, 2]  # small

[models.MLP_fit]
extends = "mlp"
options = { encoder.hiddens = [3] }"""
NET = """
from torch import nn

def net(obs_dim, act_dim, hidden=8, note="a"):
    return nn.Sequential(nn.Linear(obs_dim, hidden), nn.Tanh(), nn.Linear(hidden, act_dim))

def encoder(obs_space, act_space, units=8):
    return nn.Sequential(nn.Linear(obs_space.shape[0], units), nn.Tanh())
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_saved_entries_build_what_was_found_and_are_not_repeated(cli, tmp_path):
    file = write(tmp_path, "zoo.toml", OWN)
    given = ("fit", "mlp", "lstm", "mlp(shared=false)", "--obs", 5, "--params", "3k")
    found = cli(*given, "--save", file, "--json").json["models"]
    names = ["mlp-fit-2", "lstm-fit", "mlp-fit-3"]
    saved = file.read_text("utf-8")
    assert saved.startswith(OWN) and list(tomllib.loads(saved)["models"]) == ["MLP_fit", *names]
    for name, fit in zip(names, found, strict=True):
        model = rlzoo.create_model(name)
        assert 2850 <= count(model) == fit["params"] <= 3000 and fit["toml"] in saved
        assert (
            model.options == rlzoo.create_model(fit["model"], "5", options=fit["options"]).options
        )
    again = cli(*given, "--save", file)
    assert file.read_text("utf-8") == saved and again.err.count("is already in") == 3
    assert f"{found[1]['params']:,}" in again.out and max(map(len, again.out.splitlines())) <= 80


def test_only_options_that_differ_are_kept(tmp_path):
    options = {"core.kind": "none", "encoder.activation": "elu"}
    assert rlzoo.fit("mlp", params=67_843, options=options).options == {"encoder.activation": "elu"}
    own = f"{write(tmp_path, 'own.py', NET)}:net"
    assert rlzoo.fit(own, params=5 * 8 + 9 * 2).flags == []


def test_one_that_cannot_fit_leaves_the_others(cli):
    ran = cli("fit", "gtrxl", "mlp", "--params", 20, "--save", "a.toml", "--json", status=2)
    assert "smallest has" in ran.json["errors"]["gtrxl"] and "error: gtrxl: " in ran.err
    assert count(rlzoo.create_model("mlp-fit", config="a.toml")) == ran.json["models"][0]["params"]


def test_own_code_moves_with_the_file(cli, tmp_path):
    (tmp_path / "old").mkdir()
    write(tmp_path / "old", "own.py", NET)
    models = ("old/own.py:net", "mlp(encoder.kind=old/own.py:encoder)")
    found = cli("fit", *models, "--params", 500, "--save", "old/z.toml", "--json").json["models"]
    shutil.move("old", "new")
    built = [rlzoo.create_model(name, config="new/z.toml") for name in ("net-fit", "mlp-fit")]
    assert list(map(count, built)) == [fit["params"] for fit in found]


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        ("mlp", "[models.a]\nextends = ", "not valid TOML"),
        ("mlp", 'models = { a = { extends = "mlp" } }', "models = {...}"),
        ("mlp-fit", "# empty", "is defined in"),
        ("own.py:net(note=None)", "# empty", "TOML cannot hold note"),
    ],
)
def test_a_file_that_would_break_is_left_alone(cli, tmp_path, model, text, message):
    write(tmp_path, "zoo.toml", OWN), write(tmp_path, "own.py", NET)
    file = write(tmp_path, "other.toml", text)
    assert message in cli("fit", model, "--params", 500, "--save", file, status=2).err
    assert file.read_text("utf-8") == text


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), ("cp1252", ""), ("utf-16-le", "")]
    + [(name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-be")],
)
def test_encoding_and_line_ends_are_kept(tmp_path, encoding, mark, end):
    file, added = tmp_path / "a.toml", 'summary = "é"\n'
    file.write_bytes((mark + OWN).replace("\n", end).encode(encoding))
    with appending(file, added, 10_000) as whole:
        assert whole == f"{OWN}\n\n{added}"
    assert file.read_bytes() == (mark + whole).replace("\n", end).encode(encoding)


def test_an_edit_in_the_meantime_is_not_lost(tmp_path):
    file = write(tmp_path, "a.toml", OWN)
    with pytest.raises(RlzooError, match="changed meanwhile"), appending(file, "x\n", 10_000):
        file.write_text("# edited")
    assert file.read_text() == "# edited"
