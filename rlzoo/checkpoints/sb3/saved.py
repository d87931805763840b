"""A policy as SB3 saved it, in an archive or alone."""

from dataclasses import dataclass, field
from typing import Any

from rlzoo.checkpoints.pickled_values import as_setting
from rlzoo.torch_tools.tensors import Tensors


@dataclass(frozen=True)
class SavedPolicy:
    #: A key of `FAMILIES`.
    family: str
    #: The arguments of its class, with what is no plain value as it was pickled.
    arguments: dict[Any, Any]
    #: Without those of target networks.
    tensors: Tensors
    #: SB3's major and minor version; (0, 0) from before it was recorded.
    version: tuple[int, ...]
    #: The algorithm's attributes, if there is an archive.
    algorithm: dict[str, Any] = field(default_factory=dict)

    def setting(self, key: str, default: Any) -> Any:
        return as_setting(self.arguments.get(key, default))
