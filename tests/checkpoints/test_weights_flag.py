"""--weights gives the trained policy's actions, or asks: settings, attributes and missing parts."""

import numpy as np
import pytest
import torch
import yaml
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3 import DQN, PPO, SAC
from torch import nn

import rlzoo
from tests.support import close, lively, shaken, write

OBS = np.float32([[0.5, -1, 3], [9, 0.2, -7]])
SPACES = ("--obs", "3", "--act", "Box(-9,9,(2,))")
MEAN, STD = np.float32([1, -2, 0.5]), np.float32([2, 0.5, 3])
AGENT = """
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

class Agent{base}:
    def __init__(self, state_dim, action_dim):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(state_dim, 8), nn.Tanh(), nn.Linear(8, action_dim))
        self.critic = nn.Sequential(nn.Linear(state_dim, 1))
        self.steps = 0
        {attributes}

    def act(self, obs):
        {body}
"""
STANDARDISES = "return self.actor((obs - self.obs_mean) / self.obs_std)"


def mlp(activation=nn.Tanh, outputs=2):
    return shaken(nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, outputs)))


def agent(folder, attributes="", body="return self.actor(obs)", base=""):
    code = AGENT.format(attributes=attributes, body=body, base=base)
    return f"{write(folder, 'agent.py', code)}:Agent"


def saved(folder, content):
    torch.save(content, folder / "run.pt")
    return "--weights", folder / "run.pt"


@pytest.fixture
def exported(cli, tmp_path):
    """The actions for OBS of what `export` writes."""

    def actions(name, *flags):
        cli("export", name, *flags, "-o", path := tmp_path / "out.safetensors", "--force")
        model = rlzoo.load(path, factory=name if ":" in name else None)
        actor = rlzoo.Actor(model, num_envs=2, backend="eager", deterministic=True)
        return torch.as_tensor(actor(OBS))

    return actions


@pytest.mark.parametrize(
    ("algorithm", "name", "widths"), [(PPO, "sb3-mlp", [64, 64]), (SAC, "sac", [256, 256])]
)
def test_the_activation_of_an_archive_carries_over(
    cli, exported, tmp_path, algorithm, name, widths
):
    settings = {"activation_fn": nn.ELU, "net_arch": widths}
    trained = algorithm("MlpPolicy", "Pendulum-v1", policy_kwargs=settings, device="cpu")
    shaken(trained.policy, 0.1)
    trained.save(file := tmp_path / "elu.zip")
    wanted = torch.as_tensor(trained.predict(OBS, deterministic=True)[0])
    given = (name, "--weights", file, "--obs", "3")
    for more in ((), ("--partial",)):
        close(exported(*given, "--act", "Box(-2,2,(1,))", *more), wanted, 1e-4)
    assert '--act "Box(-2.0' in cli("forward", *given, "--act", "box:1", status=2).err
    notes = cli("inspect", *given, "--act", "box:1", "--json").json["notes"]
    assert any("elu.zip says" in note and "activation=elu" in note for note in notes)


def test_the_users_own_option_overrides_the_files(cli, tmp_path):
    trained = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": nn.ELU})
    trained.save(file := tmp_path / "elu.zip")
    given = ("--env", "CartPole-v1", "--weights", file, "--set", "encoder.activation=tanh")
    shown = cli("inspect", "dqn", *given, "--json").json
    assert shown["options"]["encoder.activation"] == "tanh"
    assert any("take the place of encoder.activation=elu" in note for note in shown["notes"])


@pytest.mark.parametrize(
    "options",
    [
        {"encoder.clip": 8, "encoder.scale": 0.5, "encoder.offset": 1},
        {"head.rescale": True, "head.mean_activation": "tanh", "head.mean_scale": 0.5},
        {"head.kind": "squashed"},
        {"head.mean_clip": 0.1, "head.mean_bound": "tanh"},
        {"encoder.normalize": True, "encoder.normalize_clip": 1, "encoder.normalize_eps": 0.1},
    ],
)
def test_any_setting_of_a_saved_model_carries_over(exported, tmp_path, options):
    small = {"encoder.hiddens": [8], "critic.kind": "value"}
    trained = lively("mlp", *SPACES[1::2], options=small | options)
    trained.update_statistics(trained.example_inputs(4, 2))
    rlzoo.save(trained, file := tmp_path / "a.safetensors")
    wanted = rlzoo.Actor(trained, num_envs=2, backend="eager", deterministic=True)(OBS)
    flags = ("--set", "encoder.hiddens=[8]", "--set", "critic.kind=value")
    close(exported("mlp", *SPACES, *flags, "--weights", file), torch.as_tensor(wanted))


def test_layers_that_no_option_can_give_the_files_activations_are_refused(cli, tmp_path):
    options = {"encoder.hiddens": [8], "neck.hiddens": [8], "neck.activation": "elu"}
    rlzoo.save(lively("mlp", options=options), file := tmp_path / "a.safetensors")
    ran = cli("forward", "mlp", "--set", "encoder.hiddens=8,8", "--weights", file, status=2)
    assert "Give the file itself as MODEL" in ran.err


