"""Modules as Spinning Up saves them. It is no package, so its classes are written out here."""

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from tests.checkpoints.frameworks.holding import first_outputs, hold, steps
from tests.support import close, count, shaken


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class MLPCategoricalActor(Parts): ...


class MLPGaussianActor(Parts): ...


class MLPActor(Parts): ...


class SquashedGaussianMLPActor(Parts): ...


def mlp(inputs, outputs, last=nn.Identity):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ELU(0.5), nn.Linear(8, outputs), last())


def opened(folder, module):
    torch.save(shaken(module), folder / "model.pt")
    model = rlzoo.load(folder / "model.pt")
    assert count(model) == count(module)
    return model


def test_on_policy_actors(tmp_path):
    obs, critic = torch.randn(3, 5), Parts(v_net=mlp(5, 1))
    actor = MLPCategoricalActor(logits_net=mlp(5, 3))
    outputs = first_outputs(opened(tmp_path, Parts(pi=actor, v=critic)), obs)
    close(outputs["logits"], actor.logits_net(obs).detach())
    close(outputs["value"], critic.v_net(obs)[:, 0].detach())
    actor = MLPGaussianActor(log_std=nn.Parameter(torch.zeros(2)), mu_net=mlp(5, 2))
    model = opened(tmp_path, Parts(pi=actor, v=critic))
    hold(model, steps(5), actor.mu_net)
    close(first_outputs(model, obs)["log_std"][0], actor.log_std.detach())


@pytest.mark.parametrize("limit", [np.float32(2), 2.0, torch.tensor([2.0, 2.0])])
def test_off_policy_actors_keep_their_limit(tmp_path, limit):
    actor, critic = MLPActor(pi=mlp(5, 2, nn.Tanh), act_limit=limit), Parts(q=mlp(7, 1))
    model = opened(tmp_path, Parts(pi=actor, q=critic))
    hold(model, steps(5), lambda obs: 2 * actor.pi(obs))
    inputs = model.example_inputs(3, 1)
    close(model(inputs)[0]["q"], critic.q(torch.cat([inputs["obs"], inputs["action"]], -1)))
    heads = {"mu_layer": nn.Linear(6, 2), "log_std_layer": nn.Linear(6, 2)}
    actor = SquashedGaussianMLPActor(net=mlp(5, 6, nn.ReLU), **heads, act_limit=limit)
    for module in (Parts(pi=actor, q1=critic, q2=Parts(q=mlp(7, 1))), actor):
        hold(opened(tmp_path, module), steps(5), lambda x: 2 * actor.mu_layer(actor.net(x)).tanh())


def test_a_changed_copy_is_not_taken_for_it(tmp_path):
    actor = MLPActor(pi=mlp(6, 2, nn.Tanh), act_limit=2.0)
    torch.save(Parts(encoder=nn.Linear(5, 6), pi=actor), tmp_path / "model.pt")
    with pytest.raises(rlzoo.RlzooError, match=r"encoder\.activation"):
        rlzoo.load(tmp_path / "model.pt")
