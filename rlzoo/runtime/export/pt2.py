"""The policy as a .pt2 file, which holds a torch.export program."""

import io
import warnings
from pathlib import Path

import torch

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.runtime import tracing
from rlzoo.runtime.drift import model_drift
from rlzoo.runtime.export.format import Format, Written
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.policy import exported_step, verified


def _write(model: Model, path: Path, options: ExportOptions) -> Written:
    step = exported_step(model, options)
    feeds = step.outward(step.varied_example(options.batch or 3))
    # torch writes the names into source code, unescaped.
    if unfit := [name for name in feeds if set(name) & set("'\"\\\n")]:
        raise RlzooError(
            f"a .pt2 file cannot have an input named {unfit[0]!r}. Use --rename so that it has "
            "no quote, backslash or line break, or export to .onnx."
        )
    # Through memory, since torch's own writer reports a full disk by aborting the process.
    content = io.BytesIO()
    torch.export.save(tracing.to_program(step, feeds, not options.batch), content)
    path.write_bytes(content.getvalue())
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        module = torch.export.load(file).module()
    return verified(module, step, lambda: model_drift(model, step.model, options.observed))


PT2 = Format(("float32", "bfloat16", "float16"), _write, ("outputs", "rename", "batch"))
