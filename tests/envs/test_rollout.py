import gymnasium
import numpy as np

import rlzoo
from rlzoo.envs.rollout import Episode, Rollout


def lean(obs):
    return (obs[..., 2] + 0.1 * obs[..., 3] > 0).astype(np.int64)


def test_a_batch_plays_each_episode_as_a_plain_loop_does():
    def make():
        return gymnasium.make("CartPole-v1", max_episode_steps=150)

    wanted, env = {}, make()
    for seed in range(12):
        (obs, _), length, terminated, truncated = env.reset(seed=seed), 0, False, False
        while not (terminated or truncated):
            # Pushing the wrong way at first ends some episodes early.
            obs, _, terminated, truncated, _ = env.step(lean(obs) if obs[0] > -0.02 else 0)
            length += 1
        wanted[seed] = length, terminated, truncated and not terminated

    waiting = (Episode(make(), seed) for seed in range(12))
    model = rlzoo.create_model("sb3-mlp", env.observation_space, env.action_space)
    rollout = Rollout(
        model, lambda obs, **_: lean(obs) * (obs[:, 0] > -0.02), lambda _: next(waiting, None), 5
    )
    ended = [episode for step in rollout for episode in step.ended]
    assert {x.seed: (x.length, x.terminated, x.truncated) for x in ended} == wanted
    assert {x.truncated for x in ended} == {True, False}
