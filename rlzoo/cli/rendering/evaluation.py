"""What `rlzoo eval` prints and saves."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rlzoo.cli.output import Column, Output
from rlzoo.cli.saved_tables import save_table
from rlzoo.evaluation.episodes import EpisodeResult
from rlzoo.evaluation.perturbations import Perturbation, perturbation_text
from rlzoo.evaluation.report import Report, return_format
from rlzoo.evaluation.results import Evaluation
from rlzoo.tables import Line, Table
from rlzoo.text import counted

_TEXT_COLUMNS = ("model", "perturbation")
_DIFFERENCES = ("difference", "its 95% interval")
_CSV_FIELDS = ("model", "perturbation", "seed", "return", "length", "truncated", "success")


def progress_text(
    name: str, perturbation: Perturbation, done: Sequence[EpisodeResult], total: int, steps: int
) -> str:
    parts = [f"{len(done):,}/{total:,} episodes"]
    if done:
        mean = sum(episode.total_reward for episode in done) / len(done)
        parts.append(f"mean {return_format([mean])(mean)}")
    elif steps:
        parts.append(f"step {steps:,}")
    return "  ".join(filter(None, [", ".join(parts), perturbation_text(perturbation), name]))


def show_report(out: Output, report: Report) -> None:
    out.facts(_facts(report))
    # Two tables, since one would not fit in 80 columns.
    cells = _cells(report)
    differences = {name: cells.pop(name) for name in _DIFFERENCES if name in cells}
    _show_table(out, cells)
    if differences:
        names = {name: column for name, column in cells.items() if name in _TEXT_COLUMNS}
        names = {f"against {cells['model'][0]}": names.pop("model")} | names
        _show_table(out, names | differences, skip=differences["difference"].count(""))
    for sentences, style in ((report.remarks(), "yellow"), (report.verdict(), "bold")):
        if sentences:
            out.line()
        for sentence in sentences:
            out.paragraph(sentence, style=style)


def _show_table(out: Output, cells: dict[str, list[str]], skip: int = 0) -> None:
    columns = [
        Column(name, right=name not in _TEXT_COLUMNS and not name.startswith("against"))
        for name in cells
    ]
    out.line()
    names = sum(not column.right for column in columns)
    out.figures(columns, list(zip(*cells.values(), strict=True))[skip:], names)


def save_results(out: Output, report: Report, paths: Sequence[Path]) -> None:
    cells = _cells(report)
    records = [
        [result.model, perturbation_text(result.perturbation), *vars(episode).values()]
        for result in report.results
        for episode in result.episodes
    ]
    table = Table(
        list(cells),
        [name for name in cells if name not in _TEXT_COLUMNS],
        [Line(row) for row in zip(*cells.values(), strict=True)],
        _CSV_FIELDS,
        records,
        notes=[*report.remarks(), *report.verdict()],
        caption=_facts(report),
        compared=("mean",),
    )
    save_table(out, table, paths)


def _facts(report: Report) -> dict[str, str]:
    env, seeds = report.env, report.seeds
    if report.retired_env:
        env += f", in place of the retired {report.retired_env}"
    played = f"{len(seeds):,}, with seeds {seeds[0]} to {seeds[-1]}"
    if len(seeds) == 1:
        played = f"1, with seed {seeds[0]}"
    if report.max_steps:
        played += f", of at most {counted(report.max_steps, 'step')}"
    facts = {"env": env, "episodes": played}
    if len(modes := {result.deterministic for result in report.results}) == 1:
        facts["actions"] = "deterministic" if modes.pop() else "sampled"
    if len(report.models) == 1:
        facts = {"model": report.models[0]} | facts
    return facts


def _cells(report: Report) -> dict[str, list[str]]:
    """The table by columns, without those that are empty or say nothing."""
    results, steps, number = report.in_order(), report.steps or {}, report.number

    def span(interval: Sequence[float] | None, sign: str = "") -> str:
        return " to ".join(number(end, sign) for end in interval or ())

    columns: dict[str, Callable[[Evaluation], str]] = {
        "model": lambda x: report.names[x.model],
        "step": lambda x: f"{steps[x.model]:,}" if steps else "",
        "perturbation": lambda x: perturbation_text(x.perturbation),
        "actions": lambda x: "mode" if x.deterministic else "sampled",
        "episodes": lambda x: f"{len(x.episodes):,}",
        "mean": lambda x: number(x.mean),
        "std": lambda x: number(x.std),
        "IQM": lambda x: number(x.iqm),
        "95% interval": lambda x: span(x.interval),
        "length": lambda x: f"{sum(x.lengths) / len(x.lengths):,.0f}",
        "truncated": lambda x: _share(x.truncated),
        "success": lambda x: _share(x.success),
        "mean in training": lambda x: number(x.training_return),
    }
    if not steps:
        columns["difference"] = lambda x: number(x.difference.mean, "+") if x.difference else ""
        columns["its 95% interval"] = lambda x: (
            span(x.difference.interval, "+") if x.difference else ""
        )
    cells = {name: list(map(cell, results)) for name, cell in columns.items()}
    if len(report.models) == 1 and not any(result.difference for result in results):
        del cells["model"]
    if len(set(cells["actions"])) == 1:
        del cells["actions"]
    if not report.interrupted:
        del cells["episodes"]
    return {name: column for name, column in cells.items() if any(column)}


def _share(share: float | None) -> str:
    """Only all episodes show as 100%, and only none as 0%."""
    if share is None:
        return ""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.01), 0.99):.0%}"
