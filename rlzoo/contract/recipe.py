"""What a model was built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlzoo.catalog.references import is_reference


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build a model again, whatever the catalogue says by then."""

    factory: str
    options: Mapping[str, Any] = field(default_factory=dict)
    inference_only: bool = False
    #: The settings that decide what its weights compute, each in one spelling.
    behaviour: Mapping[str, Any] = field(default_factory=dict)
    #: Trained values of a user's plain attributes, such as `obs_mean`, which no state dict holds.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def runs_user_code(self) -> bool:
        return is_reference(self.factory) or is_reference(self.options.get("encoder.kind"))


@dataclass(frozen=True)
class BuiltFrom:
    """The call that built a user's own network."""

    #: The file of its class or function, and the name there.
    file: Path | None
    name: str
    #: The names of that one's parameters, in order.
    parameters: tuple[str, ...]
    #: The values that it got or left to their defaults, as --set would give them.
    arguments: Mapping[str, Any]
