import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from torch import nn

import rlzoo
from rlzoo.custom.importing.reference import import_factory
from tests.custom.libraries.playing import (
    BOX,
    ENVS,
    Case,
    assert_plays_alike,
    assert_works_everywhere,
    macs_of,
    space,
)
from tests.support import close, count, shaken

pytestmark = pytest.mark.rllib

EXAMPLES = "ray.rllib.examples.rl_modules.classes"
PPO = "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module:DefaultPPOTorchRLModule"
DQN = "ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module:DefaultDQNTorchRLModule"
SAC = "ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module:DefaultSACTorchRLModule"
LSTM = f"{EXAMPLES}.lstm_containing_rlm:LSTMContainingRLModule"
TEMPERATURE = f"{EXAMPLES}.custom_action_distribution_rlm:CustomActionDistributionRLModule"
SMALL = {"fcnet_hiddens": [8]}
VECTOR = spaces.Box(-1, 1, (5,))
MASKED = spaces.Dict(action_mask=spaces.Box(0, 1, (4,)), observations=VECTOR)
MIXED = spaces.Dict([("z", spaces.MultiDiscrete([2, 3])), ("a", BOX), ("m", spaces.Discrete(3))])
MODULES = {
    "lstm": (LSTM, "5", "4", {"lstm_cell_size": 6, "dense_layers": [7]}),
    "temperature": (TEMPERATURE, "5", "4", {"hidden_dim": 8, "action_dist_temperature": 0.2}),
    "masking": (f"{EXAMPLES}.action_masking_rlm:ActionMaskingTorchRLModule", MASKED, "4", SMALL),
    "autoregressive": (
        f"{EXAMPLES}.autoregressive_actions_rlm:AutoregressiveActionsRLM",
        "5",
        spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 2, (1,))]),
        {},
    ),
    "cnn": (
        f"{EXAMPLES}.tiny_atari_cnn_rlm:TinyAtariCNN",
        spaces.Box(-1, 1, (8, 8, 2)),
        "4",
        {"conv_filters": [[4, 4, 2], [6, 4, 1, "valid"]]},
    ),
    "ppo": (PPO, "5", BOX, SMALL | {"free_log_std": True}),
    "ppo-mixed": (PPO, "5", MIXED, SMALL),
    "ppo-lstm": (
        PPO,
        "5",
        BOX,
        SMALL | {"use_lstm": True, "lstm_cell_size": 6, "vf_share_layers": False},
    ),
    "dqn": (DQN, "5", "4", SMALL),
    "sac": (SAC, "5", BOX, SMALL),
}
OLD = "ray.rllib.models.torch"
FILTERS = [[4, [4, 4], 2], [6, [4, 4], 1]]
MODELS = {
    "vision": (f"{OLD}.visionnet:VisionNetwork", "8x8x2", "4", {"conv_filters": FILTERS}),
    "dense": (
        f"{OLD}.fcnet:FullyConnectedNetwork",
        spaces.Dict(a=spaces.Discrete(3), b=VECTOR),
        MIXED,
        SMALL,
    ),
    "wrapped-in-lstm": (
        f"{OLD}.fcnet:FullyConnectedNetwork",
        "5",
        BOX,
        SMALL | {"use_lstm": True, "lstm_cell_size": 6, "lstm_use_prev_action": True},
    ),
    "masking-model": (
        "ray.rllib.examples._old_api_stack.models.action_mask_model:TorchActionMaskModel",
        MASKED,
        "4",
        SMALL,
    ),
}


def restarted(first, state, reset):
    def pick(start, x):
        start = torch.as_tensor(start).expand(ENVS, *start.shape)
        return torch.stack([(start if flag else x)[n] for n, flag in enumerate(reset)])

    return tree.map_structure(pick, first, first if state is None else state)


def for_the_env(action, act):
    action = tree.map_structure(lambda x: x.numpy(), action)
    return unsquash_action(action, get_base_struct_from_space(act))


