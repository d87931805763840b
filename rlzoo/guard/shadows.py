"""Which files are the user's, and the temporary files that are written in their place."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rlzoo.blame import is_installed
from rlzoo.guard.callers import Caller, is_users

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "RLZOO_CACHE_DIR", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE"),
    *("MPLCONFIGDIR", "LOCALAPPDATA"),
)
_CACHES_AT_HOME = (".cache", ".config/matplotlib", ".matplotlib", ".keras", "Library/Caches")

#: What the user's code made through `tempfile`. The folder of temporary files is not among them,
#: since their project may lie there.
temporary: set[Path] = set()
# For each path of the user's that their code has written or made, what took its place.
_shadows: dict[Path, Path] = {}
_thread = threading.local()


@contextmanager
def unwatched() -> Iterator[None]:
    """For the guard's own work on files, and for a call that it has judged as a whole."""
    before, _thread.unwatched = is_unwatched(), True
    try:
        yield
    finally:
        _thread.unwatched = before


def is_unwatched() -> bool:
    return getattr(_thread, "unwatched", False)


def as_path(given: object) -> Path | None:
    """Absolute, with a last link as it is. None for a descriptor or an open file."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = Path(os.fsdecode(given))
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def is_protected(path: Path, caller: Caller) -> bool:
    """Whether the path, or what it links to, is the user's to keep."""
    # /dev/stdout and /dev/fd/1 may lead to a file that the shell opened.
    is_stream = str(path).startswith(("/dev/std", "/proc/")) or path.is_fifo()
    if caller.in_tool or is_stream or path.is_char_device():
        return False
    return not all(_is_disposable(each, caller) for each in (path, path.resolve()))


def _is_disposable(path: Path, caller: Caller) -> bool:
    if not temporary.isdisjoint((path, *path.parents)):
        return True
    if not caller.in_library:
        return False
    folders = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    folders += [Path(os.path.expanduser(f"~/{name}")) for name in _CACHES_AT_HOME]  # noqa: PTH111
    caches = [folder.resolve() for folder in folders]
    if is_users(caller.file):
        caches = [folder for folder in caches if not Path(caller.file).is_relative_to(folder)]
    return is_installed(path) or any(map(path.is_relative_to, caches))


def shadow_of(path: Path) -> Path | None:
    return _shadows.get(path.resolve())


def has_shadows() -> bool:
    return bool(_shadows)


def make_shadow(path: Path, *, content: Path | None) -> Path:
    """The temporary file in place of `path`. A new one starts as a copy of `content`."""
    if (shadow := shadow_of(path)) is None:
        with unwatched():
            shadow = Path(tempfile.mkdtemp(dir=_folder().name)).resolve() / path.name
            temporary.add(shadow.parent)
            if content is not None and content.is_file():
                shutil.copyfile(content, shadow)
        _shadows[path.resolve()] = shadow
    return shadow


def drop_shadow(path: Path) -> None:
    _shadows.pop(path.resolve(), None)


def drop_shadows() -> None:
    """From here on the user's code reads their real files again."""
    _shadows.clear()


@cache
def _folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="rlzoo-", ignore_cleanup_errors=True)
