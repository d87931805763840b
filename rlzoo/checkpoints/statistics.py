"""Observation statistics from outside a network, and putting them in front of any model."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.contract.groups import lies_in
from rlzoo.contract.model import GIVEN_STATISTICS, Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.custom.calling.attributes import AttributeValue
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import RlzooError, shorten
from rlzoo.models.given_statistics import Frames, GivenStatistics
from rlzoo.nn.layers.statistics import RunningStatistics, Standardize
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import float_reference
from rlzoo.vocabulary import ACTION, CRITIC, MEAN, PREVIOUS, REWARD, last_part, meaning, says

#: The key of statistics for an observation that is a single array.
WHOLE = "obs"
# What else a checkpoint keeps statistics of, besides the actor's observations. rl_games has the
# misspelling.
_OTHER_STATISTICS = (
    CRITIC | REWARD | ACTION | meaning("privileged teacher assymetric amp rnd disc discriminator")
)
# What else has the size of an observation: a layer, a space's bounds, and observations themselves.
_NO_STATISTICS = PREVIOUS | meaning("weight bias gamma beta low high next")
_MOST_SIDE_BY_SIDE = 16


class MeanVar(NamedTuple):
    mean: np.ndarray
    var: np.ndarray
    #: How many observations they are of; 0 where the file does not say.
    samples: float = 0


@dataclass(frozen=True)
class Statistics:
    #: What messages call them, such as the name of their file.
    name: str
    #: By observation key. Empty for a normaliser that left the observations as they were.
    moments: Mapping[str, MeanVar]
    eps: float = 1e-8
    eps_on: Literal["var", "std"] = "var"
    clip: float | None = None
    #: Whether their source says if values were clipped. If not, the policy's own library may.
    states_clip: bool = True
    #: Whether frames may have been joined end to end after them, as by SB3's VecFrameStack.
    may_be_stacked: bool = False

    @property
    def never_updated(self) -> bool:
        moments = self.moments.values()
        return bool(moments) and all(_are_initial(found.mean, found.var) for found in moments)

    def apply(self, key: str, x: np.ndarray) -> np.ndarray:
        if key not in self.moments:
            return x
        mean, var, _ = self.moments[key]
        scores = (x - mean) / self._divisor(var)
        return np.asarray(scores if self.clip is None else scores.clip(-self.clip, self.clip))

    def options(self, double: bool) -> dict[str, Any]:
        """The formula, as the options of a zoo encoder."""
        return {
            "normalize_clip": self.clip,
            "normalize_eps": max(self.eps, LEAST_POSITIVE),
            "normalize_eps_on": self.eps_on,
            "normalize_double": double,
        }

    def note(self) -> str:
        if not self.moments:
            return f"{self.name} normalises only rewards, so it changes nothing."
        divisor = "sqrt(var + {:g})" if self.eps_on == "var" else "(std + {:g})"
        clip = "not clipped" if self.clip is None else f"clipped to {self.clip:g}"
        return (
            f"The statistics of {self.name} are applied, as (x - mean) / "
            f"{divisor.format(self.eps)}, {clip}: give it raw observations."
        )

    def need_double(self) -> bool:
        """Whether a mean is so far from 0 that float32 would shift the normalised values."""
        return any(
            (np.abs(mean - mean.astype(np.float32)) > 1e-6 * self._divisor(var)).any()
            for mean, var, _ in self.moments.values()
        )

    def _divisor(self, var: np.ndarray) -> np.ndarray:
        divisor = np.sqrt(var + self.eps) if self.eps_on == "var" else np.sqrt(var) + self.eps
        return np.asarray(divisor)


def put_in_front(model: Model, statistics: Statistics, *, besides_own: bool = False) -> None:
    """Make the model standardise its observations before all else. Its notes then say so.

    It raises for a model with statistics of its own, unless `besides_own` says it needs both.
    """
    if statistics.moments:
        if not besides_own and holds_statistics(model):
            raise second_set_error(model.name)
        parts = match_to_observation(
            statistics, model.obs_leaves, acting_leaves(model.input_ports), model.unread
        )
        options = InputOptions.model_validate(statistics.options(statistics.need_double()))
        layer = GivenStatistics([frames for frames, _ in parts], options)
        for (frames, moments), standardize in zip(parts, layer.leaves, strict=True):
            if holds_pixels(frames.leaf):
                raise RlzooError(
                    f"{model.name} takes {frames.leaf.key('obs')} as pixels of 0..255, so it "
                    f"cannot take them normalised by {statistics.name}. Give it the space of "
                    "floats that it was trained on."
                )
            standardize.load_state_dict(as_tensors(moments, frames.shape))
        setattr(model, GIVEN_STATISTICS, layer.to(float_reference(model).device))
        if model.recipe:
            settings = {
                f"{GIVEN_STATISTICS}.{key}": x for key, x in statistics.options(False).items()
            }
            model.recipe = replace(model.recipe, behaviour={**model.recipe.behaviour, **settings})
    add_assumption(model, statistics.note())
    if statistics.moments and (count := parts[0][0].count) > 1:
        add_assumption(
            model,
            f"They are those of one frame, and apply to each of its {count}. Frames of zeros at "
            "the start of a stack stay zeros.",
        )


def add_assumption(model: Model, note: str) -> None:
    model.notes = [*model.notes, note]
    model.assumptions = (*model.assumptions, note)


def in_front_of(model: Model) -> Statistics | None:
    """What `put_in_front` has given the model."""
    if not isinstance(layer := model.given_statistics, GivenStatistics):
        return None
    moments = {}
    for frames, standardize in zip(layer.parts, layer.leaves, strict=True):
        mean, var, count = (x.cpu().double().numpy() for x in standardize.buffers())
        moments[frames.leaf.name or WHOLE] = MeanVar(mean, var, float(count))
    given = layer.options
    eps, eps_on, clip = given.normalize_eps, given.normalize_eps_on, given.normalize_clip
    return Statistics(model.name, moments, eps, eps_on, clip, may_be_stacked=True)


def as_tensors(moments: MeanVar, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """The buffers of a `Standardize`."""
    return {
        "mean": torch.tensor(moments.mean.reshape(shape)),
        "var": torch.tensor(moments.var.reshape(shape)),
        "count": torch.tensor(round(moments.samples)),
    }


def match_to_observation(
    statistics: Statistics,
    leaves: Sequence[Leaf],
    acting: Sequence[Leaf],
    unread: frozenset[str] = frozenset(),
) -> list[tuple[Frames, MeanVar]]:
    """Pair the statistics with observation keys. Unnamed ones are for the actor's only array."""
    moments = dict(statistics.moments)
    boxes = {leaf.name or WHOLE: leaf for leaf in leaves if leaf.continuous and not leaf.is_mask}
    if list(boxes) == [WHOLE] and moments.keys() >= {"observation", "desired_goal"}:
        # Before SB3 1.1, HER joined these two after they were normalised.
        state, goal = moments["observation"], moments["desired_goal"]
        mean, var = np.r_[state.mean, goal.mean], np.r_[state.var, goal.var]
        moments = {WHOLE: MeanVar(mean, var, state.samples)}
    own = [name for name, leaf in boxes.items() if leaf.name in {f.name for f in acting}]
    if len(moments) == len(own) == 1 and WHOLE in (*moments, *own) and moments.keys() - boxes:
        moments = {own[0]: next(iter(moments.values()))}
    parts = []
    for name, found in moments.items():
        if f"obs.{name}" in unread:
            continue
        if name not in boxes:
            raise RlzooError(
                f"{statistics.name} has statistics for {shorten(name)}, which is no Box of the "
                f"observation. Those are: {shorten(', '.join(boxes), 200) or 'none'}."
            )
        parts.append((_frames(boxes[name], found.mean.shape, statistics), found))
    if len({frames.count for frames, _ in parts}) != 1:
        raise RlzooError(f"the statistics of {statistics.name} do not fit the observation's keys.")
    return parts


