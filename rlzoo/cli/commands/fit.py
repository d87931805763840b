"""rlzoo fit"""

import itertools
from typing import Annotated

from typer import Option

from rlzoo.catalog.budgets import read_budget
from rlzoo.cli.command import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import ModelName, Source, Spaces
from rlzoo.cli.request import Request
from rlzoo.errors import RlzooError

# About as many as a search takes; only the progress bar uses it.
_USUAL_TRIALS = 8


def run(
    context: Context,
    *,
    model: ModelName,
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
    spaces: Spaces,
    source: Source,
) -> None:
    """Find the largest version of a model within a budget, with its widths in proportion."""
    budget = read_budget(params, macs, latency, backend, prefix="--")
    request, environment = Request(context, model, source), Environment(context, spaces)
    if request.source.weights is not None:
        raise RlzooError("--weights has no effect on fit: other widths need other weights.")
    checkpoint = request.checkpoint()
    entry = None if checkpoint else context.catalog.get(request.name)

    from rlzoo.analysis.fit.largest import fit_template
    from rlzoo.analysis.fit.template import Template, template_of
    from rlzoo.cli.rendering.fit import show_fit

    out, notes = context.out, []
    if entry is None:
        trained = request.model(environment, checkpoint=checkpoint)
        template = template_of(trained, context.catalog, inference_only)
        notes.append(
            f"This is the architecture of {trained.name}, built from {template.entry.name}. "
            "Its weights do not carry over."
        )
    else:
        options = request.options(entry.factory)
        template = Template(entry, *environment.spaces(), options, inference_only)
    keys = [key.strip() for given in vary or () for key in given.split(",")]
    with out.progress() as update:
        trials = itertools.count()

        def tell(label: str) -> None:
            update(done := next(trials), max(_USUAL_TRIALS, done + 1), label)

        found = fit_template(template, context.catalog, budget, keys, tell)
    found.notes[:0] = notes
    if out.as_json:
        out.json(found.to_dict() | {"notes": [*found.notes, *environment.notes]})
    else:
        show_fit(out, found, budget, own_spaces=entry is None or spaces != Spaces())
