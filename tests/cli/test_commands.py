import pytest
import torch

import rlzoo
from rlzoo.bench import timing
from tests.support import MODELS_BY_COST, SMALL, write


@pytest.mark.parametrize("name", MODELS_BY_COST)
def test_every_model_in_inspect_forward_and_bench(cli, name, monkeypatch):
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1e6)
    shown = cli("inspect", name).out
    assert max(len(line) for line in shown.splitlines() if not line.startswith("obs")) <= 80
    assert f"{cli('inspect', name, '--json').json['params']['total']:,} in all" in shown
    small = [f"--set={key}={value}" for key, value in SMALL.get(name, {}).items()]
    outputs = cli("forward", name, *small, "--batch", 2, "--seq", 3, "--json").json["outputs"]
    assert outputs and all(
        o["shape"][:2] == [2, 3] and o["min"] <= o["mean"] <= o["max"] for o in outputs.values()
    )
    ran = cli(
        "bench",
        name,
        *small,
        "--device",
        "cpu",
        "--backend",
        "eager",
        "--batch",
        2,
        "--threads",
        1,
        "--seconds",
        0.001,
        "--json",
    )
    assert {result["status"] for result in ran.json["results"]} == {"ok"}
    assert max(map(len, cli("info", name).out.splitlines())) <= 80


def test_json_keys(cli):
    listed = cli("list", "lstm", "--obs", 4, "--json").json
    assert (
        listed["schema"] == 1
        and {"name", "family", "summary", "origin", "params", "macs"} <= listed["models"][0].keys()
    )
    assert "impala-lstm" in {row["name"] for row in listed["unfit"]}
    shown = cli("inspect", "lstm", "--batch", 3, "--time", "--inference-only", "--json").json
    assert {
        "model",
        "obs",
        "act",
        "options",
        "params",
        "macs",
        "state",
        "layers",
        "notes",
        "findings",
    } <= shown.keys()
    assert (
        shown["state"] == {"h": [3, 1, 256], "c": [3, 1, 256]}
        and shown["params"]["total"] == 339_845 - 129
    )
    assert shown["layers"][0]["time_s"] > 0
    ran = cli("forward", "lstm", "--json").json
    assert ran["state"]["h"].keys() == {"shape", "dtype", "min", "mean", "max"}
    assert (
        ran
        == cli("forward", "lstm", "--json").json
        != cli("forward", "lstm", "--seed", 1, "--json").json
    )


def test_list_shows_the_spaces_that_its_figures_are_for(cli):
    table = cli("list", "dqn", "--obs", 7, "--markdown").out
    assert "Default" not in table and "84x84" not in table
    assert f"| dqn | {8 * 64 + 65 * 64 + 65 * 6:,} |" in table and "(7,), float32); 6." in table
    table = cli("list", "sac", "--env", "CartPole-v1", "--markdown").out
    assert "These cannot take the spaces" in table and "| sac |" not in table
    row = cli("list", "dqn", "--env", "CartPole-v1", "--json").json["models"][0]
    assert "(4,)" in row["obs"] and (row["act"], row["default_act"]) == ("Discrete(2)", "6")


@pytest.mark.parametrize(
    "command", ["info", "inspect", "forward", "bench mlp --mode=forward --batch=1 --seconds=0.001"]
)
def test_the_last_of_two_values_wins_with_a_warning(cli, command, monkeypatch):
    monkeypatch.setattr(timing, "matmul_gflops", lambda *_: 1e6)
    settings = ["encoder.hiddens=3", "Encoder.Hiddens=4", "encoder={hiddens=5}"]
    ran = cli(*command.split(), "MLP", "--json", *(f"--set={text}" for text in settings))
    assert ran.err.count("--set encoder.hiddens is given more than once") == 1
    assert "wins: 5, not 3 or 4" in ran.err
    assert ("mlp is named more than once" in ran.err) == command.startswith("bench")
    if command == "inspect":
        assert ran.json["params"]["total"] == 5 * 5 + 6 * 2 + 6


def test_a_flag_given_twice_warns_only_if_its_values_differ(cli):
    ran = cli("forward", "mlp", "--obs", 3, "--sample", "--obs=5", "--deterministic", "--json")
    assert "wins: 5, not 3" in ran.err and "wins: --deterministic, not --sample" in ran.err
    assert "(5,)" in ran.json["obs"]
    twice = ("--obs", 3, "--json", "--set", "encoder.hiddens=3") * 2
    assert cli("inspect", "mlp", *twice).err == ""


def test_keys_of_a_users_factory_are_told_apart_by_case(cli, tmp_path):
    code = "import torch\ndef make(obs, act, n=1, N=1):\n    return torch.nn.Linear(4, 2)"
    model = f"{write(tmp_path, 'net.py', code)}:make"
    assert "more than once" not in cli("inspect", model, "--set=n=2", "--set=N=3").err
    assert "wins: 3, not 2" in cli("inspect", model, "--set=n=2", "--set=n=3").err


def test_list_with_an_environment(cli):
    rows = {
        row["name"]: row for row in cli("list", "--env", "CartPole-v1", "--json").json["models"]
    }
    assert (rows["mlp"]["params"], rows["dqn"]["macs"]) == (67_843, 4 * 64 + 64 * 64 + 64 * 2)
    assert not {"vision", "sac"} & rows.keys()


