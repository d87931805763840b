"""One call of a user's factory, and how a note shows it."""

import inspect
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from gymnasium import Space

from rlzoo.custom.constructing.settings_object import Settings, Sources
from rlzoo.custom.importing.stand_ins import Absent
from rlzoo.errors import shorten
from rlzoo.spaces.describe import describe


@dataclass(frozen=True)
class FactoryCall:
    keywords: dict[str, Any]
    #: The two spaces, if they are passed by position.
    spaces: tuple[Space[Any], ...] = ()
    #: Variables to set in the script first.
    globals: dict[str, Any] = field(default_factory=dict)
    sources: Sources | None = None

    def shown(self, name: str) -> str:
        given = [*map(_text, self.spaces), *(f"{k}={_text(v)}" for k, v in self.keywords.items())]
        read = self.sources.read if self.sources else {}
        beside = {k: v for k, v in read.items() if not self.passes_dict(k.partition(".")[0])}
        beside |= {k: v for k, v in self.globals.items() if not isinstance(v, Absent | Settings)}
        rest = ", ".join(f"{key}={_text(value)}" for key, value in beside.items())
        return f"{name}({', '.join(given)})" + (f" with {rest}" if rest else "")

    def values(self) -> dict[str, Any]:
        """What it passes, by the key that --set would have."""
        return (self.sources.read if self.sources else {}) | self.globals | self.keywords

    def passes_dict(self, name: str) -> bool:
        return type(self.keywords.get(name)) is dict


def _text(value: Any) -> str:
    if isinstance(value, Space):
        return shorten(describe(value))
    if isinstance(value, torch.device):
        return repr(str(value))
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__name__)
    return f"<{type(value).__name__}>" if is_dataclass(value) else shorten(repr(value))
