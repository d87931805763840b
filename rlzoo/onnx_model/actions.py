"""From a graph's outputs to those of a Model: logits, Q-values, means, log-stds and a value."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlzoo.contract.actions import ActionLayout, ActionUnits, LogitGroup, only_chosen
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.graph.operations import KEEP_ORDER
from rlzoo.onnx_model.arrays import Values, as_dtype, library_of
from rlzoo.onnx_model.graph import OnnxGraph, attribute, input_name, input_names
from rlzoo.onnx_model.inputs import BatchedValue
from rlzoo.onnx_model.mixed import LOGITS_FIRST, MEANS_FIRST, MIXED_ROLES, mixed_columns
from rlzoo.onnx_model.names import is_mask, output_role
from rlzoo.onnx_model.roles import DECIDING, Roles, advice, sampling_ops, weights_behind
from rlzoo.questions import Question, SamplingNote
from rlzoo.spaces.describe import describe

_SB3_SQUASHED = re.compile(r"(^|\.)(latent_pi|mu)\.\d")


@dataclass(frozen=True)
class OutputPart:
    """A value of the graph that is, or that `convert` turns into, part of an output."""

    slot: BatchedValue
    width: int
    convert: Callable[[Values], Values] | None = None

    def read(self, values: Values) -> Values:
        """[rows, all its values] -> [rows, width], with a row for each agent."""
        if self.slot.agents > 1:
            values = values.reshape(-1, self.slot.size)
        return self.convert(values) if self.convert else values


@dataclass
class ActionOutputs:
    act_space: Space[Any]
    #: The parts of each output of the model, side by side.
    outputs: dict[str, list[OutputPart]]
    units: ActionUnits = "action"
    notes: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)


@dataclass(frozen=True)
class _Scores:
    """What an ArgMax or a Multinomial chooses by."""

    slot: BatchedValue
    choices: int
    are_logits: bool


class ActionReader:
    def __init__(
        self, graph: OnnxGraph, slot: Callable[[str], BatchedValue], given: Space[Any] | None
    ) -> None:
        self._graph, self._slot, self._given = graph, slot, given
        self._layout = None if given is None else ActionLayout(given)
        self._means: list[OutputPart] = []
        self._scores: list[OutputPart] = []
        self._choices: list[int] = []
        self._greedy = False
        self._others: dict[str, list[OutputPart]] = {}
        self._notes: list[str] = []
        self._questions: list[Question] = []

    def read(self, roles: Roles, rescale: bool | None) -> ActionOutputs:
        is_alone = sum(role in DECIDING for role in roles.values()) == 1
        for name, role in roles.items():
            may_mix = role in MIXED_ROLES or (role == "action" and is_alone)
            if not (may_mix and self._take_mixed(self._slot(name), roles)):
                self._take(self._slot(name), role)
        if chunks := [self._slot(name) for name, role in roles.items() if role == CHUNK]:
            self._take_chunks(chunks)
        space = self._own_space() if self._given is None else self._given
        layout = ActionLayout(space)
        outputs = {"q" if self._greedy else "logits": self._scores, "mean": self._means}
        widths = [sum(source.width for source in sources) for sources in outputs.values()]
        sizes = [group.choices for group in layout.groups for _ in range(group.count)]
        if widths != [layout.logits, layout.means] or self._choices not in ([], sizes):
            raise RlzooError(
                f"it gives actions of {shorten(describe(self._own_space()), 100)}, not of "
                f"{shorten(describe(space), 100)}. Check --act, or name its outputs with --returns."
            )
        units = self._units(layout, rescale)
        if spread := self._others.pop("log_std", None):
            # After a tanh or sampling, the action is no longer the mean that the std belongs to.
            plain = not any(map(self._is_squashed, self._means))
            plain &= not sampling_ops(self._graph, [source.slot.name for source in self._means])
            if plain and sum(source.width for source in spread) == layout.means:
                outputs["log_std"] = spread
        outputs = {name: sources for name, sources in outputs.items() if sources} | self._others
        return ActionOutputs(space, outputs, units, self._notes, self._questions)

    def _take(self, slot: BatchedValue, role: str) -> None:
        whole = OutputPart(slot, slot.size)
        if role == "action":
            self._take_action(slot)
        elif role == "mean":
            self._means.append(whole)
        elif role == "dist":
            half = slot.size // 2
            self._means.append(OutputPart(slot, half, partial(_columns, slice(half))))
            self._others["log_std"] = [OutputPart(slot, half, partial(_columns, slice(half, None)))]
        elif role in ("logits", "probs", "q"):
            self._scores.append(OutputPart(slot, slot.size, _log if role == "probs" else None))
            self._greedy = role == "q"
        elif role in ("log_std", "std"):
            self._others["log_std"] = [OutputPart(slot, slot.size, _log if role == "std" else None)]
        elif role == "value" and slot.size == 1:
            self._others.setdefault("value", [whole])

    def _take_chunks(self, slots: list[BatchedValue]) -> None:
        """Take the chunks of rlzoo's own export: [actions, ...] for each part of the action."""
        length = slots[0].row[0]
        widths = [(slot, slot.size // length) for slot in slots]
        self._means = [OutputPart(slot, n, partial(_columns, slice(n))) for slot, n in widths]
        self._others[CHUNK] = [
            OutputPart(slot, n, methodcaller("reshape", -1, length, n)) for slot, n in widths
        ]

    def _take_action(self, slot: BatchedValue) -> None:
        """Take an output that is either the action itself or the scores that it is chosen by."""
        graph, layout = self._graph, self._layout
        parts = list(self._parts(slot.name))
        scores = [found for name in parts if (found := self._scores_behind(name))]
        kinds = {graph.op_type(name) for name in parts}
        # Older versions of ML-Agents give log(softmax + epsilon).
        logs = all(graph.op_type(graph.origin(name, ("Log", "Add"))) == "Softmax" for name in parts)
        mixed = layout is not None and layout.means and layout.logits
        if len(scores) == len(parts) and (all(s.are_logits for s in scores) or not mixed):
            self._take_scores(scores, slot.name)
        elif (logs or kinds == {"LogSoftmax"}) and (layout is None or layout.logits):
            self._take(slot, "probs" if kinds == {"Softmax"} else "logits")
            if len(parts) > 1:
                self._choices += [self._slot(name).size for name in parts]
        elif layout is None and slot.dtype.kind != "f":
            raise RebuildError(
                f"its output {slot.name} holds whole numbers, and it does not say of what range. "
                "Give the action space, as in --act 6 or --act 'MultiDiscrete([3, 3])'."
            )
        elif layout is None and any(
            is_mask(t.name) and self._slot(t.name).size == slot.size for t in graph.inputs
        ):
            self._take(slot, "logits")
        elif layout is None:
            self._take(slot, "mean")
            note = f"Its output {slot.name} is taken as the action itself. --act gives its bounds"
            if slot.size > 1 and not output_role(slot.name):
                note += f", or says that it holds the logits of discrete actions: --act {slot.size}"
            self._notes.append(f"{note}.")
        elif groups := self._groups_chosen_by(slot, layout):
            width = sum(group.width for group in groups)
            self._scores.append(OutputPart(slot, width, partial(_as_logits, groups)))
        elif layout.means:
            self._take(slot, "mean")
        elif kinds == {"Sigmoid"} and all(leaf.binary for leaf in layout.leaves):
            # As logits, probabilities would turn every switch on.
            for name in parts:
                self._take(self._slot(input_name(graph.makers[name], 0)), "logits")
        else:
            self._take(slot, "logits")
            self._notes.append(
                f"Its output {slot.name} is taken as logits; --returns can name it q or probs."
            )

    def _take_mixed(self, slot: BatchedValue, roles: Roles) -> bool:
        """Take an output with continuous and discrete actions. Returns False for any other."""
        graph, layout, stated = self._graph, self._layout, roles[slot.name] in MIXED_ROLES
        is_mixed = layout is not None and bool(layout.means and layout.logits)
        if stated and not is_mixed:
            raise RebuildError(
                f"its output {slot.name} mixes two kinds of action, and it does not say of which "
                'sizes. Give the action space, as in --act "Tuple(box:2, discrete:3)".'
            )
        if layout is not None and not is_mixed:
            return False
        parts = list(self._parts(slot.name))
        softmax = ("Softmax", "LogSoftmax") if is_mixed else ()
        discrete = [x for x in parts if self._scores_behind(x) or graph.op_type(x) in softmax]
        if 0 < len(discrete) < len(parts):
            for name in parts:
                if name in discrete:
                    self._take_discrete_part(name)
                else:
                    self._take(self._slot(name), "mean")
            return True
        return layout is not None and self._take_columns(slot, parts, layout, roles)

    def _take_discrete_part(self, name: str) -> None:
        part, scores = self._slot(name), self._scores_behind(name)
        if scores is None:
            self._take(part, "probs" if self._graph.op_type(name) == "Softmax" else "logits")
            self._choices += _sizes(self._scores[-1])
        elif scores.are_logits:
            self._take_scores([scores], name)
        else:
            # Q-values cannot stand beside means, so the graph's own choice is taken.
            sizes = [scores.choices] * part.size
            groups = ActionLayout(spaces.MultiDiscrete(sizes)).groups
            self._scores.append(OutputPart(part, sum(sizes), partial(_as_logits, groups)))
            self._choices += sizes

    def _take_columns(
        self, slot: BatchedValue, parts: list[str], layout: ActionLayout, roles: Roles
    ) -> bool:
        """Take plain numbers by their places, which the widths of two parts or a Tuple give."""
        role = roles[slot.name] if roles[slot.name] in MIXED_ROLES else None
        sizes = [self._slot(name).size for name in parts]
        if not role and len(sizes) == 2 and sizes.count(layout.means) == 1:
            role = MEANS_FIRST if sizes[0] == layout.means else LOGITS_FIRST
        if (found := mixed_columns(layout, slot.size, role)) is None:
            if roles[slot.name] in MIXED_ROLES:
                space = shorten(describe(layout.space), 100)
                raise RlzooError(f"the {slot.size} values of {slot.name} do not fit {space}.")
            return False
        if not role and not isinstance(layout.space, spaces.Tuple):
            raise RebuildError(
                f"it does not say which part of its output {slot.name} comes first: {MEANS_FIRST} "
                f"or {LOGITS_FIRST}. {advice(roles | {slot.name: MEANS_FIRST})}"
            )
        if not role:
            self._notes.append(
                f"Its output {slot.name} is split in the order of the action's Tuple; --returns "
                f"can name it {MEANS_FIRST} or {LOGITS_FIRST}."
            )
        # By its parts, so that a tanh on the means is seen.
        for name, start, size in zip(parts, accumulate(sizes, initial=0), sizes, strict=False):
            if own := [n - start for n in found.means if 0 <= n - start < size]:
                self._means.append(OutputPart(self._slot(name), len(own), partial(_columns, own)))
        if stds := found.log_stds:
            self._others["log_std"] = [OutputPart(slot, len(stds), partial(_columns, stds))]
        groups = layout.groups if found.are_chosen else None
        convert = partial(_discrete_columns, found.discrete, groups)
        self._scores.append(OutputPart(slot, layout.logits, convert))
        return True

    def _take_scores(self, scores: list[_Scores], output: str) -> None:
        self._scores += [OutputPart(found.slot, found.slot.size) for found in scores]
        self._choices += [s.choices for s in scores for _ in range(s.slot.size // s.choices)]
        self._greedy = not all(found.are_logits for found in scores)
        if self._greedy:
            self._notes.append(
                SamplingNote(
                    f"Its output {output} picks the highest score. The graph does not say "
                    "whether the scores are logits, so they are shown as q and never sampled from."
                )
            )
        elif sampling_ops(self._graph, [output]):
            self._notes.append(
                f"The graph only samples {output}. rlzoo reads the logits that it samples from, so "
                "a deterministic action is the likeliest one."
            )

    def _origin(self, value: str) -> str:
        """The value before any reshaping, which includes transposing a single row or column."""
        graph = self._graph
        while graph.op_type(value := graph.origin(value)) == "Transpose":
            if self._slot(value).size not in self._slot(value).shape:
                break
            value = input_name(graph.makers[value], 0)
        return value

    def _parts(self, value: str) -> Iterator[str]:
        """The values that lie side by side in this one."""
        node = self._graph.makers.get(value := self._origin(value))
        joined = self._slot(value)
        if node and node.op_type == "Concat" and joined.shape:
            axis = attribute(node, "axis", 0) % len(joined.shape)
            before = (size for i, size in enumerate(joined.shape[:axis]) if i != joined.axis)
            if math.prod(before) == 1:
                yield from map(self._origin, input_names(node))
                return
        yield value

    def _scores_behind(self, value: str) -> _Scores | None:
        graph, node = self._graph, self._graph.makers.get(value)
        if node is None or node.op_type not in ("ArgMax", "Multinomial") or graph.is_nested(node):
            return None
        scores = input_name(node, 0)
        shape = self._slot(scores).shape
        axis = attribute(node, "axis", 0 if node.op_type == "ArgMax" else 1) % max(len(shape), 1)
        if math.prod(shape[axis + 1 :]) != 1 or not shape or attribute(node, "sample_size", 1) != 1:
            return None
        are_logits = node.op_type == "Multinomial"
        before = graph.makers.get(graph.origin(scores, KEEP_ORDER | {"Log"}))
        if before and before.op_type in ("Softmax", "LogSoftmax"):
            scores, are_logits = input_name(before, 0), True
        return _Scores(self._slot(scores), shape[axis], are_logits)

    def _groups_chosen_by(self, slot: BatchedValue, layout: ActionLayout) -> list[LogitGroup]:
        """The discrete entries that come next in the space, if this output holds their values."""
        own = [leaf for leaf in layout.leaves if leaf.key("action") == slot.name and leaf.path]
        if own:
            return [group for group in layout.groups if group.leaf is own[0]]
        entries = sum(group.count for group in layout.groups)
        # As many floats as there are switches may as well be their logits.
        rounded = self._graph.op_type(self._graph.origin(slot.name)) in ("Round", "Greater")
        whole = slot.dtype.kind != "f" or rounded or (entries < layout.logits and not layout.means)
        return layout.groups if whole and slot.size == entries else []

    def _own_space(self) -> Space[Any]:
        parts: dict[str, Space[Any]] = {}
        if self._means:
            width = sum(source.width for source in self._means)
            parts["continuous"] = spaces.Box(-np.inf, np.inf, (width,))
        if sizes := self._choices or [n for source in self._scores for n in _sizes(source)]:
            several = len(sizes) > 1
            parts["discrete"] = (
                spaces.MultiDiscrete(sizes) if several else spaces.Discrete(sizes[0])
            )
        return spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))

    def _is_squashed(self, source: OutputPart) -> bool:
        return self._graph.op_type(self._graph.origin(source.slot.name)) == "Tanh"

    def _units(self, layout: ActionLayout, rescale: bool | None) -> ActionUnits:
        """Whether -1..1 stands for the bounds, which libraries see to outside the graph."""
        bounded = bool(layout.boxes) and all(box.finite for box in layout.boxes)
        if rescale and not bounded:
            raise RlzooError("head.rescale needs Box actions with finite bounds. Give --act.")
        if rescale is not None or not self._means:
            return "rescaled" if rescale else "action"
        weights = [
            n for source in self._means for n in weights_behind(self._graph, source.slot.name)
        ]
        squashed = all(map(self._is_squashed, self._means))
        bounds = [box.leaf.bounds for box in layout.boxes]
        differs = bounded and any((low != -1).any() or (high != 1).any() for low, high in bounds)
        if squashed and any(map(_SB3_SQUASHED.search, weights)):
            self._notes.append(
                "It is an SB3 actor, whose -1..1 is mapped onto the bounds of --act or --env, as "
                "`predict` does. --set head.rescale=false leaves it as it is."
            )
            return "rescaled" if bounded else "action"
        from_rl_games = any("a2c_network" in name for name in weights)
        if differs and (squashed or from_rl_games):
            about = "whether -1..1 in its output stands for the action's bounds"
            self._questions.append(Question(about, "head.rescale", (True, False)))
        return "action"


def _sizes(source: OutputPart) -> list[int]:
    """The number of options of each discrete action: [3, 4] scores are three actions of four."""
    row = source.slot.row
    return [row[-1]] * math.prod(row[:-1]) if row and row[-1] > 1 else [source.width]


def _log(values: Values) -> Values:
    least = float(np.finfo(np.float32).tiny)
    return library_of(values).log(as_dtype(values, np.float32).clip(min=least))


def _columns(which: slice | list[int], values: Values) -> Values:
    return values[:, which]


def _discrete_columns(which: list[int], groups: list[LogitGroup] | None, values: Values) -> Values:
    """These columns as logits. With `groups`, they hold the actions that were chosen."""
    return values[:, which] if groups is None else _as_logits(groups, values[:, which])


def _as_logits(groups: list[LogitGroup], chosen: Values) -> Values:
    """Logits that allow only the discrete action that the graph has chosen."""
    if isinstance(chosen, torch.Tensor):
        return only_chosen(groups, chosen)
    return only_chosen(groups, torch.tensor(chosen), "the graph").numpy()
