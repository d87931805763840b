"""rlzoo inspect"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rlzoo import limits
from rlzoo.cli import saved_tables
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Batch, ModelName, Save, Seq, Source, Spaces
from rlzoo.cli.request import Request
from rlzoo.errors import RebuildError, RlzooError
from rlzoo.files import user_path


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
    torchinfo: Annotated[
        bool, Option("--torchinfo", help="Add torchinfo's table, and why its totals differ.")
    ] = False,
    plot: Annotated[
        list[Path] | None,
        Option(metavar="FILE", parser=user_path, help="Draw it: .svg, .png, .pdf or .mmd."),
    ] = None,
    save: Save = None,
) -> None:
    """Show what gets built and exactly what it costs."""
    out = context.out
    for path in save or ():
        saved_tables.check_destination(path)
    for path in plot or ():
        from rlzoo.analysis.diagram.saving import check_destination

        check_destination(path)
    request, environment = Request(context, model, source), Environment(context, spaces)
    checkpoint = request.checkpoint()
    try:
        built = request.model(
            environment,
            checkpoint=checkpoint,
            inference_only=inference_only,
            shapes_suffice=not time,
            to_count=True,
        )
    except RebuildError as error:
        from rlzoo.cli.rendering.contents import show_contents

        assert checkpoint is not None
        if plot:
            raise RlzooError(f"--plot has no network to draw: {error}") from error
        if torchinfo:
            raise RlzooError(f"--torchinfo has no network to show: {error}") from error
        if save:
            from rlzoo.cli.rendering.layer_table import tensor_table

            saved_tables.save_table(out, tensor_table(checkpoint), save)
        show_contents(out, checkpoint)
        return

    from rlzoo.analysis.summary import summarize
    from rlzoo.cli.rendering.summary import show_summary

    # JSON counts depth in modules. The table counts the levels that it shows, and cuts for itself.
    summary = summarize(
        built, batch=batch, seq=seq, depth=depth if out.as_json else None, time=time
    )
    extra: dict[str, Any] = {}
    if checkpoint and checkpoint.says_more_than_its_model:
        from rlzoo.cli.rendering.contents import as_in_file, contents_json

        summary = as_in_file(summary, checkpoint, inference_only)
        extra = contents_json(checkpoint) | {"questions": summary.questions}
    if torchinfo:
        from rlzoo.analysis.torchinfo.comparison import compare_with_torchinfo

        extra["torchinfo"] = compare_with_torchinfo(built, summary, depth)
    # Files come first, since a reader such as `head` may close the pipe.
    if plot:
        from rlzoo.analysis.diagram.choosing import diagram
        from rlzoo.analysis.diagram.saving import save_diagram

        unknown = [question.about for question in checkpoint.questions] if checkpoint else []
        picture = diagram(built, summary, depth, unknown)
        for path in plot:
            save_diagram(picture, path)
            out.message(f"saved {path}")
    if save:
        from rlzoo.cli.rendering.layer_table import layer_table

        if out.as_json and depth:
            whole = replace(
                summary, layers=summarize(built, batch=batch, seq=seq, time=time).layers
            )
        else:
            whole = summary
        saved_tables.save_table(out, layer_table(built, whole, depth), save)
    if out.as_json:
        out.json(summary.to_dict() | extra | {"notes": [*summary.notes, *environment.notes]})
    else:
        show_summary(out, built, summary, depth)
        if torchinfo:
            from rlzoo.cli.rendering.torchinfo import show_torchinfo

            show_torchinfo(out, extra["torchinfo"], summary)
