"""The layers of two networks: reading them, lining them up, and how far their weights differ."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import zip_longest

import torch
from torch import Tensor

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.counting.layers import layer_rows
from rlzoo.analysis.outline import class_name, settings_of
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.contract.model import Model, require_model
from rlzoo.contract.ports import acting_names
from rlzoo.torch_tools.modes import without_validation
from rlzoo.torch_tools.tensors import non_finite


@dataclass(frozen=True)
class DiffLayer:
    """One layer. Its counts leave out the layers inside it."""

    name: str
    type: str
    settings: list[str]
    params: int
    macs: int | None
    #: False if only training needs it.
    acting: bool = True


@dataclass(frozen=True)
class DiffSide:
    """One of the two networks, from a Model or from the tensors of a file."""

    name: str
    layers: list[DiffLayer]
    #: Each layer's weights and running statistics, by their own names.
    tensors: Mapping[str, Mapping[str, Tensor]]
    params: int
    macs: int | None = None
    #: The same for what acting needs.
    inference_params: int | None = None
    inference_macs: int | None = None
    bounds: Mapping[str, str] = field(default_factory=dict)
    #: The weights that hold NaN or infinity.
    non_finite_weights: list[str] = field(default_factory=list)
    model: Model | None = None
    #: Why there is no model.
    obstacle: str = ""
    #: About the memory that a pass over one observation takes.
    pass_bytes: int = 0


def side_of(model: Model) -> DiffSide:
    require_model(model)
    costs, modules = Costs(model), dict(model.named_modules())
    tensors = _by_layer(model.state_dict())
    called = dict.fromkeys(node.layer for node in costs.trace.nodes)
    rows = layer_rows(model, costs.trace, called, None, {})
    children = Counter(row.name.rpartition(".")[0] for row in rows)
    with without_validation():
        deciding = acting_names(costs.trace.model.output_ports)
    acting = {node.layer for node in costs.trace.needed_for(deciding)}
    acting |= {name.rpartition(".")[0] for name in costs.acting_parameters}
    layers = []
    for row in rows:
        name = row.name if row.depth else ""
        module, holds = modules[name], row.params or row.macs or name in tensors
        if holds or (name in called and not children[name]):
            macs = row.macs if model.runs or row.macs else None
            kind, settings = class_name(module), settings_of(module)
            layers.append(DiffLayer(name, kind, settings, row.params, macs, name in acting))
    # Some code computes the value first, and some the action.
    layers.sort(key=lambda layer: not layer.acting)
    parameters = {n: p for n, p in model.named_parameters() if _has_values(p)}
    return DiffSide(
        model.name,
        layers,
        tensors,
        costs.params.total,
        costs.macs.total,
        costs.params.inference,
        costs.macs.inference,
        costs.bounds,
        list(non_finite(parameters)),
        model,
        pass_bytes=costs.pass_bytes(1, 1),
    )


def side_of_file(checkpoint: Checkpoint, name: str, obstacle: str) -> DiffSide:
    """The tensors alone, for a file whose network cannot be rebuilt."""
    tensors = _by_layer(checkpoint.tensors)
    layers = []
    for layer, held in tensors.items():
        # The order in a file is its writer's.
        sizes = [held[key].shape for key in sorted(held, key=lambda key: (-held[key].dim(), key))]
        shapes = ["x".join(map(str, size)) or "1" for size in sizes]
        layers.append(DiffLayer(layer, "", shapes, sum(size.numel() for size in sizes), None))
    non_finite_weights = list(non_finite(checkpoint.tensors))
    return DiffSide(
        name,
        layers,
        tensors,
        checkpoint.params,
        non_finite_weights=non_finite_weights,
        obstacle=obstacle,
    )


def _by_layer(state: Mapping[str, object]) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, x in state.items():
        if isinstance(x, Tensor) and _has_values(x) and x.is_floating_point():
            layer, _, own = name.rpartition(".")
            found[layer][own] = x.detach()
    return dict(found)


def _has_values(x: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(x) or x.is_meta)


_LayerPair = tuple[DiffLayer | None, DiffLayer | None]

# Keys that match two layers, the most reliable first. Each is tried on the layers that earlier keys
# left unmatched, since other code and formats use other names and types. object() matches nothing.
_MATCH_KEYS: list[Callable[[DiffLayer], Hashable]] = [
    lambda layer: (layer.name, layer.type),
    lambda layer: (layer.acting, layer.macs or object()),
    lambda layer: (layer.acting, (layer.macs != 0 and layer.params) or object()),
    lambda layer: (layer.acting, layer.type.lower() or object()),
    lambda layer: layer.name,
    lambda layer: (layer.acting, bool(layer.macs) or object()),
]


@dataclass(frozen=True)
class WeightChange:
    #: The norm of the difference, over the norm in the first model.
    relative: float
    max_abs: float


@dataclass(frozen=True)
class AlignedLayers:
    """`a` or `b` is None for a layer that only the other has."""

    name: str
    a: DiffLayer | None
    b: DiffLayer | None
    #: Whether type, settings and counts agree.
    same: bool
    #: None without weights, and unless the two networks have one architecture.
    moved: WeightChange | None


def aligned_layers(a: DiffSide, b: DiffSide) -> list[AlignedLayers]:
    pairs = list(_pairs(*_in_one_order(a, b), _MATCH_KEYS))
    comparable = _share_architecture(a, b, pairs)
    rows = []
    for ours, theirs in pairs:
        either, same, moved = ours or theirs, False, None
        assert either is not None
        if ours and theirs:
            same = _form(ours) == _form(theirs)
            if comparable and ours.name in a.tensors and theirs.name in b.tensors:
                moved = _movement(*_paired_tensors(a, b, (ours, theirs)))
        rows.append(AlignedLayers(either.name or "(model)", ours, theirs, same, moved))
    return rows


def _in_one_order(a: DiffSide, b: DiffSide) -> tuple[list[DiffLayer], list[DiffLayer]]:
    """The order of a file's tensors says nothing: safetensors sorts them by name."""

    def following(ours: list[DiffLayer], theirs: list[DiffLayer]) -> list[DiffLayer]:
        places = {layer.name: place for place, layer in enumerate(theirs)}
        common = iter(sorted((x for x in ours if x.name in places), key=lambda x: places[x.name]))
        return [next(common) if layer.name in places else layer for layer in ours]

    if b.model is None:
        return a.layers, following(b.layers, a.layers)
    return following(a.layers, b.layers) if a.model is None else a.layers, b.layers


