"""A run as one table, for Markdown and LaTeX."""

from collections.abc import Callable

from rlzoo.bench.results import OK, Result, Run
from rlzoo.tables import Line, Table
from rlzoo.text import duration_text, size_text

_TEXT_COLUMNS = ("model", "mode", "device", "dtype", "back end", "status")


def run_table(run: Run) -> Table:
    ratios = {rank.key(): rank.ratio_text() for rank in run.ranking}
    paced = any(result.rate_hz for result in run.results)
    columns: dict[str, Callable[[Result], str]] = {
        "model": lambda r: r.model,
        "mode": lambda r: r.mode,
        "device": lambda r: r.device,
        "dtype": lambda r: r.dtype,
        "back end": lambda r: r.backend + (f":{r.chosen_backend}" if r.chosen_backend else ""),
        "threads": lambda r: str(r.threads),
        "batch": lambda r: f"{r.batch:,}",
        "steps": lambda r: f"{r.seq:,}" if r.seq > 1 else "",
        "rate": lambda r: _figure(r.rate_hz, "{:,g} Hz".format),
        "back to back": lambda r: _figure(r.back_to_back_s, duration_text),
        "median": lambda r: _figure(r.median_s, duration_text),
        "ratio": lambda r: ratios.get(r.key(), ""),
        "env step": lambda r: _figure(r.step_s, duration_text),
        "IQR": lambda r: f"{(r.iqr_s or 0) / r.median_s:.0%}" if r.median_s else "",
        "p99": lambda r: _figure(r.p99_s, duration_text),
    }
    if paced:
        columns |= {
            "p99.9": lambda r: _figure(r.p999_s, duration_text),
            "worst": lambda r: _figure(r.max_s, duration_text),
            "missed": lambda r: "" if r.missed is None else f"{r.missed:,}/{r.calls:,}",
        }
    else:
        columns |= {
            "samples/s": lambda r: _figure(r.samples_per_s, "{:,.0f}".format),
            "GFLOP/s": lambda r: _figure(r.gflops, "{:,.1f}".format),
            "of mm": lambda r: _figure(r.matmul_share, "{:.0%}".format),
        }
    columns |= {
        "memory": lambda r: _figure(r.peak_bytes, size_text),
        "set-up": lambda r: _figure(r.setup_s, duration_text),
        "drift": lambda r: _figure(r.drift, "{:.2g}".format),
        "status": lambda r: "" if r.status == OK else r.status,
    }
    spaces = {role: {facts[role] for facts in run.models.values()} for role in ("obs", "act")}
    machine = "; ".join(f"{key} {value}" for key, value in run.environment.items() if value)
    return Table(
        list(columns),
        [header for header in columns if header not in _TEXT_COLUMNS],
        [Line([cell(result) for cell in columns.values()]) for result in run.results],
        notes=[*run.notes, *run.warnings, *run.conclusions, f"Measured with: {machine}."],
        caption={role: min(found) for role, found in spaces.items() if len(found) == 1},
        compared=("median", "ratio"),
    )


def _figure(value: float | None, text: Callable[[float], str]) -> str:
    return "" if value is None else text(value)
