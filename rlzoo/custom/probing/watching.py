"""What Python itself runs during one call of a user's method: functions, lines and comparisons."""

import ast
import linecache
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rlzoo.blame import is_users_file
from rlzoo.custom.calling.call import MethodCall
from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.nodes import SourceLine
from rlzoo.torch_tools.tensors import Inputs

# Of a comparison in a loop, the first rounds tell enough.
_MOST_ROUNDS = 8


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
    copies = {name: x.clone() for name, x in (inputs or prober.inputs(1)).items()}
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


def _value(side: CodeType, frame: FrameType) -> bytes:
    """Empty for a tensor, for what holds no numbers, and for what cannot be evaluated yet."""
    with suppress(Exception), generators_restored():
        value = eval(side, {**frame.f_globals, **frame.f_locals})
        if not isinstance(value, Tensor):
            return np.asarray(value, np.float64).tobytes()
    return b""


class _Source(NamedTuple):
    #: By line, the sides of the comparisons that start there.
    sides: dict[int, list[CodeType]]
    #: The lines of assertions, and of conditions under which it only raises.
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
            match node:
                case ast.Assert(test=test) | ast.If(test=test, body=[*_, ast.Raise()], orelse=[]):
                    found.refusing.update(range(node.lineno, (test.end_lineno or 0) + 1))
                case ast.Compare() if node.lineno not in found.refusing:
                    sides = map(ast.Expression, _compared_sides(node))
                    compiled = (compile(side, "<comparison>", "eval") for side in sides)
                    found.sides.setdefault(node.lineno, []).extend(compiled)
    return found


def _compared_sides(node: ast.Compare) -> list[ast.expr]:
    """Those whose values matter: neither side of `is`, and not the dict in `key in dict`."""
    match node.ops[0]:
        case ast.Is() | ast.IsNot():
            sides = []
        case ast.In() | ast.NotIn():
            sides = [node.left]
        case _:
            sides = [node.left, *node.comparators]
    return [side for side in sides if not isinstance(side, ast.Constant)]
