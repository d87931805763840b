"""What `rlzoo bench` prints."""

import itertools

from rlzoo.bench.results import Rank, Result, Run
from rlzoo.cli.output import Cell, Column, Output
from rlzoo.text import duration_text, size_text

_HEADERS = (
    "thr",
    "batch",
    "median",
    "IQR",
    "p99",
    "samples/s",
    "GFLOP/s",
    "of mm",
    "memory",
    "set-up",
)


def show_run(out: Output, finished: Run) -> None:
    facts = finished.environment
    versions = [f"{name} {facts[name]}" for name in ("torch", "onnxruntime") if facts[name]]
    out.paragraph(
        ", ".join([f"{facts['cpu']} ({facts['cores']} cores)", *facts["gpus"], *versions])
    )
    for name, results in itertools.groupby(finished.results, lambda result: result.model):
        out.line()
        out.facts({key: finished.models[name][key] for key in ("model", "obs", "act")})
        for _, rows in itertools.groupby(results, lambda r: (r.device, r.mode, r.dtype)):
            _table(out, list(rows))
    _show_ranking(out, finished.ranking)
    for text, style in [
        *((w, "yellow") for w in finished.warnings),
        *((c, "") for c in finished.conclusions),
    ]:
        out.line()
        out.paragraph(text, style=style)


def _show_ranking(out: Output, ranking: list[Rank]) -> None:
    columns = [Column("batch", right=True), Column("model"), Column("back end")]
    columns += [Column(header, right=True) for header in ("thr", "median", "ratio")]
    for conditions in dict.fromkeys(rank.conditions() for rank in ranking):
        out.heading(f"Ranking: {conditions}")
        rows: list[list[Cell]] = [
            [
                f"{rank.batch:,}" if rank.rank == 1 else "",
                (rank.model, "bold" if rank.rank == 1 else ""),
                rank.backend,
                str(rank.threads),
                duration_text(rank.median_s),
                rank.ratio_text(),
            ]
            for rank in ranking
            if rank.conditions() == conditions
        ]
        out.table(columns, rows)


def _show_steps(out: Output, results: list[Result]) -> None:
    out.paragraph(f"Each call above is a decision. Spread over its {results[0].chunk:,} steps:")
    headers = ("thr", "batch", "env step", "steps/s")
    rows: list[list[Cell]] = [
        [
            r.backend,
            str(r.threads),
            f"{r.batch:,}",
            (duration_text(s), "bold"),
            f"{r.batch / s:,.0f}",
        ]
        for r in results
        if (s := r.step_s)
    ]
    out.table([Column("back end"), *(Column(header, right=True) for header in headers)], rows)


def _show_deadlines(out: Output, results: list[Result]) -> None:
    headers = ("thr", "batch", "back to back", "median", "p99", "p99.9", "worst", "missed")
    rows: list[list[Cell]] = [
        [
            r.backend + (f":{r.chosen_backend}" if r.chosen_backend else ""),
            str(r.threads),
            f"{r.batch:,}",
            duration_text(r.back_to_back_s or 0),
            (duration_text(r.median_s or 0), "bold"),
            *(duration_text(seconds or 0) for seconds in (r.p99_s, r.p999_s, r.max_s)),
            (f"{r.missed:,}/{r.calls:,}", "yellow" if r.missed else ""),
        ]
        for r in results
        if r.measured
    ]
    if rows:
        out.table([Column("back end"), *(Column(header, right=True) for header in headers)], rows)


def _show_speeds(out: Output, results: list[Result]) -> None:
    rows: list[list[Cell]] = []
    for r in results:
        if r.measured and r.median_s:
            rows.append(
                [
                    r.backend + (f":{r.chosen_backend}" if r.chosen_backend else ""),
                    str(r.threads),
                    f"{r.batch:,}",
                    (duration_text(r.median_s), "bold"),
                    f"{(r.iqr_s or 0) / r.median_s:.0%}",
                    duration_text(r.p99_s) if r.p99_s else "",
                    f"{r.samples_per_s:,.0f}",
                    f"{r.gflops:,.1f}",
                    "" if r.matmul_share is None else f"{r.matmul_share:.0%}",
                    size_text(r.peak_bytes) if r.peak_bytes else "",
                    f"{r.setup_s:.1f} s",
                ]
            )
    columns = [Column("back end"), *(Column(header, right=True) for header in _HEADERS)]
    filled = [number for number in range(len(columns)) if any(row[number] for row in rows)]
    if rows:
        out.table([columns[n] for n in filled], [[row[n] for n in filled] for row in rows])


def _table(out: Output, results: list[Result]) -> None:
    first = results[0]
    out.heading(first.title())
    if first.rate_hz:
        _show_deadlines(out, results)
    else:
        _show_speeds(out, results)
    for (way, status), failed in itertools.groupby(results, lambda r: (r.backend, r.status)):
        if status != "ok":
            batches = ", ".join(f"{batch:,}" for batch in sorted({r.batch for r in failed}))
            out.paragraph(f"{way}, batch {batches}: {status}", style="yellow")
    if spread := [r for r in results if r.step_s]:
        _show_steps(out, spread)
    for way, rows_of_way in itertools.groupby(results, lambda r: r.backend):
        if drifts := [r.drift for r in rows_of_way if r.drift is not None]:
            out.paragraph(
                f"With {way}, {first.dtype} moves the outputs by up to {max(drifts):.2g}."
            )
