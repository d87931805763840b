"""What must hold of a log-probability, an entropy and a value, for a loss to train the policy."""

import itertools
import math
from typing import TypeVar

import torch
from torch import Tensor

from rlzoo.analysis.checks.probe import Failure, Skip
from rlzoo.analysis.checks.training.density import saturated
from rlzoo.analysis.checks.training.evidence import DensityComparison, TrainingEvidence
from rlzoo.analysis.checks.training.methods import Path, is_one_for_each_row
from rlzoo.analysis.checks.training.roles import says_log_prob
from rlzoo.text import some_of
from rlzoo.vocabulary import COPY, says

T = TypeVar("T")
_MOST_ACTIONS = 64
# In nats. An atanh with an epsilon in it is off by less.
_EQUAL = 0.01
_NO_UPDATE = "no method gives it for a batch with gradients, so the update computes it itself"
_CORRECTION = "subtract log(1 - tanh(u)**2) for each entry of the sample u"


def log_prob_rows(evidence: TrainingEvidence) -> str:
    rows, width = evidence.caller.rows, evidence.caller.width
    for path in _required(evidence.in_updates, _NO_UPDATE):
        shape = path.log_prob_shape
        # The caller of a distribution sums over the action's entries itself.
        if is_one_for_each_row(shape, rows) or (path.method.gives_distribution and shape):
            continue
        if math.prod(shape) < rows or shape == (width,):
            effect = (
                "It is summed or averaged over the batch, so every action is pushed by the mean "
                "advantage and none by its own. Reduce over the action's last axis only"
            )
        elif shape == (rows, width):
            effect = (
                "It is not summed over the action's entries, so it broadcasts against the "
                "advantages, or each entry gets a ratio of its own. Add .sum(-1)"
            )
        else:
            effect = (
                "The loss then pairs an action with the advantages of other rows, which teaches "
                "the policy nothing. Look for an axis of size 1 too many, or a missing gather"
            )
        raise Failure(
            f"{path.name} gives a log-probability of shape {list(shape)} for {rows} rows, and not "
            f"one value for each row. {effect}"
        )
    return f"one value for each row, from {_names(evidence.in_updates)}"


def log_prob_of_action(evidence: TrainingEvidence) -> str:
    judged = [scorer for scorer in evidence.scorers if _follows_the_action(evidence, scorer)]
    for found in (found for found in evidence.comparisons if found.errors):
        if min(found.errors.values()) > 0 and not found.fits_before_squash:
            raise Failure(_not_the_density(found))
        judged.append(found.claimant)
    _required(judged, "its shape, or the way in which the action is sampled, hides that")
    return f"it is that of the given or sampled action, in {_names(judged)}"


def _follows_the_action(evidence: TrainingEvidence, scorer: Path) -> bool:
    """False if the shape of its log-probability keeps that from being seen."""
    caller = evidence.caller
    is_listed = len(caller.choices) > 0 and math.prod(caller.choices) <= _MOST_ACTIONS
    if is_listed:
        every = itertools.product(*map(range, caller.choices))
        batches = [torch.tensor(action).expand(caller.rows, -1) for action in every]
    else:
        batches = [caller.random_actions(seed) for seed in (0, 1)]
    scores = [x for actions in batches if (x := evidence.scored(scorer, actions)) is not None]
    if len(scores) < 2:
        return False
    if all(torch.equal(x, scores[0]) for x in scores):
        raise Failure(
            f"the log-probability from {scorer.name} is not that of the given action: it is the "
            f"same whatever `{scorer.method.action_parameter}` holds. The update then credits each "
            "reward to an action that did not earn it. Sample only when no action is given"
        )
    totals = torch.stack(scores).exp().sum(0)
    worst = totals[(totals - 1).abs().nan_to_num(torch.inf).argmax()]
    if is_listed and not abs(worst - 1) < _EQUAL:
        raise Failure(
            f"{scorer.name} gives no log-probability: over all {len(batches)} actions its "
            f"exponentials add up to {worst:.3g}, and not to 1. The loss then follows another "
            "gradient than the policy's. Look for a missing log or log_softmax, a softmax along "
            "the wrong axis, a mean in place of a sum, or the wrong sign"
        )
    return True


