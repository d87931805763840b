"""Finding the layers of a recorded pass, and the features that each of them gave.

A layer is a product of data with weights. Its features are those after the activation that
follows, whether that is a module or a function, with norms, pools and sums in between.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.analysis.health.activations import Activations, axis_after, by_unit, unit_axis
from rlzoo.contract.model import Model
from rlzoo.graph.calls import TorchCall
from rlzoo.graph.nodes import Node, ancestors
from rlzoo.graph.operations import AFFINE, DIVIDES, JOINS, MOVES, MULTIPLIES, RECURRENT, SUBTRACTS
from rlzoo.graph.recorder import Recorder
from rlzoo.torch_tools.copies import attribute_tensors
from rlzoo.torch_tools.private import is_inside_vmap
from rlzoo.torch_tools.tensors import Inputs

_CARRIES = MOVES | AFFINE | {"pad", "normalize"}
_CARRYING_WORDS = ("_norm", "pool", "dropout")


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer."""

    name: str
    activation: str | None
    #: [samples, units]. Each position of a conv's map, and each token, is a sample.
    features: Tensor
    weights: list[Tensor]
    hidden: bool
    #: Whether the action is computed from it.
    acting: bool
    #: Whether it is a state-value critic's own, with one layer at most between it and the value.
    ends_in_value: bool
    #: Each unit's largest pre-activation, if the layer or its norm feeds the activation directly.
    peaks: Tensor | None


