"""The `args` or `config` that a constructor reads, and what a value after --set stands for."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import nn

from rlzoo.catalog.arguments import harmless, meaning, outranked
from rlzoo.custom.constructing.from_spaces import BOUNDS, SpaceView
from rlzoo.custom.constructing.usage import Usage, parameters_of
from rlzoo.custom.importing.skipped_changes import INITIAL
from rlzoo.custom.libraries.sb3 import lr_schedule
from rlzoo.errors import MissingError

_LEARNING_RATE = re.compile(r"(^|_)(lr|learning_rate)(_|$)")
_ACTIVATION = re.compile(r".*(activ|nonlin|act_f).*")


class UnsetError(MissingError, AttributeError):
    """Values are missing. It is an AttributeError so that `getattr` with a default works."""


def unset_error(owner: str, keys: list[str]) -> UnsetError:
    flags = " ".join(f"--set {key}=VALUE" for key in dict.fromkeys(keys))
    return UnsetError(f"{owner} needs values that the spaces do not tell. Add: {flags}")


@dataclass
class SettingSources:
    """Where the settings of one call come from, in this order, and which of them were used."""

    owner: str
    given: Mapping[str, Any]
    view: SpaceView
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
        if not outranked(name, others) and (from_spaces := self.view.values(name, usage)):
            self.own_defaults[key] = self.defaults.get(name)
            return from_spaces
        if name in self.defaults:
            self.from_script.append(key)
            return [self.defaults[name]]
        return self.harmless(key, usage) if usage.required else []

    def harmless(self, key: str, usage: Usage) -> list[Any]:
        """A value that changes nothing. `forward` may read a temperature that is called tau."""
        name = key.rpartition(".")[2]
        if meaning(name) == "high" and not isinstance(self.view.act_space, Box):
            return [1.0]
        if "called" in usage.kinds and _LEARNING_RATE.search(name):
            return [lr_schedule]
        self.made_up[key] = usage.readers
        return [] if "acting" in usage.kinds else harmless(name)


class SettingsObject:
    """Read by attribute or by key. What the source shows to be read is filled in at once."""

    __slots__ = ("__dict__", "_key", "_sources")

    def __init__(self, key: str, usage: Usage, sources: SettingSources) -> None:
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
            vars(self)[name] = SettingsObject(key, usage, sources)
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


def as_option(value: Any) -> Any:
    """A plain value as --set gives it. For any other, the word that keeps it as it is."""
    items = list(value) if type(value) in (list, tuple) else [value]
    if not all(item is None or type(item) in (bool, int, float, str) for item in items):
        return INITIAL
    return items if type(value) is tuple else value


def as_typed(
    value: Any, name: str, usage: Usage, default: Any, names: Mapping[str, Any]
) -> list[Any]:
    """What was typed, and what it stands for where the factory takes a class or a tuple."""
    if isinstance(value, list):
        forms = [tuple(value), value] if isinstance(default, tuple) else [value, tuple(value)]
        # A bound for each entry of the action, as the spaces would tell it.
        if meaning(name) in BOUNDS and all(isinstance(x, int | float) for x in value):
            return [*forms, torch.tensor(value, dtype=torch.float32)]
        return forms
    if type(value) is int and (isinstance(default, tuple | list) or "sequence" in usage.kinds):
        return [[value] if isinstance(default, list) else (value,), value]
    if not isinstance(value, str) or isinstance(default, str):
        return [value]
    found = _callables(value, names)
    if (
        callable(default)
        and default is not inspect.Parameter.empty
        and not isinstance(default, type)
    ):
        found.sort(key=lambda each: isinstance(each, type))
    wanted = (
        "called" in usage.kinds
        or "." in value
        or (callable(default) and default is not inspect.Parameter.empty)
    )
    if wanted or _ACTIVATION.fullmatch(name):
        return [*found, value] if wanted else [value, *found]
    return [value, *found[:1]]


def _callables(text: str, names: Mapping[str, Any]) -> list[Any]:
    """What `Tanh`, `nn.Tanh`, `F.relu` or the name of a class in the script may stand for."""
    *path, name = text.split(".")
    if not path and inspect.isclass(own := names.get(name)):
        return [own]
    if ".".join(path) not in (
        "",
        "nn",
        "torch.nn",
        "F",
        "nn.functional",
        "torch.nn.functional",
        "torch",
    ):
        return []
    layers = [getattr(nn, each) for each in nn.modules.__all__ if each.lower() == name.lower()]
    function = getattr(torch if path == ["torch"] else nn.functional, name.lower(), None)
    functions = [function] if inspect.isroutine(function) else []
    if path[-1:] not in ([], ["nn"]):
        return functions
    instances = [
        layer()
        for layer in layers
        if layer.__name__ in nn.modules.activation.__all__ and not _needs_arguments(layer)
    ]
    return [*layers, *instances, *functions]


def _needs_arguments(layer: type) -> bool:
    return any(
        p.default is inspect.Parameter.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        for p in parameters_of(layer).values()
    )
