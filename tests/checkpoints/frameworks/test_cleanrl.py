"""Files as CleanRL's scripts save them. It is no package, so its formulas are written out here."""

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.checkpoints.frameworks.holding import hold, steps
from tests.support import close, count, shaken

LOW, HIGH = torch.tensor([-2.0, 0.0]), torch.tensor([2.0, 5.0])


def module(buffers=(), **parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, part)
    for name, tensor in dict(buffers).items():
        made.register_buffer(name, tensor)
    return shaken(made)


def mlp(activation, outputs):
    layers = (nn.Linear(5, 8), activation(), nn.Linear(8, 7), activation(), nn.Linear(7, outputs))
    return nn.Sequential(*layers)


def nature(channels):
    shapes = ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
    convs = [layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())]
    return [*convs, nn.Flatten(), nn.Linear(3136, 8), nn.ReLU()]


def opened(folder, content, activation, parameters, **flags):
    torch.save(content, path := folder / "run.cleanrl_model")
    assert read_checkpoint(path, LoadFlags()).params == parameters
    with pytest.raises(RlzooError, match=f"--set encoder.activation={activation}"):
        rlzoo.load(path)
    model = rlzoo.load(path, options={"encoder.activation": activation}, **flags)
    assert count(model) == parameters
    inputs = model.example_inputs(3, 2)
    outputs = model(inputs)[0]
    return inputs, outputs, model.distribution(outputs).mode()


def test_discrete_ppo(tmp_path):
    agent = module(critic=mlp(nn.Tanh, 1), actor=mlp(nn.Tanh, 3))
    inputs, outputs, _ = opened(tmp_path, agent.state_dict(), "tanh", count(agent))
    close(outputs["logits"], agent.actor(inputs["obs"]))
    close(outputs["value"], agent.critic(inputs["obs"])[..., 0])


def test_continuous_ppo_asks_for_its_lost_statistics(tmp_path, cli):
    log_std = nn.Parameter(torch.zeros(1, 2))
    agent = module(critic=mlp(nn.Tanh, 1), actor_mean=mlp(nn.Tanh, 2), actor_logstd=log_std)
    state = agent.state_dict()
    inputs, outputs, action = opened(tmp_path, state, "tanh", count(agent), normalize="none")
    close(action, agent.actor_mean(inputs["obs"]))
    close(outputs["log_std"][0, :1], log_std)
    told = (tmp_path / "run.cleanrl_model", "--set", "encoder.activation=tanh")
    assert [q["key"] for q in cli("inspect", *told, "--json").json["questions"]] == ["normalize"]
    assert "--normalize FILE or" in cli("export", *told, "-o", tmp_path / "a.onnx", status=2).err


def test_atari_ppo_with_memory(tmp_path):
    heads = {"actor": nn.Linear(6, 3), "critic": nn.Linear(6, 1)}
    agent = module(network=nn.Sequential(*nature(1)), lstm=nn.LSTM(8, 6), **heads)
    inputs, outputs, _ = opened(tmp_path, agent.state_dict(), "relu", count(agent))
    hidden, _ = agent.lstm(agent.network(inputs["obs"][0] / 255))
    close(outputs["logits"][0], agent.actor(hidden))
    close(outputs["value"][0], agent.critic(hidden)[:, 0])


@pytest.mark.parametrize("atari", [False, True])
def test_dqn(tmp_path, atari):
    q = module(network=nn.Sequential(*nature(4), nn.Linear(8, 3)) if atari else mlp(nn.ReLU, 3))
    inputs, outputs, _ = opened(tmp_path, q.state_dict(), "relu", count(q))
    close(outputs["q"][0], q.network(inputs["obs"][0] / (255 if atari else 1)))