class FeatureRecorder(Recorder):
    """Records a pass with each layer's features, and tells data from the model's own tensors."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model
        #: For each node that depends on no data, the weight matrices that it is computed from.
        self.fixed: dict[Node, tuple[Node, ...]] = {}
        self.values: dict[Node, Tensor] = {}
        self.normed: dict[Node, Tensor] = {}
        self.activations = Activations()
        #: For each (data - mean) / scale, as a normaliser computes it: mean, scale and result.
        self.standardised: dict[Node, tuple[Tensor, Tensor, Tensor]] = {}
        self.inputs: dict[Node, str] = {}
        self._observed: set[Node] = set()
        self.results: list[Node] = []
        self.deciding: list[Node] = []
        self.state_values: list[Node] = []
        held = (x for module in model.modules() for _, x in attribute_tensors(module))
        for tensor in (*model.buffers(), *(x for x in held if id(x) not in self._known)):
            self.add_source(tensor, Node("constant"))
        for tensor, node in self._known.values():
            self.fixed[node] = (node,) if node.parameter is not None and tensor.dim() > 1 else ()
            self.values[node] = tensor

    def step(self, inputs: Inputs, state: Inputs, reset: Tensor | None) -> tuple[Inputs, Inputs]:
        given = {self.add_source(x, Node(name)): name for name, x in inputs.items()}
        self.inputs |= given
        self._observed |= {*given, *self.nodes_of(state).values()}
        with self.recording(inside_torchscript=bool(self.scripted)):
            outputs, after = self.model(inputs, state, reset)
        outputs = {name: x for name, x in outputs.items() if isinstance(x, Tensor)}
        results = self.nodes_of(outputs)
        self.results += [*results.values(), *self.nodes_of(after).values()]
        names = results.keys() & {"logits", "mean"} or results.keys() & {"q"} or results.keys()
        self.deciding += [results[name] for name in names]
        self.state_values += [results[name] for name in results.keys() & {"value"}]
        return outputs, after

    def node_of(self, tensor: Tensor) -> Node:
        """An unrecorded tensor counts as data, like an observation that went through NumPy."""
        if id(tensor) not in self._known:
            self.add_source(tensor, Node("data"))
        return self._known[id(tensor)][1]

    def record(self, call: TorchCall) -> Node:
        node = super().record(call)
        if not self._observed.isdisjoint(node.sources):
            self._observed.add(node)
        data = [source for source in node.sources if source not in self.fixed]
        self.activations.add(node, data, len(call.results))
        if node.sources and not data:
            matrices = (matrix for source in node.sources for matrix in self.fixed[source])
            self.fixed[node], self.values[node] = tuple(dict.fromkeys(matrices)), call.out
        elif is_inside_vmap(call.out):
            return node
        elif node in self.activations.kinds or self.is_layer(node):
            # A copy, since a later step may work in place.
            self.values[node] = call.out.detach().clone()
        elif node.name.endswith("_norm"):
            self.normed[node] = call.out.detach().clone()
        elif (
            node.name in MULTIPLIES | DIVIDES
            and self._meets_fixed(node)
            and self.centres(node.sources[0])
        ):
            centring = node.sources[0].call
            assert centring is not None
            statistics = centring.arg(1, "other"), call.arg(1, "other")
            self.standardised[node] = *statistics, call.out.detach().clone()
        return node

    def centres(self, node: Node) -> bool:
        return node.name in SUBTRACTS and self._meets_fixed(node)

    def _meets_fixed(self, node: Node) -> bool:
        """Whether it combines data with a constant, which may be an unrecorded NumPy array."""
        if len(node.sources) != 2 or node.sources[0] in self.fixed:
            return False
        seen = [source in self._observed for source in node.sources]
        return node.sources[1] in self.fixed or seen == [True, False]

    def is_layer(self, node: Node) -> bool:
        multiplies = bool(node.macs) or node.name == "embedding"
        return multiplies and node not in self.fixed and any(map(self.fixed.get, node.sources))

    def uses(self) -> Iterator[LayerCall]:
        activations, axes = self._follow_layers()
        read = ancestors(source for layer in activations for source in layer.sources)
        acting = ancestors(self.deciding)
        valuing = ancestors(self.state_values) - acting
        hidden = (layer for layer in activations if layer in read)
        deep = ancestors(source for layer in hidden for source in layer.sources)
        for layer, found in activations.items():
            name, product, weights = self._name(layer), self.values[layer], self._weights(layer)
            stacked = weights[0].dim() == 3 and not layer.name.startswith("conv")
            own = product, axes[layer] or -1, len(weights[0]) if stacked else None
            for number, node in enumerate(found or [layer], 1):
                features = by_unit(self.values[node], axes[node], *own)
                kind = self.activations.kinds[node] if found else RECURRENT.get(node.name)
                label = f"{name}#{number}" if number > 1 else name
                roles = node in read, layer in acting, layer in valuing and node not in deep
                peaks = None
                if found and kind != "glu" and len(features):
                    given = self.activations.given(node)
                    x = product if given is layer else self.normed.get(given)
                    peaks = None if x is None else by_unit(x, axes.get(given), *own).amax(0)
                yield LayerCall(label, kind, features, weights, *roles, peaks)

    def _follow_layers(self) -> tuple[dict[Node, list[Node]], dict[Node, int | None]]:
        """Each layer's activations, and the axis of its units in all that is on the way."""
        live = ancestors(self.results) if self.model.discards_results else set(self.nodes)
        activations: dict[Node, list[Node]] = {}
        axes: dict[Node, int | None] = {}
        # The layer whose result a node still is, after its position.
        carried: dict[Node, tuple[int, Node]] = {}
        for position, node in enumerate(self.nodes):
            if node not in live or node in self.fixed or node in self.activations.inner:
                continue
            if node in self.values and node not in self.activations.kinds:
                activations[node], first = [], node.sources[0] in self.fixed
                axes[node] = unit_axis(node, self.values[node], self._weights(node), first)
                if node.name not in RECURRENT:
                    carried[node] = position, node
            elif origins := [source for source in node.sources if source in carried]:
                source = max(origins, key=lambda origin: carried[origin][0])
                axes[node] = axis_after(node, axes[source])
                alone = all(carried.get(other) == carried[source] for other in node.sources)
                if node in self.values:
                    activations[carried[source][1]].append(node)
                elif _carries(node.name) or (node.name in JOINS and alone):
                    carried[node] = carried[source]
        return activations, axes

    def _weights(self, layer: Node) -> list[Tensor]:
        return [self.values[source] for source in layer.sources if self.fixed.get(source)]

    def _name(self, layer: Node) -> str:
        """The name of the module that ran, or of the weight if the module has other layers too."""
        used = [matrix for source in layer.sources for matrix in self.fixed.get(source, ())]
        module = self.model.get_submodule(layer.layer) if not self.scripted else None
        if module is not None and layer.layer:
            taken = {id(matrix.parameter) for matrix in used}
            whole = all(id(p) in taken for p in module.parameters() if p.dim() > 1)
            if whole or taken == {id(dict(module.named_parameters()).get("weight"))}:
                return layer.layer
        return used[0].name.removesuffix(".weight")


@contextmanager
def recording(model: Model) -> Iterator[FeatureRecorder]:
    recorder = FeatureRecorder(model)
    try:
        with recorder.following_layers(one_round=False):
            yield recorder
    finally:
        # The graph has circles, so its tensors would otherwise wait for the garbage collector.
        for node in ancestors(recorder.nodes):
            node.call, node.value = None, torch.empty(0)
        recorder.values.clear()
        recorder.normed.clear()
        recorder.standardised.clear()
        recorder._known.clear()


def _carries(name: str) -> bool:
    return name in _CARRIES or any(word in name for word in _CARRYING_WORDS)
