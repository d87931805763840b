"""Actor(live=True), against the model itself after each kind of change."""

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo import Actor, RlzooError
from rlzoo.toolchain import find_compiler
from tests.support import Calls, close, lively, observations, shaken

NATIVE = pytest.param("native", marks=pytest.mark.skipif(not find_compiler(), reason="no compiler"))


def agrees(actor, model):
    obs = observations(model, 1, 3)
    with torch.no_grad():
        dist = model.distribution(model({"obs": torch.from_numpy(obs)[:, None]})[0])
    action = torch.from_numpy(actor(obs))
    close(action, dist.to_action(dist.mode())[:, 0])
    return action


def optimiser_step(model):
    model(model.example_inputs(8, 1))[0]["mean"].sum().backward()
    torch.optim.SGD(model.parameters(), 0.002).step()


def through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def new_statistics(model):
    model.update_statistics({"obs": 1 + 2 * torch.randn(50, 1, 5)})


def assigned(model):
    model.load_state_dict({n: x.clone() for n, x in model.state_dict().items()}, assign=True)
    shaken(model, 0.1)


def from_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(1.1 * vector.detach(), model.parameters())


def shared(model):
    shaken(model.share_memory(), 0.1)


@pytest.mark.parametrize("backend", ["eager", NATIVE])
def test_it_acts_on_the_current_weights_however_they_change(backend):
    model = lively("sac", "5", "box:3", options={"encoder.normalize": True}).train()
    actor = Actor(model, backend=backend, live=True, deterministic=True)
    before = agrees(actor, model)
    for change in (optimiser_step, through_data, new_statistics, assigned, from_vector, shared):
        change(model)
        after = agrees(actor, model)
        assert not torch.equal(before, after), change
        before = after
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())


def test_convs_and_the_critic_are_live_too():
    model = lively("nature-cnn", "36x36x1", "box:2")
    actor, obs = Actor(model, live=True, deterministic=True), observations(model, 1, 0)
    assert "onnx" not in actor.backend_note
    shaken(model)
    agrees(actor, model)
    last = [layer for layer in model.critic.modules() if isinstance(layer, nn.Linear)][-1]
    last.bias = nn.Parameter(last.bias.detach() + 5)
    wanted = model({"obs": torch.from_numpy(obs)[:, None]})[0]["value"][:, 0].detach()
    close(torch.from_numpy(actor.step(obs).value), wanted, 1e-4)


def test_a_wrapped_network_trains_on_and_keeps_its_mode():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model = rlzoo.wrap(network, "4", "box:2", returns="mean")
    actor = Actor(model, backend="eager", live=True, deterministic=True)
    shaken(network).train()(3 + torch.randn(16, 4))
    obs = np.full((1, 4), 3, np.float32)
    action = torch.from_numpy(actor(obs))
    assert network[1].training and network[1].num_batches_tracked == 1
    close(action, network.eval()(torch.from_numpy(obs)).detach().clamp(-1, 1))


@pytest.mark.skipif(not find_compiler(), reason="no compiler")
def test_compiled_code_is_not_chosen_where_it_would_freeze_a_plain_tensor():
    network = Calls(lambda x, layer: layer(x - layer.mean), nn.Linear(4, 2))
    network.parts[0].mean = torch.zeros(4)
    model = rlzoo.wrap(network, "4", "box:2", returns="mean")
    with pytest.raises(RlzooError, match=r"parts\.0\.mean.*register_buffer"):
        Actor(model, backend="native", live=True)
    actor = Actor(model, live=True, deterministic=True)
    network.parts[0].mean += 0.5
    agrees(actor, model)
    network.parts[0].mean = torch.ones(4)
    agrees(actor, model)


def test_what_it_cannot_follow_is_named():
    model = lively("mlp", "4", "box:2")
    actor, obs = Actor(model, backend="eager", live=True, deterministic=True), np.ones((1, 4))
    model.double()
    with pytest.raises(RlzooError, match=r"weight is now float64 .* made for float32"):
        actor(obs)
    shaken(model.float())
    agrees(actor, model)
    model.head.out.weight.data[0, 0] = np.nan
    with pytest.raises(RlzooError, match=r"head\.out\.weight"):
        actor(obs)
    model.head.out = nn.Linear(256, 2)
    with pytest.raises(RlzooError, match=r"head\.out was replaced"):
        actor(obs)


def test_nothing_that_needs_a_copy_is_live():
    model = lively("mlp")
    with pytest.raises(RlzooError, match=r"onnx back end .* cannot be live"):
        Actor(model, backend="onnx", live=True)
    for dtype in ("int8", "bfloat16"):
        with pytest.raises(RlzooError, match=f"model is float32 and the Actor {dtype}"):
            Actor(model, dtype=dtype, live=True)
    actor, before = Actor(model, backend="eager", live=True), model.head.out.weight.clone()
    actor.load_weights(model)
    with pytest.raises(RlzooError, match="no weights of its own"):
        actor.load_weights(lively("mlp"))
    assert torch.equal(model.head.out.weight, before)
