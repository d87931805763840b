"""Calling the constructor of a library's module, or of a subclass, as that library calls it."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from rlzoo.catalog.notebooks import code_in
from rlzoo.catalog.options.values import nest
from rlzoo.custom.constructing.arguments import OMITTED, REQUIRED, FactoryArgument, FactoryCall
from rlzoo.custom.constructing.from_spaces import SpaceView, used_as
from rlzoo.custom.constructing.settings_object import UnsetError, as_typed
from rlzoo.custom.constructing.usage import Usage
from rlzoo.custom.libraries.convention import Constructor
from rlzoo.custom.libraries.table import convention_of

Parameter = inspect.Parameter


class UnreadSettingsError(UnsetError):
    """Nothing reads these keys of a library's dict of settings."""

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = keys


@dataclass(frozen=True)
class LibraryCall:
    """A Constructor that fits a class, with the user's options applied."""

    constructor: Constructor
    #: By argument. Those that are missing here are filled as any class's are.
    values: dict[str, Any]
    #: The arguments that go by position.
    positional: tuple[str, ...]
    #: The names of all that the class and its bases take.
    known: tuple[str, ...]

    @property
    def keys(self) -> list[str]:
        """What --set may give."""
        settings = self.constructor.settings.items()
        return [*self.known, *(f"{name}.{key}" for name, keys in settings for key in keys)]

    def completed(self, call: FactoryCall) -> FactoryCall:
        keywords = dict(call.keywords)
        first = tuple(keywords.pop(name) for name in self.positional)
        return replace(
            call, keywords=keywords, spaces=first, build=self.constructor.build, takes=self.known
        )

    def unread(self, options: Mapping[str, Any], network: object, script: object) -> list[str]:
        """The settings that the library does not know, and that no part's source mentions."""
        keys = [
            key
            for name, known in self.constructor.settings.items()
            for key in options
            if key.startswith(f"{name}.") and key.split(".")[1] not in known
        ]
        if not keys:
            return []
        parts = network.modules() if isinstance(network, nn.Module) else [network]
        owners = {base for part in parts for base in type(part).__mro__}
        members = [x for owner in owners if not _is_torch(owner) for x in vars(owner).values()]
        functions = filter(inspect.isfunction, [*members, *vars(script).values()])
        files = {Path(inspect.unwrap(x).__code__.co_filename) for x in functions}
        source = b"".join(code_in(file) for file in files if file.is_file())
        return [key for key in keys if not _is_mentioned(key, source)]


def library_calls(
    kind: Any,
    arguments: list[FactoryArgument],
    options: Mapping[str, Any],
    view: SpaceView,
    names: Mapping[str, Any],
) -> list[LibraryCall]:
    """Empty if the class is no library's, or has a constructor of its own kind."""
    if (convention := convention_of(kind)) is None:
        return []
    given, usages = nest(options), {argument.name: argument.usage for argument in arguments}
    parameters, slots, takes_more = _signature(kind)
    for base in kind.__mro__:
        names = getattr(vars(base).get("__init__"), "__globals__", {}) | dict(names)
    found = []
    for constructor in convention.constructors(kind, view.obs_space, view.act_space, given):
        positional = _positional(constructor, slots, takes_more, usages)
        if positional is None or not parameters.keys() >= constructor.keywords.keys():
            continue
        values = {name: OMITTED for name, p in parameters.items() if p.default is not REQUIRED}
        # What only a base names, a subclass may pass on by itself.
        takes = usages.keys() or parameters.keys()
        values |= {name: x for name, x in constructor.offered.items() if name in takes}
        values |= dict(zip(positional, constructor.positional.values(), strict=True))
        values |= constructor.keywords
        for name, value in given.items():
            if name in constructor.applied:
                continue
            if isinstance(value, dict) or name not in usages or name in values:
                default = parameters[name].default if name in parameters else None
                values[name] = as_typed(value, name, usages.get(name, Usage()), default, names)[0]
        known = dict.fromkeys([*positional, *parameters, *usages, *constructor.applied])
        found.append(LibraryCall(constructor, values, positional, tuple(known)))
    return found


def _signature(kind: type) -> tuple[dict[str, Parameter], list[Parameter], bool]:
    """What a class takes by name and by position, through its `*args` and `**kwargs`.

    The last result says whether it takes more by position than it names.
    """
    named: dict[str, Parameter] = {}
    slots: list[Parameter] = []
    takes_keywords = takes_more = True
    for constructor in _constructors(kind):
        own = list(inspect.signature(constructor).parameters.values())[1:]
        kinds = {parameter.kind for parameter in own}
        plain = [p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if takes_more:
            slots += [p for p in plain if p.kind is not p.KEYWORD_ONLY][len(slots) :]
        if takes_keywords:
            # A subclass may supply what its base requires.
            optional = [p.replace(default=None) if p.default is REQUIRED else p for p in plain]
            named = {p.name: p for p in (optional if named else plain)} | named
        takes_more &= Parameter.VAR_POSITIONAL in kinds
        takes_keywords &= Parameter.VAR_KEYWORD in kinds
    return named, slots, takes_more


def _constructors(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if inspect.isfunction(own := vars(base).get("__init__")) and not _is_torch(base):
            yield own


def _positional(
    constructor: Constructor, slots: list[Parameter], takes_more: bool, usages: Mapping[str, Usage]
) -> tuple[str, ...] | None:
    """The class's own names for the library's positional arguments. None if it takes others."""
    names = list(constructor.positional)
    if len(slots) < len(names) and not takes_more:
        return None
    for number, (name, slot) in enumerate(zip(constructor.positional, slots, strict=False)):
        wants_number = used_as(usages.get(slot.name, Usage())) == "size"
        is_number = isinstance(constructor.positional[name], int)
        if slot.name != name and (slot.default is not REQUIRED or (wants_number and not is_number)):
            return None
        names[number] = slot.name
    return tuple(names)


def _is_torch(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"


def _is_mentioned(key: str, source: bytes) -> bool:
    """Whether code looks up this setting in quotes, or names it as a parameter."""
    name = re.escape(key.split(".")[1])
    patterns = [rf"[\"']{name}[\"']", rf"def \w+\([^()]*\b{name}\b"]
    return any(re.search(pattern.encode(), source) for pattern in patterns)
