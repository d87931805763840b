"""A memory that the network cannot use."""

from collections.abc import Iterator

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Fault


def frozen_state(costs: Costs) -> Iterator[Fault]:
    declared = costs.model.declared_graph
    for layer in declared.frozen_cells if declared else ():
        yield (
            layer,
            f"{layer} takes one recurrent step from a state that is a constant of the file, so the "
            "policy forgets at every step what it was trained to remember. Export it again, with "
            "the whole hidden state as inputs and the next state as outputs.",
        )