def _paired_tensors(
    a: DiffSide, b: DiffSide, pair: _LayerPair
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors of two layers: by name where they have the same names, or else in order."""
    ours, theirs = (
        s.tensors.get(x.name, {}) if x else {} for s, x in zip((a, b), pair, strict=True)
    )
    names = ours if ours.keys() == theirs.keys() else theirs
    return list(ours.values()), [theirs[name] for name in names]


def _pairs(
    a: Sequence[DiffLayer], b: Sequence[DiffLayer], keys: Sequence[Callable[[DiffLayer], Hashable]]
) -> Iterator[_LayerPair]:
    if not (a and b and keys):
        yield from (*zip_longest(a, ()), *zip_longest((), b))
        return
    key, *weaker = keys
    matcher = SequenceMatcher(None, list(map(key, a)), list(map(key, b)), autojunk=False)
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        ours, theirs = a[start:end], b[other_start:other_end]
        yield from (
            zip(ours, theirs, strict=True) if tag == "equal" else _pairs(ours, theirs, weaker)
        )


def _form(layer: DiffLayer) -> tuple[object, ...]:
    return layer.type.lower(), layer.settings, layer.params, layer.macs


def _share_architecture(a: DiffSide, b: DiffSide, pairs: list[_LayerPair]) -> bool:
    """Whether every weight of one network has a counterpart in the other, which may have more.

    Layer types must match too, since another format may order the same weights differently.
    """

    def shapes(layer: DiffLayer | None, held: list[Tensor]) -> list[object]:
        return [(layer and layer.type, x.shape) for x in held]

    held = [list(map(shapes, pair, _paired_tensors(a, b, pair))) for pair in pairs]
    return any(all(pair[0] == pair[1] for pair in held if pair[side]) for side in (0, 1))


def _movement(before: list[Tensor], after: list[Tensor]) -> WeightChange:
    gaps, sizes, largest = [], [], [torch.zeros((), dtype=torch.float64)]
    for old, new in zip(before, after, strict=True):
        old, new = old.cpu().double(), new.cpu().double()
        # Bounds may be infinite on both sides.
        gap = torch.where(old == new, 0, new - old).abs()
        gaps.append(float(gap.norm()))
        sizes.append(float(old.nan_to_num(math.nan, 0, 0).norm()))
        largest += [gap.max()] if gap.numel() else []
    moved, size = math.hypot(*gaps), math.hypot(*sizes)
    # Tensors divide by zero without raising.
    relative = float(torch.tensor(moved, dtype=torch.float64) / size) if moved else 0.0
    return WeightChange(relative, float(torch.stack(largest).max()))
