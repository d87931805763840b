"""The policy.pth of an archive by itself, against SB3's own predict."""

import zipfile

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.support import SpacesOnly, shaken

VECTOR, BOX, THREE = spaces.Box(-9, 9, (5,)), spaces.Box(-2, 3, (2,)), spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
SMALL = {"buffer_size": 1}


def unzipped(folder, algorithm, obs, act, members=None, policy="MlpPolicy", **arguments):
    settings = {"net_arch": [7, 6], "activation_fn": nn.ELU} | arguments.pop("settings", {})
    agent = algorithm(policy, SpacesOnly(obs, act), policy_kwargs=settings, **arguments)
    shaken(agent.policy)
    agent.save(folder / "agent.zip")
    with zipfile.ZipFile(folder / "agent.zip") as archive:
        archive.extractall(folder / "agent", members)
    return agent, folder / "agent/policy.pth"


def hold(model, agent):
    actor, state = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True), None
    for _ in range(3):
        obs = np.stack([agent.observation_space.sample() for _ in range(3)])
        wanted, state = agent.predict(obs, state, deterministic=True)
        np.testing.assert_allclose(actor(obs), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "obs", "act", "arguments", "keys"),
    [
        (sb3.PPO, VECTOR, spaces.MultiDiscrete([2, 3]), {}, "act"),
        (sb3.PPO, VECTOR, BOX, {}, "act"),
        (sb3.PPO, VECTOR, BOX, {"use_sde": True}, "act head.kind"),
        (sb3.A2C, IMAGE, THREE, {"policy": "CnnPolicy"}, "obs act"),
        (sb3.DQN, VECTOR, THREE, SMALL, ""),
        (sb3.SAC, VECTOR, BOX, SMALL, "act"),
        (sb3.TD3, VECTOR, BOX, SMALL, "act"),
        (sb3_contrib.QRDQN, VECTOR, THREE, SMALL, "act"),
        (sb3_contrib.RecurrentPPO, VECTOR, THREE, {"policy": "MlpLstmPolicy"}, "act"),
    ],
)
def test_it_asks_for_what_the_archive_would_say(tmp_path, algorithm, obs, act, arguments, keys):
    agent, path = unzipped(tmp_path, algorithm, obs, act, ["policy.pth"], **arguments)
    lone, whole = (read_checkpoint(x, LoadFlags()) for x in (path, tmp_path / "agent.zip"))
    assert lone.params == whole.params
    assert {question.key for question in lone.questions} == {"encoder.activation", *keys.split()}
    options = {"encoder.activation": "elu"} | (
        {"head.kind": "stochastic"} if "kind" in keys else {}
    )
    hold(rlzoo.load(path, obs if "obs" in keys else None, act, options=options), agent)
    with pytest.raises(RlzooError):
        rlzoo.load(path, "6", act, options=options)


def test_the_rest_of_the_archive_beside_it_answers(tmp_path):
    agent, path = unzipped(tmp_path, sb3.PPO, VECTOR, BOX)
    hold(rlzoo.load(path), agent)
    (path.parent / "data").unlink()
    hold(rlzoo.load(tmp_path), agent)
