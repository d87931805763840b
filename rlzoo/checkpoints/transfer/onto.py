"""Copying a source's weights onto a target, and the report of what was done."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from rlzoo.checkpoints.transfer.agreement import TOLERANCE, largest_difference, other_bounds
from rlzoo.checkpoints.transfer.copying import Moves, is_layer_weight, moved_values, plan_moves
from rlzoo.checkpoints.transfer.old_spaces import infer
from rlzoo.checkpoints.transfer.pairing import renaming_between, with_sides_of
from rlzoo.checkpoints.transfer.units import Axes, Renaming, streams_of
from rlzoo.checkpoints.transfer.wiring import axes_of
from rlzoo.contract.model import Model
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.leaves import forms_of
from rlzoo.text import some_of
from rlzoo.torch_tools.tensors import Tensors

_SHOWN = 6


@dataclass
class Transfer:
    """Each tensor of the target is in one of `copied`, `grown`, `cut` and `left`."""

    source: str
    #: Tensors that now equal the source's.
    copied: list[str] = field(default_factory=list)
    #: Tensors with new rows or columns.
    grown: list[str] = field(default_factory=list)
    #: Tensors that only lost those of inputs or actions that are gone.
    cut: list[str] = field(default_factory=list)
    #: Tensors that stay as they were, since the source has none that fits.
    left: list[str] = field(default_factory=list)
    #: The source's tensors that have no place in the target.
    unused: list[str] = field(default_factory=list)
    #: The shape in the source and in the target, where they differ.
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    #: In the outputs that both have, on random inputs. None if the source cannot be run.
    max_difference: float | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def sentences(self) -> list[str]:
        counts = {"copied": self.copied, "grown": self.grown, "cut": self.cut, "left": self.left}
        totals = [f"{len(names)} {how}" for how, names in counts.items() if names or how != "cut"]
        lists = {
            "Grown": self.grown,
            "Cut": self.cut,
            "Left as they were": self.left,
            "Not used": self.unused,
        }
        return [
            f"Tensors from {self.source}: {', '.join(totals)}.",
            *(f"{title}: {self._listed(names)}." for title, names in lists.items() if names),
            *self.notes,
        ]

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    def _listed(self, names: list[str]) -> str:
        def described(name: str) -> str:
            shapes = ["x".join(map(str, shape)) for shape in self.shapes.get(name, [])]
            return shorten(name) + (f" ({' to '.join(shapes)})" if shapes else "")

        return some_of(list(map(described, names)), _SHOWN)


def tensors_of(module: nn.Module) -> Tensors:
    return {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}


def from_model(source: Model, target: Model, name: str) -> Transfer:
    """Transfer between models. Both know their spaces, so the result can be checked."""
    given, source = source, with_sides_of(target, source)
    renaming = renaming_between(source, target)
    if renaming is None or not (source.runs and target.runs):
        return from_tensors(tensors_of(source), target, name)
    tensors, own = tensors_of(source), tensors_of(target)
    with_actions = _action_forms(source) != _action_forms(target) or _rows_differ(tensors, own)
    old = {
        renaming.name(n): {
            number: axis._replace(units=list(map(renaming.unit, axis.units)))
            for number, axis in axes.items()
        }
        for n, axes in axes_of(source, with_actions=with_actions).items()
    }
    new = axes_of(target, with_actions=with_actions)
    report = _copy(tensors, target, renaming, old, new, name)
    if source is not given:
        report.notes.append(
            "The source's one observation is taken as the start of both the actor's key and "
            "the critic's."
        )
    report.max_difference = gap = largest_difference(source, target, renaming)
    if gap is not None and not gap <= TOLERANCE:
        report.notes.append(
            f"Outputs differ from the source's by up to {gap:.2g} on random inputs"
            f"{_other_settings(source, target)}."
        )
    elif gap is not None:
        report.notes.append("On random inputs, its outputs equal those that the source has.")
    for key in other_bounds(source, target, renaming):
        report.notes.append(f"{key} has other bounds, so the same outputs may give other actions.")
    return report


def from_tensors(tensors: Tensors, target: nn.Module, name: str) -> Transfer:
    """Transfer from a state dict whose tensors already have the target's names."""
    own = tensors_of(target)
    if all(n in tensors and tensors[n].shape == t.shape for n, t in own.items()):
        return _copy(tensors, target, Renaming(), {}, {}, name)
    if not isinstance(target, Model) or not target.runs:
        report = _copy(tensors, target, Renaming(), {}, {}, name)
        if report.grown:
            report.notes.append(
                "Every new row and column was taken to come last. For a Dict, a Q(s, a) critic, "
                "or means and log-stds in one layer, give a Model that runs, as from rlzoo.wrap."
            )
        return report
    new = axes_of(target, with_actions=_rows_differ(tensors, own))
    inferred = infer(tensors, new, streams_of(target), name)
    report = _copy(tensors, target, inferred.renaming, inferred.axes, new, name)
    report.notes += inferred.notes
    return report


