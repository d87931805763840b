"""rlzoo inspect"""

from typing import Annotated

from typer import Option

from rlzoo import limits
from rlzoo.cli.command import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Batch, ModelName, Seq, Source, Spaces
from rlzoo.cli.request import Request
from rlzoo.errors import Obstacle


def run(
    context: Context,
    *,
    model: ModelName,
    spaces: Spaces,
    source: Source,
    batch: Batch = 1,
    seq: Seq = 1,
    depth: Annotated[
        int | None,
        Option(metavar="N", min=1, max=limits.LAYERS, help="Levels of the tree to show."),
    ] = None,
    inference_only: Annotated[
        bool, Option("--inference-only", help="Build only what acting needs.")
    ] = False,
    time: Annotated[bool, Option("--time", help="Measure the time of each layer.")] = False,
) -> None:
    """Show what gets built and exactly what it costs."""
    request, environment = Request(context, model, source), Environment(context, spaces)
    checkpoint = request.checkpoint()
    try:
        built = request.model(
            environment,
            checkpoint=checkpoint,
            inference_only=inference_only,
            shapes_suffice=not time,
            to_count=not time,
        )
    except Obstacle:
        from rlzoo.cli.rendering.contents import show_contents

        assert checkpoint is not None
        if time and checkpoint.questions:
            raise
        show_contents(context.out, checkpoint)
        return

    from rlzoo.analysis.summary import summarize
    from rlzoo.cli.rendering.summary import show_summary

    out = context.out
    # JSON counts depth in modules. The table counts the levels that it shows, and cuts for itself.
    summary = summarize(
        built, batch=batch, seq=seq, depth=depth if out.as_json else None, time=time
    )
    extra = {}
    if checkpoint and (checkpoint.rebuild or getattr(checkpoint.translation, "partial", False)):
        from rlzoo.cli.rendering.contents import as_in_file, contents_json

        summary = as_in_file(summary, checkpoint, inference_only)
        extra = contents_json(checkpoint)
    if out.as_json:
        out.json(summary.to_dict() | extra | {"notes": [*summary.notes, *environment.notes]})
    else:
        show_summary(out, built, summary, depth)
