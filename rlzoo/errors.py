"""The errors that rlzoo raises on purpose, and helpers that word them."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class RlzooError(ValueError):
    """The request is wrong or impossible here. The message names the cause and the way out."""


class UnfitSpaceError(RlzooError):
    """The model cannot take these spaces, although other models may."""


class TooLargeError(RlzooError):
    """The work would not fit in memory."""


class NonFiniteError(RlzooError):
    """A step was given NaN, or computed a value that no action can be chosen from."""


class DriftError(RlzooError):
    """In a lower precision, a policy no longer acts as it did."""


class RebuildError(RlzooError):
    """A checkpoint is sound, but its network cannot be rebuilt exactly."""


class UserCodeError(RlzooError):
    """Code that the user supplied raised. The message holds their file and line."""


class MissingError(RlzooError):
    """User code asked for a package or a value that is not there, and that the user can supply."""


def nearest(name: str, choices: Iterable[str]) -> str:
    """' Did you mean x?' for the closest choice, or nothing if none is close."""
    by_folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower()[:100], by_folded, n=1, cutoff=0.6)
    return f" Did you mean {by_folded[close[0]]}?" if close else ""


def choose(what: str, name: str, choices: Iterable[str]) -> str:
    """The choice that `name` spells, forgiving letter case and `_` for `-`."""
    by_folded = {fold(choice): choice for choice in choices}
    if fold(name) in by_folded:
        return by_folded[fold(name)]
    known = list(by_folded.values())
    raise RlzooError(
        f"unknown {what} {shorten(name)!r}.{nearest(name, known)} Choose from: {', '.join(known)}."
    )


def fold(name: str) -> str:
    """The form in which names are compared."""
    return name.strip().casefold().replace("_", "-")


def shorten(text: object, width: int = 80) -> str:
    """`text` on one line, cut to fit in a message."""
    line = " ".join(str(text)[: width * 8].split())
    return line if len(line) <= width else line[: width - 3] + "..."


def first_line(error: BaseException) -> str:
    """A foreign exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {shorten(lines[0], 240)}" if lines else type(error).__name__


def installed(*modules: str) -> bool:
    """Whether all these top-level modules can be imported, without importing them."""
    return all(find_spec(module) is not None for module in modules)


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an error with the install command, unless the modules of an extra are there."""
    if missing := [module for module in modules if not installed(module)]:
        raise RlzooError(
            f"{purpose} needs the {extra} extra (not installed: {', '.join(missing)}).\n"
            f'Install it from your rlzoo checkout: pip install ".[{extra}]"\n'
            f'Or from the wheel or git URL that rlzoo came from: pip install "rlzoo[{extra}] @ URL"'
        )


def is_interrupt(error: BaseException | None) -> bool:
    """Whether this is Ctrl-C, or an error that a library has wrapped around it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On the CPU, torch reports that as a plain RuntimeError."""
    signs = (
        "can't allocate memory",
        "Failed to allocate memory",
        "not enough memory",
        "out of memory",
        "bad_alloc",
    )
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
