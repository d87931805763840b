"""Parameters and operations that make the counts differ from what really runs."""

from collections import Counter
from collections.abc import Iterator

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Fault
from rlzoo.contract.groups import lies_in
from rlzoo.torch_tools.sizes import count_values


def unused_parameters(costs: Costs) -> Iterator[Fault]:
    counts: dict[str, dict[str, int]] = {}
    for name, parameter in costs.model.counted_parameters().items():
        if name not in costs.used_parameters and not lies_in(name, costs.model.idle_parts):
            layer, _, own = name.rpartition(".")
            counts.setdefault(layer, {})[own] = count_values(parameter)
    for layer, sizes in counts.items():
        yield (
            layer,
            f"{layer or 'The model'} has {sum(sizes.values()):,} parameters ({', '.join(sizes)}) "
            "that no output uses. Call it in forward, or remove it.",
        )


def unregistered_parameters(costs: Costs) -> Iterator[Fault]:
    counts: Counter[str] = Counter()
    for layer, tensor in costs.trace.unregistered:
        counts[layer] += tensor.numel()
    for layer, count in counts.items():
        yield (
            layer,
            f"{layer or 'The model'} uses {count:,} trainable values that are not among its "
            "parameters, so they are not trained, saved or counted. Make layers in __init__, keep "
            "them in an nn.ModuleList or nn.ModuleDict, and wrap a tensor in nn.Parameter last.",
        )


def uncounted_operations(costs: Costs) -> Iterator[Fault]:
    for node in costs.trace.nodes:
        if node.macs is None:
            yield (
                node.layer,
                f"{node.layer or 'The model'} calls {node.name}, whose MACs rlzoo cannot count. "
                "The totals leave it out, so read them as a lower bound.",
            )
