"""What `rlzoo forward` prints."""

import json
from typing import Any

from rlzoo.analysis.forward import PassResult, PlayResult
from rlzoo.cli.output import Column, Output, shape_text
from rlzoo.contract.model import Model
from rlzoo.data.sources import is_typed
from rlzoo.data.stream import is_recurrent
from rlzoo.text import counted, duration_text

_MOST_SHOWN = 20
_MOST_ROWS = 100


def data_origin(model: Model, data: str, sequences: int, steps: int) -> str:
    """What --data held, and how it was read."""
    source = "as typed" if is_typed(data) else f"from {data}"
    origin = f"{counted(sequences * steps, 'observation')} {source}"
    if sequences > 1:
        return f"{origin}, as {sequences:,} sequences of {counted(steps, 'step')}"
    return f"{origin}, as consecutive steps" if steps > 1 and is_recurrent(model) else origin


def show_pass(out: Output, result: PassResult) -> None:
    tensors = result.outputs | {f"state.{name}": stats for name, stats in result.state.items()}
    columns = [Column("output"), Column("shape"), Column("dtype")]
    columns += [Column(name, right=True) for name in ("min", "mean", "max")]
    rows = [
        [
            name,
            shape_text(s.shape),
            s.dtype,
            *("" if v is None else f"{v:z.4g}" for v in (s.min, s.mean, s.max)),
        ]
        for name, s in tensors.items()
    ]
    out.line()
    out.table(columns, rows)
    if result.action is not None:
        out.line()
        out.paragraph(_rounded(result.action), "action  ")


def show_values(out: Output, model: Model, values: dict[str, Any], deterministic: bool) -> None:
    """A line for each observation."""
    columns = {name: rows for name, rows in values.items() if name != "action"}
    if "action" in values:
        actions = {leaf.key("action"): leaf.pick(values["action"]) for leaf in model.layout.leaves}
        columns = actions | columns
    count = len(next(iter(columns.values())))
    lines = [
        [str(row), *(_rounded(rows[row]) for rows in columns.values())]
        for row in range(min(count, _MOST_ROWS))
    ]
    out.line()
    out.table([Column("row", right=True), *(Column(name, wraps=True) for name in columns)], lines)
    remarks = []
    if count > len(lines):
        remarks.append(f"{count - len(lines):,} more rows; --json has all.")
    if "action" in values and not deterministic:
        remarks.append("The actions are samples; --deterministic gives the likeliest.")
    if remarks:
        out.line()
        out.paragraph(" ".join(remarks), style="dim")


def show_rollout(out: Output, rollout: PlayResult) -> None:
    how = "deterministically" if rollout.deterministic else "by sampling"
    each = duration_text(rollout.seconds_acting / rollout.steps)
    out.heading(f"Acted {how} for {rollout.steps:,} steps")
    out.paragraph(f"{rollout.backend} ({rollout.backend_note}), {each} a step", "back end    ")
    if rollout.returns:
        shown = ", ".join(f"{value:g}" for value in rollout.returns[:_MOST_SHOWN])
        more = ", ..." if len(rollout.returns) > _MOST_SHOWN else ""
        out.paragraph(shown + more, "returns     ")
        episodes = counted(len(rollout.returns), "episode")
        out.paragraph(f"{rollout.mean_return:g} over {episodes}", "mean return ")
    if rollout.unfinished_length:
        text = f"return {rollout.unfinished_return:g} after {rollout.unfinished_length:,} steps"
        out.paragraph(text, "unfinished  ")


def _rounded(value: Any) -> str:
    def brief(text: str) -> float:
        # Four decimals, or for a small number enough of them to tell it from zero.
        return round(float(text), 4) or float(f"{float(text):z.2g}")

    text = json.dumps(json.loads(json.dumps(value), parse_float=brief), ensure_ascii=False)
    text = text.replace("-Infinity", "-inf")
    return text if len(text) < 1000 else f"{text[:1000].rpartition(' ')[0]} ... (--json has all)"
