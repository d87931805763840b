import subprocess
import sys
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlzoo import RlzooError, create_model, limits, list_models
from rlzoo.catalog.registry import load_catalog
from rlzoo.files import read_text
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
    assert list_models() == list(tomllib.loads((ROOT / "zoo.toml").read_text("utf-8"))["models"])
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


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    clean = load_catalog(write(tmp_path, "zoo.toml", MINE)).get("my-lstm")
    path = tmp_path / "mes modèles.toml"
    path.write_bytes(MINE.replace("\n", newline).encode(encoding))
    entry = load_catalog(path).get("my-lstm")
    assert (entry.summary, entry.lineage) == (clean.summary, clean.lineage)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("words", ["镑肺撤喇", "°", "½±² → λ", "😀", "Ã©"])
def test_any_script_is_read_as_it_was_written(tmp_path, encoding, words):
    for text in (f"# {words}\n", MINE.replace("Café", words), f'{{"a": "{words}"}}'):
        (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
        assert read_text(path, 1000) == text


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


DECOYS = '''[models.first]
extends = "lstm"
summary = """
[models.mine]
core.size = 1
"""
options.core.size = 8

[models.mine]
extends = "lstm"
obs = "8x8x3"
summary = "core.size = 2"  # core.size = 3
with_image.core.size = 4
without_image = { "Core.Size" = 5 }

[models.mine.options]
encoder.hiddens = [
    16,
]
core.size = 6
'''


@pytest.mark.parametrize(
    ("old", "new", "place", "line"),
    [
        ("size = 4", "size = -4", "with_image.core.size", 13),
        ('" = 5', '" = -5', "without_image.Core.Size", 14),
        ("core.size = 6", "core.layers = -6", "options.core.layers", 20),
        ("16,", "16, -1,", "options.encoder.hiddens", 17),
        ("with_image.core.size", "with_image.head.log_std_min", "with_image.head.log_std_min", 13),
        ('"8x8x3"', "8.5", "obs", 11),
    ],
)
def test_a_fault_has_its_own_table_and_line_among_lookalikes(tmp_path, old, new, place, line):
    path = write(tmp_path, "zoo.toml", DECOYS.replace(old, new).replace("min = 4", "min = -4"))
    with pytest.raises(RlzooError) as caught:
        create_model("mine", config=path)
    assert str(caught.value).startswith(f"models.mine.{place} in {path}, line {line}: ")


@pytest.mark.parametrize("step", [1, -1])
def test_long_chains_are_refused_in_either_order(tmp_path, step):
    links = [f'[models.m{n + 1}]\nextends = "m{n}"' for n in range(3 * limits.EXTENDS_DEPTH)]
    text = "\n".join(['[models.m0]\nextends = "mlp"', *links][::step])
    with pytest.raises(RlzooError, match="limit"):
        load_catalog(write(tmp_path, "zoo.toml", text))


@settings(max_examples=200)
@given(
    st.integers(0, len(MINE)),
    st.integers(0, 12),
    st.sampled_from([*'[]{}="\n.,1', "", "\0", "options", "[[models]]"]),
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, at, length, inserted):
    path = write(
        tmp_path_factory.getbasetemp(), "damaged.toml", MINE[:at] + inserted + MINE[at + length :]
    )
    try:
        catalog = load_catalog(path)
    except RlzooError as error:
        assert str(path) in str(error)
    else:
        added = {entry.name for entry in catalog if entry.origin == str(path)}
        assert added == set(tomllib.loads(path.read_text("utf-8")).get("models", ()))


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


def test_a_quoted_name_with_a_dot_is_not_blamed_for_another_key(tmp_path):
    text = '[models."a.options"]\nextends = "mlp"\n[models.a]\nextends = "mlp"\noptions = 3\n'
    with pytest.raises(RlzooError, match="line 5"):
        load_catalog(write(tmp_path, "zoo.toml", text))


def test_a_copy_of_an_entry_may_describe_it_in_other_words(tmp_path):
    """As a copy of an earlier release's zoo.toml does."""
    text = (ROOT / "zoo.toml").read_text("utf-8")
    (tmp_path / "zoo.toml").write_text(text.replace('matches = "', 'matches = "once: '), "utf-8")
    assert list_models(config=tmp_path / "zoo.toml") == list_models(config=ROOT / "zoo.toml")
