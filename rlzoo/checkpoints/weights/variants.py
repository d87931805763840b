"""Building a user's network again with something changed, to see whether it then acts otherwise.

Names and source code only say what may have differed in training. This settles whether it matters.
"""

import io
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.build import Plan
from rlzoo.checkpoints.weights.gaps import decisions, differ
from rlzoo.checkpoints.weights.search import MisfitError
from rlzoo.checkpoints.weights.sources import code_of
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import left_unchanged
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.probing.prober import require_ordinary
from rlzoo.errors import RlzooError
from rlzoo.questions import Question

# Past any threshold that a count of steps is likely to have.
_LARGE = 10**6
#: Gives the weights to a new build of a plan and a seed, and returns the model that has them.
Load = Callable[[Model, Plan, int], Model]


@dataclass(frozen=True)
class Doubt:
    """An option that may have had another value in training."""

    key: str
    #: The values to try.
    values: tuple[Any, ...]
    #: What to ask if one of them gives another action.
    question: Question


@dataclass
class Variant:
    #: None if the weights do not fit it, or if it cannot be built.
    model: Model | None = None
    acts_otherwise: bool = False


@dataclass
class Variants:
    """Those of one loaded model."""

    model: Model
    plan: Plan
    seed: int
    load: Load
    #: The questions that some variant does not have, although it acts alike.
    resolved: list[Question] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.decisions = decisions(self.model) if self.model.acts else []

    def build(
        self,
        options: Mapping[str, Any],
        attributes: Mapping[str, Any] | None = None,
        *,
        other_seed: bool = False,
    ) -> Variant:
        plan = replace(
            self.plan,
            options={**self.plan.options, **options},
            attributes={**self.plan.attributes, **(attributes or {})},
        )
        seed = self.seed + other_seed
        try:
            # The two builds may share objects of their script.
            with left_unchanged(code_of(self.model)), quietly(seed):
                built = self.load(plan.build(seed), plan, seed)
                acts_otherwise = not built.acts or differ(self.decisions, decisions(built))
        except RlzooError as error:
            require_ordinary(error)
            # Weights that do not fit show that it was not trained so.
            return Variant(acts_otherwise=not isinstance(error, MisfitError))
        if not acts_otherwise:
            self.resolved += [q for q in self.model.questions if q not in built.questions]
        return Variant(built, acts_otherwise)

    def rules_out(self, doubts: Sequence[Doubt]) -> bool:
        """Whether it acts alike with another seed and all their values at once, as is usual."""
        variants = self._together(doubts, other_seed=True)
        return all(variant.model and not variant.acts_otherwise for variant in variants)

    def mattering(self, doubts: Sequence[Doubt]) -> list[Doubt]:
        """Those that change the action alone, or else the fewest that do so together."""
        found, fitting = [], []
        for doubt in doubts:
            # A width is settled by its first value, and must not get the large one.
            variant = next((v for v in self._together([doubt]) if _settles(v)), None)
            if variant is None:
                fitting.append(doubt)
            elif variant.acts_otherwise:
                found.append(doubt)
        if found or len(fitting) < 2 or not self._matter(fitting):
            return found
        for doubt in list(fitting):
            if self._matter(rest := [other for other in fitting if other is not doubt]):
                fitting = rest
        return fitting

    def _matter(self, doubts: Sequence[Doubt]) -> bool:
        return any(variant.acts_otherwise for variant in self._together(doubts))

    def _together(self, doubts: Sequence[Doubt], other_seed: bool = False) -> Iterator[Variant]:
        for number in range(max((len(doubt.values) for doubt in doubts), default=1)):
            options = {d.key: d.values[min(number, len(d.values) - 1)] for d in doubts}
            yield self.build(options, other_seed=other_seed)


def _settles(variant: Variant) -> bool:
    return variant.acts_otherwise or variant.model is None


@contextmanager
def quietly(seed: int) -> Iterator[None]:
    """For a further build, which repeats no print and leaves the generators as they were."""
    with generators_restored(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


def other_values(value: Any, *, large: bool = False) -> tuple[Any, ...]:
    """Values to try in place of one that is not known. `large` adds one for a count of steps."""
    if isinstance(value, bool):
        return (not value,)
    if isinstance(value, int | float | np.number):
        near = (2 * int(value) or 1) if isinstance(value, int | np.integer) else (value / 2 or 0.5)
        return (near, _LARGE) if large else (near,)
    if isinstance(value, list | tuple):
        return ([other_values(item)[0] for item in value],)
    if isinstance(value, Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu()
        if not tensor.is_floating_point():
            return (tensor.logical_not().to(tensor.dtype),)
        return (tensor + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)),)
    return ("other",) if isinstance(value, str) else (0.5,)
