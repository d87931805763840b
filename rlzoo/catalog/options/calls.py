"""Activations and initialisers, written as a name with optional arguments: `normc(0.01)`."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlzoo.catalog.options.values import literal, parse_expression
from rlzoo.errors import nearest, shorten

Signatures = Mapping[str, tuple[str, ...]]

# Names are torch.nn's classes; the tuples are their arguments, in order.
ACTIVATIONS: Signatures = {
    "none": (),
    "CELU": ("alpha",),
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    "Hardshrink": ("lambd",),
    "Hardsigmoid": (),
    "Hardswish": (),
    "Hardtanh": ("min_val", "max_val"),
    "LeakyReLU": ("negative_slope",),
    "LogSigmoid": (),
    "LogSoftmax": (),
    "Mish": (),
    "PReLU": ("init",),
    "ReLU": (),
    "ReLU6": (),
    "RReLU": ("lower", "upper"),
    "SELU": (),
    "Sigmoid": (),
    "SiLU": (),
    "Softmax": (),
    "Softmin": (),
    "Softplus": ("beta", "threshold"),
    "Softshrink": ("lambd",),
    "Softsign": (),
    "Tanh": (),
    "Tanhshrink": (),
}

# Names are torch.nn.init's functions, and three that torch lacks.
INITIALISERS: Signatures = {
    "default": (),
    "constant": ("val",),
    "dirac": (),
    "eye": (),
    "he_normal": (),
    "kaiming_normal": ("a", "mode", "nonlinearity"),
    "kaiming_uniform": ("a", "mode", "nonlinearity"),
    "lecun_normal": (),
    "normal": ("mean", "std"),
    "normc": ("std",),
    "ones": (),
    "orthogonal": ("gain",),
    "sparse": ("sparsity", "std"),
    "trunc_normal": ("mean", "std", "a", "b"),
    "uniform": ("a", "b"),
    "xavier_normal": ("gain",),
    "xavier_uniform": ("gain",),
    "zeros": (),
}

_ALIASES = {"linear": "none", "identity": "none", "swish": "silu"}
_REQUIRED = {"constant": "val", "sparse": "sparsity"}
_WORDS = {
    "approximate": ("none", "tanh"),
    "mode": ("fan_in", "fan_out"),
    "nonlinearity": ("linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"),
}


@dataclass(frozen=True)
class NamedFunction:
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        inside = ", ".join(f"{key}={value}" for key, value in self.arguments.items())
        return self.name.lower() + (f"({inside})" if inside else "")


def parse_call(text: str, table: Signatures) -> NamedFunction:
    """Read `name` or `name(1.0, key=2)`. Case and underscores in the name do not matter."""
    head, bracket, rest = text.partition("(")
    folded = head.strip().lower().replace("_", "").replace("-", "")
    names = {name.lower().replace("_", ""): name for name in table}
    name = names.get(_ALIASES.get(folded, folded))
    if name is None:
        known = [name.lower() for name in table]
        hint = nearest(head, known) or f" Choose from: {', '.join(known)}."
        raise ValueError(f"{shorten(head)!r} is unknown.{hint}")
    arguments = _arguments(name, table[name], rest) if bracket else {}
    if name in _REQUIRED and _REQUIRED[name] not in arguments:
        raise ValueError(f"{name} needs a value, as in {name}(0.1)")
    return NamedFunction(name, arguments)


def _arguments(name: str, allowed: tuple[str, ...], rest: str) -> dict[str, Any]:
    usage = f"write {name.lower()}({', '.join(allowed)})"
    node = parse_expression(f"f({rest}")
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise ValueError(usage)
    pairs = [*zip(allowed, node.args, strict=False), *((k.arg, k.value) for k in node.keywords)]
    arguments = {str(key): literal(value) for key, value in pairs}
    if len(arguments) != len(node.args) + len(node.keywords) or not set(arguments) <= set(allowed):
        raise ValueError(usage)
    for key, value in arguments.items():
        if key in _WORDS:
            if value not in _WORDS[key]:
                raise ValueError(f"{key} must be one of {', '.join(_WORDS[key])}")
        elif type(value) not in (int, float) or abs(value) > 1e30 or math.isnan(value):
            raise ValueError(f"{key} must be a finite number")
    return arguments
