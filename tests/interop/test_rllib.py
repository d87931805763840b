"""Checkpoints that RLlib writes during the test, and zoo models under RLlib's learner."""

import pickle

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import rlzoo
from rlzoo import RlzooError
from tests.support import SpacesOnly, close, count, observations, shaken, write

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

import ray
import tree
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.learners.classes.intrinsic_curiosity_learners import (
    ICM_MODULE_ID,
    PPOTorchLearnerWithCuriosity,
)
from ray.rllib.examples.rl_modules.classes.custom_action_distribution_rlm import (
    CustomActionDistributionRLModule,
)
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

from rlzoo.interop.rllib import AddFeedback, module_spec

VECTOR, TORQUE = Box(-3, 3, (5,)), Box(np.float32([-2, 0]), np.float32([2, 5]))
NESTED = Dict(move=TORQUE, fire=Discrete(3), aux=Tuple([MultiDiscrete([2, 2]), Box(-1, 1, (1,))]))


def spec(obs=VECTOR, act=TORQUE, config=None, cls=DefaultPPOTorchRLModule, **kwargs):
    catalog = PPOCatalog if cls is DefaultPPOTorchRLModule else None
    return RLModuleSpec(cls, obs, act, model_config=config or {}, catalog_class=catalog, **kwargs)


@pytest.mark.parametrize(
    "made",
    [
        spec(),
        spec(
            act=NESTED,
            config={"fcnet_hiddens": [8], "fcnet_activation": "swish", "head_fcnet_hiddens": [6]},
        ),
        spec(
            config={"vf_share_layers": False, "free_log_std": True, "fcnet_use_layernorm": True},
            inference_only=True,
        ),
        spec(Box(0, 1, (42, 42, 2)), Discrete(4)),
        spec(
            Box(0, 1, (3, 10, 10)),
            Discrete(4),
            {"conv_activation": "tanh", "vf_share_layers": False},
        ),
        spec(
            Box(0, 1, (9, 12, 2)),
            config={
                "use_lstm": True,
                "lstm_cell_size": 8,
                "conv_filters": [[4, [3, 4], 2, "valid"]],
            },
        ),
        spec(config={"use_lstm": True, "vf_share_layers": False}),
        spec(act=Discrete(4), config={"dense_layers": [8]}, cls=LSTMContainingRLModule),
        spec(
            act=Discrete(4),
            config={"action_dist_temperature": 2.0},
            cls=CustomActionDistributionRLModule,
        ),
    ],
)
def test_actions_equal_the_modules(tmp_path, made):
    theirs = shaken(made.build())
    theirs.save_to_path(tmp_path / "module")
    model = rlzoo.load(tmp_path / "module")
    assert count(model) == count(theirs)
    actor = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True)
    rlzoo.export(model, tmp_path / "module.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "module.onnx")
    state = tree.map_structure(lambda s: torch.zeros(3, *s.shape), theirs.get_initial_state())
    for step in range(6):
        x, reset = observations(model, 3, step), np.arange(3) == step % 4
        feeds = {"obs": x, "reset": reset} | {f"state.{k}": v for k, v in actor.state.items()}
        for value in tree.flatten(state):
            value[reset] = 0
        out = theirs.forward_inference(
            {"obs": torch.tensor(x[:, None] if state else x), "state_in": state}
        )
        logits = out["action_dist_inputs"][:, 0] if state else out["action_dist_inputs"]
        state = out.get("state_out", {}) if state else {}
        state = {"critic": state["actor"], **state} if "actor" in state else state
        mode = (
            theirs.get_inference_action_dist_cls().from_logits(logits).to_deterministic().sample()
        )
        wanted = unsquash_action(
            tree.map_structure(np.asarray, mode), get_base_struct_from_space(made.action_space)
        )
        exported = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
        for got, from_file, right in zip(
            tree.flatten(actor(x, reset=reset)), exported, tree.flatten(wanted), strict=False
        ):
            np.testing.assert_allclose(got, right, atol=1e-4)
            np.testing.assert_allclose(from_file, right, atol=1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_modules_inside_an_algorithms_checkpoint(tmp_path, cli, normalize):
    modules = MultiRLModuleSpec(
        rl_module_specs={"left": spec(), "right": spec(config={"fcnet_hiddens": [8]})}
    ).build()
    modules.save_to_path(tmp_path / "learner_group/learner/rl_module")
    config = PPOConfig().environment(normalize_actions=normalize)
    (tmp_path / "algorithm_state.pkl").write_bytes(
        ray.cloudpickle.dumps({"config": config.get_state()})
    )
    assert "--module: left, right" in cli("inspect", tmp_path, status=2).err
    assert cli("inspect", tmp_path, "--module", "right", "--json").json["params"]["total"] == count(
        modules["right"]
    )
    mean = (
        modules["left"]
        .forward_inference({"obs": torch.ones(1, 5)})["action_dist_inputs"][0, :2]
        .numpy()
    )
    for options, rescaled in (({}, normalize), ({"head.rescale": not normalize}, not normalize)):
        model = rlzoo.load(tmp_path, module="left", options=options)
        got = rlzoo.Actor(model, backend="eager", deterministic=True)(np.ones((1, 5)))[0]
        wanted = unsquash_action(mean, TORQUE) if rescaled else mean.clip(TORQUE.low, TORQUE.high)
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_an_unknown_module_class_is_shown_but_not_rebuilt(tmp_path, cli):
    module = spec().build()
    module.save_to_path(tmp_path)
    arguments = tmp_path / "class_and_ctor_args.pkl"
    arguments.write_bytes(
        pickle.dumps(pickle.loads(arguments.read_bytes()) | {"class": torch.nn.Linear})
    )
    assert cli("inspect", tmp_path, "--json").json["params"]["total"] == count(module)
    assert "Linear" in cli("forward", tmp_path, status=2).err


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


def train(config, rounds, steps, learner_class=PPOTorchLearner):
    """The mean return of each round, and the learner's last results."""
    config = config.env_runners(num_env_runners=0).learners(num_learners=0).debugging(seed=0)
    runner = SingleAgentEnvRunner(config=config)
    learner = learner_class(
        config=config, module_spec=config.get_multi_rl_module_spec(spaces=runner.get_spaces())
    )
    learner.build()
    returns = []
    for _ in range(rounds):
        runner.module.set_state(learner.module["default_policy"].get_state())
        episodes = runner.sample(num_timesteps=steps, force_reset=True)
        returns.append(
            np.mean([episode.get_return() for episode in episodes if episode.is_done] or [0])
        )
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
        .training(lr=1e-3)
    )
    returns, _ = train(config, 8, 1000)
    assert returns[0] < 40 and max(returns) > 120


@pytest.mark.parametrize(
    ("name", "options", "remembers"),
    [("actor-critic-lstm", {"encoder.hiddens": [], "core.size": 16}, True), ("sb3-mlp", {}, False)],
)
def test_memory_is_what_solves_a_task_that_needs_it(name, options, remembers):
    config = (
        PPOConfig()
        .environment(Recall)
        .rl_module(rl_module_spec=module_spec(name, options, max_seq_len=4))
    )
    returns, _ = train(config.training(lr=1e-2), 8, 400)
    assert (np.mean(returns[-2:]) > 0.9) == remembers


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
