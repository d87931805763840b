"""Finding what each layer's rows and columns stand for, in any network, by trial calls.

Every layer with weights is made to return a constant. Changing one input, or one layer's constant,
then changes just the columns that it feeds; changing one row of a last layer shows its action.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.checkpoints.transfer.units import Axes, Axis, LayerUnit, Position, output_units, places
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.tensors import Tensors

# The first that a row changes is the one that it computes; the later ones may follow from it.
_OUTPUTS = ("q_atoms", "q_quantiles", "logits", "mean", "log_std", "q")
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_FAR = 10_000


@dataclass(eq=False)
class _StubLayer:
    """Stands in for a module's `forward`. One that is elementwise, as a norm is, does nothing."""

    name: str
    tensors: Tensors
    module: nn.Module
    forward: Callable[..., Any]
    elementwise: bool = False
    #: What it returns in each of a pass's calls, and what it was given in this pass.
    results: list[Any] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)
    change: Callable[[Tensor], Tensor] = torch.clone

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        x = next((a for a in (*arguments, *named.values()) if isinstance(a, Tensor)), None)
        if x is None:
            return self.forward(*arguments, **named)
        self.given.append(x.clone())
        if len(self.results) < len(self.given):
            result = self.forward(*arguments, **named)
            self.results.append(_mapped(result, lambda y: 0.2 + 0.1 * torch.rand_like(y)))
            same_shape = isinstance(result, Tensor) and result.shape == x.shape
            self.elementwise = same_shape and not self.weights()
        return x if self.elementwise else _mapped(self.results[len(self.given) - 1], self.change)

    def weights(self) -> Tensors:
        return {n: t for n, t in self.tensors.items() if "weight" in n and t.dim() > 1}

    @property
    def feature_axis(self) -> int:
        """A conv has its channels before the axes of its kernel."""
        return 1 - max((weight.dim() for weight in self.weights().values()), default=2)

    def features(self, x: Tensor) -> Tensor:
        """[..., features, ...] -> [batch, features]"""
        x = torch.atleast_2d(x).movedim(self.feature_axis, -1)
        return x.reshape(-1, x.shape[-1])

    @property
    def width(self) -> int:
        result = self.results[0]
        while not isinstance(result, Tensor):
            result = result[0]
        return self.features(result).shape[1]


def axes_of(model: Model, *, with_actions: bool) -> Axes:
    """What each tensor's axes stand for. `with_actions` costs a call for each output row."""
    twin = copied(model, model.name)
    with torch.random.fork_rng(devices=[]), probing(twin.cpu(), model.name), without_validation():
        torch.default_generator.manual_seed(0)
        return _WiringProbe(twin).axes(with_actions)


