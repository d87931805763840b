"""The connectors in an RLlib checkpoint, against the env runner that wrote it."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation

import rlzoo
from rlzoo.questions import UnansweredError
from tests.support import shaken

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner


class Mine(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


class Recorded(gymnasium.Wrapper):
    """Pendulum, with the raw observations and the actions of its last episode."""

    def __init__(self, config):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=12)
        if config.get("pictures"):
            space = gymnasium.spaces.Box(-64, 64, (3, 3, 1))
            env = TransformObservation(env, lambda x: np.outer(x, x)[..., None], space)
        super().__init__(env)

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.obs, self.steps = obs, []
        return obs, info

    def step(self, action):
        self.steps.append((self.obs, action))
        Recorded.last = self.steps
        self.obs, *rest = self.env.step(action)
        return self.obs, *rest


def saved(folder, before=(), after=(), steps=30, **settings):
    """The steps that the runner takes once its filter is frozen, and its config."""
    config = PPOConfig().environment(Recorded, disable_env_checking=True, **settings)
    config = config.rl_module(
        model_config={"fcnet_hiddens": [8], "conv_filters": [[2, 2, 1]]}
    ).env_runners(
        env_to_module_connector=lambda *_: list(before),
        module_to_env_connector=lambda *_: list(after),
        episode_lookback_horizon=3,
    )
    runner = SingleAgentEnvRunner(config=config)
    shaken(runner.module)
    if steps:
        runner.sample(num_timesteps=steps)
    runner.save_to_path(folder)
    for connector in before:
        connector._update_stats = False
    runner.sample(num_episodes=1, explore=False)
    return Recorded.last, config


def assert_acts_as(model, steps, frames=1):
    actor = rlzoo.Actor(model, backend="eager", deterministic=True)
    history = [np.zeros_like(steps[0][0])] * frames
    for obs, action in steps:
        history.append(obs)
        np.testing.assert_allclose(
            actor(np.concatenate(history[-frames:], -1)[None])[0], action, atol=1e-5
        )


@pytest.mark.parametrize(
    "settings", [{}, {"clip_by_value": 0.5}, {"de_mean_to_zero": False}, {"de_std_to_one": False}]
)
def test_a_mean_std_filter_is_applied(tmp_path, settings):
    steps, _ = saved(tmp_path, [MeanStdFilter(**settings)], normalize_actions=not settings)
    assert_acts_as(rlzoo.load(tmp_path), steps)


def test_a_filter_in_an_algorithms_checkpoint_or_named_as_a_file(tmp_path):
    steps, _ = saved(runner := tmp_path / "run/env_runner", [MeanStdFilter()])
    (modules := tmp_path / "run/learner_group/learner/rl_module").mkdir(parents=True)
    module = (runner / "rl_module").rename(modules / "default_policy")
    assert_acts_as(rlzoo.load(tmp_path / "run"), steps)
    assert_acts_as(rlzoo.load(module), steps)
    alone = module.rename(tmp_path / "module")
    state = runner / "env_to_module_connector/MeanStdFilter/state.pkl"
    assert_acts_as(rlzoo.load(alone, normalize=state), steps)


def test_a_filter_before_frame_stacking(tmp_path):
    before = [MeanStdFilter(), FrameStackingEnvToModule(num_frames=3)]
    steps, _ = saved(tmp_path, before, env_config={"pictures": True})
    assert_acts_as(model := rlzoo.load(tmp_path), steps, 3)
    assert model.training_env.stacking == "rllib-connector"


def test_a_filter_that_saw_nothing_asks(tmp_path):
    saved(tmp_path, [MeanStdFilter()], steps=0)
    with pytest.raises(UnansweredError, match=r"never updated.*--normalize FILE"):
        rlzoo.load(tmp_path)


def test_unknown_connectors_ask(tmp_path, cli):
    steps, _ = saved(tmp_path, [Mine()], [Mine()])
    error = cli("forward", tmp_path, "--env", "Pendulum-v1", status=2).err
    assert error.count("Mine") == 2
    assert "--normalize none" in error and "--set connectors=ignore" in error
    assert len(cli("inspect", tmp_path, "--json").json["questions"]) == 2
    assert_acts_as(rlzoo.load(tmp_path, normalize="none", options={"connectors": "ignore"}), steps)


def test_connectors_that_only_the_config_names_ask(tmp_path):
    _, config = saved(tmp_path / "runner", [MeanStdFilter()])
    (modules := tmp_path / "learner_group/learner/rl_module").mkdir(parents=True)
    (tmp_path / "runner/rl_module").rename(modules / "default_policy")
    state = ray.cloudpickle.dumps({"config": config.get_state()})
    (tmp_path / "algorithm_state.pkl").write_bytes(state)
    with pytest.raises(UnansweredError, match="not in the checkpoint"):
        rlzoo.load(tmp_path)
