"""What a framework makes of a file: its network as layers in a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.checkpoints.policy.layers import (
    Conv,
    Dense,
    Normaliser,
    PerKey,
    Recurrent,
    SavedLayer,
    tensors_of,
)
from rlzoo.errors import RebuildError

#: The options of a network whose last layer gives the action itself, and no std.
RAW_MEAN = {"head.kind": "deterministic", "head.rescale": False, "head.mean_activation": "none"}
#: For `Network.normalised`.
BY_CONFIG = "its config names a normaliser that the file lacks"
#: The channels, kernel and stride of each conv. None is padded.
ConvShapes = tuple[tuple[int, int, int], ...]

NATURE: ConvShapes = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_ATARI_FEATURES = 64 * 7 * 7


@dataclass
class Network:
    """Each list of layers runs all the way from the observation to the outputs.

    The order is: a Normaliser, Convs, Denses, one Recurrent, Denses; a Keyed may stand for the
    first few. Only the last Dense is required, and no activation follows it. Where two lists start
    with equal layers, those are shared.
    """

    actor: Sequence[SavedLayer]
    act_space: Space[Any]
    #: One for V(s); with `critic.kind` q among the options, any number for Q(s, a).
    critics: Sequence[Sequence[SavedLayer]] = ()
    #: Whether they read an action in the units of its Box, and not mapped to -1..1.
    raw_actions: bool = False
    #: The state-value stream of a dueling Q-network, whose advantages are `actor`.
    dueling: Sequence[SavedLayer] = ()
    #: The free vector behind a Gaussian's std. Without it, the last layer gives means, then stds.
    std: Tensor | None = None
    #: Options of the zoo's policy that the layers do not show, chiefly the head's formula.
    #: Nothing is scaled or clamped unless they say so, and images are read channels first.
    options: dict[str, Any] = field(default_factory=dict)
    #: After each hidden layer that names none. None: the user is asked, and told the usual one.
    activation: str | None = None
    usual_activation: str = "relu"
    #: The observation, where the library fixes more of it than the layers show.
    obs_space: Space[Any] | None = None
    #: The keys that a config has the actor read and join, should the observation be a Dict.
    reads: Sequence[str] = ()
    #: Whether the library flattens a Dict or Tuple in sorted order, with Discretes as one-hot.
    flattens: bool = False
    #: What shows that the actor's observations were normalised, should it have no normaliser.
    normalised: str = ""


def log_std_limits(low: float, high: float) -> dict[str, Any]:
    """The options for a log-std that is kept within these bounds."""
    limits = {"head.log_std_min": low, "head.log_std_max": high}
    # A free log-std must start within its bounds, even if the file's then takes its place.
    start = {"head.log_std_init": min(max(0.0, low), high)}
    return start | {key: x if math.isfinite(x) else None for key, x in limits.items()}


@dataclass
class InputBranch:
    """The layers that one observation key passes before the keys are joined."""

    normaliser: Normaliser | None = None
    convs: list[Conv] = field(default_factory=list)
    dense: list[Dense] = field(default_factory=list)

    @property
    def weights(self) -> list[Tensor]:
        return tensors_of([*self.convs, *self.dense])


@dataclass
class SavedTower:
    """An actor or a critic, taken apart. A plain observation has the key ""."""

    streams: dict[str, InputBranch]
    hidden: list[Dense | Recurrent]
    last: Dense

    @classmethod
    def of(cls, layers: Sequence[SavedLayer]) -> "SavedTower":
        rest = list(layers)
        keyed = rest.pop(0).streams if rest and isinstance(rest[0], PerKey) else {"": ()}  # type: ignore[union-attr]
        if len(keyed) == 1:
            [(key, own)] = keyed.items()
            rest = [*own, *rest]
            streams = {key: _take_stream(rest, dense=False)}
        else:
            waiting = {key: list(own) for key, own in keyed.items()}
            streams = {key: _take_stream(own, dense=True) for key, own in waiting.items()}
            if any(waiting.values()):
                raise RebuildError("a part of its observation passes layers in an unusual order")
        hidden = [layer for layer in rest[:-1] if isinstance(layer, Dense | Recurrent)]
        cores = sum(isinstance(layer, Recurrent) for layer in hidden)
        last = rest[-1] if rest else None
        if not isinstance(last, Dense) or last.norm or len(hidden) < len(rest) - 1 or cores > 1:
            raise RebuildError(
                "its layers are not convs, dense layers and an RNN in the usual order"
            )
        for before, after in pairwise([*hidden, last]):
            if (
                isinstance(before, Dense)
                and isinstance(after, Dense)
                and before.outputs != after.inputs
            ):
                raise RebuildError(
                    f"a layer of {before.outputs:,} outputs is followed by one of {after.inputs:,} "
                    "inputs, so its layers do not simply run in a row"
                )
        return cls(streams, hidden, last)

    @property
    def core(self) -> Recurrent | None:
        return next((layer for layer in self.hidden if isinstance(layer, Recurrent)), None)

    @property
    def inputs(self) -> int:
        """The width of the joined streams."""
        return (self.hidden[0] if self.hidden else self.last).inputs


def _take_stream(layers: list[SavedLayer], dense: bool) -> InputBranch:
    stream = InputBranch()
    while layers:
        match layers[0]:
            case Normaliser() as normaliser if stream == InputBranch():
                stream.normaliser = normaliser
            case Conv() as conv if not stream.dense:
                stream.convs.append(conv)
            case Dense() as layer if dense:
                stream.dense.append(layer)
            case _:
                break
        del layers[0]
    return stream


def with_strides(layers: Sequence[SavedLayer], *stacks: ConvShapes) -> list[SavedLayer]:
    """Convs that are none of these stacks stay as they are, so their strides are asked for."""
    shapes = [(len(c.weight), *c.weight.shape[2:]) for c in layers if isinstance(c, Conv)]
    for stack in stacks:
        if shapes == [(channels, kernel, kernel) for channels, kernel, _ in stack]:
            strides = (stride for _, _, stride in stack)
            return [replace(x, stride=next(strides)) if isinstance(x, Conv) else x for x in layers]
    return list(layers)


def atari_frames(layers: Sequence[SavedLayer]) -> Space[np.ndarray] | None:
    """The 84x84 frames that the Nature network was made for, if its dense layer fits those."""
    first, side = layers[0], SavedTower.of(layers)
    if isinstance(first, Conv) and first.stride and side.inputs == _ATARI_FEATURES:
        return spaces.Box(0, 255, (first.weight.shape[1], 84, 84), np.uint8)
    return None
