"""`file.py:factory` and `package.module:factory`: importing them, and blaming the right line."""

import hashlib
import importlib
import importlib.util
import pkgutil
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.errors import RlzooError, UserCodeError, first_line, nearest
from rlzoo.files import user_path

_REFERENCE = re.compile(r"(?:.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")
_PACKAGE = Path(__file__).resolve().parent.parent
_FRAMEWORKS = {"torch", "torchinfo", "numpy", "gymnasium", "typer", "pydantic", "_pytest", "pluggy"}


def is_reference(text: object) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def anchored(reference: str, folder: Path) -> str:
    """A file reference made absolute from `folder`; a module reference as it is."""
    target, _, attribute = reference.rpartition(":")
    if not target.endswith(".py"):
        return reference
    return f"{(folder / user_path(target)).resolve()}:{attribute}"


def builtin(reference: str) -> Any:
    """One of rlzoo's own builders, which the catalogue names as text."""
    return pkgutil.resolve_name(reference)


def import_factory(reference: str) -> Callable[..., Any]:
    """The function or class that a user's reference names."""
    target, _, attribute = reference.rpartition(":")
    found: Any = _import_file(target) if target.endswith(".py") else _import_module(target)
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise RlzooError(f"{target} has no {attribute!r}.{nearest(name, public)}")
        found = getattr(found, name)
    if not callable(found):
        raise RlzooError(f"{reference} is a {type(found).__name__}, not a function or a class.")
    return found  # type: ignore[no-any-return]


def _import_module(name: str) -> ModuleType:
    # The installed command, unlike `python -m`, does not have the working folder on its path.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    with user_code():
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise RlzooError(
                f"there is no module {name!r}. Install its package, or name a file: file.py:factory"
            ) from error


def require_source(target: str) -> Path:
    path = user_path(target).resolve()
    if not path.is_file():
        siblings = [file.name for file in path.parent.glob("*.py")]
        raise RlzooError(f"there is no file {target}.{nearest(path.name, siblings)}")
    return path


def _import_file(target: str) -> ModuleType:
    path = require_source(target)
    # Its folder stays on the path, since the file may import a neighbour inside a function.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    source = path.read_bytes()
    package = "_rlzoo_" + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        # A stand-in package for the folder makes `from . import neighbour` work as well.
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path.parent)]
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            with user_code():
                exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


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
        if _is_users(Path(frame.filename)):
            return f"{frame.filename}, line {frame.lineno}: {first_line(error)}\n    {frame.line}"
    return blame(error.__cause__) if error.__cause__ else None


def _is_users(file: Path) -> bool:
    if file.suffix != ".py" or file.resolve().is_relative_to(_PACKAGE):
        return False
    for marker in ("site-packages", "dist-packages"):
        if marker in file.parts:
            return file.parts[file.parts.index(marker) + 1] not in _FRAMEWORKS
    return not file.is_relative_to(sysconfig.get_path("stdlib"))
