"""Stopping a user's code, and telling them what it was kept from doing."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NoReturn

from rlzoo.errors import MissingError, UserCodeError, is_interrupt
from rlzoo.guard.callers import Caller
from rlzoo.text import printable

#: The environment variable that turns the guard off, with the value `off`.
SWITCH = "RLZOO_GUARD"


def is_off() -> bool:
    return os.environ.get(SWITCH) == "off"


class StoppedError(MissingError, UserCodeError):
    """A user's code was about to do something that cannot be made harmless."""


class _Unwinding(BaseException):
    """Passes the script's `except Exception`, on its way to `collecting_notes`."""


@dataclass
class _Block:
    notes: list[str] = field(default_factory=list)
    stopped: str = ""


def _print(message: str) -> None:
    print(f"note: {printable(message)}", file=sys.stderr, flush=True)


@dataclass
class _Listener:
    tell: Callable[[str], None] = _print
    #: The first message for each line. One that empties a folder would give one for each file.
    said: dict[tuple[str, str], str] = field(default_factory=dict)


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("blocks", default=())
_listeners = [_Listener()]


@contextmanager
def telling(tell: Callable[[str], None]) -> Iterator[None]:
    """For the block, messages from all threads go to `tell`, and not to stderr."""
    _listeners.append(_Listener(tell))
    try:
        yield
    finally:
        _listeners.pop()


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Collect the guard's notes. If it stopped the block's code, raise, whoever caught that."""
    block = _Block()
    token = _blocks.set((*_blocks.get(), block))
    try:
        yield block.notes
    except (Exception, SystemExit, _Unwinding) as error:
        if not block.stopped or is_interrupt(error):
            raise
    finally:
        _blocks.reset(token)
    if block.stopped:
        raise StoppedError(block.stopped)


def note(caller: Caller, action: str) -> None:
    """Say that `action`, such as "remove model.pt", was made harmless."""
    message = _say(caller, f"{caller.place} would {action}. rlzoo left your files as they are.")
    for block in _blocks.get():
        if message not in block.notes:
            block.notes.append(message)


def stop(caller: Caller, action: str, way_out: str = "") -> NoReturn:
    way_out = way_out or f"If it has to, set {SWITCH}=off in the environment."
    message = f"{caller.place} would {action}, so rlzoo stopped it. {way_out}"
    if blocks := _blocks.get():
        blocks[-1].stopped = blocks[-1].stopped or message
        raise _Unwinding(message)
    # Nothing would raise it again if the user's code caught it.
    _say(caller, message)
    raise StoppedError(message)


def _say(caller: Caller, message: str) -> str:
    listener, key = _listeners[-1], (caller.file, caller.place)
    if key not in listener.said:
        listener.said[key] = message
        listener.tell(message)
    return listener.said[key]
