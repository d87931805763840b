"""Noise inputs: through a call, the Actor and an exported file."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlzoo
from rlzoo import RlzooError


class Drawing(rlzoo.Model):
    """Its action is a line of the observation, plus both noises."""

    acting_noise = ("noise.latent",)

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (3,)), spaces.Box(-np.inf, np.inf, (2,)))
        self.line = nn.Linear(3, 2)

    def noise_shapes(self):
        return {"noise.latent": (2,), "noise.extra": (2,)}

    def compute(self, inputs, state, reset):
        drawn = 3 * inputs.get("noise.latent", 0) + 4 * inputs.get("noise.extra", 0)
        return {"mean": self.line(inputs["obs"]) + drawn}, {}


def test_the_actor_draws_noise_from_its_seed_unless_it_is_deterministic():
    model, obs = Drawing(), np.zeros((4000, 3), np.float32)
    actors = [rlzoo.Actor(model, num_envs=4000, backend="eager", seed=s) for s in (1, 1, 2)]
    first, again, other = (actor(obs) for actor in actors)
    assert (first == again).all() and (first != other).any()
    assert first.std(0) == pytest.approx(5, rel=0.05)
    actors[0].deterministic = True
    assert (actors[0](obs) == model.line.bias.detach().numpy()).all()


def test_noise_of_another_shape_is_refused():
    model = Drawing()
    with pytest.raises(RlzooError, match=r"noise.latent has shape \(4, 2\).*\[B, T, 2\]"):
        model(model.example_inputs(4, 1) | {"noise.latent": torch.zeros(4, 2)})


def test_a_file_takes_only_the_noise_that_acting_needs(tmp_path):
    model, path = Drawing(), tmp_path / "drawing.onnx"
    assert list(rlzoo.export(model, path).inputs) == ["obs", "noise.latent"]
    feeds = {"obs": torch.rand(5, 3), "noise.latent": torch.randn(5, 2)}
    wanted = (model.line(feeds["obs"]) + 3 * feeds["noise.latent"]).detach()
    arrays = {name: x.numpy() for name, x in feeds.items()}
    (action,) = onnxruntime.InferenceSession(path).run(None, arrays)
    assert action == pytest.approx(wanted.numpy(), abs=1e-5)
    reopened, _ = rlzoo.load(path)({name: x[:, None] for name, x in feeds.items()})
    torch.testing.assert_close(reopened["mean"][:, 0], wanted)
