"""Activations that are missing or misplaced, and norms that leave nothing of their input."""

import math
from collections.abc import Iterator

from torch import nn

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Fault, fault_at, name_of
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import ACTIVATIONS, AFFINE, CONVS, JOINS, MOVES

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
    outputs = costs.trace.outputs
    name = "logits" if {"logits", "mean"} & outputs.keys() else "q"
    node = outputs.get(name)
    while node and node.sources and (_is_linear(node) or _keeps_logits(node)):
        node = node.sources[-1 if node.name == "where" else 0]
    if node and node.name in ACTIVATIONS | {"softmax"}:
        what = "logits" if name == "logits" else "Q-values"
        yield fault_at(
            node,
            f"applies {node.name} to the {what}, which limits the values that they can take. "
            "End in a plain dense layer.",
        )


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