def _other_settings(source: Model, target: Model) -> str:
    """The end of a sentence, if the two compute differently with the same weights."""
    old, new = (model.recipe.behaviour if model.recipe else {} for model in (source, target))
    unlike = [f"{key} was {x}" for key, x in old.items() if key in new and new[key] != x]
    return f". In the source, {shorten('; '.join(unlike), 300)}" if unlike else ""


def _action_forms(model: Model) -> object:
    groups = [(group.count, group.choices, group.start) for group in model.layout.groups]
    return forms_of(model.act_space), groups


def _rows_differ(source: Tensors, target: Tensors) -> bool:
    return any(n in source and source[n].shape[:1] != t.shape[:1] for n, t in target.items())


def _copy(
    tensors: Tensors, target: nn.Module, renaming: Renaming, old: Axes, new: Axes, name: str
) -> Transfer:
    source, own = {renaming.name(n): t for n, t in tensors.items()}, tensors_of(target)
    plans = plan_moves(source, own, old, new)
    values = {
        n: moved_values(source[n], own[n], moves) for n, moves in plans.items() if moves is not None
    }
    prefix = ""
    if isinstance(target, PlainModel):
        prefix = "module."
        # The bounds of its actions belong to its own space.
        for buffer in target.readings[0].transform.buffers if target.readings else ():
            if not values.get(prefix + buffer, own[prefix + buffer]).equal(own[prefix + buffer]):
                del values[prefix + buffer]
    if not values:
        raise RlzooError(
            f"no tensor of {name} fits the network, so nothing was loaded. Give the network the "
            "same layers; `rlzoo inspect` shows those of both."
        )
    target.load_state_dict(target.state_dict() | values)
    report = Transfer(name)
    for n, tensor in own.items():
        outcome = _outcome(source[n], tensor, plans[n]) if n in values else "left"
        getattr(report, outcome).append(n.removeprefix(prefix))
        if n in source and source[n].shape != tensor.shape:
            report.shapes[n.removeprefix(prefix)] = [list(source[n].shape), list(tensor.shape)]
    unknown = [
        n for n in report.grown if own[prefix + n].squeeze().dim() > 1 and not is_layer_weight(n)
    ]
    parameters = dict(target.named_parameters())
    if unknown := [n for n in unknown if prefix + n in parameters and not new.get(prefix + n)]:
        report.notes.append(
            f"No layer shows how {shorten(', '.join(unknown), 200)} is applied, so its new values "
            "come last and are not zero. Outputs may change."
        )
    report.unused = [n.removeprefix(prefix) for n in tensors if renaming.name(n) not in own]
    return report


def _outcome(source: Tensor, target: Tensor, moves: Moves) -> str:
    sizes = list(zip(moves or [], source.shape, target.shape, strict=True))
    if all(old == new and move.keeps(old) for move, old, new in sizes):
        return "copied"
    return "cut" if all(len(move.new) == new for move, _, new in sizes) else "grown"
