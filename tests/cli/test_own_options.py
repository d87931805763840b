"""MODEL with options of its own."""

import pytest

import rlzoo
from rlzoo.cli.own_options import split_model
from tests.support import ROOT, lively

AGENT = f"{ROOT}/examples/plain.py:Agent"


@pytest.mark.parametrize(
    ("text", "name", "items"),
    [
        ("mlp", "mlp", []),
        ("mlp()", "mlp", []),
        ("mlp ( shared = false, ) ", "mlp", ["shared = false"]),
        ("mlp(a=[64,64],b=1)", "mlp", ["a=[64,64]", "b=1"]),
        ("mlp(a=64,64, b.c=x,y)", "mlp", ["a=64,64", "b.c=x,y"]),
        (
            "mlp(a=normal(mean=0, std=1), b={c=1, d=2})",
            "mlp",
            ["a=normal(mean=0, std=1)", "b={c=1, d=2}"],
        ),
        ('net.py:Net(a="x, b=(", c=2)', "net.py:Net", ['a="x, b=("', "c=2"]),
        ("Bo's run (1)/a(x=1).zip(--module=it's)", "Bo's run (1)/a(x=1).zip", ["--module=it's"]),
        ("run(1)/net.py:Net", "run(1)/net.py:Net", []),
        ("model(1).zip", "model(1).zip", []),
    ],
)
def test_options_are_told_from_the_name(text, name, items):
    assert split_model(text) == (name, items)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mlp(shared=false", "close every bracket"),
        ("mlp(encoder.hiddens=[64)", "close every bracket"),
        ("mlp(64)", "KEY=VALUE"),
        ("mlp(share=false)", "Did you mean shared?"),
        ("mpl(shared=false)", "unknown model 'mpl'"),
        ("mlp(--weight=a.pt)", "Did you mean --weights?"),
        ("mlp(--weights)", "needs a value"),
    ],
)
def test_a_slip_is_named(cli, text, message):
    assert message in cli("inspect", text, status=2).err


def test_they_win_over_set_without_a_warning(cli):
    ran = cli("inspect", "mlp(encoder.hiddens=8)", "--set", "encoder.hiddens=9", "--json")
    assert (ran.json["model"], ran.err) == ("mlp(encoder.hiddens=8)", "")
    assert ran.json["params"]["total"] == 5 * 8 + 9 * 3


def test_every_command_takes_them(cli, tmp_path):
    assert cli("inspect", f"{AGENT}(hidden=8)", "--json").json["params"]["total"] == 5 * 8 + 9 * 3
    options = cli("info", "mlp(shared=false)", "--json").json["options"]
    assert next(o["value"] for o in options if o["key"] == "shared") is False
    small, file = "mlp(encoder.hiddens=8)", tmp_path / "a.safetensors"
    for command in (["forward"], ["check"], ["export", "-o", file]):
        assert cli(*command, small, "--json").json["model"] == small
    assert "never written" in cli("export", f"{file}(head.temperature=2)", "-o", file, status=2).err
    assert "never written" in cli("export", f"mlp(--weights {file})", "-o", file, status=2).err


def test_bench_times_variants_of_one_model(cli):
    names = ["mlp", "mlp(encoder.hiddens=[8])", "sb3-m?p(encoder.hiddens=[8])"]
    quick = ["--mode", "forward", "--batch", 1, "--seconds", 0.001, "--json"]
    models = cli("bench", *names, *quick).json["models"]
    assert {name: facts["params"] for name, facts in models.items()} == {
        "mlp": 5 * 256 + 257 * 256 + 257 * 3,
        "mlp(encoder.hiddens=[8])": 5 * 8 + 9 * 3,
        "sb3-mlp(encoder.hiddens=[8])": 2 * 5 * 8 + 9 * 3,
    }


@pytest.mark.parametrize("name", ["run (1).safetensors", "run(lr=0.1)", "a[0](b"])
def test_a_file_with_brackets_opens_with_or_without_options(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rlzoo.save(lively("temperature"), "a.safetensors")
    (tmp_path / "a.safetensors").rename(name)
    for typed, temperature in ((name, 1), (f"{name}(head.temperature=2)", 2)):
        assert cli("inspect", typed, "--json").json["options"]["head.temperature"] == temperature
