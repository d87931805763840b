"""rlzoo inspect"""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlzoo import limits
from rlzoo.cli.command import Context
from rlzoo.cli.flags import Batch, ModelName, Seq, Source, Spaces
from rlzoo.cli.output import Cell, Column, Output, shape_text, share_text
from rlzoo.cli.request import Request, given_spaces
from rlzoo.errors import Obstacle
from rlzoo.text import duration_text, size_text

if TYPE_CHECKING:
    from rlzoo.analysis.summary import Summary
    from rlzoo.checkpoints.contents import Checkpoint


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
    request = Request(context, model, source)
    checkpoint = request.checkpoint()
    try:
        built = request.model(
            *given_spaces(spaces),
            checkpoint=checkpoint,
            inference_only=inference_only,
            shapes_suffice=not time,
        )
    except Obstacle:
        assert checkpoint is not None
        _show_contents(context.out, checkpoint)
        return

    from rlzoo.analysis.summary import summarize

    summary = summarize(built, batch=batch, seq=seq, depth=depth, time=time)
    if context.out.as_json:
        context.out.json(summary.to_dict())
    else:
        _show(context.out, summary, time)


def _show(out: Output, summary: "Summary", timed: bool) -> None:
    out.facts({"model": summary.model, "obs": summary.obs, "act": summary.act})
    out.line()
    _layers(out, summary, timed)
    out.line()
    params, macs, memory = summary.params, summary.macs, summary.memory
    frozen = f", {params.trainable:,} trainable" * (params.trainable != params.total)
    least = "at least " * any(layer.uncounted for layer in summary.layers)
    state = ", ".join(f"{name} {shape_text(shape)}" for name, shape in summary.state.items())
    out.facts(
        {
            "parameters": f"{params.total:,} in all{frozen}, {params.inference:,} for inference",
            "MACs": f"{least}{macs.total:,} in all, {macs.inference:,} for inference, "
            "per observation",
            "weights": size_text(memory.weights_bytes),
            "activations": f"{size_text(memory.activations_bytes)} at batch {summary.batch:,}"
            + f" x {summary.seq:,} steps" * (summary.seq > 1),
            "state": state or "none",
        }
    )
    _bullets(out, "Notes", summary.notes)
    _bullets(out, "Findings", [f"{f.code}: {f.message}" for f in summary.findings], "yellow")


def _layers(out: Output, summary: "Summary", timed: bool) -> None:
    headers = ["params", "", "MACs", "", *(["time"] if timed else [])]
    columns = [Column("layer"), Column("output"), *(Column(h, right=True) for h in headers)]
    rows: list[list[Cell]] = []
    for layer in summary.layers:
        params, macs = (
            (layer.subtree_params, layer.subtree_macs)
            if layer.depth
            else (layer.params, layer.macs)
        )
        cells = [
            f"{'  ' * (layer.depth - 1)}{layer.name.rpartition('.')[2]} {layer.type}",
            shape_text(layer.output_shape),
            f"{params:,}" if params else "",
            share_text(params, summary.params.total),
            (f"{macs:,}" if macs else "") + "+?" * bool(layer.uncounted),
            share_text(macs, summary.macs.total),
            *([duration_text(layer.time_s) if layer.time_s else ""] if timed else []),
        ]
        is_sum = (params, macs) != (layer.params, layer.macs)
        rows.append(
            [(cell, "bold" if layer.depth == 1 else "dim" if is_sum else "") for cell in cells]
        )
    out.table(columns, rows)


def _bullets(out: Output, title: str, items: list[str], style: str = "") -> None:
    if items:
        out.heading(title)
        for item in items:
            out.paragraph(item, "- ", style)


def _show_contents(out: Output, checkpoint: "Checkpoint") -> None:
    """What can be said of a file whose network cannot be rebuilt."""
    from rlzoo.spaces.describe import describe

    spaces = {"obs": checkpoint.obs_space, "act": checkpoint.act_space}
    texts = {key: None if space is None else describe(space) for key, space in spaces.items()}
    tensors = [
        {
            "name": name,
            "shape": list(x.shape),
            "dtype": str(x.dtype).removeprefix("torch."),
            "values": x.numel(),
        }
        for name, x in checkpoint.tensors.items()
    ]
    notes = [
        f"It cannot be rebuilt exactly: {checkpoint.obstacle}.",
        "The parameter count takes a shared tensor once, and leaves out target networks.",
    ]
    if out.as_json:
        unknown = {"total": None, "inference": None}
        params = unknown | {"total": checkpoint.params, "trainable": None}
        document: dict[str, object] = {
            "model": checkpoint.path.name,
            **texts,
            "options": {},
            "params": params,
            "macs": unknown,
        }
        document |= {"state": {}, "layers": [], "notes": notes, "findings": []}
        out.json(document | {"tensors": tensors, "obstacle": checkpoint.obstacle})
        return
    known = {key: text for key, text in texts.items() if text}
    out.facts({"file": str(checkpoint.path), "from": checkpoint.source, **known})
    out.line()
    rows = [[name, shape_text(x.shape), f"{x.numel():,}"] for name, x in checkpoint.tensors.items()]
    out.table([Column("tensor"), Column("shape"), Column("values", right=True)], rows)
    out.line()
    out.facts({"parameters": f"{checkpoint.params:,}"})
    _bullets(out, "Notes", notes)
