"""The other terms of the loss have shapes that cannot broadcast wrongly."""

import math

from rlzoo.analysis.checks.probe import Failure, Skip
from rlzoo.analysis.checks.training.evidence import TrainingEvidence
from rlzoo.analysis.checks.training.methods import Path, is_one_for_each_row

_BROADCASTS = (
    "Against the other terms of the loss it broadcasts, and pairs each row with all others"
)


def entropy_and_value(evidence: TrainingEvidence) -> str:
    seen = []
    for path in evidence.in_updates:
        if path.roles.entropy is not None:
            seen.append(_entropy(evidence, path, path.roles.entropy))
        seen += [_value(evidence, path, key) for key in path.roles.values]
    if not seen:
        raise Skip("no method gives either beside the log-probability of a batch")
    return "; ".join(dict.fromkeys(seen))


def _entropy(evidence: TrainingEvidence, path: Path, key: str) -> str:
    caller, outcome = evidence.caller, evidence.outcome(path)
    shape, of_log_prob = path.roles.shapes[key], path.log_prob_shape
    fault = f"{path.name} gives an entropy of shape {list(shape)} for {caller.rows} rows"
    entropy = outcome.results[key]
    if math.prod(shape) == 1:
        actions = caller.random_actions() if path.method.scores else None
        doubled = caller.run(path.method, actions, repeats=2).results[key]
        if abs(doubled - 2 * entropy) < 0.1 * abs(entropy):
            raise Failure(
                f"{fault}, which is their sum. The bonus then grows with the batch and drowns the "
                "reward. Give one value for each row, or their mean"
            )
    elif shape == (caller.rows, caller.width) and caller.width > 1:
        if not path.method.gives_distribution:
            raise Failure(
                f"{fault}: it is not summed over the action's entries. It broadcasts against the "
                f"other terms of the loss, or its mean is {caller.width} times too weak. "
                "Add .sum(-1)"
            )
    elif not is_one_for_each_row(shape, caller.rows):
        raise Failure(f"{fault}. {_BROADCASTS}. Give one value for each row, or their mean")
    elif shape != of_log_prob and is_one_for_each_row(of_log_prob, caller.rows):
        raise Failure(
            f"{fault}, beside a log-probability of shape {list(of_log_prob)}. In one loss the two "
            "broadcast, and pair each row with all others. Give both the shape of the advantages"
        )
    if caller.choices and entropy.max() < 0 and not path.roles.negates_entropy:
        raise Failure(
            f"the entropy from {path.name} is negative, which that of a discrete action never is. "
            "As a bonus it ends exploration before anything is learned. It is -sum(p * log p)"
        )
    has_gradient = outcome.gradients[key] or not outcome.gradients[str(path.roles.log_prob)]
    return f"the entropy is {_text(shape)}{'' if has_gradient else ', and has no gradient'}"


def _value(evidence: TrainingEvidence, path: Path, key: str) -> str:
    caller, gradients = evidence.caller, evidence.outcome(path).gradients
    shape = path.roles.shapes[key]
    # A step's own axis comes on top of the value's.
    most_axes = 3 if path.method.call.slots or path.method.call.form.leading != "batch" else 2
    if not is_one_for_each_row(shape, caller.rows) or len(shape) > most_axes:
        raise Failure(
            f"{path.name} gives a value of shape {list(shape)} for {caller.rows} rows. Against the "
            "returns it broadcasts, so the critic learns their mean and the advantages are noise. "
            "Give one value for each row"
        )
    if path.method.scores and gradients[str(path.roles.log_prob)] and not gradients[key]:
        raise Failure(
            f"the value from {path.name} has no gradient, so the critic never learns and the "
            "advantages stay noise. Remove the detach(), .data or no_grad on its way"
        )
    return f"the value is {_text(shape)}"


def _text(shape: tuple[int, ...]) -> str:
    return "the batch's mean" if math.prod(shape) == 1 else str(["B", *shape[1:]]).replace("'", "")
