"""What `rlzoo inspect --torchinfo` adds."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torchinfo

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.summary import Summary
from rlzoo.analysis.torchinfo.differences import CAUSES, DifferenceTerm, mac_terms, parameter_terms
from rlzoo.analysis.torchinfo.running import run_torchinfo
from rlzoo.contract.model import Model


@dataclass(frozen=True)
class Difference:
    code: str
    #: What it adds to torchinfo's total.
    amount: int
    #: Those that add or take away most come first.
    layers: list[str]
    message: str


@dataclass(frozen=True)
class Totals:
    torchinfo: int
    rlzoo: int
    #: The largest first.
    differences: list[Difference]


@dataclass(frozen=True)
class TorchinfoComparison:
    version: str
    table: str
    params: Totals
    #: Of the whole pass, with all its rows and steps.
    macs: Totals


def compare_with_torchinfo(
    model: Model, summary: Summary, depth: int | None = None
) -> TorchinfoComparison:
    """torchinfo's table for a pass of the summary's size, with its totals against the summary's."""
    model.require_torch("shown by torchinfo")
    costs, steps = Costs(model), summary.batch * summary.seq
    statistics, nodes = run_torchinfo(costs, summary.batch, summary.seq, depth)
    statistics.formatting.macs_units = torchinfo.Units.NONE
    rows = statistics.summary_list
    not_shown = ("not-shown", "", costs.params.total - summary.params.total)
    in_params = [*parameter_terms(costs, rows), not_shown]
    in_macs = mac_terms(costs, steps, rows, nodes)
    return TorchinfoComparison(
        torchinfo.__version__,
        str(statistics),
        _totals(statistics.total_params, summary.params.total, in_params),
        _totals(statistics.total_mult_adds, steps * summary.macs.total, in_macs),
    )


def _totals(theirs: int, ours: int, terms: Iterable[DifferenceTerm]) -> Totals:
    amounts: dict[str, Counter[str]] = defaultdict(Counter)
    for cause, layer, amount in terms:
        amounts[cause][layer] += amount
    # Another release of torchinfo may count in ways of its own.
    explained = sum(by_layer.total() for by_layer in amounts.values())
    amounts["unexplained"][""] = theirs - ours - explained
    differences = []
    for cause, by_layer in amounts.items():
        ranked = sorted(by_layer.items(), key=lambda pair: (-abs(pair[1]), pair[0]))
        layers = [layer for layer, amount in ranked if layer and amount]
        if total := by_layer.total():
            differences.append(Difference(cause, total, layers, CAUSES[cause]))
    return Totals(theirs, ours, sorted(differences, key=lambda x: -abs(x.amount)))
