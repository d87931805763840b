"""What the user says about a checkpoint, and the questions that remain."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import StrPath, load_catalog
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, size_of, stated_bounds

#: How a note starts that says why a config gave no answers.
UNUSED = "rlzoo does not use"


@dataclass
class Answers:
    """The spaces and options that the user gave for a file.

    A framework takes from here what its file does not say. Where the user gave nothing, a question
    is recorded and a usual value returned, so that one pass finds all the questions.
    """

    path: Path
    obs: Space[Any] | None = None
    act: Space[Any] | None = None
    #: Those that a framework has taken are removed; the others go to the model as they are.
    options: dict[str, Any] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What a framework has found for `Checkpoint.arguments`.
    arguments: dict[str, Any] = field(default_factory=dict)

    def ask(self, question: Question) -> None:
        if all(question.key != other.key for other in self.questions):
            self.questions.append(question)

    def setting(
        self, key: str, about: str, *suggested: Any, found: Any = None, shapes: bool = False
    ) -> Any:
        """The user's value, or else the one `found`. With neither, ask, and return a suggestion."""
        if key in self.options:
            return self.options.pop(key)
        if found is None:
            self.ask(Question(about, key, suggested, shapes))
        return suggested[0] if found is None else found

    def assume(self, key: str, note: str) -> None:
        """Note that the library's default is taken, unless the user set this option."""
        if key not in self.options:
            self.notes.append(note)

    def discrete(self, *sizes: int) -> Space[Any]:
        """The action space of these logits or Q-values. One size may be split by the user."""
        own = spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(list(sizes))
        if self.act is None:
            return own
        given = _discrete_sizes(self.act)
        if given != list(sizes) and [sum(given)] != list(sizes):
            raise self.misfit("act", own)
        return self.act

    def box(self, size: int, *, needs_bounds: bool = False) -> Space[Any]:
        """The action space of this many means. Without bounds from the user, it has none."""
        if self.act is None:
            if needs_bounds:
                self.ask(Question("the bounds of its actions", "act", (box_text(size),)))
            limit = 1 if needs_bounds else np.inf
            return spaces.Box(-limit, limit, (size,))
        if not isinstance(self.act, spaces.Box) or size_of(self.act) != size:
            raise self.misfit("act", spaces.Box(-1, 1, (size,)))
        return self.act

    def saved_box(self, low: Any, high: Any) -> Space[Any]:
        """The action space of a network that scales its own outputs to these bounds."""
        low, high = (np.asarray(bound, np.float32).ravel() for bound in (low, high))
        own = spaces.Box(low, high)
        if self.act is not None and self.box(size_of(own)) != own:
            self.notes.append(f"Its actions keep its own bounds: {shorten(describe(own), 200)}.")
        return own

    def clipped_box(self, size: int, limit: float | None) -> Space[Any]:
        """The action space of means that its config has the environment clip to this size."""
        if limit is None:
            return self.box(size)
        space: Any = self.box(size)
        self.notes.append(f"Its actions are clipped to {limit:g}, as its config says.")
        low, high = (np.clip(bound, -limit, limit) for bound in (space.low, space.high))
        return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)

    def discrete_or_box(self, logits: int, means: int, *, needs_bounds: bool = False) -> Space[Any]:
        """The action space of a last layer that may give logits or means. It asks which."""
        if self.act is None:
            suggested = (f"discrete:{logits}", box_text(means, 1 if needs_bounds else np.inf))
            self.ask(Question("whether its actions are discrete or continuous", "act", suggested))
        return self.box(means) if isinstance(self.act, spaces.Box) else self.discrete(logits)

    def misfit(self, role: str, own: Space[Any] | str) -> RlzooError:
        """The error for a space of the user's that the weights do not fit."""
        what, given = ("observation", self.obs) if role == "obs" else ("action", self.act)
        assert given is not None
        like = own if isinstance(own, str) else describe(own)
        return RlzooError(
            f"the weights of {self.path} fit an {what} such as {shorten(like, 100)}, and not "
            f"{shorten(describe(given), 100)}.\nGive the space, or the environment with the "
            "wrappers, that it was trained with."
        )


def is_bounded(space: Space[Any]) -> bool:
    return all(np.isfinite(x).all() for leaf in leaves_of(space) for x in stated_bounds(leaf))


def has_other_bounds(space: Any) -> bool:
    """Whether -1..1 would have to be mapped onto this Box."""
    return is_bounded(space) and bool((space.low != -1).any() or (space.high != 1).any())


def box_text(size: int, limit: float = 1) -> str:
    return f"Box({-limit:g},{limit:g},({size},))"


def _discrete_sizes(space: Space[Any]) -> list[int]:
    leaves = leaves_of(space)
    if not all(leaf.categorical and not leaf.bounds[0].any() for leaf in leaves):
        return []
    return [int(highest) + 1 for leaf in leaves for highest in np.ravel(leaf.bounds[1])]


@dataclass(frozen=True)
class LoadFlags:
    """What the user says about a checkpoint. Each has the name of its flag."""

    #: Every framework takes it. One that finds statistics by itself does not look if it is given.
    normalize: StrPath | None = None
    module: str | None = None
    factory: str | None = None
    #: The zoo.toml in which `factory` is looked up. Every command takes it, so none refuses it.
    config: StrPath | None = None


def named_code(factory: str, config: StrPath | None) -> str:
    """The reference that --factory gives, itself or through an entry of the catalogue."""
    entry = load_catalog(config).get(factory)
    kinds = [layer["encoder.kind"] for layer in entry.layers(True) if "encoder.kind" in layer]
    reference = next(filter(is_reference, (entry.factory, *kinds[-1:])), None)
    if reference is None:
        raise RlzooError(f"--factory must name your own code, and {factory} is built in.")
    return str(reference)