class _WiringProbe:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.layers: list[_StubLayer] = []
        for name, module in model.named_modules():
            is_leaf = not list(module.children()) and not isinstance(module, torch.jit.ScriptModule)
            if is_leaf and (tensors := dict(module.state_dict())):
                self.layers.append(_StubLayer(name, tensors, module, module.forward))
                vars(module)["forward"] = self.layers[-1]
        ports = model.input_ports.values()
        self.ports = [port for port in ports if port.role not in ("mask", "noise")]
        self.inputs = {port.name: _extreme(port, high=True) for port in self.ports}
        self.outputs = self._call({})
        self.layers = [layer for layer in self.layers if layer.given]
        self.usual = {layer: layer.features(layer.given[0]) for layer in self.layers}
        self.columns: dict[_StubLayer, dict[int, LayerUnit]] = defaultdict(dict)

    def axes(self, with_actions: bool) -> Axes:
        rows = {}
        for layer in (layer for layer in self.layers if not layer.elementwise):
            layer.change = lambda y: y + 1 + torch.rand_like(y)
            changed = self._action(self._call({}))
            is_last = not self._claim_for_layer(layer) and changed is not None
            rows[layer] = self._action_rows(layer) if with_actions and is_last else None
            layer.change = torch.clone
        for port in self.ports:
            self._call({port.name: _extreme(port, high=False)})
            self._claim_for_input(port)
        return {
            f"{layer.name}.{name}": self._tensor_axes(layer, name, rows.get(layer))
            for layer in self.layers
            for name in layer.tensors
        }

    def _call(self, changed: Tensors) -> Tensors:
        for layer in self.layers:
            layer.given.clear()
        return self.model.one_step(self.inputs | changed, self.model.initial_state(1), None)[0]

    def _changed_columns(self) -> dict[_StubLayer, list[int]]:
        changed = {
            layer: (layer.features(layer.given[0]) != usual).any(0).nonzero().flatten().tolist()
            for layer, usual in self.usual.items()
            if layer.given
        }
        return {layer: columns for layer, columns in changed.items() if columns}

    def _claim(self, layer: _StubLayer, columns: list[int], units: list[LayerUnit]) -> None:
        self.columns[layer] = dict(zip(columns, units, strict=True)) | self.columns[layer]

    def _claim_for_layer(self, source: _StubLayer) -> bool:
        """Returns whether another layer reads it."""
        readers = self._changed_columns()
        for layer, columns in readers.items():
            # Once a conv's map has another size, no place in it is what it was.
            is_map = source.feature_axis < -1 and len(columns) != source.width
            size = len(columns) if is_map else 0
            own = _repeated([] if is_map else [(n,) for n in range(source.width)], len(columns))
            units = [LayerUnit("layer", source.name, place, size) for place in own]
            self._claim(layer, columns, units)
        return any(layer.weights() for layer in readers)

    def _claim_for_input(self, port: Port) -> None:
        leaf = port.leaf
        for layer, columns in self._changed_columns().items():
            count = len(columns)
            if isinstance(layer.module, nn.Embedding):
                columns = list(range(count := layer.module.num_embeddings))
            elif leaf and leaf.categorical:
                # Only the flags of its first and last category have changed.
                columns = list(range(columns[0], columns[-1] + 1))
                count = len(columns)
            whole = places(leaf, count > leaf.size) if leaf and count >= leaf.size else []
            own = _repeated(whole, count)
            self._claim(
                layer, columns, [LayerUnit(port.role, leaf.name if leaf else "", p) for p in own]
            )

    def _action(self, outputs: Tensors) -> tuple[str, Tensor] | None:
        """The first output that has changed, and by how much for each action and atom."""
        for name in _OUTPUTS:
            per_action = name in outputs and (name != "q" or self.model.output_ports[name].acting)
            if name == "q_quantiles":
                per_action = per_action and self.model.output_ports["q"].acting
            if per_action and not outputs[name].equal(self.outputs[name]):
                return name, torch.atleast_2d((self.outputs[name] - outputs[name])[0].t()).t()
        return None

    def _action_rows(self, layer: _StubLayer) -> list[LayerUnit] | None:
        """None unless every row has an action, which those of a dueling value stream have not."""
        rows, seen = [], Counter[LayerUnit]()
        units = {name: output_units(self.model.layout, name) for name in _OUTPUTS}
        for row in torch.eye(layer.width, dtype=torch.bool):
            layer.change = lambda y, row=row: y - row.to(y.dtype)  # type: ignore[misc]
            if layer.feature_axis < -1:
                layer.change = lambda y, row=row: y - row[:, None, None].to(y.dtype)  # type: ignore[misc]
            if (changed := self._action(self._call({}))) is None:
                return None
            name, fall = changed
            # A fall in one output raises the others where they are centred, or sum to one.
            scores = fall.amax(1) if fall.max() > 0 else fall.abs().amax(1)
            best = (scores >= 0.75 * scores.max()).nonzero().flatten().tolist()
            if len(best) != 1 or len(scores) != len(units[name]):
                return None
            unit = units[name][best[0]]
            rows.append(unit._replace(variant=seen[unit]))
            seen[unit] += 1
        return rows

    def _tensor_axes(
        self, layer: _StubLayer, name: str, rows: list[LayerUnit] | None
    ) -> dict[int, Axis]:
        shape, module = layer.tensors[name].shape, layer.module
        embeds = isinstance(module, nn.Embedding)
        count = shape[0] if embeds else self.usual[layer].shape[1]
        known, unknown = self.columns[layer], iter(range(count))
        columns = [known.get(n) or LayerUnit("layer", "", (next(unknown),)) for n in range(count)]
        if embeds:
            return {0: Axis(columns)}
        if layer.elementwise:
            fits = shape and shape[-1] == shape.numel() == count
            return {len(shape) - 1: Axis(columns)} if fits else {}
        if isinstance(module, _RECURRENT):
            size = module.hidden_size
            gates = Axis([LayerUnit("layer", layer.name, divmod(n, size)) for n in range(shape[0])])
            reads_input = name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")
            return {0: gates, 1: Axis(columns, summed=True)} if reads_input else {0: gates}
        own = Axis(rows or [LayerUnit("layer", layer.name, (n,)) for n in range(layer.width)])
        sizes = (layer.width, count)
        if len(shape) > 1 and sizes in (shape[:2], shape[1::-1]):
            out = 0 if shape[:2] == sizes else 1
            return {out: own, 1 - out: Axis(columns, summed=True)}
        return {0: own} if shape[:1] == (layer.width,) else {}


def _repeated(own: list[Position], count: int) -> list[Position]:
    """The places of `count` columns. A window has these for each step, with the newest last."""
    if not own or count % len(own):
        return [(n,) for n in range(count)]
    ages = range(count // len(own) - 1, 0, -1)
    return [*((age, *place) for age in ages for place in own), *own]


def _extreme(port: Port, *, high: bool) -> Tensor:
    """A batch of one input, with every entry far to one side."""
    leaf = port.leaf
    if leaf and not leaf.continuous:
        return torch.tensor(leaf.bounds[1 if high else 0]).to(port.dtype).reshape(1, *port.shape)
    if port.dtype.is_floating_point:
        return torch.full((1, *port.shape), _FAR if high else -_FAR, dtype=port.dtype)
    return torch.full((1, *port.shape), 100 if high else 0).to(port.dtype)


def _mapped(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(_mapped(part, change) for part in result)
    return change(result) if isinstance(result, Tensor) and result.is_floating_point() else result
