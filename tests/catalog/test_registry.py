import contextlib
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlzoo import RlzooError, create_model, limits, list_models
from rlzoo.catalog.registry import load_catalog
from tests.support import ROOT, count, write

MINE = """# Modèles
[models.my-lstm]
extends = "lstm"
summary = "Café [bold]noir[/bold]"
obs = "Dict(image=8x8x3, state=9)"
act = "box:6"
options = { core.size = 128 }

[bench]
batch = [1, 2]
"""


def test_names_and_patterns():
    assert len(list_models()) == 35
    assert list_models("SB3_*") == ["sb3-mlp", "sb3-lstm", "sb3-multi-input"]
    assert list_models("curiosity") == ["icm", "rnd"]
    assert create_model("Actor_Critic").name == "actor-critic"
    with pytest.raises(RlzooError, match="Did you mean vision"):
        create_model("vison")


def test_the_nearest_file_upward_adds_entries(tmp_path, monkeypatch):
    write(tmp_path, "zoo.toml", MINE)
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    lstm = 4 * 128 * (201 + 128 + 2)
    assert count(create_model("my-lstm")) == lstm + 2 * 129 * 128 + 129 * 12 + 129
    assert load_catalog().bench.batch == "1,2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    clean = load_catalog(write(tmp_path, "zoo.toml", MINE)).get("my-lstm")
    path = tmp_path / "mes modèles.toml"
    path.write_bytes(MINE.replace("\n", newline).encode(encoding))
    entry = load_catalog(path).get("my-lstm")
    assert (entry.summary, entry.lineage) == (clean.summary, clean.lineage)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"lstm"', "lstm", 3, "not valid TOML"),
        ('"lstm"', "“lstm”", 3, "straight quotes"),
        ('"lstm"', '"lsmt"', 3, "Did you mean lstm"),
        ('"lstm"', '"my_lstm"', 3, "circle"),
        ("summary", "sumary", 4, "Did you mean summary"),
        ("core.size", "core.sise", 7, "Did you mean core.size"),
        ("128", "true", 7, "integer"),
        ("my-lstm", "GRU", 2, "already defined differently"),
        ('extends = "lstm"', 'factory = "polcy"', 3, "unknown factory"),
        ('extends = "lstm"', "", 2, "either"),
        ("batch =", "batches =", 10, "Did you mean batch"),
        ("[bench]", '[models.My_LSTM]\nextends = "gru"\n[bench]', 9, "same name"),
    ],
)
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, old, new, line, cause):
    path = write(tmp_path, "zoo.toml", MINE.replace(old, new))
    with pytest.raises(RlzooError, match=rf"zoo.toml, line {line}: .*{cause}"):
        load_catalog(path)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("core.size = 128", "head.temperature = 2", 7, "no effect"),
        ("box:6", "bx:6", 6, "cannot read"),
    ],
)
def test_faults_that_only_a_build_shows_have_their_line_too(tmp_path, old, new, line, cause):
    path = write(tmp_path, "zoo.toml", MINE.replace(old, new))
    with pytest.raises(RlzooError, match=rf"zoo.toml, line {line}: .*{cause}"):
        create_model("my-lstm", config=path)


@pytest.mark.parametrize("step", [1, -1])
def test_long_chains_are_refused_in_either_order(tmp_path, step):
    links = [f'[models.m{n + 1}]\nextends = "m{n}"' for n in range(3 * limits.EXTENDS_DEPTH)]
    text = "\n".join(['[models.m0]\nextends = "mlp"', *links][::step])
    with pytest.raises(RlzooError, match="limit"):
        load_catalog(write(tmp_path, "zoo.toml", text))


@settings(max_examples=400)
@given(
    st.integers(0, len(MINE)),
    st.integers(0, 12),
    st.sampled_from([*'[]{}="\n.,1', "", "\0", "options", "[[models]]"]),
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, at, length, inserted):
    path = write(
        tmp_path_factory.getbasetemp(), "damaged.toml", MINE[:at] + inserted + MINE[at + length :]
    )
    with contextlib.suppress(RlzooError):
        assert "mlp" in load_catalog(path)


def test_an_installed_plugin(tmp_path):
    source = tmp_path / "source"
    write(
        source,
        "pyproject.toml",
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "zoo-plugin"\nversion = "1"\n[project.entry-points."rlzoo.models"]\n'
        'plugged = "zoo_plugin.nets:Agent"\ncatalogue = "zoo_plugin"\n',
    )
    write(source, "zoo_plugin/__init__.py", "import sys; print('imported', file=sys.stderr)")
    write(source, "zoo_plugin/nets.py", (ROOT / "examples/plain.py").read_text())
    write(
        source,
        "zoo_plugin/zoo.toml",
        '[models.slim]\nextends = "plugged"\noptions = { hidden = 3 }',
    )
    install = [
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run(*arguments):
        command = [sys.executable, "-m", "rlzoo", *arguments]
        return subprocess.run(
            command, cwd=tmp_path / "site", capture_output=True, text=True, check=True
        )

    listed = run("list")
    assert "plugged" in listed.stdout and "slim" in listed.stdout
    assert "imported" not in listed.stderr
    assert f"parameters   {5 * 3 + 4 * 3} in all" in run("inspect", "slim").stdout
