"""How far two policies' actions differ on the same inputs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.analysis.diff.adaptation import Adaptation, find_adaptation
from rlzoo.analysis.diff.inputs import inputs_for
from rlzoo.analysis.given_data import nothing_before
from rlzoo.analysis.health.observations import Stream
from rlzoo.contract.action_distribution import ActionDistribution, scores_of
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK, FEEDBACK, with_role
from rlzoo.data.reading import has_memory
from rlzoo.runtime.devices import exact_float32
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, float_reference

#: Continuous actions agree within this, plus this share of their size.
AGREES_WITHIN = 1e-4
# Rounding decides between scores that are this close for their size. More such ties than a share
# of the steps are no accident.
_TIED_WITHIN, _MOST_TIES = 4e-6, 0.01
# The continuous actions of this many steps are kept, to tell a missing clip or scale.
_KEPT_STEPS = 100_000


@dataclass(frozen=True)
class Actions:
    #: Over the deterministic actions, where another choice counts as 1, and over the probabilities
    #: if both give them. NaN if either model computed a value that is not finite.
    max_difference: float
    #: The share of steps at which the whole action agrees.
    agreement: float
    #: The largest difference in each of action, probs, q, mean, log_std and value that both give.
    outputs: dict[str, float]
    steps: int
    #: Episodes that began after the first step of a sequence.
    resets: int
    #: Steps that count as agreeing, since only rounding parts two choices.
    ties: int
    #: The models whose outputs were not finite.
    non_finite: list[str]
    #: For `a` and `b`, the steps at which it chose an action that the mask forbids.
    illegal: dict[str, int]
    #: The clip or scale that is all that separates the two, if there is one.
    adaptation: Adaptation | None


@dataclass(frozen=True)
class _Decision:
    """What a policy made of some steps, with a row for each."""

    #: The action by its leaves' paths, with the axes of the call.
    action: dict[str, Tensor]
    choices: Tensor
    amounts: Tensor
    #: Whether the two best scores of some choice are tied.
    tied: Tensor
    finite: Tensor
    outputs: Tensors
    #: The number of rows whose action the mask forbids.
    illegal: int


class _Player:
    def __init__(self, model: Model, reader: Model, noisy: bool) -> None:
        self.model, self.reader, self.noisy = model, reader, noisy
        self.state: Tensors | None = None
        self.calls = 0

    def __call__(self, inputs: Inputs, reset: Tensor) -> _Decision:
        given = inputs_for(self.model, self.reader, inputs)
        if not given.keys() >= set(self.model.critic_inputs):
            self.model = self.model.for_inference()
        model, self.calls = self.model, self.calls + 1
        if self.noisy:
            # A seed for each call, so that one model's further noise does not shift the rest.
            generator = torch.Generator().manual_seed(self.calls)
            given |= model.sample_noise(len(reset), reset.shape[1], generator)
        with probing(model, model.name), without_validation(), exact_float32():
            state = model.initial_state(len(reset)) if self.state is None else self.state
            outputs, self.state = model(given, state, reset.to(float_reference(model).device))
            return _decision(model, outputs, model.given_mask(given), reset.numel())


def compare_actions(
    a: Model, b: Model, reader: Model, stream: Stream, rows: int, progress: Callable[[int], None]
) -> Actions:
    """Each model carries its own state. `rows` is about how many steps a call should take."""
    gaps: dict[str, Tensor] = {}
    steps = resets = agreeing = ties = other_choices = 0
    broken: dict[str, None] = {}
    illegal: Counter[str] = Counter()
    amounts: list[tuple[Tensor, Tensor]] = []
    for ours, theirs, starts, rounding in _decisions(a, b, reader, stream, rows):
        finite = ours.finite & theirs.finite
        moved = _beyond_rounding(ours.amounts, theirs.amounts, rounding)
        close = _agrees(moved, theirs.amounts)
        others = {
            name: _beyond_rounding(ours.outputs[name], theirs.outputs[name], rounding)
            for name in _comparable(ours.outputs, theirs.outputs, a.layout.units == b.layout.units)
        }
        if CHUNK in others:
            close &= _agrees(others[CHUNK], theirs.outputs[CHUNK])
        chose_alike = (ours.choices == theirs.choices).all(1)
        tied = ~chose_alike & ours.tied & theirs.tied & (_has_scores(ours) or _has_scores(theirs))
        agreeing += int((finite & close & chose_alike).sum())
        ties += int((finite & close & tied).sum())
        other_choices += int((~chose_alike & ~tied).sum())
        if steps < _KEPT_STEPS:
            amounts.append((ours.amounts, theirs.amounts))
        steps, resets = steps + len(finite), resets + starts
        broken |= {m.name: None for m, x in ((a, ours), (b, theirs)) if not x.finite.all()}
        illegal.update({"a": ours.illegal, "b": theirs.illegal})
        action = torch.cat([moved, ~(chose_alike | tied)[:, None]], 1)
        for name, gap in {"action": action, **others}.items():
            # Unlike Python's max, this keeps NaN.
            gaps[name] = gap.max().maximum(gaps.get(name, torch.zeros(())))
        progress(steps)
    outputs = {name: float(gap) for name, gap in gaps.items()}
    if ties > _MOST_TIES * steps:
        ties, outputs["action"] = 0, max(outputs["action"], 1.0)
    worst = max(outputs["action"], outputs.get("probs", 0.0), outputs.get(CHUNK, 0.0))
    only_amounts_differ = agreeing + ties < steps and not (other_choices or broken)
    return Actions(
        math.nan if broken else worst,
        (agreeing + ties) / steps,
        outputs,
        steps,
        resets,
        ties,
        list(broken),
        dict(illegal),
        _adaptation(a, b, amounts, outputs["action"]) if only_amounts_differ else None,
    )


def _beyond_rounding(ours: Tensor, theirs: Tensor, rounding: Tensor) -> Tensor:
    """[rows, values] differences. On inputs far out, those that rounding explains are 0."""
    gap = (ours - theirs).abs()
    if not gap.numel():
        return gap
    size = ours.masked_fill(ours <= ILLEGAL / 2, 0).abs().amax(1, keepdim=True).clamp(min=1)
    return gap.masked_fill(gap < rounding[:, None] * size, 0)


def _agrees(gap: Tensor, value: Tensor) -> Tensor:
    return (gap <= AGREES_WITHIN * (1 + value.abs())).all(1)


def _adaptation(
    a: Model, b: Model, amounts: list[tuple[Tensor, Tensor]], largest: float
) -> Adaptation | None:
    """What either side lacks. An exported file is the likelier one to."""
    ours, theirs = (torch.cat(side).numpy() for side in zip(*amounts, strict=True))
    # The steps that were kept must hold the largest difference, or it may have another cause.
    if not ours.size or abs(ours - theirs).max() < largest / 2:
        return None
    found = (
        find_adaptation("b", theirs, ours, a.layout),
        find_adaptation("a", ours, theirs, b.layout),
    )
    return next(filter(None, reversed(found) if a.exported and not b.exported else found), None)


def _decisions(
    a: Model, b: Model, reader: Model, stream: Stream, rows: int
) -> Iterator[tuple[_Decision, _Decision, int, Tensor]]:
    """Both decisions for each call, the episodes that began in it, and each row's rounding."""
    feedback = {p.name: p for model in (a, b) for p in with_role(model.input_ports, *FEEDBACK)}
    in_order, lanes = has_memory(a) or has_memory(b), 0
    # Without noise, such policies would hide all that they do with it.
    noisy = all(model.implicit and model.acting_noise for model in (a, b))
    for chunk in stream.chunks(rows):
        reset, starts = chunk.reset.clone(), int(chunk.reset.sum())
        if not in_order or len(reset) != lanes:
            starts -= int(reset[:, 0].sum()) * (len(reset) != lanes)
            lanes, reset[:, 0] = len(reset), True
            players = [_Player(model, reader, noisy) for model in (a, b)]
            before = {
                name: nothing_before(port, reader).expand(lanes, 1, *port.shape)
                for name, port in feedback.items()
                if name not in chunk.inputs
            }
        # Where the previous action is not given, it is the first model's, for both.
        length = 1 if before else reset.shape[1]
        for now in range(0, reset.shape[1], length):
            inputs = before | {name: x[:, now : now + length] for name, x in chunk.inputs.items()}
            ours, theirs = (player(inputs, reset[:, now : now + length]) for player in players)
            before = {name: ours.action.get(name, x) for name, x in before.items()}
            rounding = torch.zeros(lanes) if chunk.rounding is None else chunk.rounding
            yield ours, theirs, 0 if now else starts, rounding.repeat_interleave(length)


