"""Encoders against RLlib's own, on the same weights."""

import dataclasses

import pytest
import torch

from rlzoo import create_model
from tests.support import close, copy_weights, shaken

pytest.importorskip("ray")
pytestmark = pytest.mark.rllib

from ray.rllib.core.models import configs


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
    inputs = ours.example_inputs(2, 3)
    state = {name: torch.randn_like(x) for name, x in ours.initial_state(2).items()}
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
