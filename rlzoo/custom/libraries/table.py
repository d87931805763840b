"""The libraries whose modules are known, by their base classes."""

from rlzoo.custom.importing.reference import IS_FLAX
from rlzoo.custom.libraries.convention import Convention, derives_from
from rlzoo.custom.libraries.rllib import RlModule
from rlzoo.custom.libraries.rllib_model_v2 import ModelV2
from rlzoo.custom.libraries.rsl_rl import RslRlModule
from rlzoo.custom.libraries.sb3 import Sb3Policy
from rlzoo.custom.libraries.skrl import SkrlModel
from rlzoo.custom.libraries.torchrl import TensorDictModule
from rlzoo.errors import RlzooError

CONVENTIONS = (RlModule, ModelV2, Sb3Policy, TensorDictModule, SkrlModel, RslRlModule)
_REFUSED = {
    ("ray", "MultiRLModule"): "holds a module for each policy. Name one of those modules.",
    ("ray", "TFModelV2"): "is a TensorFlow model, and rlzoo runs only torch's.",
    ("flax", "Module"): IS_FLAX,
}


def convention_of(kind: object) -> type[Convention] | None:
    if not isinstance(kind, type):
        return None
    return next((each for each in CONVENTIONS if each.recognises(kind)), None)


def require_runnable(kind: object, name: str) -> None:
    """Refuse a class of a known library that rlzoo does not run."""
    for (package, base), reason in _REFUSED.items():
        if isinstance(kind, type) and derives_from(kind, package, base):
            raise RlzooError(f"{name} {reason}")
