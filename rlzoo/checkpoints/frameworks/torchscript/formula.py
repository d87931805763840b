"""The formula that a module's `forward` spells out. No operation in it is carried out.

TorchScript saves each method as plain assignments. Following their names gives one expression in
the observation, which `exports` then compares with the networks that rlzoo knows.
"""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.pickles import PickledObject
from rlzoo.checkpoints.frameworks.torchscript.archive import ScriptArchive, class_of, is_module
from rlzoo.errors import RebuildError, shorten

_TORCH_NN = "__torch__.torch.nn.modules."
# What the checks of settings in torch's own layers are written with.
_TESTS: dict[str, Callable[..., Any]] = {
    "gt": operator.gt,
    "lt": operator.lt,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
}
# All that nn.LSTM and nn.GRU do around their kernel: check sizes, and add or drop a batch axis.
_AROUND_A_CELL = {
    *(*_TESTS, "__contains__", "eq", "ne", "dim", "size", "list", "len", "format", "warn"),
    *("zeros", "unsqueeze", "squeeze", "select", "index_select"),
}
_TO_THE_END = (None, 2**63 - 1)
_MOST_STEPS = 100 * limits.LAYERS


@dataclass(frozen=True, eq=False)
class Expression:
    """An operation of torch on other terms, the file's tensors and plain values."""

    name: str
    args: tuple[Any, ...] = ()
    #: Whether it is the work of one of torch.nn's own layers.
    standard: bool = False


@dataclass(frozen=True)
class _Name:
    """The start of a dotted name, such as `torch`, or a whole one."""

    text: str


@dataclass(frozen=True)
class _BoundMethod:
    owner: PickledObject
    name: str


OBSERVATION = Expression("observation")


def read_formula(archive: ScriptArchive) -> tuple[Expression, list[Expression], bool]:
    """What `forward` returns, each `copy_` by which it changes a buffer, and whether it is random.

    The first two are as in eval mode. It is random if it was saved in train mode with a dropout.
    """
    reader = _FormulaReader(archive)
    result = reader.call(_BoundMethod(archive.root, "forward"), [OBSERVATION])
    if not isinstance(result, Expression):
        raise unknown_code_error("returns something other than one tensor")
    writes = [term for term in reader.terms if term.name == "copy_"]
    used: set[int] = set()
    waiting: list[Any] = [result, *writes]
    while waiting:
        if isinstance(part := waiting.pop(), Expression | list) and id(part) not in used:
            used.add(id(part))
            waiting += part.args if isinstance(part, Expression) else part
    # What is computed and not used may have changed a tensor in place.
    for term in reader.terms:
        if id(term) not in used and term.name != "item":
            raise unknown_code_error(f"also calls {term.name}")
    return result, writes, reader.drops_out


def unknown_code_error(what: str) -> RebuildError:
    return RebuildError(
        f"its code {shorten(what, 120)}, which is more than the exports that rlzoo knows, and "
        "rlzoo runs no code from a file. An ONNX export of it would run"
    )


