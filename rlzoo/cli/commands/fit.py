"""rlzoo fit"""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlzoo.catalog.budgets import Budget, read_budget
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import MODEL_HELP, Source, Spaces, complete_model
from rlzoo.cli.output import Output
from rlzoo.cli.request import Request
from rlzoo.cli.status import WRONG_REQUEST
from rlzoo.errors import RlzooError, is_interrupt
from rlzoo.files import user_path

if TYPE_CHECKING:
    from rlzoo.analysis.fit.largest import Fit
    from rlzoo.analysis.fit.template import Template

# About as many as a search takes; only the progress bar uses it.
_USUAL_TRIALS = 8


def run(
    context: Context,
    *,
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help=MODEL_HELP, autocompletion=complete_model)
    ],
    params: Annotated[
        str | None, Option(metavar="N", help="At most so many parameters: 250k, 1.5M.")
    ] = None,
    macs: Annotated[
        str | None, Option(metavar="N", help="At most so many MACs for one observation.")
    ] = None,
    latency: Annotated[
        str | None,
        Option(metavar="TIME", help="At most so long for one action on this machine: 40us, 2ms."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Scale only this option. Repeatable. Default: every width."),
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="B", help="The Actor's back end for --latency. Default: auto.")
    ] = None,
    inference_only: Annotated[
        bool, Option("--inference-only", help="Count only what acting needs.")
    ] = False,
    save: Annotated[
        Path | None,
        Option(metavar="FILE", parser=user_path, help="Add the versions to this zoo.toml."),
    ] = None,
    spaces: Spaces,
    source: Source,
) -> int:
    """Find the largest version of each model within a budget, with its widths in proportion."""
    budget = read_budget(params, macs, latency, backend, prefix="--")
    out, environment = context.out, Environment(context, spaces)
    requests = {name: Request(context, name, source) for name in models}
    for request in requests.values():
        if request.source.weights is not None:
            raise RlzooError("--weights has no effect on fit: other widths need other weights.")
        if not request.is_file:
            context.catalog.get(request.name)

    from rlzoo.analysis.fit.entries import NewEntry, add_entries, check_destination, named_apart
    from rlzoo.cli.rendering.fit import show_fit

    templates = {name: _template(r, environment, inference_only) for name, r in requests.items()}
    if save:
        check_destination(save, [template.entry for template in templates.values()])
    keys = [key.strip() for given in vary or () for key in given.split(",")]
    fits, failures = {}, {}
    for name, template in templates.items():
        try:
            fits[name] = _fit(requests[name], template, budget, keys)
        except RlzooError as error:
            if len(templates) == 1 or is_interrupt(error):
                raise
            failures[name] = str(error)

    entries = [NewEntry(templates[n].entry, x.obs, x.act, x.options) for n, x in fits.items()]
    # What was found is shown even if it cannot be saved.
    try:
        saved = add_entries(save, entries) if save else named_apart(entries)
        for name, entry in zip(fits, saved, strict=True):
            fits[name] = replace(fits[name], toml=entry.text)
    finally:
        if len(requests) > 1:
            _show_several(out, fits, failures, budget)
        elif out.as_json:
            found = fits[models[0]]
            out.json(found.to_dict() | {"notes": [*found.notes, *environment.notes]})
        else:
            own_spaces = requests[models[0]].is_file or spaces != Spaces()
            show_fit(out, fits[models[0]], budget, own_spaces=own_spaces)
    for name, entry in zip(fits, saved, strict=True) if save else ():
        done = f"saved {name} in {save}" if entry.is_new else f"{name} is already in {save}"
        out.message(f"{done} as {entry.name}")
    return WRONG_REQUEST if failures else 0


def _show_several(
    out: Output, fits: "dict[str, Fit]", failures: dict[str, str], budget: Budget
) -> None:
    from rlzoo.cli.rendering.fit import show_fits

    if out.as_json:
        out.json({"models": [found.to_dict() for found in fits.values()], "errors": failures})
    elif fits:
        show_fits(out, fits, budget)
    for name, failure in failures.items():
        out.message(f"{name}: {failure}", "error", "bold red")


def _template(request: Request, environment: Environment, inference_only: bool) -> "Template":
    from rlzoo.analysis.fit.template import Template, template_of

    catalog = request.context.catalog
    if checkpoint := request.checkpoint():
        trained = request.model(environment, checkpoint=checkpoint)
        return template_of(trained, catalog, inference_only)
    entry = catalog.get(request.name)
    return Template(entry, *environment.spaces(), request.options(entry.factory), inference_only)


def _fit(request: Request, template: "Template", budget: Budget, vary: list[str]) -> "Fit":
    from rlzoo.analysis.fit.largest import fit_template

    with request.context.out.progress() as update:
        trials = itertools.count()

        def tell(label: str) -> None:
            update(done := next(trials), max(_USUAL_TRIALS, done + 1), f"{request.name} {label}")

        found = fit_template(template, request.context.catalog, budget, vary, tell)
    if request.is_file:
        found.notes.insert(
            0,
            f"This is the architecture of {Path(request.name).name}, built from "
            f"{template.entry.name}. Its weights do not carry over.",
        )
    return found
