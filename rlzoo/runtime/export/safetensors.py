"""The whole model as a .safetensors file, which `rlzoo.load` opens."""

from pathlib import Path

from rlzoo.checkpoints.saving import save
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.drift import model_drift
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, Written
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.policy import require_same_policy
from rlzoo.runtime.snapshot import DTYPES, require_finite_weights, snapshot


def _write(model: Model, path: Path, options: ExportOptions) -> Written:
    dtype = options.dtype
    if options.mask:
        raise RlzooError("--mask has no effect on .safetensors: a loaded model always takes masks.")
    require_model(model)
    require_finite_weights(model, model, NOTHING_WRITTEN)
    try:
        save(model, path, dtype=dtype)
    except RlzooError as error:
        # Its message would name the scratch path, and the caller's names the real one.
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise
    if dtype == "float32" or not model.acts:
        return Written()
    # A loaded model computes in float32, on the rounded parameters.
    rounded = snapshot(model, CPU, "float32")
    for parameter in rounded.parameters():
        parameter.copy_(parameter.to(DTYPES[dtype]))
    drift = model_drift(model, rounded, options.observed)
    require_same_policy(model, drift, options)
    return Written(drift=drift)


SAFETENSORS = Format(("float32", "bfloat16", "float16"), _write)
