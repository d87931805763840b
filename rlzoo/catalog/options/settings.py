"""Merging layers of options (an entry's ancestors, the entry, the user) into validated groups."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from rlzoo.catalog.options.declaration import Effect, Options, Scope, Widens
from rlzoo.catalog.options.factories import Factory, Part
from rlzoo.catalog.options.values import plain
from rlzoo.catalog.references import is_reference
from rlzoo.errors import RlzooError, choose, nearest, shorten

O = TypeVar("O", bound=Options)  # noqa: E741
OptionLayer = Mapping[str, Any]


class OptionError(RlzooError):
    """An option is unknown, out of range or without effect."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Settings:
    """Every option of one model, validated."""

    factory: Factory
    kinds: Mapping[str, str]
    groups: Mapping[str, Options]

    def group(self, name: str, expected: type[O]) -> O:
        group = self.groups[name]
        assert isinstance(group, expected)
        return group

    def values(self) -> dict[str, Any]:
        """Every option by its dotted key."""
        return {key: value for key, value, _, _ in self._declared()}

    def in_effect(self, scope: Scope) -> dict[str, Any]:
        """The options whose needs are met."""
        return {k: v for k, v, group, effect in self._declared() if effect.needs.met(group, scope)}

    def changing_outputs(self, keys: Collection[str]) -> dict[str, Any]:
        """Those of `keys` in which two models must agree to act alike on the same weights."""
        return {
            k: v
            for k, v, _, effect in self._declared()
            if k in keys and effect.changes == "outputs"
        }

    def widths(self) -> dict[str, Widens]:
        """The options that are declared as widths."""
        marks = {key: group.widens(_split(key)[1]) for key, _, group, _ in self._declared()}
        return {key: mark for key, mark in marks.items() if mark}

    def require_effect(self, keys: Collection[str], in_effect: Collection[str]) -> None:
        for key in keys:
            if key not in in_effect:
                name, field = _split(key)
                needs = self.groups[name].effect(field).needs.text
                others = [other for other in in_effect if _split(other)[1] == field]
                hint = f"Did you mean {' or '.join(others)}?" if others else "Leave it out."
                raise OptionError(
                    f"{key} has no effect on this model: it needs {needs}. {hint}", key
                )

    def _declared(self) -> Iterator[tuple[str, Any, Options, Effect]]:
        for name, group in self.groups.items():
            if isinstance(part := self.factory.groups[name], Part):
                yield f"{name}.kind", self.kinds[name], group, Effect(changes=part.changes)
            for field, value in group:
                if field != "kind":
                    yield dotted(name, field), value, group, group.effect(field)


def dotted(group: str, field: str) -> str:
    return f"{group}.{field}" if group else field


def canonical(layer: OptionLayer) -> dict[str, Any]:
    """Keys in lower case and with `_` for `-`; a custom encoder's own keys stay as typed."""
    folded = {key: key.lower().replace("-", "_") for key in layer}
    custom = any(folded[k] == "encoder.kind" and is_reference(v) for k, v in layer.items())
    for key, name in folded.items():
        if custom and key.startswith("encoder.") and name != "encoder.kind":
            folded[key] = key
    return {folded[key]: value for key, value in layer.items()}


def resolve(factory: Factory, inherited: Sequence[OptionLayer], own: OptionLayer) -> Settings:
    """Validate `own` on top of `inherited`.

    Inherited options that the final kind of a part does not take are dropped; `own` may hold none.
    """
    layers = [*inherited, own]
    history = _kinds_after_each(factory, layers)
    kinds = history[-1]
    classes = {name: _class(group, kinds.get(name)) for name, group in factory.groups.items()}
    given: dict[str, dict[str, Any]] = {name: {} for name in classes}
    for layer, kinds_then in zip(layers, history, strict=True):
        for key, value in layer.items():
            name, field = _split(key)
            if field == "kind" and name in kinds:
                continue
            if name in classes and _takes(classes[name], field) and key == dotted(name, field):
                if kinds_then.get(name) == kinds.get(name) or classes[name].inherits(field):
                    given[name][field] = value
            elif layer is own:
                raise _unknown(key, factory, kinds, classes)
    for name, kind in kinds.items():
        if is_reference(kind):
            given[name]["kind"] = kind
    return Settings(factory, kinds, {n: _validate(n, c, given[n]) for n, c in classes.items()})


def _split(key: str) -> tuple[str, str]:
    name, dot, field = key.partition(".")
    return (name, field) if dot else ("", name)


def _takes(options: type[Options], field: str) -> bool:
    return field in options.model_fields or options.model_config.get("extra") == "allow"


def _class(group: Part | type[Options], kind: str | None) -> type[Options]:
    if not isinstance(group, Part):
        return group
    options = group.kinds.get(str(kind), group.custom)
    assert options is not None
    return options


def _kinds_after_each(factory: Factory, layers: Sequence[OptionLayer]) -> list[dict[str, str]]:
    parts = {name: group for name, group in factory.groups.items() if isinstance(group, Part)}
    chosen: dict[str, str] = {}
    history = []
    for layer in layers:
        kinds: dict[str, str] = {}
        for name, part in parts.items():
            if (key := f"{name}.kind") in layer:
                chosen[name] = _kind(key, part, layer[key])
            kinds[name] = chosen.get(name) or part.default(kinds)
        history.append(kinds)
    return history


def _kind(key: str, part: Part, value: Any) -> str:
    if part.custom and is_reference(value):
        return str(value)
    try:
        return choose(key, str(value), part.kinds)
    except RlzooError as error:
        raise OptionError(str(error), key) from None


def _unknown(
    key: str, factory: Factory, kinds: Mapping[str, str], classes: Mapping[str, type[Options]]
) -> OptionError:
    name, field = _split(key)
    part = factory.groups.get(name)
    if isinstance(part, Part):
        takers = [kind for kind, options in part.kinds.items() if field in options.model_fields]
        if takers:
            return OptionError(
                f"{key} has no effect with {name}.kind={kinds[name]}. "
                f"Leave it out, or set {name}.kind to {' or '.join(takers)}.",
                key,
            )
    known = [f"{name}.kind" for name in kinds]
    known += [dotted(n, f) for n, options in classes.items() for f in options.model_fields]
    namesakes = [other for other in known if _split(other)[1] == field]
    hint = nearest(key, namesakes or known)
    if namesakes and not name:
        hint = f" Did you mean {' or '.join(namesakes)}?"
    return OptionError(
        f"unknown option {shorten(key)!r}.{hint} `rlzoo info MODEL` lists the options.", key
    )


def _validate(name: str, options: type[Options], given: OptionLayer) -> Options:
    known = options.model_fields
    try:
        return options.model_validate({k: plain(v) if k in known else v for k, v in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0])
        key = dotted(name, field)
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if problem["type"] == "list_type" and "hiddens" in field:
            reason += ", such as 64,64"
        raise OptionError(
            f"{key} cannot be {shorten(repr(given.get(field)), 60)}: "
            f"{reason[0].lower()}{reason[1:]}{'' if reason[-1] in '.?' else '.'}",
            key,
        ) from None
