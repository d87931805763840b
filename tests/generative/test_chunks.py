"""Action chunks in the Actor, for the zoo's models and for a user's own."""

import numpy as np
import pytest
import torch

import rlzoo
from rlzoo import Actor, RlzooError
from rlzoo.spaces.parse import read_space
from tests.support import SMALL, close, lively


class Counting(rlzoo.Model):
    """Its chunk counts on from the observation, and its state counts the episode's steps."""

    def __init__(self):
        super().__init__(read_space("1", "obs"), read_space("Box(-999, 999, (2,))", "act"))
        self.gain = torch.nn.Parameter(torch.ones(()))

    def initial_state(self, batch):
        return {"steps": torch.zeros(batch)}

    def forward(self, inputs, state=None, reset=None):
        steps, chunks = state["steps"], []
        for time, obs in enumerate(inputs["obs"].unbind(1)):
            steps = steps if reset is None else steps * ~reset[:, time]
            counted = self.gain * obs + torch.arange(3)
            chunks.append(torch.stack([counted, steps[:, None].expand_as(counted)], -1))
            steps = steps + 1
        return {"action_chunk": torch.stack(chunks, 1)}, {"steps": steps}


def played(actor, resets):
    """[step, environment, entry], where each observation is ten times the number of its step."""
    seen = (np.full((actor.num_envs, 1), 10 * t, np.float32) for t in range(len(resets)))
    return np.stack([actor(obs, reset=reset) for obs, reset in zip(seen, resets, strict=True)])


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_each_environment_plays_its_own_chunk_and_drops_it_at_a_reset(backend):
    model = rlzoo.wrap(net := Counting(), net.obs_space, net.act_space)
    resets = np.zeros((8, 2), bool)
    resets[1, 1] = resets[5, 1] = True
    counted, steps = played(Actor(model, num_envs=2, backend=backend), resets).T.tolist()
    assert counted == [[0, 1, 2, 30, 31, 32, 60, 61], [0, 10, 11, 12, 40, 50, 51, 52]]
    assert steps == [[0, 0, 0, 3, 3, 3, 6, 6], [0, 0, 0, 0, 3, 0, 0, 0]]


def tiny(name, act="box:2"):
    # From the top level, an untrained U-Net would leave every action at a bound.
    few = {"diffusion.levels": 100, "diffusion.steps": 2} if name == "diffusion-policy" else {}
    return lively(name, "1", act, options=SMALL[name] | few)


@pytest.mark.parametrize(("name", "part"), [("act", "transformer"), ("diffusion-policy", "unet")])
def test_the_network_runs_only_when_a_chunk_is_needed(name, part, monkeypatch):
    model = tiny(name)
    actor, calls = Actor(model, num_envs=2, backend="eager"), []
    kind = type(getattr(model, part))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *given: calls.append(1) or forward(*given))
    ran = []
    for _ in range(2 * model.chunk_length):
        calls.clear()
        actor(np.zeros((2, 1), np.float32))
        ran.append(bool(calls))
    assert ran == ([True] + [False] * (model.chunk_length - 1)) * 2


@pytest.mark.parametrize("name", ["act", "diffusion-policy"])
@torch.no_grad()
def test_the_actor_plays_what_the_sequence_gives(name):
    model, obs, reset = tiny(name), torch.randn(3, 9, 1), torch.zeros(3, 9, dtype=torch.bool)
    reset[1, 2] = reset[2, 3] = reset[2, 4] = True
    chunks = model({"obs": obs}, None, reset)[0]["action_chunk"]
    assert (chunks.abs() < 0.99).float().mean() > 0.3
    actor, decided = Actor(model, num_envs=3, backend="eager", deterministic=True), torch.zeros(3)
    for t in range(9):
        decided = torch.where(reset[:, t] | (t - decided == model.chunk_length), t, decided).long()
        action = actor(obs[:, t].numpy(), reset=reset[:, t].numpy())
        close(torch.from_numpy(action), chunks[torch.arange(3), decided, t - decided], 1e-4)


def test_the_state_carries_a_chunk_to_another_actor():
    first, second = (
        Actor(tiny("act", "Dict(arm=box:2, grip=box:1)"), backend="eager") for _ in range(2)
    )
    obs = np.ones((1, 1), np.float32)
    first(obs)
    second.state = state = first.state
    assert state["actions_left"] == [3]
    assert np.array_equal(second(0 * obs)["arm"], state["action_chunk.arm"][:, 1])
    with pytest.raises(RlzooError, match="must be from 0 to 4"):
        second.state = state | {"actions_left": np.array([5])}
    with pytest.raises(RlzooError, match="which is missing"):
        second.state = {"actions_left": np.array([2])}


@pytest.mark.parametrize("when", [0, 1])
def test_a_refused_step_leaves_the_chunk_the_window_and_the_noise(when):
    model = tiny("diffusion-policy")
    refusing, plain = (Actor(model, backend="eager", seed=0) for _ in range(2))
    for time in range(5):
        obs = np.full((1, 1), time, np.float32)
        if time == when:
            with pytest.raises(RlzooError, match="NaN"):
                refusing(obs * np.nan)
        assert np.array_equal(refusing(obs), plain(obs))
