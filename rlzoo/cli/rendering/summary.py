"""What `inspect` prints for a model."""

import shutil
import textwrap
from collections.abc import Sequence

from rlzoo.analysis.counting.costs import Decision
from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.outline import OutlineRow, outline
from rlzoo.analysis.summary import Summary
from rlzoo.cli.output import Cell, Column, Output, bound_text, shape_text, share_text
from rlzoo.cli.rendering.layer_table import macs_text
from rlzoo.cli.rendering.robot import show_robot_tasks
from rlzoo.contract.model import Model
from rlzoo.text import duration_text, size_text

_NARROWEST_LABEL = 30


def show_summary(out: Output, model: Model, summary: Summary, depth: int | None) -> None:
    out.facts({"model": summary.model, "obs": summary.obs, "act": summary.act})
    out.line()
    if summary.ports:
        rows = [[p.side, p.name, p.dtype, shape_text(p.shape), p.role] for p in summary.ports]
        out.table(list(map(Column, ("", "name", "dtype", "shape", "taken as"))), rows)
        out.line()
    _show_layers(out, summary, outline(model, summary.layers, depth))
    out.line()
    out.facts(_totals(summary))
    show_robot_tasks(out, summary.robot)
    show_remarks(out, summary.notes, summary.findings)


def show_remarks(out: Output, notes: Sequence[str], findings: Sequence[Finding]) -> None:
    found = [f"{finding.code}: {finding.message}" for finding in findings]
    for title, items, style in (("Notes", notes, ""), ("Findings", found, "yellow")):
        if items:
            out.heading(title)
        for item in items:
            out.paragraph(item, "- ", style)


def _totals(summary: Summary) -> dict[str, str]:
    def bound(figure: str) -> str:
        return bound_text(summary.bounds, figure)

    params, macs, memory = summary.params, summary.macs, summary.memory
    trainable = f", {params.trainable:,} trainable" if params.trainable != params.total else ""
    state = ", ".join(f"{name} {shape_text(shape)}" for name, shape in summary.state.items())
    steps = f" x {summary.seq:,} steps" if summary.seq > 1 else ""
    imagined = {}
    if step := summary.imagined_step:
        cost = f"{step.macs:,} MACs, through {step.params:,} parameters"
        imagined["imagined step"] = bound("imagined_step.macs") + cost
    return {
        "parameters": f"{bound('params.total')}{params.total:,} in all{trainable}, "
        f"{bound('params.inference')}{params.inference:,} for inference",
        "MACs": f"{bound('macs.total')}{macs.total:,} in all, "
        f"{bound('macs.inference')}{macs.inference:,} for inference, "
        f"per {'decision' if summary.decision else 'observation'}",
        **_decision(summary.decision, bound("macs.inference")),
        **imagined,
        "weights": bound("memory.weights_bytes") + size_text(memory.weights_bytes),
        "activations": f"{size_text(memory.activations_bytes)} at batch {summary.batch:,}{steps}",
        "state": state or "none",
    }


def _decision(decision: Decision | None, bound: str) -> dict[str, str]:
    if decision is None:
        return {}
    passes = f", over {decision.passes:,} denoising steps" if decision.passes > 1 else ""
    facts = {"decision": f"{bound}{decision.macs:,} MACs{passes}"}
    if decision.chunk > 1:
        spread = f"with a decision every {decision.chunk:,} steps"
        facts["env step"] = f"{bound}{decision.macs_per_step:,} MACs, {spread}"
    return facts


def _show_layers(out: Output, summary: Summary, rows: list[OutlineRow]) -> None:
    """In a narrow terminal the share of the parameters goes first, and then settings wrap."""
    if not rows:
        return
    figures = {
        "output": [shape_text(row.layer.output_shape) for row in rows],
        "params": [f"{row.params:,}" if row.params else "" for row in rows],
        "params share": [share_text(row.params, summary.params.total) for row in rows],
        "MACs": list(map(macs_text, rows)),
        "MACs share": [share_text(row.macs, summary.macs.total) for row in rows],
    }
    if any(row.layer.time_s for row in rows):
        figures["time"] = [duration_text(t) if (t := row.layer.time_s) else "" for row in rows]
    headers = {name: "" if name.endswith("share") else name for name in figures}

    def room() -> int:
        widths = (max(map(len, [headers[name], *cells])) + 1 for name, cells in figures.items())
        return max(shutil.get_terminal_size().columns - sum(widths), _NARROWEST_LABEL)

    if any(len(_label(row, room())) > 1 for row in rows):
        del figures["params share"]
    table: list[list[Cell]] = []
    width = room()
    for row, *cells in zip(rows, *figures.values(), strict=True):
        style = "bold" if row.level == 0 else "dim" if row.is_sum else ""
        first, *rest = _label(row, width)
        table.append([(cell, style) for cell in (first, *cells)])
        table += [[(line, style), *[""] * len(cells)] for line in rest]
    columns = [Column(headers[name], right=name != "output") for name in figures]
    out.table([Column("layer"), *columns], table)


def _label(row: OutlineRow, width: int) -> list[str]:
    """The name, type and settings, broken only between two settings."""
    lines = ["  " * row.level + f"{row.name} {row.type}".rstrip()]
    for number, setting in enumerate(row.settings, 1):
        if number < len(row.settings):
            setting += ","
        if len(lines[-1]) + 1 + len(setting) <= width:
            lines[-1] += f" {setting}"
        else:
            indent = "  " * (row.level + 2)
            lines += textwrap.wrap(setting, width, initial_indent=indent, subsequent_indent=indent)
    return lines
