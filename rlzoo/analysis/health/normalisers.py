"""How far the inputs lie from a normaliser's statistics.

A normaliser is known by what it does: before any layer, it subtracts a tensor that the model holds
and scales by another, or it is a batch norm.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlzoo.analysis.health.input_fit import WIDE, InputFit
from rlzoo.analysis.health.policy import entry_name
from rlzoo.analysis.health.recording import FeatureRecorder
from rlzoo.analysis.health.report import Outlier
from rlzoo.contract.model import GIVEN_STATISTICS
from rlzoo.contract.ports import Ports, with_role
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import ADDS, CLIPS, DIVIDES, JOINS, KEEP_ORDER, MULTIPLIES

#: In standard deviations.
FAR = 5.0
# More entries than this are pixels, or the like, and are not compared one by one.
_MOST_FITTED = 4096
_KEEPS_ORDER = KEEP_ORDER | MULTIPLIES | DIVIDES | ADDS | CLIPS | JOINS - {"stack"} | {"expand"}


@dataclass(frozen=True)
class NormaliserCall:
    """What one call of a normaliser did."""

    layer: str
    #: The inputs that it takes side by side; none if that is not known.
    leaves: tuple[str, ...]
    mean: Tensor
    std: Tensor
    #: The inputs, in standard deviations from the mean.
    scores: Tensor


@dataclass
class _Tally:
    """Each tensor has a value for each entry."""

    call: NormaliserCall
    far: Tensor
    farthest: Tensor
    outside: Tensor
    #: Of the scores in the rows that are finite throughout.
    sums: Tensor
    squares: Tensor
    rows: int = 0
    finite_rows: int = 0


class Normalisers:
    def __init__(self, ports: Ports) -> None:
        self.shapes = {port.name: port.shape for port in with_role(ports, "obs")}
        #: By the layer, its leaves and their width.
        self._tallies: dict[tuple[str, tuple[str, ...], int], _Tally] = {}
        #: Whether one was met that has no statistics yet.
        self.unfitted = False

    def add(self, calls: Iterable[NormaliserCall]) -> None:
        for call in map(self._over_all_frames, calls):
            leaves, mean, scores = call.leaves, call.mean, call.scores
            # A Q critic scales its action in the same way.
            if leaves and self.shapes.keys().isdisjoint(leaves):
                continue
            if not mean.any() and ((call.std - 1).abs() < 0.02).all():
                self.unfitted = True
                continue
            width = sum(int(np.prod(self.shapes.get(leaf, 0))) for leaf in leaves)
            if width != mean.numel() and not (width and mean.numel() == 1):
                width = mean.numel()
                sizes = {name: np.prod(shape) for name, shape in self.shapes.items()}
                # An observation that went through NumPy is known by its size.
                leaves = tuple(sizes) if list(sizes.values()) == [width] else ()
                if (axis := _channel_axis(mean)) is not None:
                    scores = scores.movedim(axis, -1)
            if scores.numel() and scores.numel() % width == 0:
                self._count((call.layer, leaves, width), call, scores.reshape(-1, width))

    def _over_all_frames(self, call: NormaliserCall) -> NormaliserCall:
        """Where one frame's statistics serve a stack of vectors, the call with them repeated."""
        leaves = call.leaves or tuple(self.shapes)
        shape = self.shapes.get(leaves[0], ()) if len(leaves) == 1 else ()
        stack = call.scores.shape[-1 - call.mean.dim() :]
        # Two axes may also be a set with padding, unless the statistics came from outside.
        is_stack = len(shape) == 1 or (len(shape) == 2 and GIVEN_STATISTICS in call.layer)
        is_frame = len(stack) > 1 and call.mean.shape == call.std.shape == stack[1:]
        if not (is_stack and is_frame) or np.prod(shape) != np.prod(stack):
            return call
        mean, std = (x.flatten().repeat(stack[0]) for x in (call.mean, call.std))
        return NormaliserCall(call.layer, leaves, mean, std, call.scores.flatten(-len(stack)))

    def _count(
        self, key: tuple[str, tuple[str, ...], int], call: NormaliserCall, scores: Tensor
    ) -> None:
        scores = scores.detach().cpu().float()
        size = scores.abs().nan_to_num(0)
        if key not in self._tallies:
            self._tallies[key] = _Tally(call, *torch.zeros(5, key[2], dtype=torch.float64))
        tally = self._tallies[key]
        tally.far += (size > FAR).sum(0)
        tally.farthest = tally.farthest.maximum(size.amax(0))
        tally.rows += len(size)
        if key[2] <= _MOST_FITTED:
            finite = scores[scores.isfinite().all(1)].double()
            tally.outside += (finite.abs() > WIDE).sum(0)
            tally.sums += finite.sum(0)
            tally.squares += finite.square().sum(0)
            tally.finite_rows += len(finite)

    def fits(self) -> list[InputFit]:
        """For each set of vectors with statistics of its own for every entry."""
        found: dict[tuple[str, ...], InputFit] = {}
        for (layer, leaves, width), tally in self._tallies.items():
            call, rows = tally.call, tally.finite_rows
            mean, std = (x.detach().cpu().double().flatten().numpy() for x in (call.mean, call.std))
            is_image = any(len(self.shapes.get(leaf, ())) > 2 for leaf in leaves)
            is_usable = np.isfinite([*mean, *std]).all() and (std > 0).all()
            if not (rows and leaves and is_usable) or is_image or {len(mean), len(std)} != {width}:
                continue
            shift = tally.sums.numpy() / rows
            spread = np.sqrt(np.maximum(tally.squares.numpy() / rows - shift**2, 0))
            names = [self._entry(leaves, place) or "" for place in range(width)]
            outside = tally.outside.numpy() / rows
            fit = InputFit(layer, names, mean + shift * std, spread * std, mean, std, outside)
            found.setdefault(leaves, fit)
        return list(found.values())

    def outliers(self) -> list[Outlier] | None:
        """The most often far first. An entry that actor and critic both read is listed once."""
        found: dict[str, Outlier] = {}
        for (layer, leaves, _), tally in self._tallies.items():
            for place in tally.far.nonzero().flatten().tolist():
                name = self._entry(leaves, place) or f"entry {place} of {layer or 'the input'}"
                share, most = float(tally.far[place]) / tally.rows, float(tally.farthest[place])
                found.setdefault(name, Outlier(name, share, most, layer))
        return sorted(found.values(), key=lambda entry: -entry.share) if self._tallies else None

    def _entry(self, leaves: tuple[str, ...], place: int) -> str | None:
        for leaf in leaves:
            shape = self.shapes[leaf]
            if place < np.prod(shape):
                return entry_name(leaf, shape, place)
            place -= int(np.prod(shape))
        return None