def test_a_frameworks_statistics_clip_and_questions_carry_over(cli, exported, tmp_path):
    nets = nn.ModuleDict({"actor": mlp(nn.ELU), "critic": mlp(nn.ELU, 1)})
    run = {"model_state_dict": nets.state_dict() | {"std": torch.ones(2)}, "iter": 0, "infos": None}
    moments = {"_mean": MEAN[None], "_var": STD[None] ** 2, "_std": STD[None]}
    statistics = {name: torch.tensor(value) for name, value in moments.items()}
    weights = saved(tmp_path, run | {"obs_norm_state_dict": statistics})
    wanted = nets["actor"](torch.tensor((OBS - MEAN) / (STD + 0.01))).detach()
    given = (*weights, "--set", "encoder.hiddens=[8]")
    close(exported("rsl-rl", *SPACES, *given), wanted)
    parts = "self.actor[1], self.critic = nn.ELU(), nn.Sequential(nn.Linear(3, 8), nn.ELU(), "
    parts += "nn.Linear(8, 1)); self.std = nn.Parameter(torch.ones(2))"
    close(exported(agent(tmp_path, parts, base="(nn.Module)"), *SPACES, *weights), wanted)
    tanh = ("sb3-mlp", *SPACES, *given)
    asked = cli("forward", *tanh, status=2).err
    assert "--set encoder.activation=elu or --set encoder.activation=tanh" in asked
    close(exported(*tanh, "--set", "encoder.activation=elu"), wanted)
    config = {"policy": {"activation": "elu"}, "clip_actions": 0.25}
    write(tmp_path, "agent.yaml", yaml.dump(config | {"empirical_normalization": True}))
    saved(tmp_path, run)
    asked = cli("forward", *tanh, status=2).err
    assert "--normalize FILE or" in asked and '--act "Box(-0.25, 0.25' in asked
    answers = ("--obs", "3", "--act", "Box(-0.25,0.25,(2,))", "--normalize", "none")
    wanted = nets["actor"](torch.tensor(OBS)).detach().clamp(-0.25, 0.25)
    close(exported("sb3-mlp", *given, *answers), wanted)


def test_cleanrls_lost_statistics_are_asked_for_with_its_script_too(cli, tmp_path):
    parts = "self.actor_mean = self.actor; del self.actor; "
    parts += "self.actor_logstd = nn.Parameter(torch.zeros(1, action_dim))"
    name = agent(tmp_path, parts, "return self.actor_mean(obs)", "(nn.Module)")
    state = rlzoo.create_model(name, *SPACES[1::2]).module.state_dict()
    given = (name, *SPACES, *saved(tmp_path, state))
    assert "--normalize FILE or" in cli("forward", *given, status=2).err
    cli("forward", *given, "--normalize", "none")


@pytest.mark.parametrize(
    ("base", "key", "flags"),
    [("", "", ()), ("(nn.Module)", ":critic", ()), ("", "", ["--partial"])],
)
def test_a_critic_alone_is_inspected_and_does_not_act(cli, tmp_path, base, key, flags):
    flag, file = saved(tmp_path, {"critic": nn.Sequential(nn.Linear(3, 1)).state_dict()})
    given = (agent(tmp_path, base=base), *SPACES, flag, f"{file}{key}", *flags)
    assert [q["key"] for q in cli("inspect", *given, "--json").json["questions"]] == ["weights"]
    refused = cli("export", *given, "-o", tmp_path / "a.onnx", status=2).err
    assert "the weights of actor" in refused and not (tmp_path / "a.onnx").exists()


def test_a_part_without_parameters_may_be_needed_too(cli, tmp_path):
    name = agent(
        tmp_path,
        "self.norm = nn.BatchNorm1d(state_dim, affine=False)",
        "return self.actor(self.norm(obs))",
    )
    weights = saved(tmp_path, {"actor": mlp().state_dict()})
    assert "the weights of norm" in cli("forward", name, *SPACES, *weights, status=2).err


@pytest.mark.parametrize("form", [torch.tensor, np.float64, np.ndarray.tolist])
@pytest.mark.parametrize(
    ("attributes", "body"),
    [
        ("self.obs_mean, self.obs_std = torch.zeros(3), torch.ones(3)", STANDARDISES),
        (
            "self.obs_mean, self.obs_std = np.zeros(3), np.ones(3)",
            "return self.actor((obs - torch.tensor(self.obs_mean).float()) "
            "/ torch.tensor(self.obs_std).float())",
        ),
        (
            "self.obs_mean = self.obs_std = None",
            "if self.obs_mean is not None:\n"
            "            obs = obs - torch.as_tensor(self.obs_mean)\n"
            "            obs = obs / torch.as_tensor(self.obs_std)\n"
            "        return self.actor(obs.float())",
        ),
    ],
)
def test_statistics_go_into_attributes_of_their_names(exported, tmp_path, attributes, body, form):
    actor, statistics = mlp(), {"obs_mean": form(MEAN), "obs_std": form(STD), "steps": 7}
    weights = saved(tmp_path, {"actor": actor.state_dict(), **statistics})
    wanted = actor(torch.tensor((OBS - MEAN) / STD)).detach()
    close(exported(agent(tmp_path, attributes, body), *SPACES, *weights), wanted)


