"""The options of a model as `rlzoo info` shows them, from their declarations."""

import ast
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.catalog.arguments import harmless, meaning, script_defaults
from rlzoo.catalog.notebooks import code_in
from rlzoo.catalog.options.factories import FACTORIES, Part
from rlzoo.catalog.options.settings import OptionLayer, canonical, dotted, resolve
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
    #: Whether it is the width of a layer or a hidden state that the model has.
    is_size: bool = False


def describe_options(
    factory: str, inherited: Sequence[OptionLayer], own: OptionLayer
) -> list[OptionInfo]:
    if factory not in FACTORIES:
        declared = {option.key: option for option in _declared_in_file(factory)}
        for key, value in (item for layer in (*inherited, own) for item in layer.items()):
            known = declared.get(key, OptionInfo(key, None, None, True))
            declared[key] = replace(known, value=value, chosen=True)
        return list(declared.values())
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
    widths = settings.widths()
    return [replace(x, is_size=x.key in widths and _is_used(x)) for x in found]


def _is_used(width: OptionInfo) -> bool:
    return bool(width.value) and (width.chosen or width.needs in ("", "an image"))


def _info(key: str, value: Any, schema: dict[str, Any], needs: str) -> OptionInfo:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    first = forms[0]
    allowed = ", ".join(str(choice).lower() for choice in first.get("enum", ()))
    # Bounds that only keep arithmetic finite are not worth showing.
    low, high = first.get("minimum", -1e30), first.get("maximum", 1e30)
    if high <= 1e6:
        allowed = f"{low if low > 1e-20 or low == 0 else 'above 0, up'} to {high:,.7g}"
    kinds = " or ".join(dict.fromkeys(form.get("type", "choice") for form in forms))
    default = schema.get("default")
    text = schema.get("description", "")
    return OptionInfo(key, value, default, value != default, kinds, allowed, text, needs)


def _declared_in_file(reference: str) -> list[OptionInfo]:
    """The arguments of a factory in a file, read from its source so as to run nothing."""
    target, _, name = reference.rpartition(":")
    if not target.endswith(CODE_SUFFIXES):
        return []
    source = code_in(require_source(target))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    owner, function = _constructor({getattr(node, "name", ""): node for node in tree.body}, name)
    if function is None:
        return []
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    if owner is not function:
        positional = positional[1:]  # Without `self`.
    padded = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip([*positional, *arguments.kwonlyargs], padded + arguments.kw_defaults, strict=False)
    found = []
    for position, (argument, default) in enumerate(pairs):
        key, meant, read = argument.arg, meaning(argument.arg), _read_from(argument.arg, owner)
        is_space = (meant or "").endswith("space") or (not meant and read.keys() & {"shape", "n"})
        if meant == "settings" and read:
            defaults = script_defaults(tree)
            found += [_argument(f"{key}.{n}", defaults.get(n), n in defaults) for n in read]
        elif not (position < 2 and default is None and is_space):
            found.append(_argument(key, _shown(default), default is not None))
    return found


def _constructor(defined: dict[str, ast.stmt], name: str) -> tuple[Any, ast.FunctionDef | None]:
    """The class or function, and what takes its arguments, which a class may inherit."""
    node = defined.pop(name, None)
    if not isinstance(node, ast.ClassDef):
        return node, node if isinstance(node, ast.FunctionDef) else None
    for part in node.body:
        if isinstance(part, ast.FunctionDef) and part.name == "__init__":
            return node, part
    inherited = (_constructor(defined, ast.unparse(base)) for base in node.bases)
    return next((pair for pair in inherited if pair[1]), (node, None))


def _read_from(name: str, code: ast.AST) -> dict[str, None]:
    """The attributes and items of an argument that this code reads."""
    found: dict[str, None] = {}
    for node in ast.walk(code):
        match node:
            case ast.Attribute(value, key) | ast.Subscript(value, ast.Constant(str(key))):
                if ast.unparse(value) in (name, f"self.{name}") and key != "get":
                    found[key] = None
    return found


def _argument(key: str, default: Any, has_default: bool) -> OptionInfo:
    name = key.rpartition(".")[2]
    if meaning(name) in ("device", "cuda"):
        description = "Filled in: the CPU."
    elif meaning(name) not in (None, "settings"):
        description = "Filled in from the spaces, where they tell it."
    elif has_default:
        description = ""
    else:
        description = "Only for training; filled in." if harmless(name) else "Required."
    return OptionInfo(key, default, default, False, description=description)


def _shown(default: ast.expr | None) -> Any:
    if default is None:
        return None
    with suppress(ValueError):
        return literal(default)
    return ast.unparse(default)
