"""Faults that show on a robot: jitter, misread inputs, and networks that never learned."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.health import diagnosis as diagnosing
from rlzoo.runtime.playing import own_play
from tests.support import lively

RNG = np.random.default_rng(0)
#: A frame: two angles, gravity, two joint positions and three joint speeds.
MEAN = np.array([0, 0, -0.98, 0.8, -1.5, 0, 0, 0])
STD = np.array([0.3, 0.3, 0.05, 0.2, 0.2, 4, 5, 6])
TERMS = [range(2), range(2, 3), range(3, 5), range(5, 8)]
FRAMES = MEAN + STD * RNG.normal(size=(203, 8))


def findings(model, observations):
    return {x.code: x.message for x in rlzoo.diagnose(model, observations).findings}


def linear(weights, act):
    layer = nn.Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights])
    return rlzoo.wrap(layer, str(len(weights)), act, returns="action")


def test_a_torque_that_flips_at_every_step():
    model, env = linear([0.0, 0.0, -50.0], "Box(-2, 2, (1,))"), gymnasium.make("Pendulum-v1")
    found = diagnosing.examine(model, own_play(model, env, 200, 0, True)).diagnosis
    assert found.policy.action_flips > 0.5
    assert "action[0] in" in {x.code: x.message for x in found.findings}["jittery-actions"]


@pytest.mark.parametrize(
    ("actions", "change", "flips"),
    [
        (0.5 * (-1.0) ** np.arange(40), 0.25, 1),
        (0.05 * (-1.0) ** np.arange(40), 0.025, 0),
        (np.arange(40) / 40, 1 / 160, 0),
        (np.resize([-2.0, 0, 2, 0], 41), 0.5, 19 / 39),
    ],
)
def test_the_change_is_a_share_of_the_range(actions, change, flips):
    found = rlzoo.diagnose(linear([1.0], "Box(-2, 2, (1,))"), actions[:, None])
    assert (found.policy.action_change, found.policy.action_flips) == pytest.approx((change, flips))
    assert ("jittery-actions" in [x.code for x in found.findings]) == (flips == 1)
    assert found.scalars()["policy/action_change"] == pytest.approx(change)


def test_unrelated_rows_are_no_jitter():
    for gain in (1.0, 100.0):
        assert not findings(linear([gain], "Box(-2, 2, (1,))"), RNG.normal(size=(300, 1)))


@pytest.mark.parametrize(("name", "act"), [("mlp", "5"), ("mlp-lstm", "Box(-inf, inf, (2,))")])
@torch.no_grad()
def test_changes_are_counted_within_episodes_across_chunks(name, act, monkeypatch):
    monkeypatch.setattr(diagnosing, "_MOST_ROWS", 9)
    options = {"encoder.hiddens": [8]} | ({"core.size": 8} if "lstm" in name else {})
    model = lively(name, "3", act, options=options)
    obs, reset = 3 * torch.randn(3, 10, 3), torch.arange(30).reshape(3, 10) % 7 == 0
    moves = model.distribution(model({"obs": obs}, None, reset)[0]).mode().diff(dim=1)
    changes = moves != 0 if act == "5" else moves.abs() / 2
    wanted = changes[~reset[:, 1:]].double().mean()
    found = rlzoo.diagnose(model, obs, reset=reset).policy
    assert 0 < found.action_change == pytest.approx(float(wanted), 1e-4)


class Normalised(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("inverse", 1 / torch.tensor(std, dtype=torch.float32))
        self.out = nn.Linear(len(mean), 2)

    def forward(self, x):
        return self.out((x - self.mean) * self.inverse)


def normalised(mean=MEAN, std=STD):
    return rlzoo.wrap(Normalised(mean, std), str(len(mean)), "2", returns="logits")


def test_frames_flattened_by_time_where_training_flattened_them_by_term():
    by_time = np.concatenate([FRAMES[k : 200 + k] for k in range(4)], 1)
    by_term = [8 * k + entry for term in TERMS for k in range(4) for entry in term]
    model = normalised(np.tile(MEAN, 4)[by_term], np.tile(STD, 4)[by_term])
    assert not findings(model, by_time[:, by_term])
    found = findings(model, by_time)
    assert found["inputs-out-of-order"].startswith("obs[2], obs[3], obs[4], obs[5]")
    assert "inputs-wrong-scale" not in found


def test_a_stack_of_frames_that_share_their_statistics(tmp_path):
    np.savez(tmp_path / "frame.npz", mean=MEAN, var=STD**2)
    model = rlzoo.create_model("sb3-mlp", "Box(-inf, inf, (4, 8))", "2")
    rlzoo.save(model, tmp_path / "m.safetensors")
    model = rlzoo.load(tmp_path / "m.safetensors", normalize=tmp_path / "frame.npz")
    stacks = np.stack([FRAMES[k : 200 + k] for k in range(4)], 1)
    assert not findings(model, stacks)
    found = findings(model, stacks.transpose(0, 2, 1).reshape(200, 4, 8))
    assert "obs[0, 2]" in found["inputs-out-of-order"]


def test_two_entries_that_traded_places_within_range():
    swapped = (FRAMES * [*[1] * 5, 0.3, 1, 1])[:, [0, 1, 2, 3, 4, 6, 5, 7]]
    found = findings(normalised(std=STD * [*[1] * 5, 0.3, 1, 1]), swapped)
    assert "obs[5] fits obs[6], obs[6] fits obs[5]" in found["inputs-out-of-order"]


@pytest.mark.parametrize(
    ("scales", "says"),
    [
        ([0.05, 0.05, 0.05], "obs[5], obs[6], obs[7]: about 5"),
        ([1, 0.05, 1], "obs[6]: about"),
        ([3.4, 1, 1], "obs[5]: about 3."),
    ],
)
def test_speeds_in_another_unit(scales, says):
    scaled = FRAMES * [*[1] * 5, *scales]
    found = rlzoo.diagnose(normalised(), scaled)
    assert [x.code for x in found.findings] == ["inputs-wrong-scale"]
    assert says in found.findings[0].message
    assert [x.spread for x in found.inputs.spreads] == pytest.approx(scaled.std(0) / STD, 1e-4)


def test_what_a_sound_robot_holds_still_is_no_fault():
    held = FRAMES.copy()
    held[:, 2] = -1 + 0.001 * RNG.normal(size=len(held))
    held[:, :2] = 0.25
    assert not findings(normalised(), held)
    standing = rlzoo.diagnose(normalised(), MEAN + 0.03 * (FRAMES - MEAN))
    assert not standing.findings and "cannot be checked" in " ".join(standing.notes)


class Agent(nn.Module):
    def __init__(self, squash=None):
        super().__init__()
        self.actor = nn.Linear(8, 3)
        self.critic = nn.Sequential(
            nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1), squash or nn.Identity()
        )

    def forward(self, x):
        return self.actor(x), self.critic(x)


def agent_findings(agent):
    return findings(rlzoo.wrap(agent, "8", "3", returns="logits,value"), (FRAMES - MEAN) / STD)


@torch.no_grad()
def test_a_constant_value():
    squashed, plain = Agent(nn.Tanh()), Agent()
    assert not agent_findings(squashed) and not agent_findings(plain)
    squashed.critic[2].bias.fill_(6)
    assert "at the limit of a tanh" in agent_findings(squashed)["constant-value"]
    plain.critic[2].weight.zero_()
    assert "cannot tell good states" in agent_findings(plain)["constant-value"]


@torch.no_grad()
def test_a_policy_that_never_learned():
    agent = Agent()
    agent.actor.weight *= 3e-5
    agent.actor.bias.zero_()
    assert "uniform choice (1.099)" in agent_findings(agent)["never-learned"]
    # It has learned to prefer one action, whatever else it lacks.
    agent.actor.bias[0] = 1
    assert "never-learned" not in agent_findings(agent)