def _frames(leaf: Leaf, shape: tuple[int, ...], statistics: Statistics) -> Frames:
    """How statistics of this shape cover the array: once, or once for each of its frames."""
    long_axes = [[size for size in each if size > 1] for each in (shape, leaf.shape)]
    if math.prod(shape) == leaf.size and (
        len(set(map(tuple, long_axes))) == 1 or min(map(len, long_axes)) == 1
    ):
        return Frames(leaf, leaf.shape)
    # Gymnasium stacks frames on a new first axis.
    frame = (1, *shape) if shape and shape == leaf.shape[1:] else shape
    if len(frame) == len(leaf.shape) and (statistics.may_be_stacked or frame != shape):
        axes = [axis for axis in range(-len(frame), 0) if frame[axis] != leaf.shape[axis]]
        if len(axes) == 1 and leaf.shape[axes[0]] % frame[axes[0]] == 0:
            return Frames(leaf, frame, leaf.shape[axes[0]] // frame[axes[0]], axes[0])
    raise RlzooError(
        f"the statistics of {statistics.name} for {leaf.key('obs')} have the shape {shape}, which "
        f"does not fit {shorten(describe(leaf.space), 100)}."
    )


def holds_statistics(model: Model) -> bool:
    """Whether the model already standardises what its actor observes. A batch norm does not."""
    layers = list(model.for_inference().named_modules())
    if isinstance(model, PlainModel) and (part := model.acting_part):
        # The code around that part does not run.
        layers = [(name, x) for name, x in layers if lies_in(name, (part, GIVEN_STATISTICS))]
    standardisers = [layer for _, layer in layers if isinstance(layer, Standardize)]
    if any(not _are_initial(layer.mean, layer.var) for layer in standardisers):
        return True
    sizes = [leaf.size for leaf in acting_leaves(model.input_ports)]
    sizes.append(sum(sizes))
    if model.declared_graph is not None:
        # One value for all entries is rather the offset of pixels.
        return any(x.mean.size in sizes and np.ptp(x.mean) > 0 for x in model.input_statistics())
    own = (
        layer for layer in layers if not isinstance(layer[1], nn.BatchNorm1d | RunningStatistics)
    )
    return any(
        names_observation_mean(name) and x.numel() in sizes and x.any()
        for path, layer in own
        for name, x in _arrays(path, layer)
    )


def _arrays(path: str, layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The arrays of one module, and of helpers that it holds, such as an `obs_rms`."""
    frozen = {n: p for n, p in layer.named_parameters(recurse=False) if not p.requires_grad}
    attributes = vars(owner(layer))
    values = dict(layer.named_buffers(recurse=False)) | frozen | attributes
    for name, helper in attributes.items():
        values |= {f"{name}.{key}": x for key, x in getattr(helper, "__dict__", {}).items()}
    for name, x in values.items():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            yield f"{path}.{name}", torch.tensor(x.tolist())
        elif isinstance(x, torch.Tensor) and x.is_floating_point():
            yield f"{path}.{name}", x


def second_set_error(name: object) -> RlzooError:
    return RlzooError(
        f"{name} already holds observation statistics, and a second set would normalise twice. "
        "Give it --normalize none, or no statistics at all."
    )


def _are_initial(mean: Any, var: Any) -> bool:
    """Whether they are as a normaliser starts: with a variance of 1, or in RLlib of 0."""
    return not mean.any() and bool((var == 1).all() or not var.any())


def with_default_clip(statistics: Statistics, clip: float | None) -> Statistics:
    return statistics if statistics.states_clip else replace(statistics, clip=clip)


def stray_statistics(values: Mapping[str, AttributeValue], sizes: Collection[int]) -> str | None:
    """The first of two arrays side by side that are as large as an actor's input, and no layer's.

    Whatever they are called, one must be fit to be a spread, or to be the maximum to a minimum.
    """
    places: dict[str, list[str]] = defaultdict(list)
    for name, value in values.items():
        is_candidate = _may_be_statistic(name, values, sizes) and not _names_something_else(name)
        if is_candidate and torch.as_tensor(value).is_floating_point():
            places[name.rpartition(".")[0]].append(name)
    for names in places.values():
        for pair in permutations(names[:_MOST_SIDE_BY_SIDE], 2):
            first, second = (torch.as_tensor(values[name]).flatten().double() for name in pair)
            is_pair = len(first) == len(second) and second.any()
            if is_pair and ((second >= 0).all() or (second > first).all()):
                return f"entry {pair[0]}" if pair[0].isdigit() else pair[0]
    return None


def is_observation_mean(
    name: str, values: Mapping[str, AttributeValue], sizes: Collection[int]
) -> bool:
    return _may_be_statistic(name, values, sizes) and names_observation_mean(name)


def _may_be_statistic(
    name: str, values: Mapping[str, AttributeValue], sizes: Collection[int]
) -> bool:
    """By its size. A batch norm's are those of a layer's inputs, whatever those are."""
    shape, module = values[name].shape, name.rpartition(".")[0]
    # skrl's reader knows whether that scaler is the actor's.
    is_other = module.endswith("state_preprocessor")
    is_other |= any(f"{module}.{own}" in values for own in ("num_batches_tracked", "weight"))
    return len(shape) > 0 and math.prod(shape) in sizes and not is_other


def names_observation_mean(name: str) -> bool:
    return says(last_part(name), MEAN | {"mu"}) and not _names_something_else(name)


def _names_something_else(name: str) -> bool:
    return says(name, _OTHER_STATISTICS) or says(last_part(name), _NO_STATISTICS)
