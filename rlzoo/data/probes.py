"""Made-up observations that reach the places where two policies part.

Random values alone miss those. They lie nowhere near a normaliser's mean, they never pass its
clip, and they are never exactly at a bound.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.spaces.leaves import Leaf, PaddedLeaf, stated_bounds
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.statistics import MeanStd
from rlzoo.torch_tools.tensors import Tensors, float_reference

#: spanning  random values that span the space
#: typical   around the normaliser's mean; without one, near zero where the bounds are wide
#: far       typical, but with a few entries far out, and beyond any clip
#: bounds    each entry at one of its bounds
Kind = Literal["spanning", "typical", "far", "bounds"]

# All in standard deviations: how far `far` goes without a clip, and where a clip is looked for.
_USUAL_REACH = 10.0
_LADDER = (4.0, 16.0, 64.0, 256.0, 1024.0)
_FAR_SHARE = 0.05
# float32's rounding grows with the inputs. This is for each standard deviation that they go out.
_ROUNDING = 1e-5


class Probes:
    """Observations for the inputs of `reader`, guided by what it and the `others` hold."""

    def __init__(self, reader: Model, *others: Model) -> None:
        self._reader = reader
        self._models = list(dict.fromkeys((reader, *others)))
        self._leaves = {
            port.name: port.leaf
            for port in with_role(reader.input_ports, "obs")
            if port.acting and port.leaf and _holds_amounts(port.leaf)
        }
        found = (_by_leaf(model.input_statistics(), self._leaves) for model in self._models)
        self._statistics = [statistics for statistics in found if statistics] or [{}]

    def draw(self, kind: Kind, batch: int, time: int, rng: np.random.Generator) -> Tensors:
        """All the reader's inputs but masks and noise, as [B, T, ...] on the CPU."""
        drawn = self._reader.example_inputs(batch, time, seed=int(rng.integers(2**31)))
        inputs = {name: x.cpu() for name, x in drawn.items()}
        if kind == "spanning":
            return inputs
        statistics = self._statistics[rng.integers(len(self._statistics))]
        for name, leaf in self._leaves.items():
            values = inputs[name].numpy()
            low, high = stated_bounds(leaf)
            if leaf.dtype.kind == "f":
                values = self._near(values, leaf, statistics.get(name), kind == "far", rng)
            if kind == "bounds":
                bound = np.where(rng.random(values.shape, np.float32) < 0.5, low, high)
                values = np.where(np.isfinite(bound), bound, values)
            inputs[name] = _within(values, leaf)
        return inputs

    def rounding(self, kind: Kind) -> float:
        """The relative difference that float32's rounding may add on inputs this large."""
        if kind == "far":
            return _ROUNDING * self._reach
        return _ROUNDING * _USUAL_REACH if kind == "bounds" else 0.0

    def _near(
        self, spanning: Any, leaf: Leaf, given: MeanStd | None, far: bool, rng: np.random.Generator
    ) -> Any:
        scores = rng.standard_normal(spanning.shape, np.float32)
        low, high = stated_bounds(leaf)
        replaced = given is not None or (low <= -_USUAL_REACH) & (high >= _USUAL_REACH)
        if far:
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
        """The least distance beyond which the outputs stop changing, as after a clip; else 0."""
        leaves = {name: leaf for name, leaf in self._leaves.items() if _has_room(leaf)}
        if not leaves:
            return 0.0
        model = self._reader.for_inference().in_fewer_steps(2)
        device, rng, rungs = float_reference(model).device, np.random.default_rng(0), len(_LADDER)
        inputs = {n: x.repeat_interleave(rungs, 0) for n, x in model.example_inputs(2, 1).items()}
        for name, leaf in leaves.items():
            mean, std = self._statistics[0].get(name, (0.0, 1.0))
            signs = rng.choice([-1.0, 1.0], (2, 1, *leaf.shape))
            scores = signs * np.reshape(_LADDER, (rungs, *[1] * len(leaf.shape)))
            values = (mean + std * scores).reshape(2 * rungs, 1, *leaf.shape)
            inputs[name] = _within(values, leaf).to(device)
        with probing(model, model.name), without_validation():
            outputs, _ = model(inputs, model.initial_state(2 * rungs), None)
        deciding = [x for name, x in outputs.items() if model.output_ports[name].acting]
        ladder = torch.cat([x.reshape(2, rungs, -1) for x in deciding], -1)
        settled = torch.isclose(ladder[:, :-1], ladder[:, 1:], 1e-6, 1e-7).all(-1).all(0)
        return next((rung for rung, flag in zip(_LADDER, settled, strict=False) if flag), 0.0)


def _holds_amounts(leaf: Leaf) -> bool:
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
    """Statistics go by their size: to a leaf, to each of its frames, or to all leaves joined."""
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
