"""skrl's files, against agents that its own Runner builds from YAML."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from torch import nn

import rlzoo
from rlzoo.errors import RlzooError
from tests.checkpoints.frameworks.holding import (
    counted,
    first_outputs,
    hold,
    shake_statistics,
    steps,
)
from tests.oracles import oracle
from tests.support import close, count, shaken

VECTOR, BOX = spaces.Box(-np.inf, np.inf, (5,)), spaces.Box(-100, 100, (3,))
ELU = {"encoder.activation": "elu"}
BARE = ELU | {"head.mean_activation": "none"}
SCALER = "RunningStandardScaler"


@pytest.fixture(scope="module")
def needs():
    with oracle("robotics_needs"):
        yield


@pytest.fixture(scope="module", params=[1, 2])
def skrl(request, needs):
    with oracle(f"skrl_{request.param}"):
        from skrl.utils.runner.torch import Runner

        class AgentOnly(Runner):
            def _generate_trainer(self, *_):
                return None

        yield SimpleNamespace(version=request.param, Runner=AgentOnly)


def defined(
    kind, output="ACTIONS", source="OBSERVATIONS", layers=(8, 7), activations="elu", **more
):
    network = [{"name": "net", "input": source, "layers": list(layers), "activations": activations}]
    return {"class": f"{kind}Mixin", "network": network, "output": output, **more}


def trained(
    skrl, folder, kind, models, obs=VECTOR, act=BOX, state=None, scaled=True, separate=True
):
    """An agent with shaken weights, its file and its config."""
    scalers = ["state" if skrl.version == 1 else "observation"] * scaled + ["state"] * bool(state)
    settings = {f"{name}_preprocessor": SCALER for name in scalers}
    settings |= {f"{name}_kwargs": {} for name in settings}
    config = {
        "seed": 0,
        "models": {"separate": separate, **models},
        "memory": {"class": "RandomMemory", "memory_size": 1},
        "agent": {"class": kind, **settings},
    }
    env = SimpleNamespace(device="cpu", num_envs=1, observation_space=obs, action_space=act)
    env.state_space = state
    agent = skrl.Runner(env, copy.deepcopy(config)).agent
    modules = [m for m in agent.checkpoint_modules.values() if isinstance(m, nn.Module)]
    for module in dict.fromkeys(modules):
        shake_statistics(shaken(module, 0.1))
    (folder / "checkpoints").mkdir()
    agent.save(folder / "checkpoints/agent_1.pt")
    return agent, folder / "checkpoints/agent_1.pt", config


def write_yaml(folder, config):
    (folder / "params").mkdir()
    (folder / "params/agent.yaml").write_text(yaml.dump(config, sort_keys=False))


def computed(skrl, agent, role, obs, state=None, **inputs):
    """What a model gives before any sampling, behind the agent's scalers."""
    obs = obs.flatten(1).float()
    if skrl.version == 1:
        inputs["states"] = agent._state_preprocessor(obs)
    else:
        inputs["observations"] = agent._observation_preprocessor(obs)
        inputs["states"] = agent._state_preprocessor(state)
    return agent.models[role].compute(inputs, role)[0].detach()


def acting(skrl, agent, role="policy"):
    return lambda obs: computed(skrl, agent, role, obs)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("best", [False, True])
def test_ppo_without_its_yaml(skrl, tmp_path, cli, separate, best):
    models = {"policy": defined("Gaussian"), "value": defined("Deterministic", "ONE")}
    agent, path, _ = trained(skrl, tmp_path, "PPO", models, separate=separate)
    if best:
        torch.save({k: copy.deepcopy(x) for k, x in torch.load(path).items()}, path)
    model = rlzoo.load(path, options=BARE)
    assert counted(cli, path) == count(model) == count(nn.ModuleList(agent.models.values()))
    hold(model, steps(5), acting(skrl, agent))
    obs = torch.randn(3, 5)
    # A shared model gives the value of what its policy saw last.
    acting(skrl, agent)(obs)
    close(first_outputs(model, obs)["value"], computed(skrl, agent, "value", obs)[:, 0])


