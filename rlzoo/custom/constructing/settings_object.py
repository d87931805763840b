"""The `args` or `config` that a constructor reads its settings from."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Box

from rlzoo.catalog.arguments import harmless, meaning, outranked
from rlzoo.custom.constructing.from_spaces import View
from rlzoo.custom.constructing.typed_values import as_typed
from rlzoo.custom.constructing.usage import Usage
from rlzoo.errors import MissingError


class UnsetError(MissingError, AttributeError):
    """Values are missing. It is an AttributeError so that `getattr` with a default works."""


def unset_error(owner: str, keys: list[str]) -> UnsetError:
    flags = " ".join(f"--set {key}=VALUE" for key in dict.fromkeys(keys))
    return UnsetError(f"{owner} needs values that the spaces do not tell. Add: {flags}")


@dataclass
class Sources:
    """Where the settings of one call come from, in this order, and which of them were used."""

    owner: str
    given: Mapping[str, Any]
    view: View
    defaults: Mapping[str, Any]
    #: The script's classes, which a given text may name.
    names: Mapping[str, type]
    read: dict[str, Any] = field(default_factory=dict)
    from_script: list[str] = field(default_factory=list)
    #: Keys that the code reads and that have no value. Some may be in a branch that is not taken.
    unset: list[str] = field(default_factory=list)
    #: Whether `forward` reads one of those, so that constructing without it is of no use.
    blocked: bool = False
    #: The code's own default for each key that the spaces seem to tell.
    own_defaults: dict[str, Any] = field(default_factory=dict)
    #: Keys that seem to matter only in training, each with the functions that read it.
    made_up: dict[str, set[str]] = field(default_factory=dict)

    def values(self, key: str, usage: Usage, others: Collection[str]) -> list[Any]:
        name = key.rpartition(".")[2]
        if key in self.given:
            value = self.given[key]
            return (
                as_typed(value, name, usage, None, self.names)
                if "called" in usage.kinds
                else [value]
            )
        if not outranked(name, others) and (told := self.view.values(name, usage)):
            self.own_defaults[key] = self.defaults.get(name)
            return told
        if name in self.defaults:
            self.from_script.append(key)
            return [self.defaults[name]]
        return self.harmless(key, usage) if usage.required else []

    def harmless(self, key: str, usage: Usage) -> list[Any]:
        """A value that changes nothing. `forward` may read a temperature that is called tau."""
        name = key.rpartition(".")[2]
        if meaning(name) == "high" and not isinstance(self.view.act_space, Box):
            return [1.0]
        self.made_up[key] = usage.readers
        return [] if "acting" in usage.kinds else harmless(name)


class Settings:
    """Read by attribute or by key. What the source shows to be read is filled in at once."""

    __slots__ = ("__dict__", "_key", "_sources")

    def __init__(self, key: str, usage: Usage, sources: Sources) -> None:
        self._key, self._sources = key, sources
        whole = self._given_names() if "whole" in usage.kinds else []
        for name in [*usage.parts, *whole]:
            part = usage.parts.get(name, Usage())
            if not self._fill(name, part, usage.parts) and part.required and not part.assigned:
                sources.unset.append(f"{key}.{name}")
                sources.blocked |= "acting" in part.kinds

    def _given_names(self) -> list[str]:
        inside = (key for key in self._sources.given if key.startswith(f"{self._key}."))
        return [key.removeprefix(f"{self._key}.").partition(".")[0] for key in inside]

    def _fill(self, name: str, usage: Usage, others: Collection[str] = ()) -> bool:
        key, sources = f"{self._key}.{name}", self._sources
        # In `args.name.lower()`, `lower` is no setting.
        is_group = any("called" not in part.kinds for part in usage.parts.values())
        given_inside = key not in sources.given and name in self._given_names()
        if not given_inside and (found := sources.values(key, usage, others)):
            vars(self)[name] = sources.read[key] = found[0]
        elif given_inside or is_group:
            vars(self)[name] = Settings(key, usage, sources)
        return name in vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not self._fill(name, Usage()):
            raise unset_error(self._sources.owner, [*self._sources.unset, f"{self._key}.{name}"])
        return vars(self)[name]

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def keys(self) -> list[str]:
        return [name for name in dict.fromkeys([*vars(self), *self._given_names()]) if name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def __repr__(self) -> str:
        return f"<{self._key}>"