def _channel_axis(mean: Tensor) -> int | None:
    """For statistics of one value for each channel, as [C, 1, 1]."""
    axes = [axis - mean.dim() for axis, size in enumerate(mean.shape) if size > 1]
    return axes[0] if len(axes) == 1 else None


def recorded_normalisers(recorder: FeatureRecorder) -> Iterator[NormaliserCall]:
    fixed = recorder.fixed
    # The nodes that no layer has touched, with the inputs that they hold in order, if they do.
    raw: dict[Node, tuple[str, ...]] = {node: (name,) for node, name in recorder.inputs.items()}
    for node in recorder.nodes:
        data = [source for source in node.sources if source not in fixed]
        measured = node in recorder.values and node.name not in _KEEPS_ORDER
        if node in fixed or measured or node.call is None:
            continue
        if not all(source in raw or source.name == "data" for source in data):
            continue
        leaves = tuple(leaf for source in data for leaf in raw.get(source, ()))
        if node.name == "batch_norm":
            # TorchScript's kernel takes the weight and the bias first.
            x, *rest = node.call.args
            mean, var = rest[2:4] if len(node.call.args) > 7 else rest[:2]
            if mean is not None:
                std = (var + 1e-5).sqrt()
                yield NormaliserCall(node.layer, leaves, mean, std, (x.movedim(1, -1) - mean) / std)
        elif node in recorder.standardised:
            mean, scale, scores = recorder.standardised[node]
            std = scale if node.name in DIVIDES else 1 / scale
            yield NormaliserCall(node.layer, leaves, mean, std, scores)
        else:
            raw[node] = leaves if node.name in _KEEPS_ORDER or recorder.centres(node) else ()
