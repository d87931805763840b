"""What is known of the environment that a policy was trained in, and where another differs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from gymnasium import Space

from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf, flat_bounds, leaves_of

#: An id that a file may name. Any other, such as package:ID, would have rlzoo import on its word.
ENV_ID = re.compile(r"([\w-]+/)?[\w-]+-v\d+")
# LunarLander-v3 doubled the bounds of v2, and its observations stayed as they were.
_MOST_WIDENING = 2.1
# As a share of the wider range. Mapping -1..1 onto 0..1 moves the centre by a quarter.
_MOST_SHIFT = 0.2
_OWN_WRAPPER = "FILE.py:NAME"
#: The way out when a policy is given a space that it cannot take.
OTHER_SPACE = (
    "Check that the environment and its wrappers are those of its training. If no space and no "
    "environment is given, it takes its own spaces."
)
#: Where an ONNX file's metadata keeps the RobotTasks of its policy, as JSON.
ROBOT_KEY = "rlzoo.robot"
#: Where it keeps `stacking` and `presses_fire`.
STACKING_KEY, FIRE_KEY = "rlzoo.stacking", "rlzoo.presses_fire"

#: Whose way of stacking frames a policy was trained with. RLlib has a wrapper and a connector.
Stacking = Literal["gymnasium", "sb3", "rllib", "rllib-connector"]


@dataclass(frozen=True)
class RobotTask:
    """Something that the environment did in training, and that a robot's code must do instead."""

    task: str
    values: dict[str, Any]
    #: The file that says so.
    source: str


@dataclass(frozen=True)
class TrainingRun:
    """What a checkpoint, and the config beside it, say of the run that it comes from."""

    env_id: str | None = None
    env_arguments: Mapping[str, Any] = field(default_factory=dict)
    #: As --wrap takes them, the innermost first.
    wrappers: tuple[str, ...] = ()
    #: Those of `wrappers` that rlzoo does not know, and never imports on a file's word.
    unknown_wrappers: tuple[str, ...] = ()
    #: How many steps it had been trained for.
    steps: int | None = None
    #: The mean return of its last training episodes.
    mean_return: float | None = None
    robot: tuple[RobotTask, ...] = ()


@dataclass(frozen=True)
class TrainingEnv:
    #: The spaces that the policy's file records.
    obs_space: Space[Any] | None = None
    act_space: Space[Any] | None = None
    #: Which of --obs, --act and --normalize the user gave, so that they are not asked for.
    answered: frozenset[str] = frozenset()
    #: Whether its Atari wrappers pressed FIRE to start a game or a life.
    presses_fire: bool = False
    run: TrainingRun = field(default_factory=TrainingRun)
    stacking: Stacking = "gymnasium"

    def with_answers(self, *flags: str) -> Self:
        return replace(self, answered=self.answered.union(flags))

    def differences(
        self, obs_space: Space[Any] | None, act_space: Space[Any] | None
    ) -> dict[str, Question]:
        """A question, under `obs` or `act`, for each space that seems to be in other units."""
        found = {
            "obs": _other_observations(self.obs_space, obs_space),
            "act": _other_actions(self.act_space, act_space),
        }
        return {flag: question for flag, question in found.items() if question}


def _other_actions(trained: Space[Any] | None, given: Space[Any] | None) -> Question | None:
    for ours, theirs in _boxes(trained, given):
        if not np.allclose(*_finite_bounds(ours, theirs), rtol=1e-3, atol=1e-6):
            about = f"how its actions of {_range(ours)} become the environment's {_range(theirs)}"
            wrapper = _rescaling("RescaleAction", "action", ours, theirs)
            return Question(about, "wrap", (wrapper,), alternatives=(("act", _text(trained)),))
    return None


def _other_observations(trained: Space[Any] | None, given: Space[Any] | None) -> Question | None:
    for ours, theirs in _boxes(trained, given):
        if holds_pixels(ours) != holds_pixels(theirs) or _in_other_units(ours, theirs):
            about = (
                f"how the environment's {ours.key('obs')} of {_range(theirs)} becomes the "
                f"{_range(ours)} that it was trained on"
            )
            wrappers = [_rescaling("RescaleObservation", "obs", ours, theirs)]
            # RescaleObservation keeps the dtype, and would round everything to 0 or 1.
            if theirs.dtype.kind != "f" and wrappers != [_OWN_WRAPPER]:
                wrappers.insert(0, "DtypeObservation(dtype=float32)")
            return Question(about, "wrap", (wrappers,), alternatives=(("obs", _text(trained)),))
    return None


def _boxes(trained: Space[Any] | None, given: Space[Any] | None) -> Iterator[tuple[Leaf, Leaf]]:
    """The Boxes of one name and size. An image may be turned."""
    if trained is None or given is None:
        return
    own = {leaf.name: leaf for leaf in leaves_of(trained)}
    for theirs in leaves_of(given):
        ours = own.get(theirs.name)
        if ours and ours.continuous and theirs.continuous and ours.size == theirs.size > 0:
            yield ours, theirs


def _finite_bounds(ours: Leaf, theirs: Leaf) -> tuple[Any, Any]:
    """[2, entries] for each: the low and high of the entries that both bound on both sides."""
    both = np.array([flat_bounds(ours), flat_bounds(theirs)])
    first, second = both[..., np.isfinite(both).all((0, 1))]
    return first, second


def _in_other_units(ours: Leaf, theirs: Leaf) -> bool:
    trained, given = _finite_bounds(ours, theirs)
    widths = np.array([trained[1] - trained[0], given[1] - given[0]])
    # No new version gives every entry the range -1..1 or 0..1, but a rescaling wrapper does.
    is_rescaled = _range(ours) in ("-1..1", "0..1") or _range(theirs) in ("-1..1", "0..1")
    widened = widths.max(0) > (1.25 if is_rescaled else _MOST_WIDENING) * widths.min(0)
    shifted = np.abs(trained.mean(0) - given.mean(0)) > _MOST_SHIFT * widths.max(0)
    return bool((widened | shifted).any())


def _rescaling(wrapper: str, argument: str, ours: Leaf, theirs: Leaf) -> str:
    """The --wrap that maps one range onto the other, if Gymnasium has one."""
    is_finite = [np.isfinite(flat_bounds(leaf)) for leaf in (ours, theirs)]
    low, high = map(_bound_text, flat_bounds(ours))
    is_plain = len(ours.shape) == 1 or "[" not in low + high
    if theirs.path or not is_plain or not np.all(is_finite):
        return _OWN_WRAPPER
    return f"{wrapper}(min_{argument}={low},max_{argument}={high})"


def _range(leaf: Leaf) -> str:
    low, high = (_bound_text(bound, most=6) for bound in flat_bounds(leaf))
    return f"{low}..{high}"


def _bound_text(values: Any, most: int | None = None) -> str:
    if (values == values[0]).all():
        return f"{values[0]:.7g}"
    rest = ",..." if most and len(values) > most else ""
    return f"[{','.join(f'{value:.7g}' for value in values[:most])}{rest}]"


def _text(space: Space[Any] | None) -> str:
    assert space is not None
    return describe(space)
