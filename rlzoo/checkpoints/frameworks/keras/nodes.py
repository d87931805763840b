"""The layers and operations in the config of a Keras model, and what each reads."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.frameworks.keras.weights import LayerWeights
from rlzoo.errors import RebuildError, shorten

# The groups in which Keras 3 keeps the weights of each class, before their running number.
_GROUPS = {
    "Dense": "dense",
    "Conv2D": "conv2d",
    "BatchNormalization": "batch_normalization",
    "LayerNormalization": "layer_normalization",
    "Normalization": "normalization",
}
# TensorFlow's operations, under the names that Keras 3 gives them.
_OPERATIONS = {
    "Add": ("add", "AddV2"),
    "Subtract": ("subtract", "Sub"),
    "Multiply": ("multiply", "Mul"),
    "Divide": ("truediv", "divide", "RealDiv", "TrueDivide"),
    "Mean": ("reduce_mean",),
    "Max": ("reduce_max", "Amax"),
}
_OPERANDS = ("x", "y", "x1", "x2", "inputs")


@dataclass(eq=False, repr=False)
class KerasLayer:
    name: str
    #: Its class, such as Dense.
    kind: str
    config: dict[str, Any]
    weights: list[Tensor]
    #: Nodes and constants. A node without any is the model's input.
    operands: list[Any] = field(default_factory=list)

    @property
    def inputs(self) -> list["KerasLayer"]:
        return [operand for operand in self.operands if isinstance(operand, KerasLayer)]

    def __str__(self) -> str:
        return f"{shorten(self.kind)} {shorten(self.name)}"


def output_nodes(model: dict[str, Any], weights: LayerWeights, by_name: bool) -> list[KerasLayer]:
    """`by_name` says that the weights go by the names of their layers, and not by their classes."""
    config = model["config"]
    # Up to Keras 2.2, a Sequential's config is the list itself.
    entries = config if isinstance(config, list) else config.get("layers")
    if not entries or (model["class_name"] != "Sequential" and "output_layers" not in config):
        raise RebuildError(f"it is of the class {shorten(model['class_name'])}, which is code")
    limits.within(len(entries), limits.LAYERS, "its number of layers")
    nodes = {node.name: node for node in _nodes(entries, weights, by_name)}
    if model["class_name"] == "Sequential":
        return [_in_sequence(list(nodes.values()), config)]
    made: dict[str, KerasLayer] = {}
    for entry, node in zip(entries, nodes.values(), strict=True):
        if len(calls := entry.get("inbound_nodes", [])) > 1:
            raise RebuildError(f"it calls its {node} more than once")
        # Keras lists each layer after those that it reads, so no config can lead in a circle.
        node.operands = [*_operands(calls, made, node), *node.operands]
        made[node.name] = node
    return list(_operands(config["output_layers"], made, None))


def _nodes(entries: list[Any], weights: LayerWeights, by_name: bool) -> Iterator[KerasLayer]:
    seen: Counter[str] = Counter()
    for entry in entries:
        kind, config = entry["class_name"], dict(entry["config"])
        name = str(entry.get("name") or config["name"])
        group = _GROUPS.get(kind, "") + (f"_{seen[kind]}" if seen[kind] else "")
        seen[kind] += 1
        constants = []
        if kind == "TFOpLambda":
            kind = config["function"].rpartition(".")[2]
        elif kind == "TensorFlowOpLayer":
            kind, constants = config["node_def"]["op"], list(config["constants"].values())
            config["axis"] = constants[0] if constants else None
        kind = next((ours for ours, theirs in _OPERATIONS.items() if kind in theirs), kind)
        if not str(entry.get("module", "keras") or "").startswith(("keras", "tf_keras")):
            raise RebuildError(
                f"its layer {shorten(name)} is of the class {shorten(kind)}, which is code"
            )
        own = weights.get(name if by_name else f"layers/{group}", []) if kind in _GROUPS else []
        yield KerasLayer(name, kind, config, own, constants)


def _in_sequence(nodes: list[KerasLayer], config: Any) -> KerasLayer:
    if nodes[0].kind != "InputLayer":
        built = config.get("build_input_shape") if isinstance(config, dict) else None
        shape = nodes[0].config.get("batch_input_shape", built)
        nodes = [KerasLayer("input", "InputLayer", {"batch_shape": shape}, []), *nodes]
    for place, node in enumerate(nodes[1:]):
        node.operands = [nodes[place]]
    return nodes[-1]


def _operands(value: Any, made: dict[str, KerasLayer], caller: KerasLayer | None) -> Iterator[Any]:
    """The nodes and constants in a call, in any version's spelling.

    Its other keyword arguments go into the caller's config.
    """
    match value:
        case ["_CONSTANT_VALUE", _, constant, *keywords]:
            yield constant
            yield from _operands(keywords, made, caller)
        case [str(name), int(), int(), *keywords]:
            yield made[name]
            yield from _operands(keywords, made, caller)
        case {"class_name": "__keras_tensor__", "config": config}:
            yield made[config["keras_history"][0]]
        case {"class_name": "__numpy__" | "__tensor__", "config": config}:
            yield config["value"]
        case {"args": arguments, "kwargs": keywords}:
            yield from _operands([*arguments, keywords], made, caller)
        case dict() if caller:
            caller.config |= {key: x for key, x in value.items() if key not in _OPERANDS}
            yield from _operands([x for key, x in value.items() if key in _OPERANDS], made, caller)
        case dict():
            yield from _operands(list(value.values()), made, caller)
        case list():
            for item in value:
                yield from _operands(item, made, caller)
        case _:
            yield value