def _not_the_density(found: DensityComparison) -> str:
    claimant, sampler = found.claimant, found.sampler
    source = "it" if claimant is sampler else sampler.name
    advice = "Score the very sample that is returned, with the same std, and sum over its entries"
    if found.is_negated:
        advice = "It has the wrong sign, which makes good actions rarer"
    elif sampler.roles.squashed:
        advice = f"Score the sample before its tanh, {_CORRECTION}, and scale the action after that"
    error = min(found.errors.values())
    off = f"off by up to {error:.2g}" if math.isfinite(error) else "not even finite"
    return (
        f"the log-probability from {claimant.name} is not that of the action that {source} "
        f"samples: it is {off}. The loss then follows another gradient than the policy's. {advice}"
    )


def log_prob_as_acted(evidence: TrainingEvidence) -> str:
    seen = []
    for scorer in _required(evidence.scorers, "no method takes an action to score"):
        partners = [x for x in evidence.partners(scorer) if x.has_log_prob]
        gaps = [(gap, x) for x in partners if (gap := _gap(evidence, scorer, x)) is not None]
        if not gaps:
            continue
        gap, sampler = min(gaps, key=lambda pair: pair[0])
        acting = "the same method in acting" if sampler.name == scorer.name else sampler.name
        if gap:
            advice = "Let both compute it in one way, from the action as it is stored"
            if _has_dropout(scorer):
                advice = "Its dropout is the likely cause: remove that from the policy"
            elif sampler.roles.squashed:
                advice = "Score the sample from before the tanh in both"
            off = f"up to {gap:.2g} away" if math.isfinite(gap) else "not finite, and so apart"
            raise Failure(
                f"for the same action and weights, the log-probability from {scorer.name} is {off} "
                f"from that of {acting}. PPO's first ratio is then not 1, so the update is "
                f"weighted and clipped at random. {advice}"
            )
        seen.append(f"{scorer.name} agrees with {acting}")
    return "; ".join(_required(seen, "no method that acts gives one to compare with"))


def _gap(evidence: TrainingEvidence, scorer: Path, sampler: Path) -> float | None:
    """The largest difference, or 0 if there is none. None if the two cannot be compared."""
    caller = evidence.caller
    # An update draws other dropout masks than acting did, and other actions if it samples again.
    samples_again = any(node.name in ("multinomial", "bernoulli") for node in scorer.roles.graph)
    seed = 1 if samples_again or _has_dropout(scorer) else 0

    def gaps() -> list[Tensor]:
        outcome = caller.run(sampler.method)
        acted, usable = evidence.log_prob(sampler, outcome), ~saturated(caller, outcome)
        scores = [evidence.scored(scorer, outcome.results[k], seed) for k in sampler.roles.actions]
        if acted is None:
            return []
        usable &= acted.isfinite()
        return [(x - acted)[usable].abs() for x in scores if x is not None]

    first = gaps()
    with caller.smaller_weights():
        both = [torch.cat(pair) for pair in zip(first, gaps(), strict=True)]
    largest = [float(x.nan_to_num(torch.inf, torch.inf).max()) for x in both if len(x)]
    if not largest:
        return None
    return min(largest) if min(largest) > _EQUAL * caller.width**0.5 else 0.0


def _has_dropout(path: Path) -> bool:
    dropouts = (node for node in path.roles.graph if "dropout" in node.name)
    return any(node.arg(1, "p", 0.5) and node.arg(2, "training", True) for node in dropouts)


