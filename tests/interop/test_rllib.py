"""Zoo models under RLlib's learner."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import rlzoo
from rlzoo import RlzooError
from tests.support import SpacesOnly, close, shaken, write

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.learners.classes.intrinsic_curiosity_learners import (
    ICM_MODULE_ID,
    PPOTorchLearnerWithCuriosity,
)
from ray.rllib.utils.spaces.space_utils import unsquash_action

from rlzoo.interop.rllib import AddFeedback, module_spec

VECTOR, TORQUE = Box(-3, 3, (5,)), Box(np.float32([-2, 0]), np.float32([2, 5]))
NESTED = Dict(move=TORQUE, fire=Discrete(3), aux=Tuple([MultiDiscrete([2, 2]), Box(-1, 1, (1,))]))


class Recall(gymnasium.Env):
    """Shows a cue, and rewards the cue's action three blank steps later. Guessing gets 0.5."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([0]),
            float(self.time == 4 and action == self.cue),
            self.time == 4,
            False,
            {},
        )


def train(config, rounds, steps, learner_class=PPOTorchLearner, enough=np.inf):
    """The mean return of each round, until one is `enough`, and the learner's last results."""
    config = config.env_runners(num_env_runners=0).learners(num_learners=0).debugging(seed=0)
    runner = SingleAgentEnvRunner(config=config)
    learner = learner_class(
        config=config, module_spec=config.get_multi_rl_module_spec(spaces=runner.get_spaces())
    )
    learner.build()
    returns, results = [], None
    for _ in range(rounds):
        runner.module.set_state(learner.module["default_policy"].get_state())
        episodes = runner.sample(num_timesteps=steps, force_reset=True)
        returns.append(
            np.mean([episode.get_return() for episode in episodes if episode.is_done] or [0])
        )
        if returns[-1] > enough:
            break
        results = learner.update(
            episodes=episodes,
            timesteps={"num_env_steps_sampled_lifetime": 0},
            num_epochs=8,
            minibatch_size=128,
        )
    assert not ray.is_initialized()
    return returns, results


def test_a_zoo_model_learns_cartpole():
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .rl_module(rl_module_spec=module_spec("sb3-mlp"))
        .training(lr=3e-3)
    )
    returns, _ = train(config, 12, 600, enough=120)
    assert returns[0] < 40 and max(returns) > 120


def test_memory_solves_a_task_that_needs_it():
    made = module_spec("actor-critic-lstm", {"encoder.hiddens": [], "core.size": 16}, max_seq_len=4)
    config = PPOConfig().environment(Recall).rl_module(rl_module_spec=made)
    returns, _ = train(config.training(lr=1e-2), 8, 400, enough=0.9)
    assert returns[0] < 0.7 and returns[-1] > 0.9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("multi-stream", {}),
        ("gtrxl", {"core.memory": 3}),
        ("lstm", {"core.prev_action": True, "core.prev_reward": True}),
    ],
)
def test_nested_spaces_and_feedback_train(name, options):
    obs = Dict(image=Box(0, 255, (8, 8, 1), np.uint8), rest=Tuple([Discrete(3), VECTOR]))
    config = PPOConfig().environment(
        type(
            "Env",
            (SpacesOnly,),
            {"__init__": lambda self, _: SpacesOnly.__init__(self, obs, NESTED)},
        )
    )
    config = config.rl_module(rl_module_spec=module_spec(name, options, max_seq_len=5)).training(
        lr=0.0
    )
    if "core.prev_action" in options:
        with pytest.raises(RlzooError, match="AddFeedback"):
            module_spec(name, options, observation_space=obs, action_space=NESTED).build()
        config = config.env_runners(env_to_module_connector=lambda *_: AddFeedback())
    _, results = train(config, 1, 130)
    # With no update, the learner must find the very policy that acted.
    assert results["default_policy"]["mean_kl_loss"].peek() == pytest.approx(0, abs=1e-5)


def test_icm_trains_under_the_curiosity_learner():
    env = gymnasium.make("CartPole-v1")
    icm = module_spec("icm", observation_space=env.observation_space, action_space=env.action_space)
    specs = MultiRLModuleSpec(
        rl_module_specs={"default_policy": module_spec("sb3-mlp"), ICM_MODULE_ID: icm}
    )
    config = (
        PPOConfig().environment("CartPole-v1").rl_module(rl_module_spec=specs).training(lr=1e-3)
    )
    config = config.learners(
        learner_config_dict={"intrinsic_reward_coeff": 0.05, "forward_loss_weight": 0.2}
    )
    _, results = train(config, 3, 400, PPOTorchLearnerWithCuriosity)
    # Guessing between two actions costs log 2.
    assert results[ICM_MODULE_ID]["inverse_loss"].peek() < 0.3


def test_values_are_the_models():
    module = module_spec("mlp", observation_space=VECTOR, action_space=TORQUE).build()
    batch = {"obs": torch.randn(3, 5)}
    wanted = module.model({"obs": batch["obs"][:, None]})[0]["value"][:, 0]
    close(module.compute_values(batch), wanted)
    close(module.compute_values(batch, module.forward_train(batch)["embeddings"]), wanted)


@pytest.mark.parametrize("rescales", [True, False])
def test_a_saved_module_acts_as_it_did_in_rllib(tmp_path, rescales):
    act = Box(np.float32([-1, 0, 2]), np.float32([3, 1, 9]))
    options = {"core.prev_action": True} | ({} if rescales else {"head.rescale": False})
    seen = AddFeedback(VECTOR, act).recompute_output_observation_space(VECTOR, act)
    module = shaken(module_spec("mlp", options, observation_space=seen, action_space=act).build())
    rlzoo.save(module.model, tmp_path / "a.safetensors")
    actor = rlzoo.Actor(rlzoo.load(tmp_path / "a.safetensors"), backend="eager", deterministic=True)
    sample = torch.zeros(1, 3)
    if rescales:
        actor.state = {"prev_action": unsquash_action(sample[0].numpy(), act)[None]}
    for obs in torch.randn(4, 1, 5):
        batch = {"obs": {"obs": obs, "prev_action": sample, "prev_reward": torch.zeros(1)}}
        sample = module.forward_inference(batch)["action_dist_inputs"][:, :3]
        raw = sample[0].numpy()
        wanted = unsquash_action(raw, act) if rescales else raw.clip(act.low, act.high)
        np.testing.assert_allclose(actor(obs.numpy())[0], wanted, atol=1e-4)


def test_statistics_that_nothing_updates_bring_a_warning():
    made = module_spec(
        "mlp", {"encoder.normalize": True}, observation_space=VECTOR, action_space=TORQUE
    )
    with pytest.warns(UserWarning, match="never updates"):
        made.build()


def test_an_entry_may_turn_rescaling_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "zoo.toml", '[models.mine]\nextends = "mlp"\noptions.head.rescale = false')
    module = module_spec("mine", observation_space=VECTOR, action_space=TORQUE).build()
    assert module.model.options["head.rescale"] is False
