"""Made-up observations that show up differences between two policies.

Random values alone would hide many. They lie nowhere near a normaliser's mean, they never pass its
clip, and they are never exactly at a bound.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, acting_leaves, with_role
from rlzoo.data.stream import Chunk, ObservationStream
from rlzoo.spaces.leaves import MASK, Leaf, PaddedLeaf, stated_bounds
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.sizes import count_parameters
from rlzoo.torch_tools.statistics import MeanStd
from rlzoo.torch_tools.tensors import Tensors, float_reference

#: spanning  random values that span the space
#: typical   around the normaliser's mean; without one, near zero where the bounds are wide
#: far       typical, but with a few entries far out, and beyond any clip
#: bounds    each entry at one of its bounds, and some observations all zeros
#: calm      typical, but ten times as close to the mean, where a policy holds its system
ProbeKind = Literal["spanning", "typical", "far", "bounds", "calm"]
_KINDS: tuple[ProbeKind, ...] = ("spanning", "typical", "far", "bounds")
_RESET_CHANCE, _ILLEGAL_CHANCE = 0.1, 0.3

# All in standard deviations: how far `far` goes without a clip, and where a clip is looked for.
_USUAL_REACH = 10.0
_LADDER = (4.0, 16.0, 64.0, 256.0, 1024.0)
_FAR_SHARE, _ZERO_SHARE, _SINGLE_ENTRIES = 0.05, 0.15, 64
# float32's rounding grows with the inputs. This is for each standard deviation that they go out.
_ROUNDING = 1e-5


class Probes:
    """Makes up inputs for `reader`, guided by its normalisers and those of the `others`."""

    def __init__(self, reader: Model, *others: Model) -> None:
        self._reader = reader
        self._models = list(dict.fromkeys((reader, *others)))
        self._leaves = {
            port.name: port.leaf
            for port in with_role(reader.input_ports, "obs")
            if port.acting and port.leaf and _is_plain_box(port.leaf)
        }
        found = (_by_leaf(model.input_statistics(), self._leaves) for model in self._models)
        self._statistics = [statistics for statistics in found if statistics] or [{}]

    def draw(self, kind: ProbeKind, batch: int, time: int, rng: np.random.Generator) -> Tensors:
        """All the reader's inputs but masks and noise, as [B, T, ...] on the CPU."""
        drawn = self._reader.example_inputs(batch, time, seed=int(rng.integers(2**31)))
        inputs = {name: x.cpu() for name, x in drawn.items()}
        if kind == "spanning":
            return inputs
        statistics = self._statistics[rng.integers(len(self._statistics))]
        at_zero = rng.random((batch, time)) < _ZERO_SHARE
        for name, leaf in self._leaves.items():
            values = inputs[name].numpy()
            low, high = stated_bounds(leaf)
            if leaf.dtype.kind == "f":
                values = self._near(values, leaf, statistics.get(name), kind, rng)
            if kind == "bounds":
                bound = np.where(rng.random(values.shape, np.float32) < 0.5, low, high)
                values = np.where(np.isfinite(bound), bound, values)
                values[at_zero] = 0
            inputs[name] = _within(values, leaf)
        return inputs

    def rounding(self, kind: ProbeKind) -> float:
        """The relative difference that float32's rounding may add on inputs this large."""
        if kind == "far":
            return _ROUNDING * self._reach
        return _ROUNDING * _USUAL_REACH if kind == "bounds" else 0.0

    def _near(
        self,
        spanning: Any,
        leaf: Leaf,
        given: MeanStd | None,
        kind: ProbeKind,
        rng: np.random.Generator,
    ) -> Any:
        scores = rng.standard_normal(spanning.shape, np.float32)
        low, high = stated_bounds(leaf)
        replaced = given is not None or (low <= -_USUAL_REACH) & (high >= _USUAL_REACH)
        if kind == "calm":
            scores /= 10
        if kind == "far":
            chosen = rng.random(scores.shape, np.float32) < max(1 / leaf.size, _FAR_SHARE)
            distance = 3 * (self._reach / 3) ** rng.random(scores.shape, np.float32)
            scores = np.where(chosen, np.copysign(distance, scores), scores)
            replaced = replaced | chosen
        mean, std = given or (0.0, 1.0)
        return np.where(replaced, mean + std * scores, spanning)

    @cached_property
    def _reach(self) -> float:
        policies = (model for model in self._models if model.acts and model.runs)
        return max([_USUAL_REACH, *(2 * Probes(model)._clip() for model in policies)])

    def _clip(self) -> float:
        """The furthest distance from which the outputs stop changing, as after a clip; else 0.

        It goes out along two diagonals and, for a small network, along single entries.
        """
        leaves = {name: leaf for name, leaf in self._leaves.items() if _has_room(leaf)}
        if not leaves:
            return 0.0
        model = self._reader.for_inference().in_fewer_steps(2)
        rng, sizes = np.random.default_rng(0), [leaf.size for leaf in leaves.values()]
        entries = rng.permutation(sum(sizes))[: _SINGLE_ENTRIES if is_small(model) else 0]
        directions = np.zeros((2 + len(entries), 1, sum(sizes)))
        directions[:2] = rng.choice([-1.0, 1.0], directions[:2].shape)
        directions[2 + np.arange(len(entries)), 0, entries] = 1
        ladder = np.array([0, *_LADDER])
        rows, device = len(directions) * len(ladder), float_reference(model).device
        inputs = {n: x.repeat_interleave(rows, 0) for n, x in model.example_inputs().items()}
        parts = np.split(directions * ladder[:, None], np.cumsum(sizes), -1)
        for (name, leaf), scores in zip(leaves.items(), parts, strict=False):
            mean, std = self._statistics[0].get(name, (0.0, 1.0))
            values = mean + std * scores.reshape(rows, 1, *leaf.shape)
            inputs[name] = _within(values, leaf).to(device)
        with probing(model, model.name), without_validation():
            outputs, _ = model(inputs, model.initial_state(rows), None)
        deciding = [x for name, x in outputs.items() if model.output_ports[name].acting]
        found = torch.cat([x.reshape(len(directions), len(ladder), -1) for x in deciding], -1)
        settled = torch.isclose(found[:, :-1], found[:, 1:], 1e-6, 1e-7).all(-1).cpu().numpy()
        # The first rung at which each direction has settled, or 0 if it never does.
        return float(ladder[settled.argmax(1)].max())