def as_env_runner(module):
    state = None

    def act(obs, reset):
        nonlocal state
        batch, timed = {"obs": convert_to_torch_tensor(obs)}, module.is_stateful()
        if timed:
            batch = tree.map_structure(lambda x: x[:, None], batch)
            batch["state_in"] = restarted(module.get_initial_state(), state, reset)
        result = module.forward_inference(batch)
        state = result.get("state_out")
        # Its log-probability of a deterministic action fails on mixed actions.
        result["action_logp"] = None
        GetActions()._get_actions(result, module, explore=False)
        action = tree.map_structure(lambda x: x[:, 0] if timed else x, result["actions"])
        return for_the_env(action, module.action_space)

    return act


def as_policy(network, distribution, preprocessor):
    state, previous = None, torch.zeros(ENVS, 3)

    def act(obs, reset):
        nonlocal state, previous
        rows = [tree.map_structure(lambda x, n=n: x[n], obs) for n in range(ENVS)]
        flat = torch.as_tensor(np.stack([preprocessor.transform(row) for row in rows]))
        batch = SampleBatch(obs=flat, prev_actions=previous * torch.as_tensor(~reset)[:, None])
        state = restarted(network.get_initial_state(), state, reset)
        inputs, state = network(batch, state, torch.ones(ENVS, dtype=torch.long))
        action = distribution(inputs, network).deterministic_sample()
        previous = action if "prev_actions" in network.view_requirements else previous
        return for_the_env(action, network.action_space)

    return act


def built(name):
    """The class by its reference, and the library's own module with the same weights."""
    reference, obs, act, config = (MODULES | MODELS)[name]
    kind, obs, act = import_factory(reference), space(obs), space(act, "act")
    model = rlzoo.create_model(reference, obs, act, options={"model_config": config})
    if name in MODULES:
        usual = {"dqn": DQNConfig, "sac": SACConfig}.get(name)
        config = (usual().model_config if usual else {}) | config
        network = kind(observation_space=obs, action_space=act, model_config=config)
        theirs = as_env_runner(network)
    else:
        config = MODEL_DEFAULTS | config | {"custom_model": kind}
        distribution, width = ModelCatalog.get_action_dist(act, config, framework="torch")
        preprocessor = ModelCatalog.get_preprocessor_for_space(obs)
        seen = preprocessor.observation_space
        network = ModelCatalog.get_model_v2(seen, act, width, config, "torch")
        theirs = as_policy(network, distribution, preprocessor)
    model.module.load_state_dict(shaken(network, 1).state_dict())
    return model.eval(), Case(network, obs, act, theirs)