@pytest.mark.parametrize("separate", [False, True])
def test_the_yaml_gives_each_activation_and_the_output(skrl, tmp_path, separate):
    own = {"layers": [8, 7, 6], "activations": ["leaky_relu", "leaky_relu", "softsign"]}
    models = {"policy": defined("Gaussian", "2 * tanh(ACTIONS)", **own)}
    models["value"] = defined("Deterministic", "ONE", **own)
    agent, path, config = trained(skrl, tmp_path, "PPO", models, separate=separate)
    write_yaml(tmp_path, config)
    model = rlzoo.load(path)
    assert count(model) == count(nn.ModuleList(agent.models.values()))
    hold(model, steps(5), acting(skrl, agent))


def test_convs_and_choices(skrl, tmp_path):
    image = spaces.Box(0, 255, (10, 12, 2), np.uint8)
    convs = [{"conv2d": {"out_channels": 3, "kernel_size": 4, "stride": 3, "padding": 1}}]
    own = {"source": "permute(OBSERVATIONS, (0, 3, 1, 2)) / 255", "layers": [*convs, "flatten", 6]}
    models = {
        "policy": defined("Categorical", **own),
        "value": defined("Deterministic", "ONE", **own),
    }
    agent, path, config = trained(
        skrl, tmp_path, "PPO", models, image, spaces.Discrete(4), scaled=False, separate=False
    )
    write_yaml(tmp_path, config)
    obs = torch.randint(256, (3, *image.shape), dtype=torch.uint8)
    close(first_outputs(rlzoo.load(path, image), obs)["logits"], acting(skrl, agent)(obs))


@pytest.mark.parametrize("kind", ["SAC", "TD3", "DDPG"])
def test_off_policy_agents_count_no_targets(skrl, tmp_path, cli, kind):
    policy = defined("Gaussian" if kind == "SAC" else "Deterministic", "tanh(ACTIONS)")
    critic = defined("Deterministic", "ONE", "concatenate([OBSERVATIONS, ACTIONS])")
    names = ["critic"] if kind == "DDPG" else ["critic_1", "critic_2"]
    models = {"policy": policy} | dict.fromkeys(names, critic)
    targets = {f"target_{n}": x for n, x in models.items() if (n, kind) != ("policy", "SAC")}
    models = {role: copy.deepcopy(x) for role, x in (models | targets).items()}
    agent, path, config = trained(skrl, tmp_path, kind, models)
    assert counted(cli, path) == sum(count(agent.models[name]) for name in ["policy", *names])
    with pytest.raises(RlzooError, match=r"--set head\.mean_activation=tanh"):
        rlzoo.load(path, options=ELU)
    told = rlzoo.load(path, act_space=BOX, options=ELU | {"head.mean_activation": "tanh"})
    write_yaml(tmp_path, config)
    obs, action = torch.randn(3, 5), torch.randn(3, 3)
    wanted = torch.cat([computed(skrl, agent, n, obs, taken_actions=action) for n in names], 1)
    for model in (told, rlzoo.load(path)):
        hold(model, steps(5), acting(skrl, agent))
        close(first_outputs(model, {"obs": obs, "action": action})["q"], wanted, 1e-4)


def test_dqn(skrl, tmp_path, cli):
    models = {role: defined("Deterministic") for role in ("q_network", "target_q_network")}
    agent, path, _ = trained(skrl, tmp_path, "DQN", models, act=spaces.Discrete(4))
    assert counted(cli, path) == count(agent.models["q_network"])
    hold(
        rlzoo.load(path, options=ELU),
        steps(5),
        lambda x: acting(skrl, agent, "q_network")(x).argmax(1),
    )


@pytest.mark.parametrize("scaled", [False, True])
def test_a_critic_of_states_has_its_own_scaler(skrl, tmp_path, scaled):
    if skrl.version == 1:
        pytest.skip("states came with version 2")
    models = {"policy": defined("Gaussian"), "value": defined("Deterministic", "ONE", "STATES")}
    agent, path, _ = trained(skrl, tmp_path, "PPO", models, state=spaces.Box(0, 1, (9,)))
    if not scaled:
        agent._observation_preprocessor = nn.Identity()
        torch.save({k: x for k, x in torch.load(path).items() if "observation" not in k}, path)
    model, obs, state = rlzoo.load(path, options=BARE), torch.randn(3, 5), torch.randn(3, 9)
    hold(model, steps(5), acting(skrl, agent))
    found = first_outputs(model, {"obs.policy": obs, "obs.critic": state})["value"]
    close(found, computed(skrl, agent, "value", obs, state)[:, 0])


