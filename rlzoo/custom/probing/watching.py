"""What Python itself runs during one call of a user's method: functions, lines and comparisons."""

import ast
import linecache
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from rlzoo.blame import is_users_file
from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.importing.statements import dotted, first, last
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.nodes import SourceLine
from rlzoo.torch_tools.tensors import Inputs, cloned

# Of a comparison in a loop, the first rounds tell enough.
_MOST_ROUNDS = 8
# The functions of NumPy, math and Gymnasium's spaces that compare, as an operator does.
_COMPARING = re.compile(
    r"isclose|allclose|array_equ(al|iv)|(not_)?equal|(less|greater)(_equal)?|isin|contains"
    r"|isnan|isinf|isfinite"
)
_REPORTING = re.compile(r"p?print|warn(ing)?|log|debug|info|error")
_Kind = Literal["operand", "argument", "condition"]


class PythonTrace:
    def __init__(self) -> None:
        self.functions: set[CodeType] = set()
        #: The user's lines, in the order in which they ran.
        self.lines: list[SourceLine] = []
        #: What each side of each comparison was outside torch, every time that its line ran.
        self.compared: dict[tuple[SourceLine, int], list[bytes]] = {}

    def enter(self, frame: FrameType, event: str, _: Any) -> Any:
        self.functions.add(frame.f_code)
        return self._step if _is_users(frame.f_code.co_filename) else None

    def _step(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            self.lines.append(line)
            for number, side in enumerate(_source(line[0]).sides.get(line[1], ())):
                if len(seen := self.compared.setdefault((line, number), [])) < _MOST_ROUNDS:
                    seen.append(_value(side, frame))
        return self._step


def watched(prober: Prober, call: MethodCall, inputs: Inputs | None = None) -> PythonTrace:
    """A call on one observation, as far as it gets."""
    copies = cloned(inputs or prober.inputs(1))
    network, spaces, state = prober.network, prober.spaces, prober.example_state(call, 1)
    seen, tracer = PythonTrace(), sys.gettrace()
    try:
        with prober.undisturbed(), seeded(call):
            observations = call.observations(network, spaces, copies)
            sys.settrace(seen.enter)
            try:
                call.make(network, spaces, copies, observations, state, Interceptor())
            finally:
                sys.settrace(tracer)
    except RlzooError as error:
        require_ordinary(error)
    return seen


def can_branch(line: SourceLine) -> bool:
    """Whether it is the user's, and does more than refuse bad values."""
    return _is_users(line[0]) and line[1] not in _source(line[0]).refusing


def shown(line: SourceLine) -> str:
    code = shorten(linecache.getline(*line).strip(), 60)
    return f"{Path(line[0]).name}, line {line[1]}" + (f" ({code})" if code else "")


class _Side(NamedTuple):
    """An expression on whose value the code decides."""

    code: CodeType
    kind: _Kind


def _value(side: _Side, frame: FrameType) -> bytes:
    """Empty for what holds no numbers, what cannot be evaluated yet, and what torch compares."""
    with suppress(Exception), generators_restored():
        value = eval(side.code, {**frame.f_globals, **frame.f_locals})
        if isinstance(value, Tensor):
            value = value.tolist() if side.kind == "argument" else ()
        # A list is true by its length.
        if not (side.kind == "condition" and isinstance(value, list | tuple | deque)):
            return np.asarray(value, np.float64).tobytes()
    return b""


class _Source(NamedTuple):
    #: By the line at which they start.
    sides: dict[int, list[_Side]]
    #: The lines of assertions, and of conditions under which it only raises or prints.
    refusing: set[int]


@lru_cache(1024)
def _is_users(file: str) -> bool:
    return is_users_file(Path(file))


def _source(file: str) -> _Source:
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(32)
def _parsed(text: str) -> _Source:
    found = _Source({}, set())
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        # The walk meets a statement before the comparisons in it.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_reports(node)):
                found.refusing.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
            for part, kind in _decided_by(node):
                if part.lineno not in found.refusing and not isinstance(part, ast.Constant):
                    code = compile(ast.Expression(part), "<comparison>", "eval")
                    found.sides.setdefault(part.lineno, []).append(_Side(code, kind))
    return found


def _only_reports(branch: ast.If) -> bool:
    def reports(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Call(func=function)):
                return bool(_REPORTING.fullmatch(last(dotted(function))))
        return False

    raises = isinstance(branch.body[-1], ast.Raise)
    return not branch.orelse and (raises or all(map(reports, branch.body)))


def _decided_by(node: ast.AST) -> Iterator[tuple[ast.expr, _Kind]]:
    """The parts of this node whose values matter, and not only their truth."""
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot(), *_]):
            pass
        case ast.Compare(ops=[ast.In() | ast.NotIn(), *_], left=left):
            # Not the dict in `key in dict`.
            yield left, "operand"
        case ast.Compare(left=left, comparators=others):
            yield from ((side, "operand") for side in (left, *others))
        case ast.Call(func=function, args=given) if _COMPARING.fullmatch(last(dotted(function))):
            if first(dotted(function)) != "torch":
                yield from ((x, "argument") for x in given if not isinstance(x, ast.Starred))
        case (
            ast.If(test=test)
            | ast.While(test=test)
            | ast.IfExp(test=test)
            | ast.Match(subject=test)
            | ast.UnaryOp(op=ast.Not(), operand=test)
            | ast.Call(func=ast.Name(id="bool"), args=[test])
        ):
            yield from _conditions([test])
        case ast.BoolOp(values=tests) | ast.comprehension(ifs=tests):
            yield from _conditions(tests)


def _conditions(tests: list[ast.expr]) -> Iterator[tuple[ast.expr, _Kind]]:
    """Those that are not watched by their own parts."""
    whole = (ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Starred)
    return ((test, "condition") for test in tests if not isinstance(test, whole))
