"""rlzoo bench"""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlzoo.cli.command import Context
from rlzoo.cli.flags import MODEL_HELP, Source, Spaces, complete_model
from rlzoo.cli.output import Cell, Column, Output
from rlzoo.cli.request import Request, given_spaces, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED, INTERRUPTED
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.files import user_path
from rlzoo.text import duration_text, size_text

if TYPE_CHECKING:
    from rlzoo.bench.results import Result, Run
    from rlzoo.bench.workloads import Subject


def _listed(text: str) -> Any:
    return Option(metavar="LIST", help=text)


def run(
    context: Context,
    *,
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a glob.", autocompletion=complete_model),
    ],
    spaces: Spaces,
    source: Source,
    device: Annotated[
        list[str] | None, _listed("cpu, cuda. Default: every device present.")
    ] = None,
    mode: Annotated[list[str] | None, _listed("act, forward, train. Default: all.")] = None,
    batch: Annotated[list[str] | None, _listed("Batch sizes. Default: 1,32,256.")] = None,
    seq: Annotated[
        int | None, Option(metavar="N", help="Steps for forward and train. Default: 1.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        _listed("eager, onnx, compile, cudagraph, auto. Default: those that auto tries."),
    ] = None,
    dtype: Annotated[
        list[str] | None, _listed("float32, bfloat16, float16, int8. Default: float32.")
    ] = None,
    threads: Annotated[
        list[str] | None, _listed("CPU threads. Default: torch's; for acting, also 1.")
    ] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", min=0.001, max=3600, help="Time to spend on each row.")
    ] = None,
    save: Annotated[
        list[Path] | None,
        Option(metavar="FILE", parser=user_path, help="Write .json, .csv or .md."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", parser=user_path, help="Draw .png or .svg.")
    ] = None,
) -> int:
    """Time acting, forward passes and training, on the CPU and on CUDA."""
    from rlzoo.bench import conclusions, plots, storage
    from rlzoo.bench.results import Run

    out, defaults = context.out, context.catalog.bench
    for path in save or ():
        storage.check_destination(path)
    if plot:
        plots.check_destination(plot)
    names = _expand(context, models)

    from rlzoo.bench.cases import Sweep
    from rlzoo.bench.environment import describe_environment
    from rlzoo.bench.timing import measure

    flags = {
        "device": device,
        "mode": mode,
        "backend": backend,
        "dtype": dtype,
        "threads": threads,
        "batch": batch,
    }
    given = {key: ",".join(values) for key, values in flags.items() if values}
    sweep = Sweep.parse(given, seq, context.catalog)
    subjects, described = _subjects(context, names, spaces, source)
    cases = [case for name, s in subjects.items() for case in sweep.cases(name, s.model.acts)]
    with out.progress() as update:
        results, interrupted = measure(
            subjects,
            cases,
            seconds or defaults.seconds,
            lambda done, total, c: update(
                done, total, f"{c.model} {c.device} {c.mode} {c.backend} {c.batch}"
            ),
        )
    environment = describe_environment()
    finished = Run(
        environment=environment,
        models=described,
        results=results,
        warnings=conclusions.warn(results),
        conclusions=conclusions.conclude(results, environment),
        interrupted=interrupted,
    )
    measured = any(result.measured for result in results)
    # The figures took time to get: neither a closed pipe nor a full disk may lose them all.
    try:
        if out.as_json:
            out.json(finished.document())
        else:
            _show(out, finished)
    finally:
        for path in save or () if measured else ():
            storage.save_run(finished, path)
            out.message(f"saved {path}")
        if plot and measured:
            plots.save_plot(finished, plot)
            out.message(f"saved {plot}")
    if interrupted:
        out.message("interrupted; the figures are from the rounds that had run.")
        return INTERRUPTED
    if not measured:
        out.message("nothing could be measured.", "error", "bold red")
    return 0 if measured else FAILED


def _expand(context: Context, models: list[str]) -> dict[str, bool]:
    """Each name, and whether a glob brought it."""
    from rlzoo.catalog.registry import is_glob

    names: dict[str, bool] = {}
    for model in models:
        if not is_glob(model) or ":" in model or user_path(model).exists():
            names[model] = False
        elif entries := context.catalog.matching(model):
            names |= {entry.name: names.get(entry.name, True) for entry in entries}
        else:
            raise RlzooError(f"no model matches {shorten(model)!r}. `rlzoo list` shows them all.")
    return names


def _subjects(
    context: Context, names: dict[str, bool], spaces: Spaces, source: Source
) -> "tuple[dict[str, Subject], dict[str, dict[str, Any]]]":
    from rlzoo.analysis.graph.costs import Costs
    from rlzoo.bench.workloads import Subject

    subjects, described = {}, {}
    obs, act = given_spaces(spaces)
    for name, from_glob in names.items():
        try:
            model = Request(context, name, source).model(obs, act)
        except UnfitSpaceError as error:
            if not from_glob:
                raise
            context.out.message(f"left out: {str(error).splitlines()[0]}", "note", "yellow")
            continue
        warn_of_assumptions(context, model)
        costs = Costs(model)
        # Two checkpoints in different folders may have one file name.
        label = name if model.loaded else model.name
        size = costs.activation_bytes + 4 * costs.input_bytes
        subjects[label] = Subject(model, costs.macs.total, costs.macs.inference, size)
        counts = {"params": costs.params.total, "macs": costs.macs.total}
        described[label] = identity(model) | counts | {"settings": source.settings or []}
    if not subjects:
        raise RlzooError(
            "none of these models fits the spaces. `rlzoo list` with them shows which do."
        )
    return subjects, described


def _show(out: Output, finished: "Run") -> None:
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
    for text, style in [
        *((w, "yellow") for w in finished.warnings),
        *((c, "") for c in finished.conclusions),
    ]:
        out.line()
        out.paragraph(text, style=style)


def _table(out: Output, results: "list[Result]") -> None:
    first = results[0]
    out.heading(first.title())
    headers = [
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
    ]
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
    columns = [Column("back end"), *(Column(header, right=True) for header in headers)]
    filled = [number for number in range(len(columns)) if any(row[number] for row in rows)]
    if rows:
        out.table([columns[n] for n in filled], [[row[n] for n in filled] for row in rows])
    for (way, status), failed in itertools.groupby(results, lambda r: (r.backend, r.status)):
        if status != "ok":
            batches = ", ".join(f"{batch:,}" for batch in sorted({r.batch for r in failed}))
            out.paragraph(f"{way}, batch {batches}: {status}", style="yellow")
    for way, rows_of_way in itertools.groupby(results, lambda r: r.backend):
        if drifts := [r.drift for r in rows_of_way if r.drift is not None]:
            out.paragraph(
                f"With {way}, {first.dtype} moves the outputs by up to {max(drifts):.2g}."
            )