class _FormulaReader:
    def __init__(self, archive: ScriptArchive) -> None:
        self.archive = archive
        self.terms: list[Expression] = []
        #: The class of each method that is being read, the innermost last.
        self.classes: list[str] = []
        self.steps = 0
        self.drops_out = self._in_train_mode = False

    def call(self, target: Any, args: list[Any]) -> Any:
        match target:
            case _BoundMethod(owner, name):
                kind, method = class_of(owner), self._method(owner, name)
                if kind.startswith(f"{_TORCH_NN}rnn.") and name.startswith("forward"):
                    return self._cell(owner, method, args)
                return self._follow(method, [owner, *args], kind)
            case _Name(text) if text.startswith("__torch__."):
                return self._follow(self.archive.definition(text), args, self.classes[-1])
            case _Name("getattr"):
                return self._attribute(*args)
            case _Name("annotate" | "unchecked_cast"):
                return args[1]
            case _Name(text) if text.startswith("torch."):
                return self._operation(text.removeprefix("torch."), args)
        raise unknown_code_error(f"calls {getattr(target, 'text', 'something that is not known')}")

    def _method(self, owner: PickledObject, name: str) -> ast.stmt:
        body = getattr(self.archive.definition(class_of(owner)), "body", [])
        self.steps += len(body)
        methods = {found.name: found for found in body if isinstance(found, ast.FunctionDef)}
        assigned = [ast.unparse(x.targets[0]) for x in body if isinstance(x, ast.Assign)]
        if "__setstate__" in methods or any("hooks" in target for target in assigned):
            raise unknown_code_error(f"gives {owner.kind} hooks or its own way to be loaded")
        if name not in methods:
            raise unknown_code_error(f"has no method {name} in {owner.kind}")
        return methods[name]

    def _follow(self, function: ast.stmt, args: list[Any], kind: str) -> Any:
        if not isinstance(function, ast.FunctionDef) or len(self.classes) > limits.CHECKPOINT_DEPTH:
            raise unknown_code_error("makes objects, or nests its calls too deeply")
        if len(function.args.args) != len(args):
            raise unknown_code_error("takes more than one observation")
        names = {found.arg: value for found, value in zip(function.args.args, args, strict=True)}
        self.classes.append(kind)
        results = self._statements(function.body, names)
        self.classes.pop()
        return results[0] if results else None

    def _statements(self, body: list[ast.stmt], names: dict[str, Any]) -> list[Any]:
        """What they return, if they do."""
        for statement in body:
            match statement:
                case ast.Assign(targets=[target], value=value):
                    _assign(target, self._value(value, names), names)
                case ast.If(test=test, body=yes, orelse=no):
                    if not isinstance(holds := self._value(test, names), bool):
                        raise unknown_code_error("branches on a tensor")
                    if results := self._statements(yes if holds else no, names):
                        return results
                case ast.Return(value=ast.expr() as value):
                    return [self._value(value, names)]
                case ast.Pass():
                    pass
                case _:
                    raise unknown_code_error(
                        f"has the statement `{ast.unparse(statement).splitlines()[0]}`"
                    )
        return []

    def _value(self, node: ast.expr, names: dict[str, Any]) -> Any:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise unknown_code_error("is very long")
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return -value
            case ast.Name(id=name):
                return names.get(name, _Name(name))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item, names) for item in items]
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self._value(owner, names), name)
            case ast.Call(func=target, args=args, keywords=keywords):
                values = [self._value(arg, names) for arg in args]
                # An argument that is given by name becomes a pair, which only GELU's form takes.
                values += [(word.arg, self._value(word.value, names)) for word in keywords]
                return self.call(self._value(target, names), values)
        raise unknown_code_error(f"has the expression `{ast.unparse(node)}`")

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner == _Name("CONSTANTS"):
            value = self.archive.constants[int(name.removeprefix("c"))]
            # Tracing turns the numbers in a formula into tensors.
            return value.item() if isinstance(value, Tensor) and not value.dim() else value
        if isinstance(owner, _Name):
            return _Name(f"{owner.text}.{name}")
        if not is_module(owner) or not isinstance(owner.state, dict):
            raise unknown_code_error(
                f"reads the attribute {name} of something that is no plain module"
            )
        # An export is often saved in train mode, and is then deployed after `eval()`.
        if name == "training":
            self._in_train_mode = owner.state.get(name) is True
            return False
        return owner.state.get(name, _BoundMethod(owner, name))

    def _operation(self, name: str, args: list[Any]) -> Any:
        if name in _TESTS and not any(isinstance(arg, Expression | Tensor) for arg in args):
            return _TESTS[name](*args)
        if name.startswith("dropout") and self._in_train_mode and args[1]:
            self.drops_out = True
        if name == "slice":
            _, _, start, end, step = [*args, *[None] * 5][:5]
            if not start and end in _TO_THE_END and step in (None, 1):
                return args[0]
        return self._term(name, *args)

    def _term(self, name: str, *args: Any) -> Expression:
        self.terms.append(Expression(name, args, self.classes[-1].startswith(_TORCH_NN)))
        return self.terms[-1]

    def _cell(self, owner: PickledObject, method: ast.stmt, args: list[Any]) -> Any:
        """torch's own LSTM or GRU, whose many checks of sizes differ with each release."""
        kind, definition = owner.kind.lower(), self.archive.definition(class_of(owner))
        if any(term.name == "cell" for term in self.terms):
            raise unknown_code_error("has several recurrent layers")
        kernels = _torch_calls(method).get(kind, [])
        others = _torch_calls(definition).keys() - _AROUND_A_CELL - {kind}
        if len(kernels) != 1 or others or len(args) != 2 or kind not in ("lstm", "gru"):
            raise unknown_code_error(
                f"has a {owner.kind} that is not called as usual, with its state"
            )
        biased, layers, _, _, both_ways, _ = kernels[0].args[3:]
        if self._value(both_ways, {}):
            raise unknown_code_error("has a recurrent layer that runs both ways")
        weights = owner.state["_flat_weights"]
        weights = weights.args[0] if isinstance(weights, PickledObject) else weights
        each = 4 if self._value(biased, {}) else 2
        if len(weights) != each * self._value(layers, {}):
            raise unknown_code_error("has a recurrent layer with a projection")
        cells = [weights[start : start + each] for start in range(0, len(weights), each)]
        state = args[1] if kind == "lstm" else [args[1]]
        cell = self._term("cell", args[0], cells, state)
        output, *after = (self._term("item", cell, place) for place in range(1 + len(state)))
        return [output, after if kind == "lstm" else after[0]]


def _assign(target: ast.expr, value: Any, names: dict[str, Any]) -> None:
    if isinstance(target, ast.Name):
        names[target.id] = value
    elif isinstance(target, ast.Tuple):
        for place, part in enumerate(target.elts):
            item = (
                Expression("item", (value, place))
                if isinstance(value, Expression)
                else value[place]
            )
            _assign(part, item, names)
    else:
        raise unknown_code_error(f"assigns to `{ast.unparse(target)}`")


def _torch_calls(code: ast.stmt) -> dict[str, list[ast.Call]]:
    calls: dict[str, list[ast.Call]] = {}
    for node in ast.walk(code):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="torch"), attr=name)):
                calls.setdefault(name, []).append(node)
    return calls
