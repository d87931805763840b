"""The nodes between a Keras model's input and one of its outputs, as layers in a row."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.checkpoints.frameworks.keras.nodes import KerasLayer
from rlzoo.checkpoints.frameworks.keras.weights import layer_of
from rlzoo.checkpoints.policy.layers import Conv, Dense, Normaliser, SavedLayer
from rlzoo.checkpoints.policy.steps import Activation, LayerNorm, MaxPool, Step, as_layers, step_of
from rlzoo.errors import RebuildError, shorten

_IDLE = (
    *("Dropout", "SpatialDropout2D", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("ActivityRegularization", "Identity"),
)
_ACTIVATION_LAYERS = ("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax")
_SAME_AS_TORCH = "relu relu6 tanh sigmoid elu selu celu gelu silu mish softplus softsign softmax"
_FUNCTIONS = {name: name for name in _SAME_AS_TORCH.split()} | {
    "linear": "none",
    "swish": "silu",
    "hard_silu": "hardswish",
    "hard_tanh": "hardtanh",
    "log_softmax": "logsoftmax",
    "leaky_relu": "leakyrelu(negative_slope=0.2)",
}
_GLOBAL_POOLS = {"GlobalAveragePooling2D": "mean", "GlobalMaxPooling2D": "max"}
_LEAST_VARIANCE = 1e-14


@dataclass
class Chain:
    #: Of one observation, if the file says it.
    shape: tuple[int, ...] | None
    #: How the observation is scaled, laid out and flattened.
    options: dict[str, Any] = field(default_factory=dict)
    normaliser: Normaliser | None = None
    steps: list[Step] = field(default_factory=list)
    #: A factor after the last layer's activation.
    scale: float = 1.0
    is_flat: bool = False

    @property
    def layers(self) -> list[SavedLayer]:
        return [*([self.normaliser] if self.normaliser else []), *as_layers(self.steps)]

    @property
    def last(self) -> Dense | Conv:
        return as_layers(self.steps)[-1]


def path_to(end: KerasLayer) -> list[KerasLayer]:
    """The nodes that lead to this one, from an input or from the last that joins several."""
    nodes = [end]
    while len(nodes[-1].inputs) == 1:
        nodes += nodes[-1].inputs
    return nodes[::-1]


def chain_to(end: KerasLayer) -> Chain:
    start, *nodes = path_to(end)
    if start.kind != "InputLayer":
        raise _no_place(start)
    shape = start.config.get("batch_shape", start.config.get("batch_input_shape"))
    chain = Chain(tuple(shape[1:]) if shape and all(shape[1:]) else None)
    # A dense layer reads the last axis alone, which is all there is if the others have size 1.
    chain.is_flat = not shape or all(size == 1 for size in shape[1:-1])
    for node in nodes:
        if node.config.get("training") is True:
            raise RebuildError(f"its {node} is called with training=True")
        if node.kind in _IDLE:
            continue
        if chain.scale != 1:
            raise RebuildError(f"its {node} follows a scaling between its layers")
        if not (
            _add_layer(chain, node) or _add_reshaping(chain, node) or _add_scaling(chain, node)
        ):
            raise _no_place(node)
    return chain


def _no_place(node: KerasLayer) -> RebuildError:
    if node.kind == "Lambda":
        return RebuildError(
            f"its layer {shorten(node.name)} is a Lambda, which is code that rlzoo never runs. "
            "Write it with Keras's own layers, such as Rescaling"
        )
    return RebuildError(f"rlzoo has no place for its {node}")


def _add_layer(chain: Chain, node: KerasLayer) -> bool:
    """Returns False for a node that is no layer, norm or activation that rlzoo has."""
    config = node.config
    is_first = chain.options.get("encoder.flatten") == "chw"
    features = (-1, 1) if chain.is_flat else (1,) if is_first else (-1, 3)
    if config.get("axis", features[0]) not in [*features, *([axis] for axis in features)]:
        return False
    match node.kind:
        case "Dense" if not chain.is_flat:
            raise RebuildError(f"its {node} reads each row of its input apart")
        case "Dense":
            chain.steps.append(layer_of(node.name, node.weights))
        case "Conv2D":
            chain.steps.append(_conv(chain, node))
        case "MaxPooling2D":
            chain.steps.append(_max_pool(chain, node))
        case "BatchNormalization":
            chain.steps.append(step_of(node.name, _norm_tensors(node), config["epsilon"]))
        case "LayerNormalization" if len(node.weights) == 2 and not config.get("rms_scaling"):
            chain.steps.append(LayerNorm(node.weights[0], node.weights[1], config["epsilon"]))
        case kind if kind not in _ACTIVATION_LAYERS:
            return False
    if (activation := _activation(node.kind, config)) != "none":
        chain.steps.append(Activation(activation))
    return True


def _conv(chain: Chain, node: KerasLayer) -> Conv:
    config, conv = node.config, layer_of(node.name, node.weights)
    is_plain = set(config.get("dilation_rate", [1])) == {1} and config.get("groups", 1) == 1
    if not isinstance(conv, Conv) or not is_plain:
        raise RebuildError(f"its {node} has a dilation or groups")
    chain.options.setdefault("encoder.layout", layout := _layout(config))
    if chain.options.setdefault("encoder.flatten", layout) != layout:
        raise RebuildError("its convs differ in where they take the channels")
    chain.is_flat = False
    return replace(conv, stride=list(config["strides"]), padding=config["padding"])


def _max_pool(chain: Chain, node: KerasLayer) -> MaxPool:
    config = node.config
    kernel, stride = set(config["pool_size"]), set(config["strides"] or config["pool_size"])
    is_plain = len(kernel) == len(stride) == 1 and config["padding"] == "valid"
    if not is_plain or _layout(config) != chain.options.get("encoder.flatten"):
        raise RebuildError(f"its {node} is padded, not square, or not after a conv")
    return MaxPool(kernel.pop(), stride.pop(), 0)


def _layout(config: dict[str, Any]) -> str:
    return "chw" if config.get("data_format") == "channels_first" else "hwc"


def _norm_tensors(node: KerasLayer) -> dict[str, Tensor]:
    learned = [ours for ours, key in (("weight", "scale"), ("bias", "center")) if node.config[key]]
    return dict(zip([*learned, "running_mean", "running_var"], node.weights, strict=True))


def _activation(kind: str, config: dict[str, Any]) -> str:
    """That of a layer, as an option spells it."""
    slope = config.get("negative_slope", config.get("alpha", 0))
    if kind == "ReLU":
        top = config.get("max_value")
        if config.get("threshold") or top not in (None, 6) or (top and slope):
            raise RebuildError("one of its ReLUs has a threshold or a maximum")
        kind = "LeakyReLU" if slope else "relu6" if top else "relu"
    if kind in ("LeakyReLU", "ELU"):
        return f"{kind.lower()}({float(slope)})"
    function = config.get("activation", kind.lower() if kind.lower() in _FUNCTIONS else "linear")
    if isinstance(function, dict) and function["class_name"] in _ACTIVATION_LAYERS[1:]:
        return _activation(function["class_name"], function["config"])
    if not isinstance(function, str) or function not in _FUNCTIONS:
        raise RebuildError(f"it has the activation {shorten(function)}, which rlzoo lacks")
    return _FUNCTIONS[function]


def _add_reshaping(chain: Chain, node: KerasLayer) -> bool:
    config, order = node.config, chain.options.get("encoder.flatten")
    if node.kind == "Permute" and list(config["dims"]) == [2, 3, 1] and not chain.steps:
        chain.options |= {"encoder.layout": "chw", "encoder.flatten": "hwc"}
        return True
    if node.kind in _GLOBAL_POOLS and order == _layout(config):
        chain.options["encoder.flatten"] = _GLOBAL_POOLS[node.kind]
    elif node.kind == "Flatten" and _layout(config) == "chw" and not chain.is_flat:
        # It moves the channels last before it flattens.
        chain.options["encoder.flatten"] = "hwc"
        if order != "chw":
            return False
    elif node.kind != "Flatten" and (node.kind != "Reshape" or len(config["target_shape"]) > 1):
        return False
    chain.is_flat = True
    return not order or bool(chain.steps)


def _add_scaling(chain: Chain, node: KerasLayer) -> bool:
    if node.kind == "Normalization" and not (
        chain.steps or chain.normaliser or chain.options.get("encoder.flatten")
    ):
        chain.normaliser = _normaliser(node, chain.shape or ())
        return True
    match node.kind, node.operands:
        case "Rescaling", _:
            factor, offset = node.config["scale"], node.config["offset"]
        case "Multiply", ([KerasLayer(), factor] | [factor, KerasLayer()]):
            offset = 0
        case "Divide", [KerasLayer(), int() | float() as divisor] if "node_def" not in node.config:
            factor, offset = 1 / divisor, 0
        case _:
            return False
    if not isinstance(factor, int | float) or not isinstance(offset, int | float):
        return False
    if chain.steps:
        chain.scale = factor
        return factor > 0 and not offset
    if chain.normaliser or "encoder.scale" in chain.options:
        return False
    chain.options |= {"encoder.scale": factor, "encoder.offset": offset}
    return True


def _normaliser(node: KerasLayer, shape: tuple[int, ...]) -> Normaliser:
    """(x - mean) / max(std, 1e-7), by statistics that it learned or was given."""
    axes = node.config["axis"]
    on_last_axis = axes in (None, [], -1, [-1], [len(shape)])
    moments = node.weights[:2] or [torch.tensor(node.config[key]) for key in ("mean", "variance")]
    if node.config.get("invert") or not on_last_axis or not math.prod(shape or [0]):
        raise _no_place(node)
    mean, variance = (x.float().flatten().expand(shape) for x in moments)
    return Normaliser(mean, variance.clamp(min=_LEAST_VARIANCE), LEAST_POSITIVE)