def log_prob_gradient(evidence: TrainingEvidence) -> str:
    trainable = evidence.caller.trainable.keys()
    # What acts is rightly detached, unless a gradient shows that the update uses it too.
    paths = [*evidence.in_updates]
    paths += [x for x in evidence.samplers if not evidence.scorers and _reached(evidence, x)]
    paths = [x for x in paths if x.roles.parameters & trainable or (x.method.scores and trainable)]
    has_gradient = any(_reached(evidence, path) for path in paths)
    for path in _required(paths, _NO_UPDATE):
        reached = _reached(evidence, path)
        if not reached and has_gradient and (says_log_prob(path.name) or not path.method.scores):
            continue
        if not reached:
            raise Failure(
                f"the log-probability from {path.name} has no gradient, so the policy's loss "
                "reaches no weight and the policy never changes. Remove the detach(), .data, "
                ".item() or no_grad on its way, or unfreeze its layers"
            )
        if all(says(name, COPY) for name in reached):
            raise Failure(
                f"the log-probability from {path.name} comes from a copy, such as {min(reached)}, "
                "so the policy's loss trains that and not the policy. Use the current network"
            )
        # An encoder may be left to the critic, as in DrQ and PPG.
        cut_off = (path.roles.parameters & trainable) - reached - path.roles.upstream_of(reached)
        if cut_off:
            raise Failure(
                f"the log-probability from {path.name} depends on {some_of(sorted(cut_off), 4)}, "
                "but its gradient does not reach them, so that part of the policy never changes. "
                "Remove the detach(), .data or no_grad on their way"
            )
        if _lacks_rsample(evidence, path):
            raise Failure(
                f"the squashed action from {path.name} has no gradient, so SAC's loss cannot move "
                "it towards higher Q-values. Draw it with rsample(), and do not detach it"
            )
    return f"it reaches the policy's weights, from {_names(paths)}"


def _reached(evidence: TrainingEvidence, path: Path) -> set[str]:
    return set(evidence.outcome(path).gradients[str(path.roles.log_prob)])


def _lacks_rsample(evidence: TrainingEvidence, path: Path) -> bool:
    """Whether a corrected log-probability, which only SAC's loss needs, has a constant action.

    Code that also gives the sample before its tanh, or a value, trains by the score function.
    """
    roles = path.roles
    if path.only_acts or path.method.scores or path.method.gives_distribution or not roles.squashed:
        return False
    has_value = any("value" in reading.sources for reading in evidence.caller.model.readings)
    if has_value or roles.values or len(roles.actions) > 1 or evidence.is_reparameterised(path):
        return False
    return any(
        x.sampler is path and x.errors.get(roles.actions[0]) == 0 for x in evidence.comparisons
    )


def squash_correction(evidence: TrainingEvidence) -> str:
    squashed = [found for found in evidence.comparisons if found.sampler.roles.squashed]
    corrected, needless = [], []
    for found in _required(squashed, "no sampled action with a log-probability is squashed"):
        claimant, sampler = found.claimant, found.sampler
        if found.errors.get(sampler.roles.actions[0]) == 0:
            corrected.append(claimant)
        elif not found.fits_before_squash:
            continue
        elif not evidence.scorers and evidence.is_reparameterised(sampler):
            raise Failure(
                f"{claimant.name} squashes its action, but gives the log-probability of the sample "
                "before that. SAC's entropy bonus then rewards an ever larger std, which pins the "
                f"actions to their bounds. To correct it, {_CORRECTION}"
            )
        elif 0 not in found.errors.values() and _is_stored(evidence, sampler):
            raise Failure(
                f"{sampler.name} squashes its action, but {claimant.name} gives the "
                "log-probability of the sample before that, which is not the action's. An entropy "
                "taken from it rewards actions at the bounds. Return and score that sample, or "
                f"{_CORRECTION}"
            )
        else:
            needless.append(claimant)
    if corrected:
        return f"it is that of the action after the tanh, in {_names(corrected)}"
    if needless:
        raise Skip(f"{_names(needless)} scores the sample before its tanh, which needs none")
    raise Skip("the log-probability is wrong in another way, or the actions are saturated")


def _is_stored(evidence: TrainingEvidence, sampler: Path) -> bool:
    return any(x is sampler for scorer in evidence.scorers for x in evidence.partners(scorer))


def _required(found: list[T], reason: str) -> list[T]:
    if not found:
        raise Skip(reason)
    return found


def _names(paths: list[Path]) -> str:
    return ", ".join(dict.fromkeys(path.name for path in paths))
