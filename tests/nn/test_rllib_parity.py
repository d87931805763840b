"""With the same weights, outputs equal those of RLlib's own classes."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlzoo import create_model
from rlzoo.spaces.parse import read_space
from tests.support import close, copy_weights, count, shaken

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.rl_modules.classes.custom_action_distribution_rlm import (
    CustomActionDistributionRLModule,
)
from ray.rllib.examples.rl_modules.classes.intrinsic_curiosity_model_rlm import (
    IntrinsicCuriosityModel,
)
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule
from ray.rllib.models.catalog import MODEL_DEFAULTS
from ray.rllib.models.torch.attention_net import GTrXLNet
from ray.rllib.models.torch.visionnet import VisionNetwork

SMALL = [[8, [4, 4], 2], [16, [6, 6], 1]]


def module(cls, model, config, **kwargs):
    return shaken(
        cls(
            observation_space=model.obs_space,
            action_space=model.act_space,
            model_config=config,
            **kwargs,
        )
    )


def random_state(model, batch):
    return {name: torch.randn_like(value) for name, value in model.initial_state(batch).items()}


@pytest.mark.parametrize(
    ("obs", "act", "options", "config"),
    [
        ("84x84x4", "6", {}, {}),
        ("84x84x4", "6", {"shared": False}, {"vf_share_layers": False}),
        ("42x42x3", "4", {"encoder.activation": "elu"}, {"conv_activation": "elu"}),
        ("96x96x3", "6", {}, {}),
        ("10x10x3", "5", {"head.final_linear": False}, {"no_final_linear": True}),
        (
            "15x22x1",
            "3",
            {"encoder.filters": (filters := [[4, [4, 3], [2, 3]], [16, [8, 8], 1]])},
            {"conv_filters": filters},
        ),
        (
            "12x12x2",
            "3",
            {
                "encoder.filters": SMALL,
                "encoder.hiddens": [32, 24],
                "encoder.dense_activation": "none",
                "shared": False,
            },
            {
                "conv_filters": SMALL,
                "post_fcnet_hiddens": [32, 24],
                "post_fcnet_activation": None,
                "vf_share_layers": False,
            },
        ),
        ("12x12x2", "3", {"encoder.filters": SMALL, "head.kind": "none"}, {"conv_filters": SMALL}),
    ],
)
def test_vision_network(obs, act, options, config):
    ours = create_model("vision", obs, act, options=options | {"encoder.scale": 1})
    outputs = int(act) if ours.acts else None
    theirs = shaken(
        VisionNetwork(ours.obs_space, ours.act_space, outputs, MODEL_DEFAULTS | config, "v")
    )
    names = ("_convs", "_logits", "_value_branch_separate", "_value_branch")
    copy_weights(ours, [part for name in names if (part := getattr(theirs, name)) is not None])
    x = ours.example_inputs(3, 1)["obs"] / 255
    got = ours({"obs": x})[0]
    close(
        got["logits" if ours.acts else "features"][:, 0],
        theirs.forward({"obs": x[:, 0]}, [], None)[0],
    )
    close(got["value"][:, 0], theirs.value_function())


@pytest.mark.parametrize("dense", [[128, 128], [16, 8, 4], []])
@pytest.mark.parametrize("time", [1, 5])
def test_lstm_module(dense, time):
    ours = create_model("lstm", options={"neck.hiddens": dense})
    theirs = module(LSTMContainingRLModule, ours, {"dense_layers": dense})
    copy_weights(ours, theirs)
    inputs, state = ours.example_inputs(2, time), random_state(ours, 2)
    got, after = ours(inputs, state)
    batch = inputs | {"state_in": {name: value[:, 0] for name, value in state.items()}}
    wanted = theirs.forward_train(batch)
    close(got["logits"], wanted["action_dist_inputs"])
    close(got["value"], theirs.compute_values(batch))
    close({name: value[:, 0] for name, value in after.items()}, wanted["state_out"])


@pytest.mark.parametrize(
    ("name", "obs", "act", "options", "config"),
    [
        ("mlp", "4", "2", {}, {}),
        ("mlp", "3", "box:2", {}, {}),
        ("actor-critic", "4", "multidiscrete:3,4", {}, {"vf_share_layers": False}),
        ("cnn", "84x84x4", "6", {}, {}),
        ("cnn", "64x64x3", "15", {}, {}),
        ("mlp-lstm", "4", "2", {}, {"use_lstm": True}),
        (
            "actor-critic-lstm",
            "10x10x3",
            "3",
            {"encoder.kind": "conv", "core.size": 16},
            {"use_lstm": True, "lstm_cell_size": 16, "vf_share_layers": False},
        ),
        (
            "mlp",
            "17",
            "box:6",
            {
                "encoder.hiddens": [64, 32],
                "encoder.norm": True,
                "head.log_std": "free",
                "head.log_std_min": -0.25,
                "head.log_std_max": 0.25,
            }
            | {
                f"{part}.{key}": value
                for part in ("head", "critic")
                for key, value in (("hiddens", [16]), ("norm", True))
            },
            {
                "fcnet_hiddens": [64, 32],
                "fcnet_use_layernorm": True,
                "free_log_std": True,
                "log_std_clip_param": 0.25,
            }
            | {"head_fcnet_hiddens": [16], "head_fcnet_use_layernorm": True},
        ),
    ],
)
def test_default_ppo_module(name, obs, act, options, config):
    ours = create_model(name, obs, act, options=options | {"encoder.scale": 1})
    theirs = module(
        DefaultPPOTorchRLModule, ours, DefaultModelConfig(**config), catalog_class=PPOCatalog
    )
    towers = list(theirs.encoder.children())
    free = [theirs.pi.log_std] if config.get("free_log_std") else []
    copy_weights(ours, [towers[0], theirs.pi.net, *free, *towers[1:], theirs.vf])
    x, state = torch.randn(2, 3, *ours.obs_space.shape), random_state(ours, 2)
    got = ours({"obs": x}, state)[0]
    if not state:
        x, got = x.flatten(0, 1), {key: value.flatten(0, 1) for key, value in got.items()}
    elif len(towers) == 2:
        state = {
            "actor": {k: state[k] for k in "hc"},
            "critic": {k: state[f"critic.{k}"] for k in "hc"},
        }
    batch = {"obs": x, "state_in": state}
    wanted = theirs.forward_train(batch)["action_dist_inputs"]
    close(torch.cat([got[key] for key in ("logits", "mean", "log_std") if key in got], -1), wanted)
    close(got["value"], theirs.compute_values(batch))
    close(
        ours.distribution(got).entropy(),
        theirs.get_train_action_dist_cls().from_logits(wanted).entropy(),
    )


def test_temperature_module():
    ours = create_model("temperature", "8", "5", options={"head.temperature": 5})
    theirs = module(CustomActionDistributionRLModule, ours, {"action_dist_temperature": 5.0})
    copy_weights(ours, theirs)
    x = torch.randn(3, 8)
    got = ours({"obs": x[:, None]})[0]
    wanted = theirs.get_exploration_action_dist_cls().from_logits(
        theirs.forward_exploration({"obs": x})["action_dist_inputs"]
    )
    action = torch.tensor([0, 2, 4])
    close(ours.distribution(got).log_prob(action[:, None])[:, 0], wanted.logp(action))
    close(got["value"][:, 0], theirs.compute_values({"obs": x}))


def test_curiosity_module():
    ours = create_model("icm", "6", "3")
    config = {f"{net}_net_activation": "relu" for net in ("feature", "inverse", "forward")}
    theirs = module(IntrinsicCuriosityModel, ours, config)
    copy_weights(ours, theirs)
    inputs = ours.example_inputs(5, 1)
    got = {name: value[:, 0] for name, value in ours(inputs)[0].items()}
    batch = {
        "obs": inputs["obs"][:, 0],
        "new_obs": inputs["next_obs"][:, 0],
        "actions": inputs["action"][:, 0],
    }
    wanted = theirs.forward_train(batch)
    close((got["phi"], got["next_phi"]), (wanted["phi"], wanted["next_phi"]))
    close(got["intrinsic_reward"], wanted["intrinsic_rewards"])
    logits = theirs._inverse_net(torch.cat([wanted["phi"], wanted["next_phi"]], -1))
    inverse = torch.nn.functional.cross_entropy(logits, batch["actions"])
    close(got["loss"].mean(), 0.2 * wanted["intrinsic_rewards"].mean() + 0.8 * inverse)


def test_gtrxl_single_steps():
    ours = create_model("gtrxl", options={"core.layers": 2})
    sizes = {"num_transformer_units": 2, "num_heads": 2}
    theirs = shaken(
        GTrXLNet(Box(-np.inf, np.inf, (4,)), Discrete(2), 2, MODEL_DEFAULTS, "g", **sizes)
    )
    assert count(ours) == count(theirs) and ours.obs_space == read_space("4", "obs")

    def gate(g):
        from_output, from_stream = (
            torch.cat([g._w_r, g._w_z, g._w_h], 1),
            torch.cat([g._u_r, g._u_z], 1),
        )
        return [g._bias_z, from_output.T, from_stream.T, g._u_h.T]

    parts = [theirs.linear_layer]
    for attend, feed in zip(
        theirs.attention_layers[::2], theirs.attention_layers[1::2], strict=True
    ):
        a = attend._layer
        parts += [
            a._uvar,
            a._vvar,
            a._input_layernorm,
            *next(a._qkv_layer.parameters()).split([64, 128]),
        ]
        parts += [
            a._pos_proj,
            a._linear_layer,
            *gate(attend._fan_in_layer),
            feed._layer,
            *gate(feed._fan_in_layer),
        ]
    copy_weights(ours, [*parts, theirs.logits, theirs.values_out])
    inputs, state = ours.example_inputs(3, 1), random_state(ours, 3)
    got, after = ours(inputs, state)
    logits, memory = theirs.forward(
        {"obs": inputs["obs"][:, 0]}, list(state["memory"].unbind(1)), torch.ones(3)
    )
    close(got["logits"][:, 0].relu(), logits)
    close(got["value"][:, 0], theirs.value_function())
    close(
        after["memory"],
        torch.cat([state["memory"][:, :, 1:], torch.stack(memory, 1)[:, :, None]], 2),
    )
