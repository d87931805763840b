"""The options of a model as `rlzoo info` shows them, from their declarations."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlzoo.catalog.options.factories import FACTORIES, Part
from rlzoo.catalog.options.settings import Layer, canonical, dotted, resolve
from rlzoo.catalog.options.values import literal
from rlzoo.catalog.references import require_source


@dataclass(frozen=True)
class OptionInfo:
    key: str
    value: Any
    default: Any
    #: Whether the model, rather than the declaration, gives the value.
    chosen: bool
    type: str = ""
    #: The choices or the range.
    allowed: str = ""
    description: str = ""
    #: What a model must have for the option to take effect.
    needs: str = ""


def describe_options(factory: str, inherited: Sequence[Layer], own: Layer) -> list[OptionInfo]:
    if factory not in FACTORIES:
        defaults = _declared_in_file(factory)
        given = {key: value for layer in (*inherited, own) for key, value in layer.items()}
        return [
            OptionInfo(k, v, defaults.get(k), k in given) for k, v in (defaults | given).items()
        ]
    settings = resolve(FACTORIES[factory], inherited, canonical(own))
    found = []
    for name, group in settings.groups.items():
        if isinstance(part := settings.factory.groups[name], Part):
            kind, usual = settings.kinds[name], part.default(settings.kinds)
            allowed = ", ".join(part.kinds)
            found.append(
                OptionInfo(
                    f"{name}.kind", kind, usual, kind != usual, "string", allowed, part.description
                )
            )
        schemas = type(group).model_json_schema()["properties"]
        for field, value in group:
            if field != "kind":
                needs = group.effect(field).needs.text
                found.append(_info(dotted(name, field), value, schemas.get(field, {}), needs))
    return found


def _info(key: str, value: Any, schema: dict[str, Any], needs: str) -> OptionInfo:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    first = forms[0]
    allowed = ", ".join(str(choice).lower() for choice in first.get("enum", ()))
    # Bounds that only keep arithmetic finite are not worth showing.
    low, high = first.get("minimum", -1e30), first.get("maximum", 1e30)
    if high <= 1e6:
        allowed = f"{low if low > 1e-20 or low == 0 else 'above 0, up'} to {high:,.0f}"
    kinds = " or ".join(dict.fromkeys(form.get("type", "choice") for form in forms))
    default = schema.get("default")
    meaning = schema.get("description", "")
    return OptionInfo(key, value, default, value != default, kinds, allowed, meaning, needs)


def _declared_in_file(reference: str) -> dict[str, Any]:
    """The keyword arguments of a factory in a file, read from its source so as to run nothing."""
    target, _, name = reference.rpartition(":")
    if not target.endswith(".py"):
        return {}
    try:
        body = ast.parse(require_source(target).read_bytes()).body
    except SyntaxError:
        return {}
    node = next((node for node in body if getattr(node, "name", None) == name), None)
    if isinstance(node, ast.ClassDef):
        node = next((n for n in node.body if getattr(n, "name", None) == "__init__"), None)
    if not isinstance(node, ast.FunctionDef):
        return {}
    arguments = node.args
    optional = zip(arguments.args[::-1], arguments.defaults[::-1], strict=False)
    pairs = [
        *reversed(list(optional)),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {argument.arg: _shown(default) for argument, default in pairs}


def _shown(default: ast.expr | None) -> Any:
    if default is None:
        return None
    with suppress(ValueError):
        return literal(default)
    return ast.unparse(default)
