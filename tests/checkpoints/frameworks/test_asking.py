"""What a file does not say: configs beside it, the error that asks, and the commands."""

import shlex

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.checkpoints.frameworks.configs import read_config
from rlzoo.errors import RlzooError
from tests.checkpoints.frameworks.holding import counted, hold, steps
from tests.support import count, write

YAML = """\
seed: 1
obs_groups: !!python/object/apply:collections.OrderedDict [[[policy, [policy]]]]
limits: &limits !!python/tuple [0.1, 0.5]
policy:
  class_name: ActorCritic
  actor_hidden_dims: !!python/tuple [8]
  again: *limits
  activation: tanh  # größer
"""


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


@pytest.fixture
def run(tmp_path):
    """An rsl_rl file with a privileged critic, and its networks."""
    nets = nn.ModuleDict({"actor": mlp(3, 1), "critic": mlp(6, 1)})
    weights = nets.state_dict() | {"std": torch.ones(1)}
    torch.save({"model_state_dict": weights, "iter": 0, "infos": None}, tmp_path / "model.pt")
    (tmp_path / "params").mkdir()
    return tmp_path / "model.pt", nets


@pytest.fixture
def games(tmp_path):
    """An rl_games file, of which two things are unknown."""
    net = nn.ModuleDict(
        {"actor_mlp": mlp(3, 1)[:2], "mu": nn.Linear(8, 1), "value": nn.Linear(8, 1)}
    )
    weights = net.state_dict() | {"sigma": torch.zeros(1)}
    torch.save({"model": {f"a2c_network.{n}": x for n, x in weights.items()}}, tmp_path / "a.pth")
    return tmp_path / "a.pth", net


def test_inspect_needs_no_answers_and_shows_no_guess(cli, games):
    path, net = games
    shown = cli("inspect", path, "--json").json
    assert shown["params"]["total"] == count(net) + 1
    assert shown["macs"] == {"total": 3 * 8 + 8 + 8, "inference": 3 * 8 + 8}
    assert (shown["act"], shown["options"], shown["findings"]) == (None, {}, [])
    assert [question["key"] for question in shown["questions"]] == ["act", "encoder.activation"]
    assert not any("elu" in layer["type"].lower() for layer in shown["layers"])
    options = {o["key"]: o["value"] for o in cli("info", path, "--json").json["options"]}
    assert options["encoder.activation"] == "not in the file"


@pytest.mark.parametrize("command", ["forward", "check", "bench", "export"])
def test_the_other_commands_ask_for_everything_at_once(cli, games, tmp_path, command):
    output = ["-o", tmp_path / "a.safetensors"] * (command == "export")
    lines = cli(command, games[0], *output, status=2).err.splitlines()
    flags = [
        word for line in lines if line[:2] == "  " for word in shlex.split(line.split(": ")[1])
    ]
    assert flags == ["--act", "Box(-1,1,(1,))", "--set", "encoder.activation=elu"]
    if command != "bench":
        cli(command, games[0], *output, *flags)


def test_an_environment_gives_the_spaces(cli, games, run):
    tanh = ["--set", "encoder.activation=tanh"]
    for path, _ in (games, run):
        shown = cli("forward", path, "--env", "Pendulum-v1", "--steps", 2, *tanh, "--json").json
        assert shown["act"].startswith("Box(-2.0, 2.0")
        assert "fit an action" in cli("forward", path, "--env", "CartPole-v1", status=2).err
        assert "fit an observation" in cli("forward", path, "--obs", 4, status=2).err


def test_the_actor_takes_its_own_leaf_also_after_saving(run, tmp_path):
    path, nets = run
    model = rlzoo.load(path, options={"encoder.activation": "tanh"})
    assert np.isinf(model.act_space.high).all()
    rlzoo.save(model, tmp_path / "a.safetensors")
    for each in (model, rlzoo.load(tmp_path / "a.safetensors")):
        hold(each, steps(3), nets["actor"])
    bounded = rlzoo.load(path, 3, "Box(-0.1,0.1,(1,))", options={"encoder.activation": "tanh"})
    hold(bounded, steps(3), lambda obs: nets["actor"](obs).clamp(-0.1, 0.1))


def test_named_groups_are_joined_in_order(run):
    path, nets = run
    options = {"encoder.activation": "tanh", "actor_reads": ["z", "a"]}
    model = rlzoo.load(path, "Dict(a=1, z=2, critic=6)", options=options)
    obs = torch.randn(1, 3)
    action = rlzoo.Actor(model, backend="eager", deterministic=True)
    got = action({"z": obs[:, :2].numpy(), "a": obs[:, 2:].numpy()})
    np.testing.assert_allclose(got, nets["actor"](obs).detach(), atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_answers_however_it_was_saved(run, encoding):
    path, nets = run
    (path.parent / "params/agent.yaml").write_text(YAML, encoding, newline="\r\n")
    hold(rlzoo.load(path), steps(3), nets["actor"])


def test_the_user_overrides_a_config(run):
    path, nets = run
    write(path.parent, "params/agent.yaml", YAML.replace("tanh", "elu"))
    hold(rlzoo.load(path, options={"encoder.activation": "tanh"}), steps(3), nets["actor"])


def test_tags_are_only_data(tmp_path):
    text = f"a: !!python/object/apply:os.mkdir [{tmp_path}/made]\nb: !!python/name:torch.nn.ELU ''"
    found = read_config(write(tmp_path, "a.yaml", text))
    assert found == {"a": [f"{tmp_path}/made"], "b": "torch.nn.ELU"}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (YAML.replace("[8]", "[16]"), "does not describe this network"),
        (YAML + "\ta: 1", "damaged .line 9"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 100, "nesting"),
        ("a: 1" + ":1" * 5000, "number of values"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "number of values",
        ),
    ],
    ids=range(6),
)
def test_a_config_that_is_not_used_is_named_with_the_reason(cli, run, text, reason):
    path, nets = run
    write(path.parent, "params/agent.yaml", text)
    assert counted(cli, path) == count(nets) + 1
    with pytest.raises(RlzooError, match=f"(?s)encoder.activation=elu.*agent.yaml.*{reason}"):
        rlzoo.load(path)


