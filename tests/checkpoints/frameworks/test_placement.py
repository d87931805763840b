"""Layers in a row become the zoo's policy, whichever library they came from."""

from itertools import pairwise
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.frameworks.framework import rebuilt_from
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Normaliser, PerKey, activated
from rlzoo.checkpoints.policy.network import Network
from rlzoo.errors import RebuildError, RlzooError
from rlzoo.torch_tools.sizes import count_parameters


def layers(*modules):
    named = {
        f"{number}.net.{name}": tensor
        for number, module in enumerate(modules)
        for name, tensor in module.state_dict().items()
    }
    return LayerReader(named).layers(*(f"{n}.net" for n in range(len(modules))), norms=True)


def mlp(*widths, activation=nn.Tanh, last=True):
    pairs = [(nn.Linear(a, b), activation()) for a, b in pairwise(widths)]
    modules = [module for pair in pairs for module in pair]
    return nn.Sequential(*(modules if last else modules[:-1]))


def opened(describe):
    return rebuilt_from(Checkpoint(Path("file.pt"), "a library", {}, 0, ""), describe)


def outputs(model, obs, **inputs):
    inputs |= obs if isinstance(obs, dict) else {"obs": obs}
    with torch.no_grad():
        results = model({name: x[:, None] for name, x in inputs.items()})[0]
    return {name: x[:, 0] for name, x in results.items()}


def test_a_trunk_is_shared_and_each_part_keeps_its_activation():
    trunk = mlp(5, 8, 7)
    actor, critic = (mlp(7, 6, n, activation=nn.ReLU, last=False) for n in (3, 1))
    ends = [activated(layers(end), "relu") for end in (actor, critic)]
    model = opened(
        lambda told: Network(
            layers(trunk) + ends[0], told.discrete(3), [layers(trunk) + ends[1]], activation="tanh"
        )
    ).model()
    x = torch.randn(4, 5)
    torch.testing.assert_close(outputs(model, x)["logits"], actor(trunk(x)))
    torch.testing.assert_close(outputs(model, x)["value"], critic(trunk(x))[:, 0])
    assert count_parameters(model) == sum(map(count_parameters, (trunk, actor, critic)))


def test_keys_are_joined_in_the_librarys_order():
    convs = nn.Sequential(
        nn.Conv2d(2, 3, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 5), nn.Tanh()
    )
    dense, last = mlp(4, 6), mlp(11, 9, 2, last=False)
    normaliser = Normaliser(torch.randn(4), torch.rand(4), 1e-5, clip=1.0)
    keyed = PerKey({"z": [normaliser, *layers(dense)], "image": layers(convs)})
    checkpoint = opened(lambda told: Network([keyed, *layers(last)], told.discrete(2)))
    assert [question.key for question in checkpoint.questions] == [
        *("encoder.filters", "obs", "encoder.activation")
    ]
    options = {"encoder.activation": "tanh", "encoder.filters": [[3, 4, 2]]}
    model = checkpoint.model("Dict(image=Box(0,1,(2,8,8)), z=4, idle=3)", options=options)
    image, z = torch.rand(3, 2, 8, 8), torch.randn(3, 4)
    normal = ((z - normaliser.mean) / (normaliser.var + 1e-5).sqrt()).clamp(-1, 1)
    found = outputs(model, {"obs.image": image, "obs.z": z})["logits"]
    torch.testing.assert_close(found, last(torch.cat([dense(normal), convs(image)], 1)))
    with pytest.raises(RlzooError, match="fit an observation such as"):
        checkpoint.model("Dict(image=Box(0,1,(2,12,12)), z=4)", options=options)


def test_dueling_streams_part_where_their_layers_differ():
    trunk, advantage, value = mlp(4, 8), mlp(8, 5, 3, last=False), mlp(8, 5, 1, last=False)
    network = Network(layers(trunk, advantage), spaces.Discrete(3), options={"head.kind": "q"})
    network.dueling, network.activation = layers(trunk, value), "tanh"
    x = torch.randn(2, 4)
    gains = advantage(trunk(x))
    expected = value(trunk(x)) + gains - gains.mean(-1, keepdim=True)
    torch.testing.assert_close(outputs(opened(lambda _: network).model(), x)["q"], expected)


def test_critics_that_read_raw_actions_give_the_same_values():
    actor, *critics = mlp(4, 8, 2, last=False), *(mlp(6, 7, 1, last=False) for _ in range(2))
    options = {"head.kind": "deterministic", "critic.kind": "q"}
    network = Network(layers(actor), spaces.Box(-1, 5, (2,)), list(map(layers, critics)))
    network.options, network.activation, network.raw_actions = options, "tanh", True
    x, action = torch.randn(3, 4), torch.rand(3, 2)
    expected = torch.cat([critic(torch.cat([x, action], 1)) for critic in critics], 1)
    found = outputs(opened(lambda _: network).model(), x, action=action)["q"]
    torch.testing.assert_close(found, expected)


def test_a_critic_without_a_place_is_left_out_with_a_note():
    actor, critic = mlp(4, 8, 2, last=False), mlp(4, 8, 3, last=False)
    network = Network(layers(actor), spaces.Discrete(2), [layers(critic)], activation="tanh")
    model = opened(lambda _: network).model()
    assert count_parameters(model) == count_parameters(actor)
    assert any("critic is left out" in note for note in model.notes)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        ([nn.Tanh(), nn.Dropout()], "more than an activation"),
        ([nn.PReLU()], "not a plain dense"),
        ([nn.BatchNorm1d(4), nn.ReLU()], "not a plain dense"),
    ],
)
def test_layers_that_a_file_does_not_describe_are_an_obstacle(between, reason):
    with pytest.raises(RebuildError, match=reason):
        layers(nn.Sequential(nn.Linear(3, 4), *between, nn.Linear(4, 2)))


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1,), ()])
def test_positions_show_the_order_of_norm_and_activation(order):
    between = [(nn.Tanh(), nn.LayerNorm(4))[number] for number in order]
    net = nn.Sequential(nn.Linear(3, 4), *between, nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    network = Network(layers(net), spaces.Discrete(2), activation="tanh")
    x = torch.randn(5, 3)
    torch.testing.assert_close(outputs(opened(lambda _: network).model(), x)["logits"], net(x))
