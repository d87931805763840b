"""Things in a network that are legal but probably not meant. docs/inspect.md lists them."""

from collections.abc import Callable, Iterable

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings import activations, counts, images, modes, weights
from rlzoo.analysis.findings.finding import Fault, Finding

FINDERS: dict[str, Callable[[Costs], Iterable[Fault]]] = {
    weights.NON_FINITE: weights.non_finite_weights,
    weights.NEGATIVE_STD: lambda costs: weights.negative_stds(costs.model),
    "linear-chain": activations.linear_chains,
    "activation-on-logits": activations.activation_on_logits,
    "norm-of-one-value": lambda costs: activations.norms_of_one_value(costs.model),
    "train-eval-gap": modes.train_eval_gaps,
    "frozen-state": modes.frozen_state,
    "unscaled-pixels": images.unscaled_pixels,
    "channel-axis": images.mistaken_channel_axis,
    "unread-pixels": images.unread_pixels,
    "mostly-padding": images.mostly_padding,
    "unused-parameters": counts.unused_parameters,
    "unregistered-parameters": counts.unregistered_parameters,
    "uncounted-operation": counts.uncounted_operations,
}
_SURE = (
    *(weights.NON_FINITE, weights.NEGATIVE_STD),
    *("norm-of-one-value", "frozen-state", "unregistered-parameters"),
)


def find(costs: Costs) -> list[Finding]:
    found = (Finding(code, *fault) for code, finder in FINDERS.items() for fault in finder(costs))
    return list(dict.fromkeys(found))


def is_surely_a_bug(finding: Finding, costs: Costs) -> bool:
    """Whether no one can have meant it. Published agents that learn have each of the others."""
    if finding.code == "activation-on-logits":
        return activations.confines_the_policy(costs)
    return finding.code in _SURE
