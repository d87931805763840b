"""What `inspect --save` writes."""

from typing import TYPE_CHECKING

from rlzoo.analysis.outline import OutlineRow, outline
from rlzoo.analysis.summary import Summary
from rlzoo.cli.output import bound_text, shape_text
from rlzoo.contract.model import Model
from rlzoo.tables import Line, Table
from rlzoo.text import duration_text

if TYPE_CHECKING:
    from rlzoo.checkpoints.checkpoint import Checkpoint

_FIELDS = ("name", "level", "type", "settings", "output_shape")
_COUNTS = ("params", "macs", "subtree_params", "subtree_macs", "bounds")
_TOTALS = {"total": "Total", "inference": "For inference"}


def layer_table(model: Model, summary: Summary, depth: int | None) -> Table:
    rows = outline(model, summary.layers, depth)
    timed = any(row.layer.time_s for row in rows)
    lines, records = [_line(row, timed) for row in rows], [_record(row, timed) for row in rows]
    totals = []
    for part, title in _TOTALS.items():
        counts = {key: getattr(getattr(summary, key), part) for key in ("params", "macs")}
        bounds = {key: bound_text(summary.bounds, f"{key}.{part}") for key in counts}
        cells = [f"{bounds[key]}{count:,}" for key, count in counts.items()]
        totals.append(Line([title, "", "", "", *cells, *([""] if timed else [])]))
        inexact = "; ".join(
            f"{key} {summary.bounds[f'{key}.{part}']}" for key in counts if bounds[key]
        )
        record = [f"({part})", *[None] * 6, *counts.values(), inexact]
        records.append([*record, None] if timed else record)
    figures = ["Parameters", "MACs", "Time"] if timed else ["Parameters", "MACs"]
    return Table(
        ["Layer", "Type", "Settings", "Output", *figures],
        figures,
        lines,
        [*_FIELDS, *_COUNTS, *(["time_s"] if timed else [])],
        records,
        totals,
        [f"Model: {summary.model}. Observation: {summary.obs}. Action: {summary.act}."],
    )


def tensor_table(checkpoint: "Checkpoint") -> Table:
    """For a file whose network cannot be rebuilt."""
    records = [(name, shape_text(x.shape), x.numel()) for name, x in checkpoint.tensors.items()]
    return Table(
        ["Tensor", "Shape", "Values"],
        ["Values"],
        [Line([name, shape, f"{values:,}"]) for name, shape, values in records],
        ["name", "shape", "values"],
        records,
        [Line(["Parameters", "", f"{checkpoint.params:,}"])],
    )


def macs_text(row: OutlineRow) -> str:
    """`+?` marks MACs that cannot be counted."""
    counted = f"{row.macs:,}" if row.macs else ""
    return f"{counted}+?" if row.uncounted else counted


def _line(row: OutlineRow, timed: bool) -> Line:
    figures = [f"{row.params:,}" if row.params else "", macs_text(row)]
    if timed:
        figures.append(duration_text(row.layer.time_s) if row.layer.time_s else "")
    described = [row.name, row.type, ", ".join(row.settings), shape_text(row.layer.output_shape)]
    return Line([*described, *figures], row.level)


def _record(row: OutlineRow, timed: bool) -> list[object]:
    layer = row.layer
    # As in JSON, a row's own figures leave out those of the rows below it, so that they add up.
    own = (layer.params, layer.macs) if row.is_sum else (row.params, row.macs)
    return [
        *(layer.name, row.level, row.type or layer.type, ", ".join(row.settings)),
        shape_text(layer.output_shape),
        *(*own, row.params, row.macs, "macs lower" if row.uncounted else ""),
        *([layer.time_s] if timed else []),
    ]
