"""Each episode is what a plain loop plays from its seed, whatever else is played."""

import random
from functools import partial

import gymnasium
import joblib
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper

import rlzoo
from rlzoo.envs.making import make_env
from rlzoo.evaluation import statistics
from rlzoo.evaluation.episodes import Player, Setup
from rlzoo.evaluation.perturbations import Perturb, measure_units
from tests.evaluation.envs import Choosy, Drift, Worn
from tests.support import ROOT, SMALL, SpacesOnly, lively, shaken

evaluate = partial(rlzoo.evaluate, backend="eager")
RECURRENT = {"encoder.hiddens": [16], "core.size": 8, "core.prev_action": True}
RECURRENT |= {"core.prev_reward": True}


def model_for(env, name="mlp-lstm", options=RECURRENT):
    return lively(name, env.observation_space, env.action_space, options=options)


@pytest.fixture(scope="module")
def policy():
    return model_for(Drift)


@pytest.mark.parametrize("algorithm", [PPO, RecurrentPPO])
def test_returns_equal_a_loop_over_sb3s_predict(algorithm, tmp_path):
    name = "MlpPolicy" if algorithm is PPO else "MlpLstmPolicy"
    small = {} if algorithm is PPO else {"lstm_hidden_size": 8}
    agent = algorithm(name, "CartPole-v1", seed=1, policy_kwargs=small)
    shaken(agent.policy, 1.0)
    agent.save(tmp_path / "agent.zip")
    env, wanted = gymnasium.make("CartPole-v1"), []
    for seed in range(7, 43):
        (obs, _), state, total, done = env.reset(seed=seed), None, 0, False
        while not done:
            action, state = agent.predict(obs, state, deterministic=True)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
        wanted.append(total)
    got = evaluate(rlzoo.load(tmp_path / "agent.zip"), "CartPole-v1", episodes=36, seed=7)
    assert got.returns == wanted and len(set(wanted)) > 1


@pytest.mark.parametrize(
    ("env", "name", "options", "keywords"),
    [
        (Drift, "mlp-lstm", RECURRENT, {}),
        (Drift, "sb3-mlp", {}, {"perturbation": {"obs-noise": 0.1, "repeat": 0.3, "delay": 1}}),
        (Drift, "fql", SMALL["fql"], {}),
        (Drift, "act", SMALL["act"], {}),
        (Choosy, "mlp-lstm", RECURRENT, {}),
        (Worn, "sb3-mlp", {}, {}),
        (partial(Drift, shared=True), "sb3-mlp", {}, {}),
    ],
)
def test_an_episode_depends_only_on_its_seed(env, name, options, keywords):
    play = partial(evaluate, model_for(env(), name, options), env, **keywords)
    all_of_them = play(episodes=36).returns
    assert len(set(all_of_them)) > 3
    assert play(episodes=6, seed=30, num_envs=2).returns == all_of_them[30:]
    assert play(episodes=1, seed=35).returns == all_of_them[35:]


def test_a_single_environment_plays_the_same_and_stays_open(policy):
    env = Drift()
    env.close = pytest.fail
    assert evaluate(policy, env, episodes=5).returns == evaluate(policy, Drift, episodes=5).returns
    assert len(env.actions) == 1 + 4 + 7 + 10 + 1


def test_noise_goes_on_from_one_block_to_the_next():
    model, make = model_for(Drift, "sb3-mlp", {}), partial(Drift, fault="endless")
    play = partial(evaluate, model, make, max_steps=70)
    assert play(episodes=34).returns[33] == play(episodes=1, seed=33).returns[0]


def test_workers_play_the_same_episodes_with_the_users_own_network():
    model = rlzoo.create_model(f"{ROOT}/examples/ppo.py:Agent", "4", "2")
    gymnasium.register("OwnPole-v0", "gymnasium.envs.classic_control:CartPoleEnv")
    play = partial(evaluate, model, "OwnPole-v0", episodes=70)
    wanted = play().returns
    assert play(jobs=2).returns == wanted
    with joblib.parallel_config(backend="threading"):
        assert play(jobs=2).returns == wanted


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_users_environment_changes_no_file(policy, jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sim.py").write_text(
        "from tests.evaluation.envs import Drift\n"
        "class Logged(Drift):\n"
        "    def step(self, action):\n"
        "        with open('log.txt', 'a') as log:\n"
        "            log.write('step')\n"
        "        return super().step(action)\n"
    )
    assert evaluate(policy, "sim.py:Logged", episodes=2, jobs=jobs).lengths == [1, 4]
    assert not (tmp_path / "log.txt").exists()


def test_the_callers_generators_are_left_as_they_were(policy):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    evaluate(policy, partial(Drift, shared=True), episodes=3)
    assert states() == before


