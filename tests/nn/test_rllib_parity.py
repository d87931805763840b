"""With the same weights, outputs equal those of RLlib's own classes."""

import dataclasses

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
from ray.rllib.core.models import configs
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


def dense_config(width, *hiddens):
    return configs.MLPEncoderConfig(input_dims=[width], hidden_layer_dims=list(hiddens))


NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
ODD = [[4, [4, 3], [2, 3]], [6, [2, 5], 1, "same"]]


@pytest.mark.parametrize(
    ("name", "obs", "options", "config"),
    [
        (
            "mlp",
            "17",
            {
                "hiddens": [32, 16],
                "activation": "swish",
                "norm": True,
                "output_size": 8,
                "output_norm": True,
                "output_activation": "tanh",
            },
            dataclasses.replace(
                dense_config(17, 32, 16),
                hidden_layer_activation="swish",
                hidden_layer_use_layernorm=True,
                output_layer_dim=8,
                output_layer_use_layernorm=True,
                output_layer_activation="tanh",
            ),
        ),
        (
            "mlp",
            "8",
            {"hiddens": [12], "activation": "elu", "bias": False, "output_size": 5},
            dataclasses.replace(
                dense_config(8, 12),
                hidden_layer_activation="elu",
                hidden_layer_use_bias=False,
                output_layer_dim=5,
            ),
        ),
        (
            "cnn",
            "box:84x84x4",
            {"filters": NATURE},
            configs.CNNEncoderConfig(input_dims=[84, 84, 4], cnn_filter_specifiers=NATURE),
        ),
        (
            "cnn",
            "box:15x22x2",
            {"filters": ODD, "norm": True, "bias": False, "activation": "tanh"},
            configs.CNNEncoderConfig(
                input_dims=[15, 22, 2],
                cnn_filter_specifiers=ODD,
                cnn_use_layernorm=True,
                cnn_use_bias=False,
                cnn_activation="tanh",
            ),
        ),
    ],
)
def test_plain_encoders(name, obs, options, config):
    ours, theirs = (
        create_model(name, obs, options={"encoder": options}).encoder,
        shaken(config.build("torch")),
    )
    copy_weights(ours, theirs)
    inputs = {"obs": torch.randn(3, *config.input_dims)}
    close(ours(inputs), theirs(inputs)["encoder_out"])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(("layers", "bias"), [(1, True), (4, False)])
def test_recurrent_encoders(kind, layers, bias):
    core = {"kind": kind, "size": 8, "layers": layers, "bias": bias}
    ours = create_model(
        "mlp-lstm",
        "9",
        options={"core": core, "encoder.hiddens": [10, 6], "encoder.activation": "relu"},
    )
    theirs = configs.RecurrentEncoderConfig(
        input_dims=[9],
        recurrent_layer_type=kind,
        hidden_dim=8,
        num_layers=layers,
        use_bias=bias,
        tokenizer_config=dense_config(9, 10, 6),
    ).build("torch")
    copy_weights([ours.encoder, ours.core], theirs)
    inputs, state = ours.example_inputs(2, 3), random_state(ours, 2)
    got, after = ours(inputs, state)
    wanted = theirs(inputs | {"state_in": state})
    close((got["features"], after), (wanted["encoder_out"], wanted["state_out"]))


@pytest.mark.parametrize(
    ("hiddens", "output"), [([256, 256, 256], None), ([16, 12], 7), ([], 7), ([], None)]
)
def test_multi_stream_encoder(hiddens, output):
    filters = [[4, 3, 2, "same"], [8, 3, 2, "same"]]
    options = {
        "hiddens": hiddens,
        "output_size": output,
        "filters": filters,
        "stream_hiddens": [[8], [6, 5]],
    }
    model = create_model(
        "multi-stream", "Dict(vec=5, cam=box:10x10x3, act=3)", options={"encoder": options}
    )
    streams = {"act": dense_config(3, 8), "vec": dense_config(5, 6, 5)}
    streams["cam"] = configs.CNNEncoderConfig(input_dims=[10, 10, 3], cnn_filter_specifiers=filters)
    theirs = configs.MultiStreamEncoderConfig(
        base_encoder_configs=dict(sorted(streams.items())),
        hidden_layer_dims=hiddens,
        output_layer_dim=output,
    ).build("torch")
    copy_weights(model.encoder, theirs)
    inputs = {name: value[:, 0] for name, value in model.example_inputs(3, 1).items()}
    close(
        model.encoder(inputs),
        theirs({name[4:]: value for name, value in inputs.items()})["encoder_out"],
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
