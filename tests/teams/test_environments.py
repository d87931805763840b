"""PettingZoo's parallel environments, in Python and as --env."""

import runpy

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4

import rlzoo
from tests.support import lively, write

SPREAD = "mpe2.simple_spread_v4"
# Agent n leaves after 2n + 2 steps, and may only take the action (time + n) % 4.
RELAY = """
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

class Relay(ParallelEnv):
    metadata = {}
    possible_agents = ["a", "b", "c"]

    def __init__(self, masks="info", odd=False):
        self.masks, self.odd = masks, odd

    def observation_space(self, agent):
        own = spaces.Box(0, 9, (2,))
        if self.masks == "info":
            return own
        return spaces.Dict(observation=own, action_mask=spaces.MultiBinary(4))

    def action_space(self, agent):
        return spaces.Discrete(5 if self.odd and agent == "c" else 4)

    def legal(self, agent):
        return (self.time + "abc".index(agent)) % 4

    def seen(self, agents):
        masks = {a: {"action_mask": np.eye(4, dtype=np.int8)[self.legal(a)]} for a in agents}
        obs = {a: np.float32([self.time, 1 + "abc".index(a)]) for a in agents}
        if self.masks == "info":
            return obs, masks
        return {a: {"observation": obs[a], **masks[a]} for a in agents}, {a: {} for a in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self.seen(self.agents)

    def step(self, actions):
        assert actions == {a: self.legal(a) for a in self.agents}, actions
        self.time += 1
        ended = {a: self.time == 2 + 2 * "abc".index(a) for a in actions}
        self.agents = [a for a in actions if not ended[a]]
        obs, infos = self.seen(actions)
        return obs, dict.fromkeys(actions, 1), ended, dict.fromkeys(actions, False), infos

def evened(env):
    env.odd = False
    return env
"""


@pytest.fixture
def relay(tmp_path):
    return write(tmp_path, "relay.py", RELAY)


def test_the_team_sees_and_does_what_mpe2s_agents_do():
    team, own = rlzoo.TeamEnv(simple_spread_v4.parallel_env()), simple_spread_v4.parallel_env()
    assert team.agent_action_space == spaces.Discrete(5)
    (obs, _), (seen, _) = team.reset(seed=3), own.reset(seed=3)
    for step in range(25):
        assert obs in team.observation_space
        np.testing.assert_array_equal(obs["agents"], [seen[a] for a in own.possible_agents])
        np.testing.assert_array_equal(obs["state"], own.state())
        action = team.action_space.sample()
        obs, reward, terminated, truncated, _ = team.step(action)
        seen, rewards, *_ = own.step(dict(zip(own.possible_agents, action, strict=True)))
        assert reward == pytest.approx(sum(rewards.values()))
        assert (terminated, truncated) == (False, step == 24)


def test_forward_gets_the_return_of_a_loop_written_out(cli, tmp_path):
    model = lively("qmix", "Dict(agents=2x12, state=24)", "5")
    rlzoo.save(model, path := tmp_path / "team.safetensors")
    ran = cli("forward", path, "--env", SPREAD, "--env-arg", "N=2", "--steps", 25, "--json")
    env, total = simple_spread_v4.parallel_env(N=2), 0
    actor, (seen, _) = rlzoo.Actor(model, backend="eager", deterministic=True), env.reset(seed=0)
    while env.agents:
        action = actor(np.stack([seen[agent] for agent in env.agents])[None])[0]
        seen, rewards, *_ = env.step(dict(zip(env.agents, action, strict=True)))
        total += sum(rewards.values())
    assert ran.json["rollout"]["returns"] == [pytest.approx(total)]


@pytest.mark.parametrize(("name", "masks"), [("qmix", "info"), ("mappo", "obs")])
def test_forward_obeys_masks_and_drops_the_agents_that_left(cli, relay, tmp_path, name, masks):
    env = ("--env", f"{relay}:Relay", "--env-arg", f"masks={masks}")
    cli("export", name, *env, "-o", path := tmp_path / "team.safetensors")
    ran = cli("forward", path, *env, "--steps", 13, "--seq", 8, "--sample", "--json")
    assert ran.json["rollout"]["returns"] == [2 + 4 + 6] * 2
    assert ran.json["rollout"]["lengths"] == [6, 6]
    assert ran.json["action"] == [[1, 2, 3]] and "no state()" in ran.err


def test_an_agent_that_left_observes_zeros(relay):
    team = rlzoo.TeamEnv(runpy.run_path(str(relay))["Relay"]())
    _, info = team.reset()
    for _ in range(3):
        obs, reward, *_, info = team.step(info["action_mask"].argmax(1))
    assert obs["agents"].tolist() == [[0, 0], [3, 2], [3, 3]]
    assert obs["state"].tolist() == [0, 0, 3, 2, 3, 3]
    assert (reward, info["active"].tolist()) == (2, [False, True, True])
    with pytest.raises(
        rlzoo.RlzooError, match=r"shape \(\), but a row for each agent makes \(3,\)"
    ):
        team.step(1)


def test_other_commands_take_it(cli, relay):
    env = ("--env", f"{relay}:Relay")
    listed = cli("list", "*m*", *env, "--json").json["models"]
    assert [row["name"] for row in listed] == ["qmix", "mappo"]
    [found] = cli("diagnose", "mappo", *env, "--steps", 24, "--json").json["models"]
    assert found["policy"]["entropy"] is not None
    compared = cli("diff", "vdn", "qmix", *env, "--steps", 12, "--json").json
    assert compared["actions"]["agreement"] == 1
    padded = ("--env-arg", "odd=true", "--wrap", f"{relay}:evened")
    assert cli("inspect", "vdn", *env, *padded, "--json").json["act"] == "Discrete(4)"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("vdn --env mpe2.simple_tag_v4", "same observation space, but adversary_0 has Box"),
        ("vdn --env {relay}:Relay --env-arg odd=true", "a has Discrete(4) and c has Discrete(5)"),
        (f"vdn --env {SPREAD}:env", "Name its parallel_env"),
        ("vdn --env mpe2.simple_spread_v1", "Did you mean simple_spread_v4"),
        ("vdn --env mpe2.all_modules", "has no parallel_env"),
        (f"vdn --env {SPREAD} --wrap stack:2", "is for one agent"),
        (f"mlp --env {SPREAD} --steps 5", "mlp has no axis of agents"),
    ],
)
def test_what_cannot_be_played_is_named(cli, relay, arguments, cause):
    words = [word.format(relay=relay) for word in arguments.split()]
    assert cause in " ".join(cli("forward", *words, status=2).err.split())
