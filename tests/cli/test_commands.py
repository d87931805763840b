import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rlzoo
from tests.support import MODELS, write


def process(*arguments, prelude="", **kwargs):
    script = f"{prelude}\nfrom rlzoo.cli.entry import main\nmain()"
    kwargs = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | kwargs
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        text=True,
        check=False,
        timeout=120,
        **kwargs,
    )


@pytest.mark.parametrize("arguments", [["list"], ["info", "dqn"], ["--version"], ["--help"]])
def test_light_commands_import_no_torch(arguments):
    ran = process(*arguments, prelude="import sys; sys.modules['torch'] = None")
    assert ran.returncode == 0 and ran.stdout, ran.stderr


def test_inspect_imports_no_compiler():
    ran = process(
        "inspect",
        "vision",
        prelude="import atexit, sys;atexit.register(lambda: print('torch._dynamo' in sys.modules))",
    )
    assert ran.stdout.endswith("False\n") and "1,005,623" in ran.stdout


def test_completion_of_model_names():
    ran = process(
        env=os.environ
        | {"_RLZOO_COMPLETE": "complete_bash", "COMP_WORDS": "rlzoo inspect imp", "COMP_CWORD": "2"}
    )
    assert ran.stdout.split() == ["impala", "impoola", "impala-lstm"]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_in_inspect_forward_and_bench(cli, name):
    shown = cli("inspect", name).out
    assert max(len(line) for line in shown.splitlines() if not line.startswith("obs")) <= 80
    assert f"{cli('inspect', name, '--json').json['params']['total']:,} in all" in shown
    outputs = cli("forward", name, "--batch", 2, "--seq", 3, "--json").json["outputs"]
    assert all(
        o["shape"][:2] == [2, 3] and o["min"] <= o["mean"] <= o["max"] for o in outputs.values()
    )
    ran = cli(
        "bench",
        name,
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
        ("sac", "Pendulum-v1", ""),
    ],
)
def test_acting_in_real_environments(cli, model, env, note):
    ran = cli("forward", model, "--env", env, "--steps", 30, "--seq", 3, "--json").json
    rollout = ran["rollout"]
    assert sum(rollout["lengths"]) + rollout["unfinished_length"] == 30
    assert note in " ".join(ran["notes"]) and env in ran["input"]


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
        (["export", "mlp", "-o", "a.pt"], ".onnx"),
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


def test_no_color():
    colour = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[36m" in process("list", env=colour).stdout
    assert "\x1b[36m" not in process("list", env=colour | {"NO_COLOR": "1"}).stdout


@pytest.mark.parametrize("form", [[], ["--json"], ["--help"]])
def test_a_closed_pipe_is_silent(form):
    reader, writer = os.pipe()
    os.close(reader)
    ran = process("list", *form, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, "")


linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's resource limits")


@linux
@pytest.mark.parametrize("file", ["a.onnx", "a.pt2", "a.safetensors"])
def test_a_full_disk_leaves_nothing(tmp_path, file):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    ran = process("export", "mlp", "-o", tmp_path / file, prelude=prelude)
    assert (ran.returncode, ran.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])


@linux
@pytest.mark.parametrize(
    "arguments",
    [
        ["forward", "mlp", "--set", "encoder.hiddens=45000,45000"],
        ["forward", "vision", "--batch", "20000"],
    ],
)
def test_refusals_under_an_address_space_cap(arguments):
    ran = process(
        *arguments,
        prelude="import resource; resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)",
    )
    assert ran.returncode == 2 and "needs about" in ran.stderr


@linux
@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["--help"], ["--version"]])
def test_a_full_stdout(arguments):
    with Path("/dev/full").open("w") as full:
        ran = process(*arguments, stdout=full)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1) and "No space left" in ran.stderr


@linux
@pytest.mark.parametrize("where", ["rlzoo.cli.app.app", "rlzoo.catalog.registry.load_catalog"])
def test_ctrl_c_that_a_library_turns_into_its_own_error(where):
    prelude = f"""import signal, {where.rpartition(".")[0]}
def library(*_, **__):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise RuntimeError("something else") from None
{where} = library"""
    ran = process("list", prelude=prelude)
    assert ran.returncode == 130 and ran.stderr in ("", "interrupted\n")


@pytest.mark.parametrize(
    ("command", "calls"), [("inspect", 0), ("check", 4), ("bench --mode forward --seconds 1", 30)]
)
def test_ctrl_c_wrapped_in_a_models_error_is_not_its_failure(cli, tmp_path, command, calls):
    (tmp_path / "net.py").write_text(f"""import itertools, torch
calls = itertools.count()
class Net(torch.nn.Linear):
    def __init__(self, obs, act):
        super().__init__(4, 2)
    def forward(self, x):
        if next(calls) == {calls}:
            raise RuntimeError("wrapped") from KeyboardInterrupt()
        return super().forward(x)
""")
    ran = cli(*command.split(), f"{tmp_path / 'net.py'}:Net", status=130)
    assert "RuntimeError" not in ran.out + ran.err


@linux
@pytest.mark.parametrize("module", ["typer", "numpy.linalg", "torchinfo"])
def test_ctrl_c_during_an_import(module):
    prelude = f"""import os, sys
sent = []
def hook(event, arguments):
    if event == "import" and arguments[0] == "{module}" and not sent:
        sent.append(os.kill(os.getpid(), {int(signal.SIGINT)}))
sys.addaudithook(hook)"""
    ran = process("inspect", "mlp", prelude=prelude)
    assert ran.returncode == 130 and ran.stderr in ("", "interrupted\n")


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
