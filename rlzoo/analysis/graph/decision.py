"""What a decision costs, where it takes many passes or lasts for many steps."""

from dataclasses import dataclass

from rlzoo.analysis.graph.nodes import Node, ancestors
from rlzoo.analysis.graph.trace import Trace
from rlzoo.contract.model import Model

# About half a minute of a CPU.
_MOST_MACS, _LEAST_STEPS = 10**12, 32


@dataclass(frozen=True)
class Decision:
    macs: int
    #: The rounds of its loops, such as denoising steps; 1 without any.
    passes: int
    #: The steps of an environment that it lasts for.
    chunk: int
    #: The mean over those, with what the steps between two decisions cost. Rounded up.
    macs_per_step: int


def decision_of(trace: Trace, for_acting: set[Node]) -> Decision | None:
    """None for a model that acts by one pass at each step."""
    model, nodes = trace.model, for_acting.intersection(trace.nodes)
    if not (model.acts and model.runs):
        return None
    passes = sum(loop.rounds for loop in {node.loop for node in nodes} if loop) or 1
    if model.declared_graph is not None and model.implicit:
        passes = max((x.rounds for x in model.declared_graph.operations), default=1)
    if passes == 1 and not model.chunk_length:
        return None
    chunk, macs = model.chunk_length or 1, sum(node.macs or 0 for node in nodes)
    if type(model).next_state is not Model.next_state or not model.state_ports:
        nodes &= ancestors(trace.state_out.values())
    waiting = sum(node.macs or 0 for node in nodes)
    return Decision(macs, passes, chunk, -(-(macs + (chunk - 1) * waiting) // chunk))


def affordable_steps(usual: int, macs: int) -> int:
    """How many steps of that cost a command takes, unless it is told a number."""
    return min(usual, max(_MOST_MACS // max(macs, 1), _LEAST_STEPS))
