"""The layers and normalisers of a model that declares its graph, as an ONNX file does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from rlzoo.analysis.health.normalisers import NormaliserCall
from rlzoo.analysis.health.recording import LayerCall
from rlzoo.contract.model import Model
from rlzoo.graph.declared import DeclaredGraph, Operation
from rlzoo.graph.nodes import reachable
from rlzoo.graph.operations import ACTIVATIONS, KEEP_ORDER
from rlzoo.torch_tools.tensors import Tensors

_CELLS = ("LSTM", "GRU")
_CARRIES = ("Identity", "Cast", "Dropout", "LayerNormalization", "BatchNormalization")

#: Gives these values of the graph: [rows, ...] each, or a constant as it is.
Fetch = Callable[[Sequence[str]], Tensors]


class FinishedGraph:
    def __init__(self, model: Model, graph: DeclaredGraph) -> None:
        self.graph = graph
        self._reads = {name: x.reads for x in graph.operations for name in x.writes}
        self.weights = {graph.parameters[name]: p for name, p in model.named_parameters()}
        self.varying = {*graph.inputs.values(), *graph.state_in.values()}
        for operation in graph.operations:
            if not self.varying.isdisjoint(operation.reads):
                self.varying.update(operation.writes)
        products = (x for x in graph.operations if x.macs and not x.nested)
        self.layers = [x for x in products if x.writes[0] in self.varying and self._own(x)]
        self._uses = list(self._find_uses())
        self._normalisers = list(self._find_normalisers())

    def look(self, fetch: Fetch) -> tuple[list[LayerCall], list[NormaliserCall]]:
        names = [name for _, _, name in self._uses]
        values = fetch([*names, *(name for found in self._normalisers for name in found[3:])])
        uses = []
        for use, layer, name in self._uses:
            x = values[name].movedim(1, -1) if layer.kind.startswith("Conv") else values[name]
            uses.append(replace(use, features=x.reshape(-1, x.shape[-1] if x.dim() > 1 else 1)))
        calls = []
        for name, kind, leaf, scale, scores, *means in self._normalisers:
            std = values[scale] if kind == "Div" else 1 / values[scale]
            mean = reduce(torch.add, (values[part] for part in means))
            calls.append(NormaliserCall(name, (leaf,), mean, std, values[scores]))
        return uses, calls

    def _find_uses(self) -> Iterator[tuple[LayerCall, Operation, str]]:
        outputs = self.graph.outputs
        acting = self._upstream(v for n in ("logits", "mean", "q") for v in outputs.get(n, ()))
        valuing = self._upstream(outputs.get("value", ())) - acting
        read = self._upstream(name for layer in self.layers for name in layer.reads)
        deep = self._upstream(n for x in self.layers if x.writes[0] in read for n in x.reads)
        for layer in self.layers:
            activation, name = self._after(layer)
            own = layer.writes[0]
            roles = name in read, own in acting, own in valuing and name not in deep
            yield (
                LayerCall(layer.layer, activation, torch.empty(0), self._own(layer), *roles, None),
                layer,
                name,
            )

    def _after(self, layer: Operation) -> tuple[str | None, str]:
        """A layer's activation, and the value that holds its features."""
        name = layer.writes[0]
        if layer.kind in _CELLS:
            return layer.kind.lower(), name
        for step in self.graph.operations:
            if name not in step.reads:
                continue
            if step.kind in ACTIVATIONS:
                gated = (x for x in self.graph.operations if x.kind == "Mul")
                # SiLU is written out as x * sigmoid(x).
                if silu := next((x for x in gated if {*x.reads} == {name, *step.writes}), None):
                    return "silu", silu.writes[0]
                return step.kind.lower(), step.writes[0]
            if step.kind in _CARRIES or (step.kind == "Add" and self._constant_of(step)):
                name = step.writes[0]
        return None, name

    def _find_normalisers(self) -> Iterator[tuple[str, ...]]:
        """The layer, Div or Mul, the input, and the values of scale, result and mean.

        rlzoo exports a float64 mean as two float32 parts, which are subtracted in turn.
        """
        raw = {value: name for name, value in self.graph.inputs.items()}
        centred: dict[str, tuple[str, ...]] = {}
        for step in self.graph.operations:
            data = next((name for name in step.reads if name in self.varying), "")
            constant = self._constant_of(step)
            if data in raw and step.kind in KEEP_ORDER | {"Clip"}:
                raw[step.writes[0]] = raw[data]
            elif data in raw and step.kind == "Sub" and constant == step.reads[1]:
                centred[step.writes[0]] = raw[data], constant
            elif data in centred and step.kind == "Sub" and constant == step.reads[1]:
                centred[step.writes[0]] = *centred[data], constant
            elif data in centred and step.kind in ("Div", "Mul") and constant:
                leaf, *means = centred[data]
                yield step.layer, step.kind, leaf, constant, step.writes[0], *means

    def _constant_of(self, step: Operation) -> str:
        constants = [name for name in step.reads if name not in self.varying]
        return constants[0] if len(constants) == 1 and len(step.reads) == 2 else ""

    def _own(self, layer: Operation) -> list[Tensor]:
        held = self._upstream(name for name in layer.reads if name not in self.varying)
        weights = (weight for name, weight in self.weights.items() if name in held)
        # A cell's bias is [directions, gates].
        return [weight for weight in weights if weight.dim() > 1 + (layer.kind in _CELLS)]

    def _upstream(self, names: Iterable[str]) -> set[str]:
        return reachable(names, lambda name: self._reads.get(name, ()))
