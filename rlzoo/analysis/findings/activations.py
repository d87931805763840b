"""Activations that are missing or misplaced, and norms that leave nothing of their input."""

import math
from collections.abc import Iterator

from torch import nn

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Fault, fault_at, name_of
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import (
    ACTIVATIONS,
    AFFINE,
    CLIPS,
    CONVS,
    DIVIDES,
    JOINS,
    MOVES,
    MULTIPLIES,
)

_LAYERS = CONVS | {"linear", "addmm", "matmul", "mm"}
_LINEAR = {
    *MOVES,
    *JOINS,
    *("pad", "dropout", "batch_norm", "mean"),
    *(f"{kind}{n}d" for kind in ("dropout", "avg_pool", "adaptive_avg_pool") for n in (1, 2, 3)),
}


def linear_chains(costs: Costs) -> Iterator[Fault]:
    trace = costs.trace
    results = {
        node for name, node in (trace.outputs | trace.state_out).items() if name != "features"
    }
    # An activation whose result is thrown away separates nothing.
    live = trace.live()
    # Neither can merge with the next: a layer whose weights are constrained, and one that gives
    # an output in another of its calls. `linear_parts` have no activation in their paper.
    dense = {name: x for name, x in trace.model.named_modules() if isinstance(x, nn.Linear)}
    needed = {name for name, layer in dense.items() if hasattr(layer, "after_update")}
    needed |= dense.keys() & {node.layer for node in results}
    for name, module in trace.model.named_modules():
        parts = getattr(module, "linear_parts", ())
        needed |= {f"{name}.{part}".removeprefix(".") for part in parts}
    for node in filter(_is_layer, trace.nodes):
        if node.layer in needed:
            continue
        # A grouped conv before a pointwise one is a deliberate factorisation.
        if node.name in CONVS and node.arg(6, "groups", 1) > 1:
            continue
        following, waiting, seen = [], [node], {node}
        while waiting and not results.intersection(waiting):
            users = [
                user for step in waiting for user in step.users if user in live and user not in seen
            ]
            seen.update(users)
            following += [user for user in users if not _is_linear(user)]
            waiting = list(filter(_is_linear, users))
        if following and not waiting and all(map(_is_layer, following)):
            yield fault_at(
                node,
                f"feeds {name_of(following[0])} with nothing non-linear between them, so the two "
                "can do no more than one layer. Add an activation, or remove one of them.",
            )


def activation_on_logits(costs: Costs) -> Iterator[Fault]:
    name, steps = _steps_before_scores(costs)
    if not steps:
        return
    node, what = steps[-1], "logits" if name == "logits" else "Q-values"
    if node.name == "log_softmax":
        yield fault_at(
            node,
            "gives log-probabilities that are then taken for probabilities, so the policy takes "
            "its worst action most often. Pass them as logits=.",
        )
    elif node.name == "softmax" and name == "logits":
        yield fault_at(
            node,
            "applies softmax to the logits, so probabilities are passed as logits. No action can "
            "then become more than 2.7 times as likely as another, and the policy stays close to "
            "random. End in a plain dense layer, or pass them as probs=.",
        )
    else:
        yield fault_at(
            node,
            f"applies {node.name} to the {what}, which limits the values that they can take. "
            "End in a plain dense layer.",
        )


def confines_the_policy(costs: Costs) -> bool:
    """Whether that activation keeps a policy from ever being nearly sure of an action."""
    name, steps = _steps_before_scores(costs)
    if name != "logits" or not steps:
        return False
    readings = getattr(costs.model, "readings", ())
    if readings:
        from rlzoo.custom.calling.reading import Certainty

        if readings[0].certainty <= Certainty.TENSORS:
            # Only their shape made them logits, and they may be meant as probabilities.
            return False
    # Scaled, as in 10 * tanh(x), it is a known way to clip logits.
    is_bare = bool(readings) and not any(step.name in MULTIPLIES | DIVIDES for step in steps)
    last = steps[-1].name
    return last.endswith("softmax") or (is_bare and last in ("tanh", "sigmoid"))


def _steps_before_scores(costs: Costs) -> tuple[str, list[Node]]:
    """The output with the scores, and the calls from it back to an activation, if it has one."""
    outputs = costs.trace.outputs
    name = "logits" if {"logits", "mean"} & outputs.keys() else "q"
    node, steps = outputs.get(name), []
    while node and node.sources:
        steps.append(node)
        if node.name == "log":
            # These are probabilities, and their softmax is the policy's own.
            node = _before_normalising(node.sources[0])
            if node.name != "softmax":
                return name, [*steps, node] if node.name == "log_softmax" else []
        elif not (_is_linear(node) or _keeps_logits(node)):
            return name, steps if node.name in ACTIVATIONS | {"softmax"} else []
        node = node.sources[-1 if node.name == "where" else 0]
    return name, []


def _before_normalising(probabilities: Node) -> Node:
    node = probabilities
    while node.sources and (node.name in MOVES | CLIPS or _divides_by_a_sum(node)):
        node = node.sources[0]
    return node


def _divides_by_a_sum(node: Node) -> bool:
    return node.name in DIVIDES and node.sources[-1].name == "sum"


def _keeps_logits(node: Node) -> bool:
    """Masking, and normalising as log_softmax or torch's Categorical does."""
    normalises = node.name == "sub" and node.sources[-1].name == "logsumexp"
    return normalises or node.name in ("where", "masked_fill", "log_softmax")


def _is_layer(node: Node) -> bool:
    """A product of data with a weight, as opposed to one of two activations."""
    return node.name in _LAYERS and any(source.weight() for source in node.sources)


def _is_linear(node: Node) -> bool:
    data = [source for source in node.sources if not source.weight()]
    return node.name in _LINEAR or (node.name in AFFINE and len(data) == 1)


def norms_of_one_value(network: nn.Module) -> Iterator[Fault]:
    for name, layer in network.named_modules():
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm) and math.prod(layer.normalized_shape) == 1:
            left = "only its sign" if isinstance(layer, nn.RMSNorm) else "a constant"
            yield (
                name,
                f"{name} normalises a single value, which leaves {left}. Widen the layer before "
                "it, or remove the norm.",
            )
