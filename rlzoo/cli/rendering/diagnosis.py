"""What `diagnose` prints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.health.normalisers import FAR
from rlzoo.analysis.health.report import Diagnosis, InputInfluence, LayerHealth, trend_of
from rlzoo.analysis.health.units import RANGES
from rlzoo.cli.output import Cell, Column, Output, bound_text, share_text
from rlzoo.cli.rendering.summary import show_remarks
from rlzoo.text import counted, some_of

_LISTED = 6
#: The finding that colours each of a layer's figures.
_MARKED = {"dormant-units": 3, "saturated-units": 4, "rank-collapse": 5}


def show_diagnosis(out: Output, diagnosis: Diagnosis) -> None:
    if diagnosis.layers:
        out.line()
        figures = ("units", "dormant", "saturated", "rank", "weight norm")
        columns = [Column("layer"), Column("after"), *(Column(x, right=True) for x in figures)]
        out.figures(columns, [_layer_row(layer, diagnosis) for layer in diagnosis.layers])
    for title, facts in (("Policy", _policy(diagnosis)), ("Inputs", _inputs(diagnosis))):
        if facts:
            out.heading(title)
            out.table([Column(""), Column("", wraps=True)], list(facts.items()))
    show_remarks(out, diagnosis.notes, diagnosis.findings)
    if not diagnosis.findings:
        out.heading("No findings.")


def show_trend(out: Output, diagnoses: Sequence[Diagnosis], returns: Mapping[str, float]) -> None:
    trend = trend_of(diagnoses)
    cells = {"return": [_number(returns.get(x.model)) for x in trend.diagnoses]}
    cells |= {name: list(map(cell, trend.diagnoses)) for name, cell in _TREND.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    out.line()
    if trend.pattern.strip("*"):
        out.line(trend.pattern, "bold")
    columns = [Column("model", bool(trend.steps)), *(Column(name, right=True) for name in cells)]
    out.figures(columns, list(zip(trend.labels, *cells.values(), strict=True)))
    out.paragraph(
        "Dormant, saturated and rank are those of the worst hidden layer, and the weight norm is "
        "that of all layers. --plot and --json have each layer.",
        style="dim",
    )
    # Each finding once: as it reads where it is last found, with all the models that have it.
    findings: dict[tuple[str, str], tuple[Finding, list[str]]] = {}
    notes: dict[str, list[str]] = {}
    for label, diagnosis in zip(trend.labels, trend.diagnoses, strict=True):
        for finding in diagnosis.findings:
            _, labels = findings.get((finding.code, finding.layer), (finding, []))
            findings[finding.code, finding.layer] = finding, [*labels, label]
        for note in diagnosis.notes:
            notes[note] = [*notes.get(note, ()), label]
    show_remarks(
        out,
        [n if len(at) == len(diagnoses) else f"{_where(at)}: {n}" for n, at in notes.items()],
        [replace(x, code=f"{x.code} in {_where(at)}") for x, at in findings.values()],
    )
    if not findings:
        out.heading("No findings.")


def _where(labels: list[str]) -> str:
    if len(labels) > 2:
        return f"{len(labels)} models, from {labels[0]} to {labels[-1]}"
    return " and ".join(labels)


def _layer_row(layer: LayerHealth, diagnosis: Diagnosis) -> list[Cell]:
    row = [
        layer.name,
        layer.activation or "",
        _count(layer.units),
        _share(layer.dormant),
        _share(layer.saturated if layer.activation in RANGES else None),
        _count(layer.rank),
        _number(layer.weight_norm),
    ]
    marked = {_MARKED.get(x.code, 0) for x in diagnosis.findings if x.layer == layer.name}
    return [(text, "bold yellow") if place in marked else text for place, text in enumerate(row)]


def _policy(diagnosis: Diagnosis) -> dict[str, str]:
    policy, facts = diagnosis.policy, {}
    if policy.entropy is not None:
        facts["entropy"] = f"{_number(policy.entropy)} nats"
    if policy.at_bounds is not None:
        facts["at a bound"] = f"{_share(policy.at_bounds)} of the actions"
    if policy.never_taken is not None:
        unused = _some(policy.never_taken)
        facts["never taken"] = f"{unused} (as the mode)" if unused else "none"
    if policy.action_change is not None:
        facts["change"] = f"{_share(policy.action_change)} of the steps take another action"
    if policy.action_flips is not None:
        facts["change"] = (
            f"{_share(policy.action_change)} of the range in a step; it flips back in "
            f"{_share(policy.action_flips)} of the steps"
        )
    if value := policy.value:
        mean, std, least, most = map(_number, vars(value).values())
        facts["value"] = f"{mean} ± {std}, from {least} to {most}"
    if (steps := policy.memory_steps) is not None:
        bound = bound_text(diagnosis.bounds, "policy.memory_steps")
        facts["memory"] = f"{bound}{counted(steps, 'step')} back"
    return facts


def _inputs(diagnosis: Diagnosis) -> dict[str, str]:
    inputs = diagnosis.inputs
    leaves = sorted(inputs.leaves, key=lambda leaf: -(leaf.influence or 0))
    far = [f"{x.name} ({_share(x.share)})" for x in inputs.out_of_range or ()]
    spreads = sorted((x for x in inputs.spreads if x.spread), key=lambda entry: entry.spread)
    ends = [f"{_number(x.spread)} ({x.name})" for x in (*spreads[:1], *spreads[1:][-1:])]
    facts = {
        "leaves": _influences(leaves) if len(leaves) > 1 else "",
        "move it most": _influences(inputs.entries),
        "no effect": _some([entry.name for entry in inputs.entries if entry.ignored]) or "none",
        "never vary": _some([entry.name for entry in inputs.entries if entry.constant]),
        f"past {FAR:g} std": "" if inputs.out_of_range is None else _some(far) or "none",
        "spread": f"{' to '.join(ends)} of that in training" if ends else "",
    }
    return {name: text for name, text in facts.items() if text}


def _influences(entries: Sequence[InputInfluence]) -> str:
    return _some([f"{x.name} ({_number(x.influence)})" for x in entries if x.influence])


def _some(items: Sequence[str]) -> str:
    return some_of(items, _LISTED)


def _share(share: float | None) -> str:
    return "" if share is None else share_text(share, 1) or "0%"


def _count(count: float | None) -> str:
    return "" if count is None else f"{count:,}"


def _number(x: float | None) -> str:
    if x is None:
        return ""
    return f"{x:,.0f}" if 1e3 <= abs(x) < 1e7 else f"{x:z.3g}"


def _hidden(diagnosis: Diagnosis, figure: str) -> list[float]:
    layers = [layer for layer in diagnosis.layers if layer.hidden and layer.activation]
    layers = [layer for layer in layers if figure != "saturated" or layer.activation in RANGES]
    return [x for layer in layers if (x := getattr(layer, figure)) is not None]


_TREND: dict[str, Callable[[Diagnosis], str]] = {
    "dormant": lambda x: _share(max(_hidden(x, "dormant"), default=None)),
    "saturated": lambda x: _share(max(_hidden(x, "saturated"), default=None)),
    "rank": lambda x: _count(min(_hidden(x, "rank"), default=None)),
    "weight norm": lambda x: _number(sum(layer.weight_norm**2 for layer in x.layers) ** 0.5),
    "entropy": lambda x: _number(x.policy.entropy),
    "at a bound": lambda x: _share(x.policy.at_bounds),
    "value": lambda x: _number(x.policy.value.mean if x.policy.value else None),
    "memory": lambda x: _count(x.policy.memory_steps),
    "findings": lambda x: str(len(x.findings)),
}
