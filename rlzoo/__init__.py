"""A model zoo and inspection tool for reinforcement-learning networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlzoo.version import __version__ as __version__

# Names load on first use, so that `rlzoo list` never pays for torch.
_HOMES = {
    "Actor": "rlzoo.runtime.actor",
    "Model": "rlzoo.nn.model",
    "RlzooError": "rlzoo.errors",
    "check_model": "rlzoo.analysis.checks",
    "create_model": "rlzoo.build",
    "export": "rlzoo.runtime.export",
    "list_models": "rlzoo.catalog.registry",
    "load": "rlzoo.interop.checkpoints",
    "save": "rlzoo.interop.native",
    "summarize": "rlzoo.analysis.summary",
}

__all__ = [
    "Actor",
    "Model",
    "RlzooError",
    "check_model",
    "create_model",
    "export",
    "list_models",
    "load",
    "save",
    "summarize",
]

if TYPE_CHECKING:
    from rlzoo.analysis.checks import check_model
    from rlzoo.analysis.summary import summarize
    from rlzoo.build import create_model
    from rlzoo.catalog.registry import list_models
    from rlzoo.errors import RlzooError
    from rlzoo.interop.checkpoints import load
    from rlzoo.interop.native import save
    from rlzoo.nn.model import Model
    from rlzoo.runtime.actor import Actor
    from rlzoo.runtime.export import export
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rlzoo' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