def is_small(model: Model) -> bool:
    """Whether a thousand steps of it take well under a second."""
    values = sum(math.prod(port.shape) for port in with_role(model.input_ports, "obs"))
    few = values <= 4096 and count_parameters(model) <= 2_000_000
    return few and model.in_fewer_steps(10) is model


def probe_stream(reader: Model, a: Model, b: Model, seed: int, total: int) -> ObservationStream:
    """About `total` steps for two policies: of each kind, one sequence with resets and one without.

    Both get random masks if either of them masks.
    """
    rng, batch = np.random.default_rng(seed), 2 * len(_KINDS)
    steps, probes = total // batch, Probes(reader, a, b)
    rounding = torch.tensor([probes.rounding(kind) for kind in _KINDS]).repeat_interleave(2)
    masked = a.always_masks or b.always_masks
    masks = [leaf.key("obs") for leaf in reader.mask_leaves] if masked else []

    def flags(chance: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.random(shape) < chance)

    def legal(*size: int) -> torch.Tensor:
        """A random mask with a legal action in every group, as an environment gives it."""
        mask = ~flags(_ILLEGAL_CHANCE, *size, *a.layout.mask_shape)
        return a.layout.masked(torch.zeros(mask.shape), mask) == 0

    def chunks(rows: int) -> Iterator[Chunk]:
        length = max(rows // batch, 1)
        for start in range(0, steps, length):
            size = batch, min(length, steps - start)
            inputs: Tensors = {}
            for model in (a, b):
                drawn = model.example_inputs(*size, seed=int(rng.integers(2**31)))
                feedback = with_role(model.input_ports, *FEEDBACK)
                inputs |= {port.name: drawn[port.name].cpu() for port in feedback}
            pairs = [probes.draw(kind, 2, size[1], rng) for kind in _KINDS]
            for port in with_role(reader.input_ports, "obs"):
                inputs[port.name] = torch.cat([pair[port.name] for pair in pairs])
            if masks:
                widths = [
                    inputs[name][0, 0].numel() // math.prod(a.layout.agents) for name in masks
                ]
                for name, mask in zip(masks, legal(*size).split(widths, -1), strict=True):
                    inputs[name] = mask.reshape(inputs[name].shape).to(inputs[name].dtype)
            elif masked:
                inputs[MASK] = legal(*size)
            reset = flags(_RESET_CHANCE, *size)
            reset[::2] = False
            reset[:, 0] |= start == 0
            yield Chunk(inputs, reset, start == 0, rounding[:, None].expand(size))

    return ObservationStream(batch * steps, chunks)


def made_up_images(model: Model, rows: int = 64) -> Tensors:
    """Stand-ins for the uint8 images that a model reads; none if it has an image of other values.

    Noise alone averages out inside a kernel, and real images would then leave the calibrated
    range. So these are blocks of many sizes, half of them in the two extreme values.
    """
    leaves = [leaf for leaf in acting_leaves(model.input_ports) if len(leaf.shape) > 1]
    if any(leaf.dtype != np.uint8 or not leaf.continuous for leaf in leaves):
        return {}
    rng, found = np.random.default_rng(0), {}
    for leaf in leaves:
        low, high = (bound.astype(np.float32) for bound in leaf.bounds)
        images = []
        for row in range(rows):
            size = 2 ** (row // 2 % 8)
            # Short axes hold colours or frames, which differ in some images and agree in others.
            blocks = [np.arange(n) // (size if n > 16 or row // 16 % 2 else 1) for n in leaf.shape]
            shares = rng.random([index[-1] + 1 for index in blocks])[np.ix_(*blocks)]
            images.append(low + (high - low) * (shares.round() if row % 2 else shares))
        found[leaf.key("obs")] = torch.from_numpy(np.stack(images).round().astype(np.uint8))
    return found


def _is_plain_box(leaf: Leaf) -> bool:
    return leaf.continuous and not leaf.is_mask and not isinstance(leaf, PaddedLeaf)


def _has_room(leaf: Leaf) -> bool:
    """Whether any entry can go further than `far` usually does."""
    widest = max(np.abs(bound).max() for bound in stated_bounds(leaf))
    return leaf.dtype.kind == "f" and bool(widest > _USUAL_REACH)


def _within(values: Any, leaf: Leaf) -> torch.Tensor:
    """In the leaf's bounds and dtype. float64 keeps only float32's digits, as in a file."""
    if leaf.dtype.kind == "f":
        largest = float(min(np.finfo(leaf.dtype).max, np.finfo(np.float32).max))
        values = np.clip(values, -largest, largest).astype(np.float32)
    return torch.from_numpy(np.clip(values, *leaf.bounds).astype(leaf.dtype))


def _by_leaf(found: Iterable[MeanStd], leaves: dict[str, Leaf]) -> dict[str, MeanStd]:
    """Match statistics by size to a leaf, to each of its frames, or to all leaves joined."""
    free = {name: leaf for name, leaf in leaves.items() if leaf.dtype.kind == "f"}
    assigned: dict[str, MeanStd] = {}
    for pair in found:
        size = pair.mean.size
        takers = [name for name, leaf in free.items() if leaf.size == size][:1]
        if not takers and size == sum(leaf.size for leaf in free.values()):
            takers = list(free)
        if not takers and size > 1:
            takers = [name for name, leaf in free.items() if leaf.size % size == 0][:1]
        start = 0
        for name in takers:
            leaf = free.pop(name)
            parts = (np.resize(array[start:], leaf.shape) for array in pair)
            assigned[name], start = MeanStd(*parts), start + leaf.size
    return assigned
