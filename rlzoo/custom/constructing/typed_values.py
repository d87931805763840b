"""What a value typed after --set may stand for in a user's constructor."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rlzoo.catalog.arguments import meaning
from rlzoo.custom.constructing.from_spaces import BOUNDS
from rlzoo.custom.constructing.usage import Usage, parameters_of

_ACTIVATION = re.compile(r".*(activ|nonlin|act_f).*")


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