def test_truncation_and_success(policy):
    result = evaluate(policy, Drift, episodes=8, max_steps=7)
    assert result.lengths == [1, 4, 7, 7] * 2
    assert (result.truncated, result.success) == (0.25, 0.25)


def test_normalised_rewards_do_not_count(policy):
    scaled = evaluate(policy, lambda: gymnasium.wrappers.NormalizeReward(Drift()), episodes=4)
    assert scaled.returns == evaluate(policy, Drift, episodes=4).returns


def test_an_atari_episode_is_the_whole_game_with_its_true_score():
    def make():
        game = gymnasium.wrappers.RecordEpisodeStatistics(make_env("SpaceInvadersNoFrameskip-v4"))
        games.append(game)
        return AtariWrapper(game, screen_size=4)

    games = []
    model = rlzoo.create_model("sb3-mlp", make().observation_space, games[0].action_space, seed=0)
    (score,) = evaluate(model, make, episodes=1).returns
    assert [score] == list(games[-1].return_queue) and score > 20


def test_an_sb3_policy_on_images_takes_the_environments_own_layout(tmp_path):
    class Pictures(SpacesOnly):
        def step(self, action):
            return self.picture, float(action), True, False, {}

        def reset(self, *, seed=None, options=None):
            self.picture = np.random.default_rng(seed).integers(0, 256, (36, 40, 3), np.uint8)
            return self.picture, {}

    env = Pictures(
        gymnasium.spaces.Box(0, 255, (36, 40, 3), np.uint8), gymnasium.spaces.Discrete(9)
    )
    small = {"features_extractor_kwargs": {"features_dim": 16}}
    agent = PPO("CnnPolicy", env, n_steps=64, seed=0, policy_kwargs=small)
    agent.save(tmp_path / "cnn.zip")
    wanted = [agent.predict(env.reset(seed=n)[0], deterministic=True)[0] for n in range(8)]
    assert evaluate(rlzoo.load(tmp_path / "cnn.zip"), env, episodes=8).returns == wanted


@pytest.mark.parametrize("count", [2, 3, 7, 20, 1001, 100_000])
def test_statistics_are_scipys(count):
    x = np.random.default_rng(0).exponential(size=count).tolist()
    interval = stats.t.interval(0.95, count - 1, np.mean(x), stats.sem(x))
    assert statistics.mean_interval(x) == pytest.approx(interval, rel=1e-6)
    assert statistics.interquartile_mean(x) == pytest.approx(stats.trim_mean(x, 0.25))


def perturbed(perturbation, units=None, steps=400):
    """The actions that reach the environment, and how far observations are from its own."""
    inner = Drift(fault="endless")
    env = Perturb(perturbation, units or {})(inner)
    env.reset(seed=0)
    sent = [np.full(2, n / 10_000, np.float32) for n in range(steps)]
    errors = [env.step(action)[0] - inner.x for action in sent]
    return np.array(inner.actions), np.array(sent), np.array(errors)


def test_each_perturbation_does_what_it_says():
    got, sent, _ = perturbed({"delay": 2})
    assert (got[2:] == sent[:-2]).all() and (got[:2] == sent[0]).all()
    got, sent, _ = perturbed({"repeat": 0.25})
    held = (got[1:] == got[:-1]).all(1)
    assert held.mean() == pytest.approx(0.25, abs=0.06) and (got[1:] == sent[1:])[~held].all()
    units = {"obs": np.array([0, 1, 2, 3, 4]), "action": np.full(2, 2.0)}
    got, sent, errors = perturbed({"obs-noise": 0.5, "action-noise": 0.05}, units)
    assert errors.std(0) == pytest.approx(0.5 * units["obs"], rel=0.12)
    assert (got - sent).std() == pytest.approx(0.1, rel=0.1)


def test_noise_is_in_units_of_the_spread_in_play_and_of_the_actions_range(policy):
    seen = []

    def make():
        return gymnasium.wrappers.TransformObservation(Drift(), lambda x: seen.append(x) or x, None)

    units = measure_units(Player(Setup(policy, make, True, backend="eager")))
    assert units["obs"] == pytest.approx(np.std(seen, 0), rel=1e-4)
    assert units["action"].tolist() == [2, 2]


@pytest.mark.parametrize("perturbation", [{}, {"delay": 2}, {"repeat": 0.5}])
def test_an_environment_may_scale_its_action_in_place(perturbation):
    def returns(scale):
        def make():
            return gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), scale, None)

        how = {"episodes": 2, "max_steps": 20, "backend": "eager", "perturbation": perturbation}
        return rlzoo.evaluate(model, make, **how).returns

    options = {"core.size": 4, "core.prev_action": True}
    model = rlzoo.create_model("lstm", "3", "Box(-2, 2, (1,), float32)", options=options)
    assert returns(lambda x: np.multiply(x, 0.5, out=x)) == returns(lambda x: 0.5 * x)
