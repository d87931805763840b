"""load_weights takes the weights of exactly those models that would act alike on them."""

import numpy as np
import pytest
import torch

from rlzoo import Actor, RlzooError, create_model, wrap
from tests.support import lively, observations, write

NET = """from torch import nn
def net(obs, act, activation="Tanh", start=1.0):
    layers = nn.Sequential(nn.Linear(4, 8), getattr(nn, activation)(), nn.Linear(8, 2))
    layers[0].weight.data *= start
    return layers
"""


def acts_as(actor, model):
    obs = observations(model, 1, 0)
    wanted = Actor(model, backend="eager", deterministic=True)(obs)
    np.testing.assert_allclose(actor(obs), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "obs", "act", "ours", "theirs", "cause"),
    [
        ("iqn", "4", "3", {}, {"head.quantiles": 1}, "head.quantiles is 1"),
        ("mlp", "4", "box:1", {"core.prev_action": True}, {"core.prev_reward": True}, "prev_"),
        ("mlp", "3x4x2", "2", {}, {"either_layout": ["obs"]}, "shape of"),
        ("cnn", "4x4x2", "2", {}, {"encoder.offset": -0.5}, "offset of"),
    ],
)
def test_options_that_change_the_outputs_are_refused(name, obs, act, ours, theirs, cause):
    actor = Actor(create_model(name, obs, act, options=ours), backend="eager")
    with pytest.raises(RlzooError, match=f"{cause}.*Nothing was loaded"):
        actor.load_weights(create_model(name, obs, act, options=theirs))


@pytest.mark.parametrize(
    "theirs",
    [
        {"encoder.init": "orthogonal", "head.output_init": "normc(0.01)"},
        {"encoder.scale": 1 / 255, "encoder.scaled": ["obs"], "encoder.layout": "hwc"},
        {"encoder.filters": [[2, 3, 1, 1]], "encoder.width": 2},
    ],
)
def test_other_spellings_and_starting_weights_are_taken(theirs):
    request, filters = ("cnn", "5x5x2", "box:2"), {"encoder.filters": [[4, 3, 1]]}
    actor = Actor(lively(*request, options=filters), backend="eager", deterministic=True)
    actor.load_weights(model := lively(*request, options=filters | theirs))
    acts_as(actor, model)


@pytest.mark.parametrize("as_encoder", [False, True])
def test_a_users_options_are_tried(tmp_path, as_encoder):
    code = f"{write(tmp_path, 'net.py', NET)}:net"

    def build(**own):
        if not as_encoder:
            return lively(code, "4", "box:2", options=own)
        return lively("mlp", "4", "box:2", options={"encoder": {"kind": code, **own}})

    actor = Actor(build(), backend="eager", deterministic=True)
    actor.load_weights(model := build(start=0.5))
    with pytest.raises(RlzooError, match="another mean"):
        actor.load_weights(build(activation="ReLU"))
    acts_as(actor, model)


def test_another_network_of_the_same_class_is_refused():
    def wrapped(activation):
        layers = torch.nn.Linear(4, 8), activation(), torch.nn.Linear(8, 2)
        return wrap(torch.nn.Sequential(*layers), "box:4", "box:2")

    actor = Actor(wrapped(torch.nn.ReLU), backend="eager")
    actor.load_weights(wrapped(torch.nn.ReLU))
    with pytest.raises(RlzooError, match="computes another mean"):
        actor.load_weights(wrapped(torch.nn.Tanh))


@pytest.mark.parametrize(
    ("obs", "options", "says"),
    [("Dict(a=2, b=4)", {"shared": False}, "critic"), ("Dict(a=4, b=2)", {}, "sizes")],
)
def test_a_critic_or_leaves_that_differ_are_refused(obs, options, says):
    ours = create_model("mlp", "Dict(a=2, b=4)", "2", options={"shared": True})
    theirs = create_model("mlp", obs, "2", options={"shared": True} | options)
    with pytest.raises(RlzooError, match=says):
        Actor(ours, backend="eager").load_weights(theirs)


def test_a_previous_action_outside_the_space_is_no_state():
    actor = Actor(
        create_model("lstm", "4", "3", options={"core.prev_action": True}), backend="eager"
    )
    with pytest.raises(RlzooError, match="a choice that the space lacks"):
        actor.state = actor.state | {"prev_action": np.array([7])}