@pytest.mark.parametrize("name", MODULES | MODELS)
def test_a_class_acts_as_rllib_runs_it(name):
    model, case = built(name)
    assert_plays_alike(model, case.theirs)
    summary = rlzoo.summarize(model)
    assert summary.params.total == count(case.network)
    assert not summary.to_dict()["bounds"]
    if name not in ("cnn", "vision"):
        assert summary.macs.total == macs_of(case.network)
    assert model.implicit == (name in ("autoregressive", "sac", "wrapped-in-lstm"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODULES | MODELS)
def test_a_wrapped_module_checks_and_exports(name, tmp_path):
    assert_works_everywhere(built(name)[1], tmp_path)


def test_the_logits_are_those_of_the_modules_own_distribution():
    model, case = built("temperature")
    inputs = model.example_inputs(4, 1)
    batch, outputs = {"obs": inputs["obs"][:, 0]}, model(inputs)[0]
    close(outputs["logits"][:, 0], case.network._forward(batch)["action_dist_inputs"] / 0.2)
    close(outputs["value"][:, 0], case.network.compute_values(batch))


def test_the_curiosity_module_gives_its_reward_and_no_action():
    reference = f"{EXAMPLES}.intrinsic_curiosity_model_rlm:IntrinsicCuriosityModel"
    model = rlzoo.create_model(reference, "5", "4", options={"model_config.feature_dim": 6})
    inputs = model.example_inputs(4, 1)
    batch = {"obs": inputs["obs"], "new_obs": inputs["next_obs"], "actions": inputs["action"]}
    wanted = model.module.forward_train({name: x[:, 0] for name, x in batch.items()})
    close(model(inputs)[0]["intrinsic_reward"][:, 0], wanted["intrinsic_rewards"])
    assert rlzoo.summarize(model).params.total == count(model.module)
    with pytest.raises(rlzoo.RlzooError, match="cannot act: forward_inference fails"):
        rlzoo.Actor(model)


class LearnedStart(TorchRLModule):
    def setup(self):
        self.start, self.cell = nn.Parameter(torch.zeros(6)), nn.GRUCell(5, 6)

    def get_initial_state(self):
        return {"h": self.start}

    def _forward(self, batch, **_):
        h = self.cell(batch["obs"][:, 0], batch["state_in"]["h"])
        return {"action_dist_inputs": h[:, None], "state_out": {"h": h}}


class Smoothing(TorchRLModule):
    def setup(self):
        self.layer, self.last = nn.Linear(5, 6), 0

    def _forward(self, batch, **_):
        self.last = self.last / 2 + self.layer(batch["obs"])
        return {"action_dist_inputs": self.last}


@pytest.mark.parametrize("backend", ["eager", pytest.param("native", marks=pytest.mark.exhaustive)])
def test_an_episode_starts_from_the_modules_own_state(backend):
    module = LearnedStart(observation_space=VECTOR, action_space=BOX)
    model = rlzoo.wrap(module, VECTOR, BOX)
    assert_plays_alike(model, as_env_runner(shaken(module, 1)), backend)


def test_memory_outside_the_convention_is_refused():
    model = rlzoo.wrap(Smoothing(observation_space=VECTOR, action_space=BOX), VECTOR, BOX)
    with pytest.raises(rlzoo.RlzooError, match="keeps something in last"):
        rlzoo.Actor(model)


def test_without_rescaling_the_mean_is_the_action():
    _, case = built("ppo")
    model = rlzoo.wrap(case.network, "5", BOX, options={"call.rescale": False})
    inputs = model.example_inputs(4, 1)
    wanted = case.network.forward_inference({"obs": inputs["obs"][:, 0]})["action_dist_inputs"]
    outputs = model(inputs)[0]
    close(torch.cat([outputs["mean"], outputs["log_std"]], -1)[:, 0], wanted)


def test_a_setting_that_is_missing_or_unread_is_named(cli):
    missing = cli("inspect", TEMPERATURE, status=2, columns=200).err
    assert "--set model_config.action_dist_temperature=VALUE" in missing
    for key in ("model_config.lstm_size", "model_config.fcnet_hiddens", "lstm_cell_size"):
        assert f"no option '{key}'" in cli("inspect", LSTM, "--set", f"{key}=8", status=2).err


def test_a_modules_checkpoint_is_its_weights(tmp_path, cli):
    config = SMALL | {"fcnet_activation": "relu"}
    module = DefaultPPOTorchRLModule(
        observation_space=VECTOR, action_space=BOX, model_config=config
    )
    shaken(module, 1).save_to_path(tmp_path / "module")
    obs = np.float32([[0.3, -0.2, 0.1, -0.4, 0.9]] * ENVS)
    flags = ["--obs", "5", "--act", rlzoo.spaces.describe.describe(BOX), "--data", obs[0].tolist()]
    shown = cli("forward", PPO, "--weights", tmp_path / "module", *flags, "--json").json
    wanted = as_env_runner(module)(obs, None)[0]
    np.testing.assert_allclose(np.ravel(shown["action"]), wanted, atol=1e-4)


class ScalesBytes(TorchRLModule):
    def setup(self):
        self.out = nn.Linear(48, 2)

    def _forward(self, batch, **kwargs):
        x = batch["obs"]
        return {"actions": self.out((x / 255 if x.dtype == torch.uint8 else x).flatten(1))}


def test_pixels_arrive_as_bytes_as_in_rllib():
    obs, act = spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Box(-np.inf, np.inf, (2,))
    module = ScalesBytes(observation_space=obs, action_space=act)
    assert_plays_alike(
        rlzoo.wrap(module, obs, act),
        lambda x, _: module.forward_inference({"obs": torch.from_numpy(x)})["actions"],
    )


def test_a_module_that_cannot_take_bytes_gets_floats():
    model = rlzoo.create_model(
        MODULES["cnn"][0], "8x8x2", "4", options={"model_config": MODULES["cnn"][3]}
    )
    assert model(model.example_inputs(2, 1))[0]["logits"].shape == (2, 1, 4)