@pytest.mark.parametrize("layout", ["flat", "beside", "nested", "buffers"])
def test_a_modules_attributes_wherever_the_file_has_them(exported, tmp_path, layout):
    attributes = "self.obs_mean, self.obs_std = torch.zeros(3), torch.ones(3)"
    nets = nn.ModuleDict({"actor": mlp(), "critic": nn.Sequential(nn.Linear(3, 1))})
    statistics = {"obs_mean": torch.tensor(MEAN), "obs_std": torch.tensor(STD)}
    content = {
        "flat": nets.state_dict() | statistics,
        "beside": {"model": nets.state_dict(), **statistics},
        "nested": {"model": nets.state_dict(), "extras": statistics},
        "buffers": {f"{n}_state_dict": net.state_dict() for n, net in nets.items()}
        | {"obs_mean": MEAN, "obs_std": STD},
    }[layout]
    if layout == "buffers":
        attributes = "[self.register_buffer(n, torch.ones(3)) for n in ('obs_mean', 'obs_std')]"
    name = agent(tmp_path, attributes, STANDARDISES, "(nn.Module)")
    wanted = nets["actor"](torch.tensor((OBS - MEAN) / STD)).detach()
    close(exported(name, *SPACES, *saved(tmp_path, content)), wanted)


def test_attributes_are_not_normalised_twice(cli, tmp_path):
    name = agent(tmp_path, "self.obs_mean, self.obs_std = torch.zeros(3), 1.0", STANDARDISES)
    weights = saved(tmp_path, {"actor": mlp().state_dict(), "obs_mean": MEAN, "obs_std": 2.0})
    np.savez(file := tmp_path / "rms.npz", mean=MEAN, var=STD**2)
    assert "twice" in cli("forward", name, *SPACES, *weights, "--normalize", file, status=2).err


def test_a_helpers_statistics_and_a_scale_of_the_action(exported, tmp_path):
    body = (
        "mean, var = (torch.tensor(x).float() for x in (self.rms.mean, self.rms.var))\n"
        "        return self.gain * self.actor((obs - mean) / var.sqrt()).tanh()"
    )
    name = agent(tmp_path, "self.rms, self.gain = RunningMeanStd(shape=(3,)), 1.0", body)
    actor, running = mlp(), RunningMeanStd(shape=(3,))
    running.mean, running.var = MEAN, STD**2
    weights = saved(tmp_path, {"actor": actor.state_dict(), "rms": running, "gain": 2.5})
    wanted = 2.5 * actor(torch.tensor((OBS - MEAN) / STD)).tanh().detach()
    close(exported(name, *SPACES, *weights), wanted)


@pytest.mark.parametrize(
    ("body", "more", "evidence"),
    [
        (STANDARDISES, {}, "it acts through obs_mean"),
        ("return self.actor(obs)", {"rms": {"mean": MEAN, "var": STD}}, "holds rms.mean"),
        ("return self.actor(obs)", {"reward_rms": {"mean": MEAN, "var": STD}}, None),
    ],
)
def test_statistics_that_were_not_loaded_are_asked_for(cli, tmp_path, body, more, evidence):
    name = agent(tmp_path, "self.obs_mean, self.obs_std = torch.zeros(3), torch.ones(3)", body)
    given = (name, *SPACES, *saved(tmp_path, {"actor": mlp().state_dict(), **more}))
    assert (evidence or "") in cli("forward", *given, status=2 if evidence else 0).err
    cli("forward", *given, "--normalize", "none")


def test_statistics_in_front_of_a_saved_model_carry_over(cli, exported, tmp_path):
    rlzoo.save(trained := lively("mlp", *SPACES[1::2]), bare := tmp_path / "bare.safetensors")
    np.savez(statistics := tmp_path / "rms.npz", mean=MEAN, var=STD**2)
    cli("export", bare, "--normalize", statistics, "-o", file := tmp_path / "a.safetensors")
    actor = rlzoo.Actor(trained, num_envs=2, backend="eager", deterministic=True)
    wanted = torch.as_tensor(actor((OBS - MEAN) / STD))
    close(exported("mlp", *SPACES, "--weights", file), wanted)
    for source in (file, rlzoo.load(file)):
        rlzoo.transfer(source, target := lively("mlp", *SPACES[1::2]))
        actor = rlzoo.Actor(target, num_envs=2, backend="eager", deterministic=True)
        close(torch.as_tensor(actor(OBS)), wanted)
        rlzoo.transfer(source, longer := lively("mlp", "4", SPACES[-1]))
        assert [question.key for question in longer.open_questions] == ["normalize"]


def test_a_transfer_does_not_drop_statistics_in_silence():
    source = lively("mlp", options={"encoder.normalize": True})
    rlzoo.transfer(source, target := lively("mlp"))
    with pytest.raises(rlzoo.RlzooError, match=r"need encoder\.normalize=true"):
        rlzoo.Actor(target)
    rlzoo.transfer(source, target := lively("mlp"), normalize="none")
    assert not target.open_questions
