"""The observation that a network's first layers fit, and which keys actor and critic read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.catalog.options.encoders import ConvOptions
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.policy.layers import Conv
from rlzoo.checkpoints.policy.network import InputBranch, Network, SavedTower
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.nn.layers.filters import Filter, IntPair, padded, pooled, sizes_through
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import could_be_image, holds_pixels, layout_of
from rlzoo.spaces.leaves import Leaf, leaves_of, size_of

# What libraries call the observations of an actor, and those of a privileged critic.
_ACTOR_KEYS = ("policy", "actor", "student", "obs", "state")
_CRITIC_KEYS = ("critic", "privileged", "privileged_state", "states")
_SIDES = (84, 64, 96, 128, 42, *range(1, 513))


@dataclass
class MatchedObservation:
    space: Space[Any]
    #: The observation keys that each side reads, in the order in which it joins them.
    actor: list[Leaf]
    critic: list[Leaf] = field(default_factory=list)


def filters_of(convs: Sequence[Conv], answers: Answers) -> list[Filter]:
    """Channels and kernels are in the file. Strides and padding may have to be asked for."""
    # Half the kernel is the stride of each conv in DQN's Nature network.
    rows = [
        Filter.of((len(c.weight), k, c.stride or [max(n // 2, 1) for n in k]), c.padding).row()
        for c in convs
        for k in [list(c.weight.shape[2:])]
    ]
    about = "[channels, kernel, stride, padding] of its convs (encoder.pools adds any pooling)"
    if not all(conv.stride for conv in convs) and "encoder.filters" not in answers.options:
        answers.ask(Question(about, "encoder.filters", (_suggested(convs, rows),), shapes=True))
    given = answers.options.pop("encoder.filters", rows)
    layer = {"encoder.kind": "conv", "encoder.filters": given}
    layer["encoder.pools"] = answers.options.pop("encoder.pools", [list(c.pool) for c in convs])
    checked = resolve(FACTORIES["policy"], [], layer).group("encoder", ConvOptions)
    filters = padded(checked.filters or rows, "valid")
    shapes = [[(f.channels, f.kernel) for f in each] for each in (filters, padded(rows, "valid"))]
    if shapes[0] != shapes[1]:
        raise RlzooError(f"encoder.filters must have the channels and kernels of {rows}.")
    return pooled(filters, checked.pools)


def _suggested(convs: Sequence[Conv], rows: list[Any]) -> list[Any]:
    """Only DQN's kernels have usual strides. A guess at others might run, and be wrong."""
    if [row[1] for row in rows] in ([8, 4], [8, 4, 3]):
        return rows
    pairs = zip(convs, rows, strict=True)
    return [row if conv.stride else [*row[:2], "STRIDE", "PADDING"] for conv, row in pairs]


def square_image(convs: Sequence[Conv], features: int) -> tuple[int, int, int]:
    """The likeliest shape, channels first, of an image that these convs turn into `features`."""
    filters = filters_of(convs, Answers(Path()))
    side = next((n for n in _SIDES if _features(filters, (n, n)) == features), _SIDES[0])
    return convs[0].weight.shape[1], side, side


def _features(filters: list[Filter], size: IntPair, *, is_pooled: bool = False) -> int:
    """The width of the last map, or 0 for an image that is too small for the last conv."""
    sizes = sizes_through(filters, size)
    if len(sizes) <= len(filters):
        return 0
    return filters[-1].channels * (1 if is_pooled else math.prod(sizes[-1]))


def image_layout(side: SavedTower, answers: Answers, usual: str) -> str | None:
    """Where the channels are, by the shape of its statistics or of --obs. None without convs."""
    stream = next((stream for stream in side.streams.values() if stream.convs), None)
    if stream is None:
        return None
    statistics = tuple(stream.normaliser.mean.shape) if stream.normaliser else ()
    shape = statistics if len(statistics) == 3 else answers.obs is not None and answers.obs.shape
    channels = stream.convs[0].weight.shape[1]
    if not shape or len(shape) != 3 or (shape[0] == channels) == (shape[-1] == channels):
        return usual
    return "chw" if shape[0] == channels else "hwc"