def test_a_damaged_config_is_named_once(cli, run):
    write(run[0].parent, "agent.yaml", YAML + "\ta: 1")
    assert cli("forward", run[0], status=2).err.count("does not use") == 1


def test_configs_that_disagree_give_no_answer(run):
    write(run[0].parent, "a.yaml", YAML)
    write(run[0].parent, "b.yml", YAML.replace("tanh", "elu"))
    with pytest.raises(RlzooError, match="each could be its config"):
        rlzoo.load(run[0])


def test_crelu_is_asked_about_where_the_version_is_unknown(run):
    write(run[0].parent, "params/agent.yaml", YAML.replace("tanh", "crelu"))
    with pytest.raises(RlzooError, match=r"=relu or --set encoder\.activation=celu"):
        rlzoo.load(run[0])


@pytest.mark.parametrize(
    "names",
    ["_mean _var _std count", "running_mean running_variance current_count", "mean var count"],
)
def test_any_state_dict_is_counted_without_its_normaliser(cli, tmp_path, names):
    statistics = {name: torch.ones(4) for name in names.split()}
    torch.save({"net": mlp(4, 2).state_dict(), "scaler": statistics}, tmp_path / "a.pt")
    assert counted(cli, tmp_path / "a.pt") == count(mlp(4, 2))


@pytest.mark.parametrize("left", ["actor", "actor critic obs_norm"])
def test_outputs_are_not_halved_because_the_std_was_taken_out(tmp_path, left):
    nets = nn.ModuleDict({"actor": mlp(3, 4)} | ({"critic": mlp(3, 1)} if "critic" in left else {}))
    content = {"model_state_dict": nets.state_dict(), "iter": 0, "infos": None}
    if "obs_norm" in left:
        std = torch.full((1, 3), 0.99)
        content["obs_norm_state_dict"] = {"_mean": 0 * std, "_var": std**2, "_std": std}
    torch.save(content, path := tmp_path / "model.pt")
    options = {"encoder.activation": "tanh"}
    with pytest.raises(RlzooError, match=r'(?s)kind=deterministic.*"head.kind": <one of those>'):
        rlzoo.load(path, options=options)
    hold(rlzoo.load(path, act_space="Box(-9,9,(4,))", options=options), steps(3), nets["actor"])


@pytest.mark.parametrize(
    ("lines", "warns"),
    [
        ("empirical_normalization: true", True),
        ("  actor_obs_normalization: true", True),
        ("  actor_obs_normalization: false\nempirical_normalization: true", False),
    ],
)
def test_statistics_that_the_config_names_and_the_file_lacks(cli, run, lines, warns):
    write(run[0].parent, "params/agent.yaml", YAML + lines)
    assert ("holds no statistics" in cli("forward", run[0]).err) == warns


@pytest.mark.parametrize(("name", "warns"), [("obs_rms", True), ("amp_normalizer", False)])
def test_a_forks_own_statistics_are_not_passed_over_in_silence(cli, run, name, warns):
    statistics = {"running_mean": torch.ones(3), "running_var": torch.ones(3)}
    torch.save(torch.load(run[0]) | {name: statistics}, run[0])
    ran = cli("forward", run[0], "--set", "encoder.activation=tanh")
    assert (f"holds {name}.running_mean" in ran.err) == warns


def test_a_link_finds_the_config_of_its_run_or_its_own(run, tmp_path):
    path, nets = run
    (link := tmp_path / "deploy/robot/latest.pt").parent.mkdir(parents=True)
    link.symlink_to(path)
    for folder, other in ((link.parent, "tanh"), (tmp_path, "elu")):
        write(link.parent, "agent.yaml", YAML.replace("tanh", other))
        write(folder, "agent.yaml", YAML)
        hold(rlzoo.load(link), steps(3), nets["actor"])


def test_a_runs_folder_is_answered_with_one_of_its_files(run):
    with pytest.raises(RlzooError, match=r"give one file, such as .*model\.pt"):
        rlzoo.load(run[0].parent)


def test_another_key_than_the_configs_is_not_read_in_silence(run):
    write(run[0].parent, "params/agent.yaml", YAML + "obs_groups: {policy: [joints]}")
    for key, notes in (("joints", 0), ("policy", 1)):
        model = rlzoo.load(run[0], f"Dict({key}=3, other=3)")
        assert str(model.assumptions).count("--set actor_reads") == notes


@pytest.mark.parametrize("name", ["policy.onnx", "best_model.zip"])
def test_a_folder_with_another_format_is_answered_with_its_file(tmp_path, name):
    write(tmp_path, name, "")
    with pytest.raises(RlzooError, match=f"give one file, such as .*{name}"):
        rlzoo.load(tmp_path)
