"""Holding a Model against its library's own way of acting."""

from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium import spaces

import rlzoo
from rlzoo.spaces.leaves import leaves_of
from rlzoo.spaces.parse import read_space
from tests.support import observations

ENVS = 3
BOX = spaces.Box(np.float32([-2, 0, -0.5]), np.float32([2, 5, 0.5]))


def space(text, role="obs"):
    return read_space(text, role)


@dataclass
class Case:
    network: object
    obs: object
    act: object
    #: The library's actions for a batch of observations and of reset flags.
    theirs: object
    options: dict = field(default_factory=dict)

    def wrapped(self):
        return rlzoo.wrap(self.network, self.obs, self.act, options=self.options)


def assert_plays_alike(model, theirs, backend="eager"):
    actor = rlzoo.Actor(model, num_envs=ENVS, deterministic=True, backend=backend)
    for step in range(6):
        obs = observations(model, ENVS, step)
        for leaf in model.mask_leaves:
            leaf.pick(obs)[:, step % leaf.size] = 0
        reset = (np.arange(ENVS) == step - 3) | (step == 0)
        ours = actor(obs, reset=reset)
        with torch.no_grad():
            wanted = theirs(obs, reset)
        for leaf in leaves_of(model.act_space):
            got = leaf.pick(ours)
            np.testing.assert_allclose(got, np.reshape(leaf.pick(wanted), got.shape), atol=1e-4)


def assert_works_everywhere(case, folder):
    """It passes the checks, exports, and acts as its library does when it is compiled."""
    model = case.wrapped()
    rlzoo.check_model(model)
    # An export is compared with the model as it is written.
    rlzoo.export(model, folder / "policy.onnx")
    assert_plays_alike(model, case.theirs, "native")


def macs_of(*layers):
    """Those of the dense layers and the recurrent ones in these modules, for one step."""
    weights = {p for layer in layers for p in layer.parameters() if p.dim() == 2}
    return sum(p.numel() for p in weights)
