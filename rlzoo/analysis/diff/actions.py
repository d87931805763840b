"""How far two policies' actions differ on the same inputs."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlzoo.analysis.diff.adaptation import Adaptation, find_adaptation
from rlzoo.contract.action_distribution import ActionDistribution, ByLeaf, scores_of
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK, acting_leaves
from rlzoo.data.agreement import PolicyActions, deterministic_action, floored, score_groups
from rlzoo.data.stream import Chunk, ObservationStream, Stepper, model_calls
from rlzoo.runtime.devices import exact_float32
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors
from rlzoo.torch_tools.tolerance import Tolerance, differences, magnitudes

_AGREES = Tolerance(1e-4, per_entry=True)
# Rounding decides between scores that are this close for their size. More such ties than a share
# of the steps are no accident.
_TIED_WITHIN, _MOST_TIES = 4e-6, 0.01
# The continuous actions of this many steps are kept, to tell a missing clip or scale.
_KEPT_STEPS = 100_000


@dataclass(frozen=True)
class ActionDiff:
    #: Over the deterministic actions, where another discrete action counts as 1, and over the
    #: probabilities if both give them. NaN if either model's outputs were not finite.
    max_difference: float
    #: The share of steps at which the whole action agrees.
    agreement: float
    #: The largest difference in each of action, probs, q, mean, log_std and value that both give.
    outputs: dict[str, float]
    steps: int
    #: Episodes that began after the first step of a sequence.
    resets: int
    #: Steps that count as agreeing, since two discrete actions tie but for rounding.
    ties: int
    #: The models whose outputs were not finite.
    non_finite: list[str]
    #: For `a` and `b`, the steps at which it chose an action that the mask forbids.
    illegal: dict[str, int]
    #: The clip or scale that is all that separates the two, if there is one.
    adaptation: Adaptation | None


@dataclass(frozen=True)
class _Response:
    """What a policy made of one call. The tensors lead with one axis of all its steps."""

    #: With the call's own [B, T] axes.
    action: ByLeaf
    actions: PolicyActions
    #: [steps, values] for each of probs, q, mean, log_std, value and the chunk that it gives.
    outputs: Tensors
    finite: Tensor
    #: The number of steps whose action the mask forbids.
    illegal: int


def compare_actions(
    a: Model,
    b: Model,
    reader: Model,
    stream: ObservationStream,
    rows: int,
    progress: Callable[[int], None],
) -> ActionDiff:
    """Run both on a stream of `reader`'s inputs, in calls of at most `rows` steps."""
    gaps: dict[str, float] = {}
    steps = resets = agreeing = ties = other_discrete = 0
    broken: dict[str, None] = {}
    illegal: Counter[str] = Counter()
    kept: list[tuple[Tensor, Tensor]] = []
    for call, ours, theirs, starts in _responses(a, b, reader, stream, rows):
        values = {"action": (ours.actions.continuous, theirs.actions.continuous)}
        for name in _comparable(ours.outputs, theirs.outputs, a.layout.units == b.layout.units):
            values[name] = ours.outputs[name], theirs.outputs[name]
        close = ours.finite & theirs.finite
        for name, pair in values.items():
            own, other = (x.flatten(1) for x in pair)
            gap = _beyond_rounding(own, other, call.rounding)
            gaps[name] = max(gaps.get(name, 0.0), float(gap.max()) if gap.numel() else 0.0)
            if name in ("action", CHUNK):
                close &= (gap <= _AGREES.allowed(other)).all(1)
        same = (ours.actions.discrete == theirs.actions.discrete).flatten(1).all(1)
        tied = ~same & _tied(ours.actions, theirs.actions)
        agreeing += int((close & same).sum())
        ties += int((close & tied).sum())
        other_discrete += int((~same & ~tied).sum())
        if steps < _KEPT_STEPS:
            kept.append(values["action"])
        steps, resets = steps + len(close), resets + starts
        broken |= {m.name: None for m, x in ((a, ours), (b, theirs)) if not x.finite.all()}
        illegal.update({"a": ours.illegal, "b": theirs.illegal})
        progress(steps)
    if ties > _MOST_TIES * steps:
        ties, other_discrete = 0, other_discrete + ties
    if other_discrete:
        gaps["action"] = max(gaps["action"], 1.0)
    worst = max(gaps["action"], gaps.get("probs", 0.0), gaps.get(CHUNK, 0.0))
    only_continuous_differ = agreeing + ties < steps and not (other_discrete or broken)
    return ActionDiff(
        math.nan if broken else worst,
        (agreeing + ties) / steps,
        gaps,
        steps,
        resets,
        ties,
        list(broken),
        dict(illegal),
        _adaptation(a, b, kept, gaps["action"]) if only_continuous_differ else None,
    )


def _beyond_rounding(ours: Tensor, theirs: Tensor, rounding: Tensor | None) -> Tensor:
    """[steps, values] differences. On inputs far out, those that rounding explains are 0."""
    gap = differences(ours, theirs)
    if rounding is None or not gap.numel():
        return gap
    size = magnitudes(ours).amax(1, keepdim=True).clamp(min=1)
    return gap.masked_fill(gap < rounding.reshape(-1, 1) * size, 0)


