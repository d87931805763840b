"""The values that each argument of a user's factory may be given, the likeliest first."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from rlzoo.catalog.arguments import harmless, meaning, outranked
from rlzoo.catalog.options.values import flatten, nest
from rlzoo.custom.constructing.from_spaces import SpaceView, implied, used_as
from rlzoo.custom.constructing.settings_object import SettingsObject, SettingSources, as_typed
from rlzoo.custom.constructing.usage import Usage, parameters_of, usage_of, usage_of_global
from rlzoo.custom.importing.reference import Imported
from rlzoo.custom.importing.stand_ins import Absent
from rlzoo.custom.libraries.table import convention_of
from rlzoo.errors import RlzooError, nearest, shorten
from rlzoo.spaces.describe import describe

REQUIRED: Any = inspect.Parameter.empty
#: Among an argument's values: leave it to its default.
OMITTED: Any = object()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# With any other default, `output_dim` is the width of a value or of an encoder.
_ACTION_COUNTS = range(2, 21)
_ABOUT_AN_IMAGE = ("channels?", "height", "width")


@dataclasses.dataclass(frozen=True)
class FactoryArgument:
    name: str
    usage: Usage
    default: Any = REQUIRED
    annotation: Any = None
    #: Whether it is a variable of the script, which a main guard or a command line would have set.
    is_global: bool = False

    @property
    def is_settings(self) -> bool:
        if isinstance(self.annotation, type) and dataclasses.is_dataclass(self.annotation):
            return True
        meant = implied(self.name, self.usage)
        if meant == "settings":
            return bool(self.usage.parts) or not self.usage.kinds & {"sequence", "number", "linear"}
        if any(hasattr(nn.Module, name) for name in self.usage.parts):
            return False
        read = [part for part in self.usage.parts.values() if "called" not in part.kinds]
        return (
            not meant and bool(read) and used_as(self.usage) != "space" and not harmless(self.name)
        )


@dataclass(frozen=True)
class Instance:
    """Among an argument's values: an object of the script's class `kind`, built for the spaces."""

    kind: str
    options: Mapping[str, Any]
    #: Whether `forward` reads the argument, so that nothing runs without it.
    is_needed: bool


def arguments_of(imported: Imported) -> list[FactoryArgument]:
    factory, names = imported.factory, vars(imported.module)
    parameters = parameters_of(factory)
    found = [
        FactoryArgument(name, usage_of(factory, name), p.default, _resolved(p.annotation, names))
        for name, p in parameters.items()
        if p.kind not in _VARIADIC
    ]
    if takes_any_keyword(factory):
        keywords = list(parameters)[-1]
        usage = usage_of(factory, keywords)
        parts = {name: part for name, part in usage.parts.items() if "called" not in part.kinds}
        if (
            inspect.isclass(factory)
            and convention_of(factory) is None
            and "whole" in (own := usage_of(factory, "self")).kinds | usage.kinds
        ):
            # As after `self.__dict__.update(kwargs)`: attributes that nothing else sets.
            parts |= {
                n: p for n, p in own.parts.items() if not p.assigned and not hasattr(factory, n)
            }
        found += [
            FactoryArgument(name, part, REQUIRED if part.required else OMITTED)
            for name, part in parts.items()
            if name not in parameters
        ]
    for name in sorted(imported.unbound - {argument.name for argument in found}):
        usage = usage_of_global(imported.definitions, name)
        if usage.required or meaning(name) in ("device", "settings"):
            found.append(FactoryArgument(name, usage, is_global=True))
    return found


def command_lines(
    imported: Imported, taken: list[str], options: Mapping[str, Any], view: SpaceView
) -> dict[str, dict[str, Any]]:
    """What to set on each command line that the script parses and that its class reads."""
    found = {}
    for name, keys in imported.parsed.items():
        given = nest(options).get(name, {})
        if name in taken or not isinstance(given, dict):
            continue
        parts = usage_of_global(imported.definitions, name).parts
        known = [*keys, *parts]
        for key in given.keys() - known:
            raise RlzooError(f"nothing reads {name}.{shorten(key)}.{nearest(key, known)}")
        # Scripts add the sizes of their environment later, in `main`.
        from_spaces = {key: view.values(key, parts[key]) for key in parts if key not in keys}
        if values := {key: each[0] for key, each in from_spaces.items() if each} | given:
            found[name] = values
    return found


def takes_any_keyword(factory: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters_of(factory).values())


def _resolved(annotation: Any, names: Mapping[str, Any]) -> Any:
    annotation = names.get(annotation) if isinstance(annotation, str) else annotation
    return annotation if issubclass(type(annotation), type) else None


def values_for(
    argument: FactoryArgument, others: list[FactoryArgument], sources: SettingSources
) -> list[Any]:
    """The values to try for an argument. The list is empty if only the user can say."""
    values, given = _plain_values(argument, others, sources), nest(sources.given).get(argument.name)
    options = dict(given) if isinstance(given, dict) else {"kind": given}
    kind = options.pop("kind", None)
    if isinstance(kind, str) and kind in sources.names and not isinstance(argument.default, str):
        return [*values, Instance(kind, flatten(options), "forward" in argument.usage.readers)]
    return values


def _plain_values(
    argument: FactoryArgument, others: list[FactoryArgument], sources: SettingSources
) -> list[Any]:
    name, usage, default = argument.name, argument.usage, argument.default
    if name in sources.given:
        return as_typed(sources.given[name], name, usage, default, sources.names)
    group = nest({k: v for k, v in sources.given.items() if k.startswith(f"{name}.")}).get(name)
    if argument.is_settings:
        if group is None and default is not REQUIRED and default is not None:
            return [OMITTED]
        if dataclasses.is_dataclass(argument.annotation):
            return _dataclass(argument, sources)
        if group is None and default is None:
            return [OMITTED]
        settings = SettingsObject(name, usage, sources)
        if group and "keyed" in usage.kinds and usage.parts.keys() == group.keys():
            return [group, settings]
        return [settings, *([group] if group else [])]
    if group:
        sources.read.update({k: v for k, v in sources.given.items() if k.startswith(f"{name}.")})
        return [group]
    required = [other.name for other in others if other.default is REQUIRED]
    if default is REQUIRED:
        is_other = outranked(name, required)
    else:
        # Beside a required `num_inputs`, `state_size=256` is the width of a hidden state.
        repeats = meaning(name) in ("obs size", "act size") and meaning(name) in map(
            meaning, required
        )
        is_other = repeats or outranked(name, [other.name for other in others], optional=True)
    from_spaces = [] if is_other else sources.view.values(name, usage)
    if meaning(name) == "device" and (argument.annotation is str or isinstance(default, str)):
        from_spaces = [str(device) for device in from_spaces]
    if default is REQUIRED:
        return from_spaces or sources.harmless(name, usage)
    if _overrides_default(argument):
        sources.own_defaults[name] = default
        return [*from_spaces[:2], OMITTED]
    return [OMITTED, *(from_spaces if meaning(name) in _ABOUT_AN_IMAGE else [])]


def _overrides_default(argument: FactoryArgument) -> bool:
    name, default = argument.name.lower(), argument.default
    if callable(default) or meaning(name) in _ABOUT_AN_IMAGE or name in ("act", "a", "low", "high"):
        return False
    if isinstance(default, bool):
        return meaning(name) in ("continuous", "discrete", "cuda")
    return not ("out" in name and isinstance(default, int) and default not in _ACTION_COUNTS)


def _dataclass(argument: FactoryArgument, sources: SettingSources) -> list[Any]:
    """The script's own class of settings, whose methods and defaults then apply."""
    kind, usage = argument.annotation, argument.usage
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    extra = [
        n for n, p in usage.parts.items() if p.required and not p.assigned and not hasattr(kind, n)
    ]
    values, unset = {}, []
    for name in dict.fromkeys([*fields, *extra]):
        key, part, field = (
            f"{argument.name}.{name}",
            usage.parts.get(name, Usage()),
            fields.get(name),
        )
        found = [sources.given[key]] if key in sources.given else sources.view.values(name, part)
        if field is not None:
            sources.own_defaults[key] = field.default
        needed = field is not None and field.default is field.default_factory is dataclasses.MISSING
        if found := found or (harmless(name) if needed else []):
            values[name] = sources.read[key] = found[0]
        elif needed:
            unset.append(key)
    sources.unset += unset
    if unset:
        return []
    made = kind(**{name: value for name, value in values.items() if name in fields})
    for name in values.keys() - fields.keys():
        object.__setattr__(made, name, values[name])
    for name in fields.keys() & usage.parts.keys() - values.keys():
        sources.read[f"{argument.name}.{name}"] = getattr(made, name)
        sources.from_script.append(f"{argument.name}.{name}")
    return [made]


@dataclass(frozen=True)
class FactoryCall:
    keywords: dict[str, Any]
    #: What is passed by position: the two spaces, or all that a library passes so.
    spaces: tuple[Any, ...] = ()
    #: Variables to set in the script first.
    globals: dict[str, Any] = field(default_factory=dict)
    sources: SettingSources | None = None
    #: A library's function that takes the class and these arguments.
    build: Callable[..., Any] | None = None
    #: For a library's class, all the arguments of it and of its bases.
    takes: tuple[str, ...] = ()

    def shown(self, name: str) -> str:
        given = [*map(_text, self.spaces), *(f"{k}={_text(v)}" for k, v in self.keywords.items())]
        read = self.sources.read if self.sources else {}
        beside = {k: v for k, v in read.items() if not self.passes_dict(k.partition(".")[0])}
        beside |= {
            k: v for k, v in self.globals.items() if not isinstance(v, Absent | SettingsObject)
        }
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
    if isinstance(value, Instance):
        return f"{value.kind}(...)"
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(value.__name__)
    is_long = is_dataclass(value) or "\n" in repr(value)
    return f"<{type(value).__name__}>" if is_long else shorten(repr(value))