@pytest.mark.parametrize("recurrent", [False, True])
def test_pqn_normalises_each_whole_map(tmp_path, recurrent):
    layers = nature(1 if recurrent else 4)
    for place, shape in ((8, 8), (5, [64, 7, 7]), (3, [64, 9, 9]), (1, [32, 20, 20])):
        layers.insert(place, nn.LayerNorm(shape))
    if recurrent:
        q = module(network=nn.Sequential(*layers), lstm=nn.LSTM(8, 6), q_func=nn.Linear(6, 3))
    else:
        q = module(network=nn.Sequential(*layers, nn.Linear(8, 3)))
    inputs, outputs, _ = opened(tmp_path, q.state_dict(), "relu", count(q))
    wanted = q.network(inputs["obs"][0] / 255)
    close(outputs["q"][0], q.q_func(q.lstm(wanted)[0]) if recurrent else wanted, 1e-4)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_same_keys_may_give_numbers(tmp_path, outputs):
    agent = module(actor=mlp(nn.Tanh, outputs), critic=mlp(nn.Tanh, 1))
    torch.save(agent.state_dict(), path := tmp_path / "ppo.pth")
    options, unit = {"encoder.activation": "tanh"}, f"Box(-1,1,({outputs},))"
    with pytest.raises(RlzooError) as asked:
        rlzoo.load(path, options=options)
    assert unit in str(asked.value) and ("discrete" in str(asked.value)) == (outputs > 1)
    with pytest.raises(RlzooError, match=r"mean_activation=tanh or .*mean_activation=none"):
        rlzoo.load(path, None, unit, options=options)
    bare = rlzoo.load(path, None, unit, options=options | {"head.mean_activation": "none"})
    hold(bare, steps(5), lambda obs: agent.actor(obs).clamp(-1, 1))
    options["head.mean_activation"] = "tanh"
    model = rlzoo.load(path, None, unit, options=options)
    hold(model, steps(5), lambda obs: agent.actor(obs).tanh())
    assert count(model) == count(agent)
    wide = f"Box(-2,2,({outputs},))"
    with pytest.raises(RlzooError, match=r"head\.rescale=false or"):
        rlzoo.load(path, None, wide, options=options)
    model = rlzoo.load(path, None, wide, options=options | {"head.rescale": True})
    hold(model, steps(5), lambda obs: 2 * agent.actor(obs).tanh())


def test_c51(tmp_path):
    q = module({"atoms": torch.linspace(-100, 50, 7)}, network=mlp(nn.ReLU, 3 * 7))
    content = {"model_weights": q.state_dict(), "args": {"n_atoms": 7, "env_id": "CartPole-v1"}}
    inputs, outputs, _ = opened(tmp_path, content, "relu", count(q))
    wanted = q.network(inputs["obs"]).unflatten(-1, (3, 7)).softmax(-1) @ q.atoms
    close(outputs["q"], wanted, 1e-4)


@pytest.mark.parametrize(
    ("heads", "critics"), [("fc_mu", 1), ("fc_mu", 2), ("fc_mean fc_logstd", 0)]
)
def test_ddpg_td3_and_sac(tmp_path, heads, critics):
    bounds = {"action_scale": (HIGH - LOW) / 2, "action_bias": (HIGH + LOW) / 2}
    last = {name: nn.Linear(7, 2) for name in heads.split()}
    actor = module(bounds, fc1=nn.Linear(5, 8), fc2=nn.Linear(8, 7), **last)
    qs = [
        module(fc1=nn.Linear(7, 8), fc2=nn.Linear(8, 7), fc3=nn.Linear(7, 1))
        for _ in range(critics)
    ]
    content = tuple(net.state_dict() for net in (actor, *qs)) if qs else actor.state_dict()
    inputs, outputs, action = opened(tmp_path, content, "relu", sum(map(count, (actor, *qs))))

    def hidden(net, x):
        return net.fc2(net.fc1(x).relu()).relu()

    mean, *log_std = (layer(hidden(actor, inputs["obs"])) for layer in last.values())
    close(action, mean.tanh() * actor.action_scale + actor.action_bias)
    for raw in log_std:
        close(outputs["log_std"], -5 + 3.5 * (raw.tanh() + 1))
    for number, q in enumerate(qs):
        both = torch.cat([inputs["obs"], inputs["action"]], -1)
        close(outputs["q"][..., number], q.fc3(hidden(q, both))[..., 0])


@pytest.mark.parametrize("apart", [False, True])
def test_other_code_with_an_actor_and_a_critic_is_not_taken_for_ppo(tmp_path, apart):
    agent = module(actor=mlp(nn.ReLU, 2), critic=nn.Sequential(nn.Linear(5 if apart else 7, 1)))
    parts = {name: part.state_dict() for name, part in agent.named_children()}
    torch.save(parts if apart else agent.state_dict(), path := tmp_path / "ddpg.pt")
    assert read_checkpoint(path, LoadFlags()).params == count(agent)
    with pytest.raises(RlzooError, match="--act discrete:2 or"):
        rlzoo.load(path, options={"encoder.activation": "relu"})


def test_outputs_of_other_code_are_not_taken_for_choices_unasked(tmp_path):
    options, path = {"encoder.activation": "tanh"}, tmp_path / "ppo.pth"
    agent, x = module(actor=mlp(nn.Tanh, 3), critic=mlp(nn.Tanh, 1)), torch.randn(1, 2, 5)
    torch.save(agent.state_dict(), path)
    with pytest.raises(RlzooError, match="--act discrete:3"):
        rlzoo.load(path, options=options)
    close(rlzoo.load(path, None, "3", options=options)({"obs": x})[0]["logits"], agent.actor(x))
    torch.save(module(network=mlp(nn.Tanh, 3)).state_dict(), path)
    with pytest.raises(RlzooError, match="--act discrete:3"):
        rlzoo.load(path, options=options)
