"""A model zoo and inspection tool for reinforcement-learning networks."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlzoo.version import __version__ as __version__

# ONNX Runtime would otherwise store an id for this machine, and report its use. It reads this once,
# and other libraries may import it before rlzoo does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that `rlzoo list` never pays for torch.
_HOMES = {
    "Actor": "rlzoo.runtime.actor",
    "Bins": "rlzoo.contract.returns",
    "Model": "rlzoo.contract.model",
    "Quantiles": "rlzoo.contract.returns",
    "RlzooError": "rlzoo.errors",
    "TeamEnv": "rlzoo.envs.teams",
    "check_model": "rlzoo.analysis.checks.table",
    "create_model": "rlzoo.build",
    "diagnose": "rlzoo.analysis.health.diagnosis",
    "diff": "rlzoo.analysis.diff.record",
    "evaluate": "rlzoo.evaluation.evaluate",
    "export": "rlzoo.runtime.export.table",
    "fit": "rlzoo.analysis.fit.largest",
    "input_arrays": "rlzoo.contract.observations",
    "list_models": "rlzoo.catalog.registry",
    "load": "rlzoo.checkpoints.load",
    "save": "rlzoo.checkpoints.saving",
    "shrink": "rlzoo.compression.shrink",
    "summarize": "rlzoo.analysis.summary",
    "transfer": "rlzoo.checkpoints.weights.loading",
    "wrap": "rlzoo.checkpoints.weights.training_record",
}

__all__ = [
    "Actor",
    "Bins",
    "Model",
    "Quantiles",
    "RlzooError",
    "TeamEnv",
    "check_model",
    "create_model",
    "diagnose",
    "diff",
    "evaluate",
    "export",
    "fit",
    "input_arrays",
    "list_models",
    "load",
    "save",
    "shrink",
    "summarize",
    "transfer",
    "wrap",
]

if TYPE_CHECKING:
    from rlzoo.analysis.checks.table import check_model
    from rlzoo.analysis.diff.record import diff
    from rlzoo.analysis.fit.largest import fit
    from rlzoo.analysis.health.diagnosis import diagnose
    from rlzoo.analysis.summary import summarize
    from rlzoo.build import create_model
    from rlzoo.catalog.registry import list_models
    from rlzoo.checkpoints.load import load
    from rlzoo.checkpoints.saving import save
    from rlzoo.checkpoints.weights.loading import transfer
    from rlzoo.checkpoints.weights.training_record import wrap
    from rlzoo.compression.shrink import shrink
    from rlzoo.contract.model import Model
    from rlzoo.contract.observations import input_arrays
    from rlzoo.contract.returns import Bins, Quantiles
    from rlzoo.envs.teams import TeamEnv
    from rlzoo.errors import RlzooError
    from rlzoo.evaluation.evaluate import evaluate
    from rlzoo.runtime.actor import Actor
    from rlzoo.runtime.export.table import export
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rlzoo' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
