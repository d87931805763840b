"""rlzoo export"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Data, DataColumns, ModelName, Seed, Source, Spaces, chosen_columns
from rlzoo.cli.output import Column, Output, shape_text
from rlzoo.cli.request import Request, identity, untrained_note, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.files import user_path
from rlzoo.progress import working
from rlzoo.text import size_text

if TYPE_CHECKING:
    from rlzoo.runtime.export.format import TargetReport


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
            help="A .onnx, .pt (TorchScript), .pt2, .safetensors or .c file.",
        ),
    ],
    dtype: Annotated[
        str, Option(metavar="D", help="float32, bfloat16, float16 or int8.")
    ] = "float32",
    mask: Annotated[bool, Option("--mask", help="Add an action_mask input.")] = False,
    opset: Annotated[
        int | None, Option(metavar="N", help="The ONNX opset, from 13; 20 unless given.")
    ] = None,
    outputs: Annotated[
        str | None,
        Option(metavar="NAME,...", help="What the file gives: action, logits, probs, q, value ..."),
    ] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Another name for an input or output.")
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Fix the batch size, which is otherwise free.")
    ] = None,
    data: Data = None,
    columns: DataColumns = None,
    allow_drift: Annotated[
        bool, Option("--allow-drift", help="Write a lower precision although it acts differently.")
    ] = False,
    self_test: Annotated[
        bool, Option("--self-test", help="Add NAME_self_test() to a .c file, to call on the board.")
    ] = False,
    target: Annotated[
        str | None,
        Option(metavar="CPU", help="Run and measure a .c file in QEMU: cortex-m4 or cortex-m7."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing file.")] = False,
    seed: Seed = 0,
) -> int:
    """Write the deterministic one-step policy, or the weights, as one checked file."""
    chosen = chosen_columns(columns, data)
    out, request = context.out, Request(context, model, source)
    request.require_output(output, force)

    from rlzoo.cli.rendering.robot import show_robot_tasks
    from rlzoo.data.reading import read_observations
    from rlzoo.envs.rollout import suits
    from rlzoo.runtime.export.cortex_m.building import target_name
    from rlzoo.runtime.export.options import ExportOptions, new_names, output_names
    from rlzoo.runtime.export.table import check_destination, write
    from rlzoo.runtime.playing import played_rows
    from rlzoo.runtime.snapshot import dtype_name

    options = ExportOptions(
        dtype_name(dtype), mask, opset, output_names(outputs), new_names(rename), batch, allow_drift
    )
    options = replace(options, self_test=self_test, target=target_name(target))
    check_destination(output, options, force)
    environment = Environment(context, spaces)
    built = request.model(environment, seed=seed)
    warn_of_assumptions(context, built, samples=outputs is not None)
    env = environment.wrapped
    if data is not None:
        stream = read_observations(built, data, columns=chosen)
        options = replace(options, observed=stream.rows())
        for note in stream.notes:
            out.warn(note)
    elif env is not None and options.dtype != "float32" and built.acts:
        if suits(built, env):
            options = replace(options, observed=played_rows(built, env, seed))
        else:
            out.note(f"the spaces are not those of {spaces.env}, so the drift is on random input.")
    with working(f"writing and checking {output}"):
        written = write(built, output, options, force)
    for note in written.notes:
        out.note(f"{note}.")
    if not built.loaded:
        out.note(untrained_note(built))
    if written.unchecked:
        out.note(f"the file is unchecked: {written.unchecked}.")
    report, status = written.target, 0
    if report and not report.ran:
        out.warn(f"the file did not run on the {report.name}: {report.obstacle}.")
        status = FAILED
    if out.as_json:
        out.json(identity(built) | vars(written))
        return status
    facts = {"file": f"{written.path} ({size_text(written.bytes)}, {written.dtype})"}
    if written.opset:
        facts["opset"] = f"{written.opset}, IR version {written.ir_version}"
    if written.forward:
        facts["call"] = written.forward
    if written.header:
        facts["header"] = str(output.with_name(written.header))
    if written.header and not report:
        facts |= {
            "flash": f"{size_text(written.flash_bytes or 0)} of constants, and the code",
            "RAM": f"{size_text(written.ram_bytes or 0)} for each state, and the stack",
        }
    out.facts(identity(built) | facts)
    leading = [] if written.function else [written.batch or "batch"]
    rows = [
        [side, name, port["dtype"], shape_text([*leading, *port["shape"]] or [1])]
        for side, ports in (("input", written.inputs), ("output", written.outputs))
        for name, port in ports.items()
    ]
    if rows:
        out.line()
        out.table([Column(""), Column("name"), Column("dtype"), Column("shape")], rows)
        out.line()
    if written.function:
        for signature in filter(None, (written.function, written.self_test)):
            out.paragraph(f"{signature};")
        out.line()
    if written.unchecked:
        out.paragraph("Unchecked: it was not compiled, and so not compared with eager.")
    elif written.function:
        out.paragraph(
            "Compiled and checked against eager over several steps: the largest difference is "
            f"{written.max_error:.2g}."
        )
    elif rows:
        sizes = "" if batch else " and batch sizes"
        out.paragraph(
            f"Reloaded and checked against eager over several steps{sizes}: the largest "
            f"difference is {written.max_error:.2g}."
        )
    if written.drift:
        out.paragraph(f"Against float32, {written.drift}.")
    if report:
        _show_target(out, report)
    show_robot_tasks(out, written.robot)
    return status


def _show_target(out: Output, report: "TargetReport") -> None:
    facts = {
        "target": f"{report.name}, built at -std=c99 -O2",
        "flash": f"{report.flash_bytes:,} bytes, and {report.library_bytes:,} from C's libraries",
        "RAM": f"{report.ram_bytes:,} bytes",
    }
    if report.ran:
        facts["stack"] = f"{report.stack_bytes:,} bytes"
        facts["instructions"] = f"{report.instructions:,} for a step"
    out.line()
    out.facts(facts)
    out.line()
    if report.ran:
        out.paragraph(
            "The recorded steps gave the same results in QEMU. That is emulation, not a board, and "
            "instructions are not cycles."
        )
    else:
        out.paragraph("Not run: it is too large for the emulated board.")
