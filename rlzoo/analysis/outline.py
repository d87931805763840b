"""The tree of layers as a person reads it, with each layer's settings in a few words."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rlzoo.analysis.counting.layers import Layer
from rlzoo.contract.groups import lies_in
from rlzoo.contract.model import Model
from rlzoo.errors import shorten
from rlzoo.graph.declared import DeclaredLayer
from rlzoo.nn.encoders.encoder import Encoder

_LISTS = ("Sequential", "ModuleList", "ModuleDict")
# Subclasses that compute what their base does, by another route.
_PLAIN_NAMES = {
    "CoveringConv2d": "Conv2d",
    "SkippingConv2d": "Conv2d",
    "NonDynamicallyQuantizableLinear": "Linear",
}


@dataclass(frozen=True)
class OutlineRow:
    """Its figures include those of the rows below it."""

    layer: Layer
    level: int
    #: The part of the layer's name that the rows above do not show.
    name: str
    type: str
    settings: list[str]
    params: int
    macs: int
    uncounted: bool
    is_sum: bool


def outline(model: Model, layers: Sequence[Layer], depth: int | None = None) -> list[OutlineRow]:
    """Rows for a whole tree of layers, down to `depth` levels of what is shown."""
    modules = dict(model.named_modules())
    children: dict[str, list[Layer]] = {}
    for layer in layers:
        children.setdefault(layer.name.rpartition(".")[0], []).append(layer)

    def shown_below(parent: str, prefix: str = "") -> Iterator[tuple[str, Layer]]:
        for layer in children.get(parent, ()):
            name = prefix + layer.name.rpartition(".")[2]
            if layer.name.endswith("._packed_params"):
                continue
            # A list in a list, such as one of several critics, is worth a row with its sums.
            in_list = prefix and len(children.get(layer.name, ())) > 1
            if parent and not in_list and _only_holds(modules[layer.name], layer):
                yield from shown_below(layer.name, f"{name}.")
            else:
                yield name, layer

    def rows(parent: str, level: int) -> Iterator[OutlineRow]:
        shown = list(shown_below(parent))
        if parent and len(shown) == 1:
            only = shown[0][1]
            # One of our parts that fills its parent, as an encoder's only stream does, repeats it.
            if only.name in children and _is_our_wrapper(modules[only.name], only):
                shown = list(shown_below(only.name))
        for name, layer in shown:
            if not layer.depth:
                own = layer.params, layer.macs, bool(layer.uncounted), False
                yield OutlineRow(layer, level, name, layer.type, [], *own)
                continue
            module = modules[layer.name]
            below = [] if level + 1 == depth else list(rows(layer.name, level + 1))
            yield OutlineRow(
                layer,
                level,
                name,
                "" if _only_holds(module, layer) else class_name(module),
                [*_leaf_read(layer.name, modules), *settings_of(module)],
                layer.subtree_params,
                layer.subtree_macs,
                any(lies_in(name, (layer.name,)) for name in uncounted),
                bool(below),
            )
            yield from below

    uncounted = [layer.name for layer in layers if layer.uncounted]
    return list(rows("", 0))


def _only_holds(module: nn.Module, layer: Layer) -> bool:
    """A list of layers that computes nothing itself, and that the user did not give a class."""
    if layer.params or layer.macs or layer.uncounted or is_users(module):
        return False
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return type(module).forward in (nn.Sequential.forward, nn.Module.forward)
    # Inside TorchScript. The outermost scripted module keeps its row, since only it has a shape.
    return class_name(module) in _LISTS and layer.output_shape is None


def _is_our_wrapper(module: nn.Module, layer: Layer) -> bool:
    ours = type(module).__module__.startswith("rlzoo.")
    return ours and not (layer.params or layer.macs or settings_of(module))


def _leaf_read(name: str, modules: dict[str, nn.Module]) -> list[str]:
    """The input that a stream reads, unless it is the whole observation."""
    encoder, _, place = name.rpartition(".streams.")
    owner = modules[encoder]
    if not isinstance(owner, Encoder) or not place.isdigit() or owner.keys == [["obs"]]:
        return []
    return list(owner.keys[int(place)])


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
        f"{layers} layers" if layers > 1 else "",
        "both ways" if getattr(layer, "bidirectional", False) else "",
        _unless(0, "projected to", getattr(layer, "proj_size", 0)),
        _bias(layer),
    ]


def _scaling(layer: Any) -> list[str]:
    steps = []
    if layer.scale != 1:
        steps.append("/ 255" if layer.scale == 1 / 255 else f"* {layer.scale:g}")
    if layer.offset:
        steps.append(f"{'-' if layer.offset < 0 else '+'} {abs(layer.offset):g}")
    clip = "" if layer.clip is None else f"clip {layer.clip:g}"
    return [clip, " ".join(["x", *steps]) if steps else ""]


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