def test_models_stored_apart_and_several_agents(skrl, tmp_path, cli):
    models = {"policy": defined("Gaussian"), "value": defined("Deterministic", "ONE")}
    agent, path, _ = trained(skrl, tmp_path, "PPO", models, separate=False)
    content = torch.load(path)
    torch.save(content["policy"], tmp_path / "best_policy.pt")
    with pytest.raises(RlzooError, match=r"scaler is saved apart.*--normalize"):
        rlzoo.load(tmp_path / "best_policy.pt", options=BARE)
    for role, saved in content.items():
        torch.save(saved, tmp_path / f"best_{role}.pt")
    hold(rlzoo.load(tmp_path / "best_policy.pt", options=BARE), steps(5), acting(skrl, agent))
    other = {role: {n: x + 1 for n, x in content[role].items()} for role in ("policy", "value")}
    torch.save({"cart": other, "pole": content}, path)
    assert counted(cli, path) == 2 * count(agent.policy)
    assert "--module" in cli("forward", path, status=2).err
    hold(rlzoo.load(path, module="pole", options=BARE), steps(5), acting(skrl, agent))


def test_handwritten_models(tmp_path, cli):
    shared = nn.ModuleDict({"lstm": nn.LSTM(5, 6), "fc": nn.Linear(6, 7)})
    shared.update({"value_layer": nn.Linear(7, 1), "mean_layer": nn.Linear(7, 3)})
    weights = shared.state_dict() | {"log_std_parameter": torch.zeros(3)}
    torch.save({"policy": weights, "value": copy.deepcopy(weights)}, path := tmp_path / "agent.pt")
    assert counted(cli, path) == count(shared) + 3
    obs = steps(5)
    wanted = iter(
        shared["mean_layer"](nn.functional.elu(shared["fc"](shared["lstm"](obs)[0]))).detach()
    )
    hold(rlzoo.load(path, options=BARE), obs, lambda _: next(wanted))


def test_two_models_with_one_trunk_count_it_once(tmp_path, cli):
    trunk = nn.Linear(5, 8)
    models = {
        role: nn.Sequential(trunk, nn.ELU(), nn.Linear(8, n))
        for role, n in (("policy", 3), ("value", 1))
    }
    torch.save(
        {role: copy.deepcopy(m.state_dict()) for role, m in models.items()}, tmp_path / "a.pt"
    )
    assert counted(cli, tmp_path / "a.pt") == count(nn.ModuleDict(models))
    assert "--act discrete:3 or" in cli("forward", tmp_path / "a.pt", status=2).err


@pytest.mark.parametrize("name", ["value_features", "actor_trunk", "std"])
def test_a_shared_container_may_have_any_name(skrl, tmp_path, name):
    network = [
        {"name": name, "input": "OBSERVATIONS", "layers": [5], "activations": "elu"},
        {"name": "net", "input": name, "layers": [5], "activations": "tanh"},
    ]
    models = {"policy": defined("Gaussian"), "value": defined("Deterministic", "ONE")}
    models = {role: model | {"network": copy.deepcopy(network)} for role, model in models.items()}
    agent, path, config = trained(skrl, tmp_path, "PPO", models, separate=False)
    write_yaml(tmp_path, config)
    model, obs = rlzoo.load(path), torch.randn(3, 5)
    close(first_outputs(model, obs)["mean"], acting(skrl, agent)(obs))
    close(first_outputs(model, obs)["value"], computed(skrl, agent, "value", obs)[:, 0])


@pytest.mark.parametrize("separate", [False, True])
def test_three_activations_act_and_a_squashed_value_is_left_out(skrl, tmp_path, separate):
    own = {"layers": [8, 7, 6], "activations": ["elu", "", "tanh"] if separate else "elu"}
    value = defined("Deterministic", "3 * tanh(ONE)", **own)
    models = {"policy": defined("Gaussian", **own), "value": value}
    agent, path, config = trained(skrl, tmp_path, "PPO", models, separate=separate)
    write_yaml(tmp_path, config)
    model = rlzoo.load(path)
    hold(model, steps(5), acting(skrl, agent))
    assert "value" not in model.output_ports and "critic is left out" in str(model.assumptions)
