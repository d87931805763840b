"""What a file does not say: configs beside it, the error that asks, and the commands."""

import shlex

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torch.nn.utils import prune

import rlzoo
from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.errors import RlzooError
from tests.checkpoints.frameworks.holding import counted, first_outputs, hold, steps
from tests.support import close, count, write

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


def test_configs_that_disagree_are_asked_about(run):
    path, nets = run
    own = write(path.parent, "a.yaml", YAML + "clip_actions: 0.1")
    write(path.parent, "b.yml", YAML)
    options = {"encoder.activation": "tanh"}
    with pytest.raises(RlzooError, match=r"config=.*a\.yaml or .*b\.yml or --set config=none"):
        rlzoo.load(path, options=options)
    named = rlzoo.load(path, options={"config": str(own)})
    hold(named, steps(3), lambda obs: nets["actor"](obs).clamp(-0.1, 0.1))
    hold(rlzoo.load(path, options=options | {"config": "none"}), steps(3), nets["actor"])
    own.write_text(YAML.replace("[8]", "[9]"))
    with pytest.raises(RlzooError, match="does not describe the network"):
        rlzoo.load(path, options={"config": str(own)})


def test_a_damaged_config_may_hold_more_than_the_activation(run):
    write(run[0].parent, "params/agent.yaml", YAML + "clip_actions: 0.1\n\ta: 1")
    with pytest.raises(RlzooError, match="--set config=FILE or --set config=none"):
        rlzoo.load(run[0], options={"encoder.activation": "tanh"})


@pytest.mark.parametrize("name", ["run.YAML", "params/AGENT.YAML", "Params/agent.yaml", "a.Yml"])
def test_a_config_is_found_in_any_case(run, name):
    write(run[0].parent, name, YAML)
    hold(rlzoo.load(run[0]), steps(3), run[1]["actor"])


@pytest.mark.parametrize("act", [None, "Box(-inf,inf,(1,))", "Box(-2,2,(1,))", "Box(-0.1,2,(1,))"])
def test_the_clip_in_a_config_holds_whatever_the_bounds(run, act):
    path, nets = run
    nets["actor"][2].weight.data *= 9
    torch.save(nets.state_dict() | {"std": torch.ones(1)}, path)
    write(path.parent, "params/agent.yaml", YAML + "clip_actions: 0.25")
    low, obs = -0.1 if act == "Box(-0.1,2,(1,))" else -0.25, steps(3)
    hold(rlzoo.load(path, None, act), obs, lambda x: nets["actor"](x).clamp(low, 0.25))
    hold(rlzoo.load(path, options={"config.clip_actions": "none"}), obs, nets["actor"])


def test_a_class_that_is_not_the_librarys_is_asked_about(cli, run):
    write(run[0].parent, "params/agent.yaml", YAML.replace("ActorCritic", "my.Mirrored"))
    flag = "config.policy.class_name=ActorCritic"
    assert f"--set {flag}" in cli("forward", run[0], status=2).err
    cli("forward", run[0], "--set", flag)
    assert (
        "config.policy.nothing"
        in cli("inspect", run[0], "--set", "config.policy.nothing=1", status=2).err
    )


def test_a_pruned_actor_runs(run):
    path, nets = run
    prune.l1_unstructured(nets["actor"][0], "weight", 0.5)
    torch.save(nets.state_dict() | {"std": torch.ones(1)}, path)
    hold(rlzoo.load(path, options={"encoder.activation": "tanh"}), steps(3), nets["actor"])


def test_a_negative_std_is_a_finding_whatever_is_open(cli, tmp_path):
    weights = nn.ModuleDict({"actor": mlp(3, 2)}).state_dict()
    for std, flags in ((-0.02, ()), (-0.02, ("--set", "encoder.activation=tanh")), (0.02, ())):
        torch.save(weights | {"std": torch.tensor([0.4, std])}, path := tmp_path / "a.pt")
        found = cli("inspect", path, "--json", *flags).json["findings"]
        assert [f["code"] for f in found] == (["negative-std"] if std < 0 else [])
        assert all("entry 1 is -0.02" in f["message"] for f in found)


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
    ("lines", "asks"),
    [
        ("empirical_normalization: true", True),
        ("  actor_obs_normalization: true", True),
        ("  actor_obs_normalization: false\nempirical_normalization: true", False),
    ],
)
def test_statistics_that_the_config_names_and_the_file_lacks(cli, run, lines, asks):
    write(run[0].parent, "params/agent.yaml", YAML + lines)
    asked = cli("forward", run[0], status=2 if asks else 0).err
    assert ("--normalize FILE or --normalize none" in asked) == asks
    hold(rlzoo.load(run[0], normalize="none"), steps(3), run[1]["actor"])


@pytest.mark.parametrize(
    ("statistics", "found"),
    [
        (
            {"rms": {"running_mean": torch.ones(3), "running_var": torch.ones(3)}},
            "rms.running_mean",
        ),
        ({"obs_mean": np.ones(3), "obs_std": np.ones(3)}, "obs_mean"),
        ({"obs_rms": RunningMeanStd(shape=(3,))}, "obs_rms.mean"),
        ({"amp_normalizer": {"mean": torch.ones(3), "var": torch.ones(3)}}, None),
        ({"mean_score": np.ones(3)}, None),
    ],
)
def test_a_forks_own_statistics_are_asked_about(cli, run, statistics, found):
    torch.save(torch.load(run[0]) | statistics, run[0])
    ran = cli("forward", run[0], "--set", "encoder.activation=tanh", status=2 if found else 0)
    assert (f"holds {found}): --normalize" in ran.err) == bool(found)


def test_a_link_finds_the_config_of_its_run_or_its_own(run, tmp_path):
    path, nets = run
    (link := tmp_path / "deploy/robot/latest.pt").parent.mkdir(parents=True)
    link.symlink_to(path)
    for folder, other in ((link.parent, "tanh"), (tmp_path, "elu")):
        write(link.parent, "agent.yaml", YAML.replace("tanh", other))
        write(folder, "agent.yaml", YAML)
        hold(rlzoo.load(link), steps(3), nets["actor"])


def test_another_key_than_the_configs_is_asked_about_if_several_fit(run):
    write(run[0].parent, "params/agent.yaml", YAML + "obs_groups: {policy: [joints]}")
    for obs in ("Dict(joints=3, other=3)", "Dict(policy=3, other=2)"):
        rlzoo.load(run[0], obs)
    with pytest.raises(RlzooError, match=r"actor_reads=.*other.* or --set actor_reads=.*policy"):
        rlzoo.load(run[0], "Dict(policy=3, other=3)")
    model = rlzoo.load(run[0], "Dict(policy=3, other=3)", options={"actor_reads": ["other"]})
    obs = {"obs.policy": torch.randn(2, 3), "obs.other": torch.randn(2, 3)}
    close(first_outputs(model, obs)["mean"], run[1]["actor"](obs["obs.other"]).detach())
