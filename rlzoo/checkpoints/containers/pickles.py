"""Reading a pickle as data. Nothing that it names is imported, and nothing is called.

Even a restricted `pickle.Unpickler` allocates, hashes and recurses as the file tells it to, so
this follows the opcodes itself and builds only plain values and the `Pickled` classes below.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": list, "EMPTY_TUPLE": list}
_LITERALS = ("INT", "LONG", "FLOAT", "UNICODE", "BYTES", "BYTEARRAY", "STRING")
_IGNORED = ("PROTO", "FRAME", "READONLY_BUFFER")


@dataclass(frozen=True)
class PickledName:
    """A class or function that the pickle would import."""

    module: str
    name: str

    def __str__(self) -> str:
        return shorten(f"{self.module}.{self.name}", 120)


@dataclass(eq=False, repr=False)
class PickledObject:
    """An object that the pickle would make: what it calls, and what it puts into the result."""

    maker: Any
    args: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    #: What it appends, as to a deque.
    elements: list[Any] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.maker.name if isinstance(self.maker, PickledName) else ""


@dataclass(eq=False, repr=False)
class PickledReference:
    """Something that is kept outside the pickle, as torch.save keeps a tensor's values."""

    key: Any


def read_pickle(data: bytes | IO[bytes], steps: int = limits.PICKLE_STEPS) -> Any:
    """The pickle's content. Tuples and sets come back as lists."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            limits.within(count, steps, "the number of steps in a pickle")
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.do(opcode.name, argument)
    except RlzooError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        MemoryError,
    ) as error:
        raise RlzooError(f"its pickle is cut short or damaged ({shorten(error, 60)}).") from error


def as_dict(value: Any) -> dict[Any, Any]:
    """A dict, an OrderedDict or an object's attributes, as a dict."""
    if isinstance(value, PickledObject):
        if value.kind == "OrderedDict":
            return value.items
        value = value.state
    if not isinstance(value, dict):
        raise TypeError("a mapping was expected")
    return value


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def do(self, name: str, argument: Any) -> None:
        if name in _IGNORED:
            return
        stack = self.stack
        match name:
            case "MARK":
                self.outer.append(stack)
                self.stack = []
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument % 2**32] = stack[-1]
            case "POP":
                _ = stack.pop() if stack else self._marked()
            case "POP_MARK":
                self._marked()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if name == "APPEND" else self._marked()
                if isinstance(self.stack[-1], list):
                    self.stack[-1].extend(items)
                elif isinstance(self.stack[-1], PickledObject):
                    self.stack[-1].elements.extend(items)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self._taken(2) if name == "SETITEM" else self._marked())
                target = self.stack[-1]
                (target.items if isinstance(target, PickledObject) else target).update(pairs)
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                value = self._value(name, argument)
                self.stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "DUP":
                return self.stack[-1]
            case "TUPLE" | "LIST" | "FROZENSET":
                return self._marked()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._taken(int(name[-1]))
            case "DICT":
                return _pairs(self._marked())
            case "GLOBAL" | "STACK_GLOBAL":
                module, attribute = argument.split(" ", 1) if argument else self._taken(2)
                if not isinstance(module, str) or not isinstance(attribute, str):
                    raise TypeError("a name is not text")
                return PickledName(module, attribute)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *_ = self._taken(3 if name == "NEWOBJ_EX" else 2)
                return PickledObject(maker, args)
            case "BINPERSID":
                return PickledReference(self.stack.pop())
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _EMPTY:
            return _EMPTY[name]()
        if any(literal in name for literal in _LITERALS):
            return argument
        raise ValueError(f"the opcode {name} is not supported")

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def _taken(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]


def _pairs(items: list[Any]) -> dict[Any, Any]:
    def key(value: Any) -> Any:
        small = isinstance(value, int) and abs(value) < 2**60
        return value if small or isinstance(value, str) else object()

    return {key(name): value for name, value in zip(items[::2], items[1::2], strict=True)}
