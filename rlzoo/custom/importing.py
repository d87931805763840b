"""Importing the function or class that `file.py:factory` or `package.module:factory` names."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.blame import user_code
from rlzoo.catalog.references import require_source
from rlzoo.errors import RlzooError, nearest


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