def is_given_pixels(answers: Answers) -> bool:
    """Whether the user's observation has an image of 0..255."""
    return answers.obs is not None and any(map(holds_pixels, leaves_of(answers.obs)))


def pixel_scale(answers: Answers, found: float | None = None) -> Any:
    """The value of `encoder.scale`, where a script's own code may have divided the pixels."""
    about = "the factor on its pixels, in its own code or in a wrapper"
    return answers.setting("encoder.scale", about, 1 / 255, 1, found=found)


class ObservationMatcher:
    def __init__(
        self, network: Network, actor: SavedTower, filters: list[Filter], answers: Answers
    ) -> None:
        self.network, self.actor, self.filters, self.answers = network, actor, filters, answers
        self.order = answers.options.get(
            "encoder.layout", network.options.get("encoder.layout", "chw")
        )

    def observation(self, critic_inputs: int | None) -> MatchedObservation:
        """`critic_inputs` is the width that a critic reads, if that is not the actor's."""
        given = self._given()
        leaves = self._actors_leaves(given)
        if leaves is None and any(question.shapes for question in self.answers.questions):
            # The fault may lie with a usual value. Going on finds the other questions.
            leaves = leaves_of(given)[: len(self.actor.streams)]
        if leaves is None:
            if self.answers.obs is None:
                raise RebuildError("the sizes of its first layers do not fit one another")
            raise self.answers.misfit("obs", self.network.obs_space or self._own_space())
        self._doubt_other_keys(leaves, given)
        others = [leaf for leaf in leaves_of(given) if leaf.name not in {f.name for f in leaves}]
        width = critic_inputs or sum(size_of(leaf.space) for leaf in leaves)
        plain = len(self.actor.streams) == 1 and not self.filters
        own = _named(others if plain else [], _CRITIC_KEYS, width, alone=bool(critic_inputs))
        if own or critic_inputs is None:
            return MatchedObservation(given, leaves, own or leaves)
        if leaves[0].path:
            return MatchedObservation(given, leaves)
        both = spaces.Dict({"policy": given, "critic": _vector(critic_inputs)})
        critic, policy = leaves_of(both)
        return MatchedObservation(both, [policy], [critic])

    def _doubt_other_keys(self, leaves: list[Leaf], given: Space[Any]) -> None:
        """For a Dict without the keys that its config has the actor read."""
        stated, read = self.network.reads, [leaf.name for leaf in leaves]
        if not stated or self.answers.obs is None or not leaves[0].path or set(stated) == set(read):
            return
        if "actor_reads" in self.answers.options:
            return
        names = shorten(", ".join(stated))
        fitting = [[leaf.name] for leaf in leaves_of(given) if leaf.size == self.actor.inputs]
        note = f"Its config has the actor read {names}. Here only {shorten(', '.join(read))} fits."
        if len(fitting) > 1:
            about = f"which key stands for {names}, which its config has the actor read"
            self.answers.ask(Question(about, "actor_reads", tuple(fitting)))
        # The layers are placed a second time if the critic has no place.
        elif note not in self.answers.notes:
            self.answers.notes.append(note)

    def _given(self) -> Space[Any]:
        for space in (self.answers.obs, self.network.obs_space):
            if space is not None:
                return space
        return self._own_space()

    def _actors_leaves(self, given: Space[Any]) -> list[Leaf] | None:
        leaves = [leaf for leaf in leaves_of(given) if leaf.readable]
        by_name, streams = {leaf.name: leaf for leaf in leaves}, self.actor.streams
        names = self.answers.options.get("actor_reads", self.network.reads)
        names = [names] if isinstance(names, str) else list(map(str, names))
        if names and set(names) <= by_name.keys() and len(streams) == 1 and not self.filters:
            chosen = [by_name[name] for name in names]
            return chosen if sum(size_of(f.space) for f in chosen) == self.actor.inputs else None
        if streams.keys() <= by_name.keys():
            chosen = [by_name[key] for key in streams]
        elif len(streams) > 1:
            return None
        elif len(leaves) == 1:
            chosen = leaves
        elif self.network.flattens and not self.filters:
            return leaves if sum(size_of(f.space) for f in leaves) == self.actor.inputs else None
        else:
            [stream] = streams.values()
            fitting = [f for f in leaves if self._width(f, stream) == self.actor.inputs]
            chosen = _named(fitting, _ACTOR_KEYS, None, alone=True)
        widths = [self._width(*pair) for pair in zip(chosen, streams.values(), strict=False)]
        return chosen if all(widths) and sum(widths) == self.actor.inputs else None

    def _width(self, leaf: Leaf, stream: InputBranch) -> int:
        """The width of the stream's output for this key, or 0 if it cannot read the key."""
        width = size_of(leaf.space)
        if leaf.categorical and not self.network.flattens:
            return 0
        if stream.normaliser and (stream.normaliser.mean.numel() != width or not leaf.continuous):
            return 0
        if stream.normaliser and stream.convs and stream.normaliser.mean.dim() == 3:
            width = width if stream.normaliser.mean.shape == leaf.shape else 0
        if stream.convs:
            if not width or not could_be_image(leaf):
                return 0
            layout = layout_of(leaf.shape, self.order)
            fits = layout.channels == stream.convs[0].weight.shape[1]
            width = self._features(layout.height, layout.width) if fits else 0
        if stream.dense:
            return stream.dense[-1].outputs if width == stream.dense[0].inputs else 0
        return width

    def _features(self, height: int, width: int) -> int:
        is_pooled = self.network.options.get("encoder.flatten") in ("mean", "max")
        return _features(self.filters, (height, width), is_pooled=is_pooled)

    def _own_space(self) -> Space[Any]:
        streams = self.actor.streams
        found = {key: self._leaf_space(stream) for key, stream in streams.items()}
        own = {key: space for key, (space, _) in found.items()}
        space = own[""] if "" in own else spaces.Dict(own)
        if not all(known for _, known in found.values()):
            about = "the shape of its observation"
            self.answers.ask(Question(about, "obs", (describe(space),), shapes=True))
        return space

    def _leaf_space(self, stream: InputBranch) -> tuple[Space[Any], bool]:
        """A space that fits the stream, and whether the file fixes it."""
        alone = len(self.actor.streams) == 1
        width = stream.dense[0].inputs if stream.dense else self.actor.inputs if alone else None
        shape = tuple(stream.normaliser.mean.shape) if stream.normaliser else ()
        if not stream.convs:
            size = math.prod(shape) if shape else width
            return _vector(size or 1), size is not None
        known = len(shape) == 3
        if not known:
            side = next((side for side in _SIDES if self._features(side, side) == width), _SIDES[0])
            channels = stream.convs[0].weight.shape[1]
            shape = (channels, side, side) if self.order == "chw" else (side, side, channels)
        # Libraries scale bytes and leave floats as they are, and no file says which it saw.
        return spaces.Box(
            0, 255, shape, np.uint8
        ), known and "encoder.scale" in self.network.options


def _named(leaves: list[Leaf], names: Sequence[str], width: int | None, alone: bool) -> list[Leaf]:
    """The key of this width that has such a name; or with `alone`, the only one of this width."""
    fitting = [leaf for leaf in leaves if width in (None, leaf.size) and leaf.continuous]
    named = [leaf for name in names for leaf in fitting if leaf.name == name]
    return named[:1] or (fitting if alone and len(fitting) == 1 else [])


def _vector(size: int) -> Space[Any]:
    return spaces.Box(-np.inf, np.inf, (size,))
