"""rlzoo export"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rlzoo.cli.command import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import ModelName, Seed, Source, Spaces
from rlzoo.cli.output import Column, shape_text
from rlzoo.cli.request import Request, identity, warn_of_assumptions
from rlzoo.errors import RlzooError
from rlzoo.files import user_path
from rlzoo.text import size_text


def run(
    context: Context,
    *,
    model: ModelName,
    spaces: Spaces,
    source: Source,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            parser=user_path,
            help="A .onnx, .pt2, .safetensors or .c file.",
        ),
    ],
    dtype: Annotated[
        str, Option(metavar="D", help="float32, bfloat16, float16 or int8.")
    ] = "float32",
    mask: Annotated[bool, Option("--mask", help="Add an action_mask input.")] = False,
    force: Annotated[bool, Option("--force", help="Overwrite an existing file.")] = False,
    seed: Seed = 0,
) -> None:
    """Write the deterministic one-step policy, or the weights, as one checked file."""
    from rlzoo.runtime.export.table import check_destination, export
    from rlzoo.runtime.snapshot import dtype_name

    out, request = context.out, Request(context, model, source)
    source = request.source
    # FILE[:KEY], where the colon may also be the file's own.
    weights = [source.weights, source.weights.rpartition(":")[0]] if source.weights else []
    if any(_same_file(output, user_path(name)) for name in (request.name, *weights)):
        raise RlzooError(f"{output} is the input, which is never written to. Choose another name.")
    check_destination(output, dtype_name(dtype), force)
    built = request.model(Environment(context, spaces), seed=seed)
    warn_of_assumptions(context, built)
    written = export(built, output, dtype=dtype, mask=mask, force=force)
    if not built.loaded:
        out.note("the weights are untrained; export a checkpoint, or add --weights FILE.")
    if written.unchecked:
        out.note(f"the file is unchecked: {written.unchecked}.")
    if out.as_json:
        out.json(identity(built) | vars(written))
        return
    facts = {"file": f"{written.path} ({size_text(written.bytes)}, {written.dtype})"}
    if written.header:
        facts |= {
            "header": str(output.with_name(written.header)),
            "flash": f"{size_text(written.flash_bytes or 0)} of constants, and the code",
            "RAM": f"{size_text(written.ram_bytes or 0)} for each state, and the stack",
        }
    out.facts(identity(built) | facts)
    batch = [] if written.function else ["batch"]
    rows = [
        [side, name, port["dtype"], shape_text([*batch, *port["shape"]] or [1])]
        for side, ports in (("input", written.inputs), ("output", written.outputs))
        for name, port in ports.items()
    ]
    if rows:
        out.line()
        out.table([Column(""), Column("name"), Column("dtype"), Column("shape")], rows)
        out.line()
    if written.function:
        out.paragraph(f"{written.function};")
        out.line()
    if written.unchecked:
        out.paragraph("Unchecked: it was not compiled, and so not compared with eager.")
    elif written.function:
        out.paragraph(
            "Compiled and checked against eager over several steps: the largest difference is "
            f"{written.max_error:.2g}."
        )
    elif rows:
        out.paragraph(
            "Reloaded and checked against eager over several steps and batch sizes: the largest "
            f"difference is {written.max_error:.2g}."
        )
    if written.drift:
        out.paragraph(f"Against float32, {written.drift}.")


def _same_file(first: Path, second: Path) -> bool:
    try:
        # Also where the file system ignores letter case.
        return first.samefile(second)
    except (OSError, ValueError):
        return False
