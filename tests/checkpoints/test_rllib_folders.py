"""Checkpoints that RLlib writes during the test act as its modules do."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import rlzoo
from tests.support import ROOT, close, count, observations, shaken

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

import ray
import tree
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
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


MODULES = [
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
]
# Nested and rescaled actions, and convs with an LSTM.
ALWAYS_EXPORTED = (1, 5)


@pytest.mark.parametrize(
    ("made", "exported"),
    [(made, number in ALWAYS_EXPORTED) for number, made in enumerate(MODULES)]
    + [
        pytest.param(made, True, marks=pytest.mark.exhaustive)
        for number, made in enumerate(MODULES)
        if number not in ALWAYS_EXPORTED
    ],
)
def test_actions_equal_the_modules(tmp_path, made, exported):
    theirs = shaken(made.build())
    theirs.save_to_path(tmp_path / "module")
    model = rlzoo.load(tmp_path / "module")
    assert count(model) == count(theirs)
    actor = rlzoo.Actor(model, num_envs=3, backend="eager", deterministic=True)
    if exported:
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
        wanted = tree.flatten(wanted)
        results = [tree.flatten(actor(x, reset=reset))]
        if exported:
            ports = session.get_inputs()
            results.append(session.run(None, {p.name: feeds[p.name] for p in ports})[: len(wanted)])
        for actions in results:
            for got, right in zip(actions, wanted, strict=True):
                np.testing.assert_allclose(got, right, atol=1e-4)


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


@pytest.mark.parametrize("cls", [DefaultPPOTorchRLModule, DefaultAPPOTorchRLModule])
def test_the_names_and_filters_of_ray_2_40(tmp_path, cls):
    filters = [[channels, 4, 2] for channels in (32, 64, 128, 256)]
    image, config = Box(0, 1, (64, 64, 1)), {"conv_filters": filters}
    theirs = RLModuleSpec(cls, image, Discrete(3), model_config=config, catalog_class=PPOCatalog)
    theirs = shaken(theirs.build())
    parameters = count(theirs)
    if cls is DefaultAPPOTorchRLModule:
        theirs.make_target_networks()
    theirs.save_to_path(tmp_path)
    (tmp_path / "module_state.pkl").rename(tmp_path / "module_state.pt")
    arguments = tmp_path / "class_and_ctor_args.pkl"
    made = pickle.loads(arguments.read_bytes())
    made["ctor_args_and_kwargs"][1]["model_config"] = {"fcnet_use_layernorm": True}
    older = pickle.dumps(made, 2).replace(b".default_", b".").replace(b"\nDefault", b"\n")
    arguments.write_bytes(older)
    model = rlzoo.load(tmp_path)
    inputs = model.example_inputs(2, 1)
    wanted = theirs.forward_inference({"obs": inputs["obs"][:, 0]})["action_dist_inputs"]
    close(model(inputs)[0]["logits"][:, 0], wanted)
    assert count(model) == parameters


@pytest.mark.parametrize(
    ("name", "options", "act"),
    [
        ("sb3-mlp", {}, TORQUE),
        ("mlp", {"head": {"rescale": False}, "encoder.hiddens": (8,)}, TORQUE),
        ("lstm", {"core.size": 8, "core.prev_action": True}, Discrete(3)),
        ("icm", {}, TORQUE),
    ],
)
def test_what_was_trained_through_the_adapter(tmp_path, name, options, act):
    obs = VECTOR
    if "core.prev_action" in options:
        obs = AddFeedback().recompute_output_observation_space(obs, act)
    theirs = shaken(module_spec(name, options, observation_space=obs, action_space=act).build())
    theirs.save_to_path(tmp_path)
    model, inputs = rlzoo.load(tmp_path), theirs.model.example_inputs(2, 3)
    close(model(inputs), theirs.model(inputs), 0)
    assert model.layout.units == theirs.model.layout.units and model.obs_space == VECTOR


def test_a_users_code_in_the_adapter_runs_only_when_named_again(tmp_path):
    code, image = f"{ROOT}/examples/encoder.py:Patches", Box(0, 255, (8, 8, 3), np.uint8)
    made = module_spec("mlp", {"encoder.kind": code}, observation_space=image, action_space=TORQUE)
    (theirs := made.build()).save_to_path(tmp_path)
    with pytest.raises(rlzoo.RlzooError, match="--factory"):
        rlzoo.load(tmp_path)
    inputs = theirs.model.example_inputs(2, 1)
    close(rlzoo.load(tmp_path, factory=code)(inputs), theirs.model(inputs), 0)


def test_what_the_released_adapter_trained():
    folder = ROOT / "tests/released/files/rllib-adapter"
    model, theirs = rlzoo.load(folder), RLModule.from_checkpoint(folder.resolve()).model
    inputs = model.example_inputs(2, 3)
    close(model(inputs), theirs(inputs), 0)