def _decision(model: Model, outputs: Inputs, mask: Tensor | None, rows: int) -> _Decision:
    def flat(*parts: Tensor) -> Tensor:
        columns = [part.cpu().double().reshape(rows, -1) for part in parts]
        return torch.cat([torch.zeros(rows, 0), *columns], 1)

    dist, layout = model.distribution(outputs), model.layout
    action = dist.fit_leaves(dist.mode_leaves())
    shown = {n: flat(outputs[n]) for n in ("mean", "value") if n in outputs}
    if "log_std" in outputs and "mean" in outputs:
        shown["log_std"] = flat(outputs["log_std"].expand_as(outputs["mean"]))
    amounts = flat(*(action[leaf] for leaf in layout.leaves if leaf.continuous))
    if CHUNK in outputs:
        every = ActionDistribution(layout, {"mean": outputs[CHUNK]})
        shown[CHUNK] = flat(*every.fit_leaves(every.mode_leaves()).values())
    # Clipping and argmax would hide what is not finite.
    finite = flat(amounts, *(x for n, x in shown.items() if n != "value")).isfinite().all(1)
    tied = torch.ones(rows, dtype=torch.bool)
    if layout.logits and (scores := scores_of(outputs)) is not None:
        parts = zip(
            layout.groups, scores.cpu().double().split(layout.group_widths, -1), strict=True
        )
        # A switch is a choice between 0 and its logit.
        groups = [
            x.reshape(rows, -1, g.choices) if g.choices else torch.stack([0 * x, x], -1)
            for g, x in parts
        ]
        probs = flat(*(group.softmax(-1) for group in groups))
        finite &= probs.isfinite().all(1)
        # A graph that gives only its choice has no scores.
        if "logits" not in outputs or not ((probs == 0) | (probs == 1)).all():
            tied = flat(*map(_is_tied, groups)).any(1)
            kind = "probs" if "logits" in outputs else "q"
            shown[kind] = probs if kind == "probs" else flat(scores).clamp(min=ILLEGAL / 2)
    choices = flat(*(action[leaf] for leaf in layout.leaves if not leaf.continuous))
    previous = {leaf.key("prev_action"): x.cpu() for leaf, x in action.items()}
    illegal = 0
    if mask is not None:
        legal = layout.masked(torch.zeros(mask.shape), mask.cpu()) == 0
        chosen = ActionFeatures(layout, "prev_action")(previous, torch.float32)[
            ..., : layout.logits
        ]
        illegal = int(flat(chosen.bool() & ~legal).any(1).sum())
    return _Decision(previous, choices, amounts, tied, finite, shown, illegal)


def _is_tied(scores: Tensor) -> Tensor:
    if scores.shape[-1] < 2:
        return torch.zeros(scores.shape[:-1])
    best, second = scores.topk(2).values.unbind(-1)
    size = scores.masked_fill(scores <= ILLEGAL / 2, 0).abs().amax(-1)
    return best - second <= _TIED_WITHIN * size


def _has_scores(decision: _Decision) -> bool:
    return bool(decision.outputs.keys() & {"probs", "q"})


def _comparable(ours: Inputs, theirs: Inputs, same_units: bool) -> Iterator[str]:
    """The outputs that both give. A mean before a tanh says nothing beside one after it."""
    for name, x in ours.items():
        alike = name in theirs and theirs[name].shape == x.shape
        if alike and (same_units or name not in ("mean", "log_std")):
            yield name
