"""Finding the line of a user's own code behind an exception."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from rlzoo.errors import RlzooError, UserCodeError, first_line

#: Of the files that may hold a user's code.
CODE_SUFFIXES = (".py", ".ipynb")
_PACKAGE = Path(__file__).resolve().parent
_FRAMEWORKS = {"torch", "numpy", "gymnasium", "typer", "pydantic", "_pytest", "pluggy"}


@contextmanager
def user_code() -> Iterator[None]:
    """Turn an exception that passed through a user's file into an error that shows their line."""
    try:
        yield
    except RlzooError:
        raise
    except (Exception, SystemExit) as error:
        if (message := blame(error)) is None:
            raise
        raise UserCodeError(message) from error


def blame(error: BaseException) -> str | None:
    """The innermost line of user code behind `error`, and what was raised; None without one."""
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(Path(frame.filename)):
            return f"{frame.filename}, line {frame.lineno}: {first_line(error)}\n    {frame.line}"
    return blame(error.__cause__) if error.__cause__ else None


def is_users_file(file: Path) -> bool:
    if file.suffix not in CODE_SUFFIXES or file.resolve().is_relative_to(_PACKAGE):
        return False
    for marker in ("site-packages", "dist-packages"):
        if marker in file.parts:
            return file.parts[file.parts.index(marker) + 1] not in _FRAMEWORKS
    return not file.is_relative_to(sysconfig.get_path("stdlib"))


@lru_cache(1024)
def is_installed(file: Path) -> bool:
    """Whether a file belongs to Python, to rlzoo or to an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts) or any(
        file.is_relative_to(folder) for folder in (_PACKAGE, sysconfig.get_path("stdlib"))
    )