def _tied(ours: PolicyActions, theirs: PolicyActions) -> Tensor:
    """[steps]: whether each policy that has scores rates the other's action as high as its own."""
    verdicts = []
    for own, other in ((ours, theirs), (theirs, ours)):
        if own.scores is not None:
            sizes = [magnitudes(group).amax(-1) for group in score_groups(own.layout, own.scores)]
            alike = own.discrete_alike(other, _TIED_WITHIN * torch.cat(sizes, -1))
            verdicts.append(alike.flatten(1).all(1))
    return torch.stack(verdicts).all(0) if verdicts else torch.tensor(False)


def _adaptation(
    a: Model, b: Model, kept: list[tuple[Tensor, Tensor]], largest: float
) -> Adaptation | None:
    """The clip or scale that one side lacks. An exported file is tried first."""
    ours, theirs = (
        torch.cat(side).reshape(-1, a.layout.means).numpy() for side in zip(*kept, strict=True)
    )
    # The steps that were kept must hold the largest difference, or it may have another cause.
    if not ours.size or abs(ours - theirs).max() < largest / 2:
        return None
    found = (
        find_adaptation("b", theirs, ours, a.layout),
        find_adaptation("a", ours, theirs, b.layout),
    )
    return next(filter(None, reversed(found) if a.exported and not b.exported else found), None)


def _responses(
    a: Model, b: Model, reader: Model, stream: ObservationStream, rows: int
) -> Iterator[tuple[Chunk, _Response, _Response, int]]:
    """Each call, both responses, and how many episodes began in it after a sequence's start."""
    chunks = stream.chunks(rows)
    first = next(chunks)
    steppers = [Stepper(model, _renamed(first, reader, model).inputs) for model in (a, b)]
    # Without noise, such policies would hide all that they do with it.
    noisy = all(model.implicit and model.acting_noise for model in (a, b))
    # A seed for each call, so that one model's further noise does not shift the rest.
    seeds = itertools.count(1)
    for chunk in itertools.chain([first], chunks):
        starts = int((chunk.reset[:, 1:] if chunk.first else chunk.reset).sum())
        for call in model_calls(chunk, a, b):
            seed = next(seeds) if noisy else None
            ours, theirs = (_respond(x, _renamed(call, reader, x.model), seed) for x in steppers)
            # Where the previous action is not given, it is the first model's, for both.
            for stepper in steppers:
                stepper.took(ours.action)
            yield call, ours, theirs, starts
            starts = 0


def _renamed(chunk: Chunk, reader: Model, model: Model) -> Chunk:
    """A single observation key may have another name in each model."""
    ours, theirs = (acting_leaves(x.input_ports) for x in (model, reader))
    if not len(ours) == len(theirs) == 1:
        return chunk
    obs = chunk.inputs[theirs[0].key("obs")]
    return replace(chunk, inputs=chunk.inputs | {ours[0].key("obs"): obs})


def _respond(stepper: Stepper, call: Chunk, noise_seed: int | None) -> _Response:
    model, layout, steps = stepper.model, stepper.model.layout, call.reset.numel()

    def flat(*parts: Tensor) -> Tensor:
        return torch.cat([part.cpu().double().reshape(steps, -1) for part in parts], 1)

    with probing(model, model.name), without_validation(), exact_float32():
        inputs, reset = stepper.prepare(call)
        if noise_seed is not None:
            generator = torch.Generator().manual_seed(noise_seed)
            inputs |= model.sample_noise(len(reset), reset.shape[1], generator)
        outputs = stepper.step(inputs, reset)
        action = deterministic_action(model.distribution(outputs))
    shown = {name: flat(outputs[name]) for name in ("mean", "value") if name in outputs}
    if "log_std" in outputs and "mean" in outputs:
        shown["log_std"] = flat(outputs["log_std"].expand_as(outputs["mean"]))
    if CHUNK in outputs:
        every = ActionDistribution(layout, {"mean": outputs[CHUNK]})
        shown[CHUNK] = flat(*deterministic_action(every).values())
    # Clipping and argmax would hide what is not finite, so the outputs behind them are watched.
    watched = [*action.values(), *(x for name, x in shown.items() if name != "value")]
    scores = scores_of(outputs) if layout.logits else None
    if scores is not None:
        scores = scores.flatten(0, 1).cpu().double()
        probs = flat(*(group.softmax(-1) for group in score_groups(layout, scores)))
        watched.append(probs)
        if "logits" not in outputs:
            shown["q"] = flat(floored(scores))
        elif ((probs == 0) | (probs == 1)).all():
            # A graph that gives only its action has no scores.
            scores = None
        else:
            shown["probs"] = probs
    actions = PolicyActions.of(layout, {f: x.flatten(0, 1) for f, x in action.items()}, scores)
    illegal = 0
    if (mask := model.given_mask(inputs)) is not None:
        penalties = layout.masked(torch.zeros(mask.shape), mask.cpu()).flatten(0, 1)
        illegal = int((actions.regret(penalties) > -ILLEGAL / 2).flatten(1).any(1).sum())
    return _Response(action, actions, shown, flat(*watched).isfinite().all(1), illegal)


def _comparable(ours: Inputs, theirs: Inputs, same_units: bool) -> Iterator[str]:
    """The outputs that both give. A mean before a tanh says nothing beside one after it."""
    for name, x in ours.items():
        alike = name in theirs and theirs[name].shape == x.shape
        if alike and (same_units or name not in ("mean", "log_std")):
            yield name