@pytest.mark.parametrize(
    ("model", "env", "note"),
    [
        ("vision", "ALE/Pong-v5", "derived"),
        ("nature-cnn", "MiniGrid-Empty-5x5-v0", "obs.mission is left out"),
        ("r2d2", "Blackjack-v1", "obs.0 becomes 32 one-hot"),
        ("sac", "Pendulum-v1", None),
    ],
)
def test_acting_in_real_environments(cli, model, env, note):
    ran = cli("forward", model, "--env", env, "--steps", 30, "--seq", 3, "--json").json
    rollout = ran["rollout"]
    assert sum(rollout["lengths"]) + rollout["unfinished_length"] == 30
    assert env in ran["input"]
    assert note in " ".join(ran["notes"]) if note else ran["notes"] == []


def test_forward_says_who_chose_the_back_end_and_prints_no_negative_zero(cli):
    command = ["forward", "dreamerv3-xs(width=8)", "--env", "CartPole-v1", "--steps", 1]
    printed = cli(*command).out
    assert "eager (by default" in printed and "-0" not in printed.split()
    assert "eager (as requested)" in cli(*command, "--backend", "eager").out


def test_the_list_of_commands_cuts_no_sentence_off(cli):
    assert "..." not in cli("--help").out.partition("Commands:")[2]


def test_blackjack_has_45_inputs_and_flags_override_the_environment(cli):
    assert cli("inspect", "mlp", "--env", "Blackjack-v1", "--act", 5, "--json").json["macs"][
        "inference"
    ] == 256 * (45 + 256 + 5)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["inspect", "vison"], "Did you mean vision"),
        (["inspect", "vision", "--obs", "17"], "Models for these spaces: mlp"),
        (["inspect", "mlp", "--obs", "84x"], "cannot read the observation space"),
        (["inspect", "mlp", "--set", "hiddens"], "KEY=VALUE"),
        (["inspect", "mlp", "--module", "a"], "no effect"),
        (["inspect", "mlp", "--config", "absent.toml"], "No such file"),
        (["inspect", "absent.zip"], "No such file"),
        (["list", "zzz"], "no model matches"),
        (["forward", "mlp", "--steps", "5"], "--env"),
        (
            ["forward", "mlp", "--env", "CartPole-v1", "--obs", "9", "--steps", "5"],
            "does not match",
        ),
        (["forward", "mlp", "--device", "gpu"], "Did you mean cuda"),
        (["bench", "mlp", "--batch", "1,x"], "whole numbers"),
        (["bench", "mlp", "--batch", "1,024"], "whole numbers"),
        (["bench", "mlp", "--mode", "act", "--seq", "5"], "no effect"),
        (["inspect", "mlp", "--obs", "1,024"], "without separators"),
        (["inspect", "mlp", "--obs", "Box(84, 84, 4)"], "Write 84x84x4"),
        (["inspect", "mlp", "--set", "hiddens=8"], "Did you mean encoder.hiddens or"),
        (["bench", "mlp", "--save", "absent/a.json"], "does not exist"),
        (["bench", "mlp", "--plot", "a.gif"], ".png"),
        (["export", "mlp", "-o", "a.tflite"], ".onnx"),
    ],
)
def test_wrong_requests(cli, arguments, says):
    ran = cli(*arguments, status=2)
    assert says in ran.err and not ran.out and ran.err.count("\n") <= 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("devices", ["cuda", "cpu,cuda"])
def test_bench_never_falls_back_to_the_cpu(cli, devices):
    reason = "no CUDA device" if torch.backends.cuda.is_built() else "CPU-only"
    assert reason in cli("bench", "lstm", "--device", devices, status=2).err


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("inspect", "vison", "--debug", status=2).err


def test_a_users_text_stays_text_and_nothing_is_cut_off(cli, tmp_path):
    name = "a-very-long-name-" * 6
    config = write(
        tmp_path,
        "zoo.toml",
        f'[models.{name}]\nextends = "mlp"\nsummary = "[bold]x[/red] \\u001b[2J :smile:"',
    )
    shown = cli("list", "--config", config, columns=40).out
    assert name in shown and "[bold]x[/red]" in shown and ":smile:" in shown and "\x1b" not in shown
    assert "1,005,623" in cli("inspect", "vision", columns=30).out


def test_a_tilde_means_home_in_every_path(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = tmp_path / "home"
    home.mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    cli("export", "mlp", "--output=~/a.safetensors")
    rlzoo.save(rlzoo.load("~/a.safetensors"), "~/b.safetensors")
    cli("bench", "mlp", "--mode=forward", "--batch=1", "--seconds=0.01", "--save=~/run.json")
    cli("compare", "~/run.json", "~/run.json")
    assert {path.name for path in home.iterdir()} == {"a.safetensors", "b.safetensors", "run.json"}
    same = cli("export", "~/a.safetensors", "-o", home / "a.safetensors", "--force", status=2)
    assert "never written to" in " ".join(same.err.split())
    cli("export", "mlp", "-o", "~no such user.safetensors")
    assert cli("inspect", "~no such user.safetensors", "--json").json["params"]["total"] == 67_843
    (tmp_path / "~").mkdir()
    cli("export", "mlp", "-o", "./~/a.safetensors")
    assert (tmp_path / "~" / "a.safetensors").exists()
