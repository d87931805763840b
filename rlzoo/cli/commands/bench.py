"""rlzoo bench"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlzoo.cli.command import explain
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import MODEL_HELP, Source, Spaces, complete_model
from rlzoo.cli.output import Output, bound_text
from rlzoo.cli.own_options import split_model
from rlzoo.cli.request import Request, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED, WRONG_REQUEST, interrupts
from rlzoo.errors import RlzooError, UnfitSpaceError, is_interrupt, shorten
from rlzoo.files import user_path

if TYPE_CHECKING:
    from rlzoo.bench.results import Run
    from rlzoo.bench.workloads import CountedModel

    Writer = Callable[[Run, Path], None]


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
        list[str] | None, _listed("cpu, cuda; mps and xpu are untested. Default: all present.")
    ] = None,
    mode: Annotated[list[str] | None, _listed("act, forward, train. Default: all.")] = None,
    batch: Annotated[list[str] | None, _listed("Batch sizes. Default: 1,32,256.")] = None,
    seq: Annotated[
        int | None, Option(metavar="N", help="Steps for forward and train. Default: 1.")
    ] = None,
    backend: Annotated[
        list[str] | None,
        _listed("eager, onnx, native, compile, cudagraph, auto. Default: those that auto tries."),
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
    rate: Annotated[
        float | None,
        Option(metavar="HZ", help="Act at this control rate, and count the missed deadlines."),
    ] = None,
    save: Annotated[
        list[Path] | None,
        Option(metavar="FILE", parser=user_path, help="Write .json, .csv, .md or .tex."),
    ] = None,
    plot: Annotated[
        list[Path] | None, Option(metavar="FILE", parser=user_path, help="Draw .png or .svg.")
    ] = None,
) -> int:
    """Time acting, forward passes and training, on the CPU and on a GPU."""
    from rlzoo.bench import conclusions, plots, ranking, storage
    from rlzoo.bench.results import Run
    from rlzoo.cli.rendering.bench import show_run

    out, defaults = context.out, context.catalog.bench
    files: list[tuple[Path, Writer]] = []
    for path in save or ():
        storage.check_destination(path)
        files.append((path, storage.save_run))
    for path in plot or ():
        plots.check_destination(path)
        files.append((path, plots.save_plot))
    names = _expand(context, models)

    from rlzoo.bench.cases import BenchSweep, affordable
    from rlzoo.bench.environment import describe_environment
    from rlzoo.bench.timing import measure
    from rlzoo.runtime.devices import untested_note

    flags = {
        "device": device,
        "mode": mode,
        "backend": backend,
        "dtype": dtype,
        "threads": threads,
        "batch": batch,
    }
    given = {key: ",".join(values) for key, values in flags.items() if values}
    if rate is not None:
        # In place of those of zoo.toml, which are for measuring throughput.
        given = {"mode": "act", "batch": "1"} | given
    sweep = BenchSweep.parse(given, seq, context.catalog)
    if rate is not None:
        sweep = sweep.at_rate(rate)
    counted_models, described = _counted_models(context, names, spaces, source)
    cases = [
        case
        for name, s in counted_models.items()
        for case in sweep.suited_to(s.model).cases(name, s.model)
    ]
    if not sweep.batches:
        cases, notes = affordable(cases, counted_models)
        for note in notes:
            out.note(note)
    for note in filter(None, map(untested_note, dict.fromkeys(case.device for case in cases))):
        out.note(f"{note}.")
    with out.progress() as update, warnings.catch_warnings(record=True) as caught:
        results, interrupted = measure(
            counted_models,
            cases,
            seconds or defaults.seconds,
            lambda done, total, c: update(
                done, total, f"{c.model} {c.device} {c.mode} {c.backend} {c.batch}"
            ),
        )
    for warning in caught:
        out.warn(str(warning.message))
    # Closing an environment may bring one more warning.
    context.cleanup.close()
    environment = describe_environment()
    recurrent = [
        n for n, s in counted_models.items() if s.model.state_ports and not s.model.chunk_length
    ]
    finished = Run(
        environment=environment,
        models=described,
        results=[result.capped() for result in results],
        ranking=ranking.ranking(results),
        notes=list(dict.fromkeys(out.told)),
        warnings=[
            *conclusions.warn(results, recurrent),
            *_inexact(described),
            *ranking.unlike_work(results, described),
        ],
        conclusions=conclusions.conclude(results, environment, chose_devices=bool(device)),
        interrupted=interrupted,
    )
    measured = any(result.measured for result in results)
    # The figures took time to get: neither a closed pipe nor a full disk may lose them all.
    try:
        if out.as_json:
            out.json(finished.document())
        else:
            show_run(out, finished)
    finally:
        saved = _save(out, finished, files if measured else [])
    if interrupted:
        out.message("interrupted; the figures are from the rounds that had run.")
        return interrupts.status
    if not measured:
        out.message("nothing could be measured.", "error", "bold red")
        return FAILED
    return 0 if saved else WRONG_REQUEST


def _expand(context: Context, models: list[str]) -> dict[str, bool]:
    """Each name, and whether a glob brought it."""
    from rlzoo.catalog.registry import is_glob

    names: dict[str, bool] = {}
    for typed in models:
        model, _ = split_model(typed)
        own = typed.removeprefix(model)
        if not is_glob(model) or ":" in model or user_path(model).exists():
            name = context.catalog.get(model).name if model in context.catalog else model
            name += own
            if names.get(name) is False:
                context.out.warn(f"{name} is named more than once, and is measured once.")
            names[name] = False
        elif entries := context.catalog.matching(model):
            names |= {e.name + own: names.get(e.name + own, True) for e in entries}
        else:
            raise RlzooError(f"no model matches {shorten(model)!r}. `rlzoo list` shows them all.")
    return names


def _counted_models(
    context: Context, names: dict[str, bool], spaces: Spaces, source: Source
) -> "tuple[dict[str, CountedModel], dict[str, dict[str, Any]]]":
    from rlzoo.analysis.counting.costs import Costs
    from rlzoo.bench.workloads import CountedModel
    from rlzoo.torch_tools.tensors import non_finite

    counted_models, described = {}, {}
    environment = Environment(context, spaces)
    for name, from_glob in names.items():
        try:
            request = Request(context, name, source)
            model = request.model(environment)
            model.require_running()
        except UnfitSpaceError as error:
            if not from_glob:
                raise
            context.out.note(f"left out: {str(error).splitlines()[0]}")
            continue
        warn_of_assumptions(context, model)
        if broken := non_finite(model.state_dict()):
            context.out.warn(f"{name}: {min(broken)} is not finite, which can change the timings.")
        costs = Costs(model)
        # Two checkpoints in different folders may have one file name.
        label = name if model.loaded else model.name
        size = costs.activation_bytes + 4 * costs.input_bytes
        counted_models[label] = CountedModel(
            model, costs.macs.total, costs.macs.inference, size, costs.update_macs()
        )
        counts: dict[str, Any] = {
            "params": costs.params.total,
            "macs": costs.macs.total,
            "bounds": costs.bounds,
        }
        counts |= {"decision": asdict(costs.decision)} if costs.decision else {}
        described[label] = identity(model) | counts | {"settings": request.source.settings or []}
    if not counted_models:
        raise RlzooError(
            "none of these models fits the spaces. `rlzoo list` with them shows which do."
        )
    return counted_models, described


def _inexact(described: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, facts in described.items():
        bounds = facts["bounds"]
        if bounds.keys() & {"params.total", "macs.total", "macs.inference"}:
            sentence = (
                f"{name} has {bound_text(bounds, 'params.total')}{facts['params']:,} parameters "
                f"and {bound_text(bounds, 'macs.total')}{facts['macs']:,} MACs; `rlzoo inspect` "
                "says what is not counted."
            )
            if bounds.keys() & {"macs.total", "macs.inference"}:
                sentence += " Its GFLOP/s and its share of mm are lower bounds too."
            yield sentence


def _save(out: Output, finished: "Run", files: "list[tuple[Path, Writer]]") -> bool:
    """Try every file before telling of any, since telling can fail too. True if all were saved."""
    failures = {}
    for path, write in files:
        try:
            write(finished, path)
        except Exception as error:
            if is_interrupt(error):
                raise
            failures[path] = error
    for path, _ in files:
        if (failure := failures.get(path)) is None:
            out.message(f"saved {path}")
        else:
            about = "" if isinstance(failure, RlzooError) else f"{path} was not saved: "
            out.message(about + explain(failure), "error", "bold red")
    return not failures
