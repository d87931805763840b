"""The values that each argument of a user's factory may be given, the likeliest first."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from rlzoo.catalog.arguments import harmless, meaning, outranked
from rlzoo.catalog.options.values import nest
from rlzoo.custom.constructing.from_spaces import View, implied, used_as
from rlzoo.custom.constructing.settings_object import Settings, Sources
from rlzoo.custom.constructing.typed_values import as_typed
from rlzoo.custom.constructing.usage import Usage, parameters_of, usage_of, usage_of_global
from rlzoo.custom.importing.reference import Imported
from rlzoo.errors import RlzooError, nearest, shorten

REQUIRED: Any = inspect.Parameter.empty
#: Among an argument's values: leave it to its default.
OMITTED: Any = object()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# With any other default, `output_dim` is the width of a value or of an encoder.
_ACTION_COUNTS = range(2, 21)
_ABOUT_AN_IMAGE = ("channels?", "height", "width")


@dataclasses.dataclass(frozen=True)
class Argument:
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


def arguments_of(imported: Imported) -> list[Argument]:
    factory, names = imported.factory, vars(imported.module)
    parameters = parameters_of(factory)
    found = [
        Argument(name, usage_of(factory, name), p.default, _resolved(p.annotation, names))
        for name, p in parameters.items()
        if p.kind not in _VARIADIC
    ]
    if takes_any_keyword(factory):
        keywords = list(parameters)[-1]
        usage = usage_of(factory, keywords)
        parts = {name: part for name, part in usage.parts.items() if "called" not in part.kinds}
        if (
            inspect.isclass(factory)
            and "whole" in (own := usage_of(factory, "self")).kinds | usage.kinds
        ):
            # As after `self.__dict__.update(kwargs)`: attributes that nothing else sets.
            parts |= {
                n: p for n, p in own.parts.items() if not p.assigned and not hasattr(factory, n)
            }
        found += [
            Argument(name, part, REQUIRED if part.required else OMITTED)
            for name, part in parts.items()
            if name not in parameters
        ]
    for name in sorted(imported.unbound - {argument.name for argument in found}):
        usage = usage_of_global(imported.definitions, name)
        if usage.required or meaning(name) in ("device", "settings"):
            found.append(Argument(name, usage, is_global=True))
    return found


def command_lines(
    imported: Imported, taken: list[str], options: Mapping[str, Any], view: View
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
        told = {key: view.values(key, parts[key]) for key in parts if key not in keys}
        if values := {key: each[0] for key, each in told.items() if each} | given:
            found[name] = values
    return found


def takes_any_keyword(factory: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters_of(factory).values())


def _resolved(annotation: Any, names: Mapping[str, Any]) -> Any:
    annotation = names.get(annotation) if isinstance(annotation, str) else annotation
    return annotation if issubclass(type(annotation), type) else None


def values_for(argument: Argument, others: list[Argument], sources: Sources) -> list[Any]:
    """Empty if only the user can say."""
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
        settings = Settings(name, usage, sources)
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
        # Beside a required `num_inputs`, `state_size=256` is the width of a memory.
        repeats = meaning(name) in ("obs size", "act size") and meaning(name) in map(
            meaning, required
        )
        is_other = repeats or outranked(name, [other.name for other in others], optional=True)
    told = [] if is_other else sources.view.values(name, usage)
    if meaning(name) == "device" and (argument.annotation is str or isinstance(default, str)):
        told = [str(device) for device in told]
    if default is REQUIRED:
        return told or sources.harmless(name, usage)
    if _overrides_default(argument):
        sources.own_defaults[name] = default
        return [*told[:2], OMITTED]
    return [OMITTED, *(told if meaning(name) in _ABOUT_AN_IMAGE else [])]


def _overrides_default(argument: Argument) -> bool:
    name, default = argument.name.lower(), argument.default
    if callable(default) or meaning(name) in _ABOUT_AN_IMAGE or name in ("act", "a", "low", "high"):
        return False
    if isinstance(default, bool):
        return meaning(name) in ("continuous", "discrete", "cuda")
    return not ("out" in name and isinstance(default, int) and default not in _ACTION_COUNTS)


def _dataclass(argument: Argument, sources: Sources) -> list[Any]:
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
