"""A layer's settings in a few words, such as `8x8 stride 4, 4 to 16`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlzoo.errors import shorten
from rlzoo.graph.declared import DeclaredLayer

# Subclasses that compute what their base does, by another route.
_PLAIN_NAMES = {
    "CoveringConv2d": "Conv2d",
    "SkippingConv2d": "Conv2d",
    "NonDynamicallyQuantizableLinear": "Linear",
}


def class_name(module: nn.Module) -> str:
    if isinstance(module, DeclaredLayer):
        return module.kind
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    name = type(module).__name__
    quantised = type(module).__module__.startswith("torch.ao.")
    return f"Quantized{name}" if quantised else _PLAIN_NAMES.get(name, name)


def is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "rlzoo."))


def settings_of(module: nn.Module) -> list[str]:
    """From the table for the layers that it knows, and otherwise what the layer says of itself."""
    if isinstance(module, DeclaredLayer):
        return module.settings
    names = [class_name(module), *(kind.__name__ for kind in type(module).__mro__)]
    try:
        if describe := next((_SETTINGS[name] for name in names if name in _SETTINGS), None):
            return [setting for setting in describe(module) if setting]
        own = "" if isinstance(module, torch.jit.ScriptModule) else module.extra_repr()
    except (AttributeError, TypeError):
        # Tracing drops a layer's settings, and a user's class may only share a name with ours.
        return []
    return [part for part in shorten(own, 60).split(", ") if part and "inplace" not in part]


def _size(value: Any, axes: int = 1) -> str:
    return "x".join(map(str, value if isinstance(value, tuple | list) else [value] * axes))


def _unless(usual: int, name: str, value: Any) -> str:
    """`stride 4` or `stride 1x2`, and nothing for the usual value."""
    values = set(value) if isinstance(value, tuple | list) else {value}
    return "" if values == {usual} else f"{name} {_size(value) if len(values) > 1 else min(values)}"


def _window(layer: Any, axes: int = 1) -> list[str]:
    parts = (
        _size(layer.kernel_size, axes),
        _unless(1, "stride", layer.stride or layer.kernel_size),
        _unless(0, "pad", layer.padding).replace("pad valid", ""),
        _unless(1, "dilation", getattr(layer, "dilation", 1)),
    )
    return [" ".join(filter(None, parts))]


def _bias(layer: Any) -> str:
    return "no bias" if getattr(layer, "bias", None) is None or layer.bias is False else ""


def _linear(layer: Any) -> list[str]:
    if hasattr(layer, "in_features"):
        return [f"{layer.in_features} to {layer.out_features}", _bias(layer)]
    return [f"{layer.weight.shape[1]} to {layer.weight.shape[0]}", _bias(layer)]


def _conv(layer: Any) -> list[str]:
    channels = f"{layer.in_channels} to {layer.out_channels}"
    return [*_window(layer), channels, _unless(1, "groups", layer.groups), _bias(layer)]


def _recurrent(layer: Any) -> list[str]:
    layers = getattr(layer, "num_layers", 1)
    return [
        f"{layer.input_size} to {layer.hidden_size}",
        f"{layers} layers" * (layers > 1),
        "both ways" * getattr(layer, "bidirectional", False),
        _unless(0, "projected to", getattr(layer, "proj_size", 0)),
        _bias(layer),
    ]


def _scaling(layer: Any) -> list[str]:
    factor = "/ 255" if layer.scale == 1 / 255 else f"* {layer.scale:g}" * (layer.scale != 1)
    shift = f"{'+-'[layer.offset < 0]} {abs(layer.offset):g}" * bool(layer.offset)
    clip = [] if layer.clip is None else [f"clip {layer.clip:g}"]
    return [*clip, " ".join(filter(None, ("x", factor, shift))) * bool(factor or shift)]


# By the name of a class or of one of its bases, since TorchScript keeps only the name.
_SETTINGS: dict[str, Callable[[Any], list[str]]] = {
    "Linear": _linear,
    **{f"{kind}{n}d": _conv for kind in ("Conv", "ConvTranspose") for n in (1, 2, 3)},
    **dict.fromkeys(("MaxPool1d", "AvgPool1d"), _window),
    **dict.fromkeys(("MaxPool2d", "AvgPool2d"), lambda m: _window(m, 2)),
    **dict.fromkeys(("MaxPool3d", "AvgPool3d"), lambda m: _window(m, 3)),
    **{
        f"Adaptive{kind}Pool{n}d": lambda m: [f"to {_size(m.output_size)}"]
        for kind in ("Avg", "Max")
        for n in (1, 2, 3)
    },
    **dict.fromkeys(("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"), _recurrent),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), lambda m: [_size(m.normalized_shape)]),
    **{f"BatchNorm{n}d": lambda m: [str(m.num_features)] for n in (1, 2, 3)},
    **{f"Dropout{n}": lambda m: [f"{m.p:g}"] for n in ("", "1d", "2d", "3d")},
    "GroupNorm": lambda m: [f"{m.num_channels} in {m.num_groups} groups"],
    "Embedding": lambda m: [f"{m.num_embeddings} to {m.embedding_dim}"],
    "MultiheadAttention": lambda m: [f"{m.num_heads} heads of {m.head_dim}"],
    "ZeroPad2d": lambda m: ["rows {2}+{3}".format(*m.padding), "columns {}+{}".format(*m.padding)],
    "LeakyReLU": lambda m: [f"slope {m.negative_slope:g}"],
    **dict.fromkeys(("Flatten", "GELU", "ELU", "ParameterList", "ParameterDict"), lambda m: []),
    # Ours.
    "Values": _scaling,
    "DeepSet": lambda m: [m.pooling],
    "AttentionBlock": lambda m: [f"{m.heads} heads"],
    "OneHot": lambda m: [f"{m.width} choices"],
    "Standardize": lambda m: [] if m.clip is None else [f"clip {m.clip:g}"],
    "BatchLayer": lambda m: [str(len(m.mean))],
    "WindowAttention": lambda m: ["{} heads of {}".format(*m.heads), f"memory {m.memory}"],
    "Feedback": lambda m: list(m.reads),
    "CategoricalHead": lambda m: [f"{m.points} atoms"],
    "QuantileHead": lambda m: [f"{m.points} quantiles"],
    "ImplicitHead": lambda m: [f"{m.counts[0]} quantiles"],
}
