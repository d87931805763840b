"""Reading text as people save it, and writing files whole or not at all."""

import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from charset_normalizer import from_bytes

from rlzoo import limits
from rlzoo.errors import RlzooError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# With the order of bytes spelt out, so that no second byte-order mark is written.
_WRITTEN_ENCODINGS = ("utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252")


def user_path(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, which no shell does in `--save=~/run.json` or in a script.

    Path.expanduser would raise for a name such as `~old.zip`, which is nobody's home.
    """
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111
    # A Path drops the dot of `./~/x`, and a second expansion would then take it for the home.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a regular file of at most `limit` bytes."""
    require_file(path, limit)
    try:
        return path.read_bytes()
    except OSError as error:
        raise RlzooError(f"cannot read {path}: {error.strerror}.") from error


def require_file(path: Path, limit: int) -> None:
    """Raise for all but a regular file of at most `limit` bytes; a pipe would block forever."""
    try:
        size = path.stat().st_size
    except (OSError, ValueError) as error:
        raise RlzooError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if not path.is_file():
        raise RlzooError(f"cannot read {path}: it is not a regular file.")
    limits.within(size, limit, f"the size of {path} in bytes")


def read_text(path: Path, limit: int) -> str:
    """A file in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends, as text with `\\n`."""
    return _with_plain_line_ends(_decoded(read_bytes(path, limit), path))


def _decoded(data: bytes, path: Path) -> str:
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    # The library ranks them as prose, and would take a few Chinese words in UTF-8 for Windows-1252.
    text = max(
        readings,
        key=lambda found: ("\n" in str(found), "\0" not in str(found), found.encoding == "utf_8"),
        default=None,
    )
    if text is None:
        raise RlzooError(f"{path} is not text that rlzoo can decode. Save it as UTF-8.")
    return str(text).lstrip("\ufeff")


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


@contextmanager
def appending(path: Path, added: str, limit: int) -> Iterator[str]:
    """Add a paragraph to a text file, in the file's own encoding and line ends.

    Yields the whole text as `read_text` will give it. The file, which need not exist, changes only
    if the block ends without error. What its encoding lacks is written as an escape like `\\u4e2d`.
    """
    before = read_bytes(path, limit) if path.exists() else b""
    text = _decoded(before, path)
    encoding = next(
        name
        for name in _WRITTEN_ENCODINGS
        if before.decode(name, "replace").lstrip("\ufeff") == text
    )
    if old := _with_plain_line_ends(text):
        added = ("\n" if old.endswith("\n") else "\n\n") + added
    line_end = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
    encoded = added.replace("\n", line_end).encode(encoding, "backslashreplace")
    # DOS's end-of-file mark stays last.
    cut = len(before) - len(text[len(text.rstrip("\x1a")) :].encode(encoding))
    after = before[:cut] + encoded + before[cut:]
    limits.within(len(after), limit, f"the size of {path} in bytes")
    yield _with_plain_line_ends(_decoded(after, path))
    with atomic_write(path) as scratch:
        scratch.write_bytes(after)
        if path.exists() and path.read_bytes() != before:
            raise RlzooError(f"{path} has changed meanwhile, and is left as it is. Try again.")


def require_writable(path: Path) -> None:
    """Raise before any work is done if this destination cannot be written."""
    with _scratch_beside(path):
        pass


def require_free(path: Path, force: bool) -> None:
    """As `require_writable`, for a file that only `force` may replace."""
    if path.exists() and not force:
        raise already_exists(path)
    require_writable(path)


def require_suffix(path: Path, suffixes: Collection[str], verb: str) -> str:
    """The path's suffix in lower case. Raises "cannot `verb` to ..." if it is none of these."""
    if (suffix := path.suffix.lower()) not in suffixes:
        raise RlzooError(f"cannot {verb} to {path}: the name must end in {', '.join(suffixes)}.")
    return suffix


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the name `path` only if the block ends without error.

    A file that it replaces keeps its permissions. Without `overwrite`, none is replaced, not even
    one that appears while the block runs.
    """
    with _scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        target = path.resolve()
        if overwrite:
            with suppress(FileNotFoundError):
                shutil.copymode(target, scratch)
        else:
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                raise already_exists(path) from None
        scratch.replace(target)


def already_exists(path: Path) -> RlzooError:
    return RlzooError(f"{path} exists. Choose another name, or overwrite it with --force.")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        target = path.resolve()
        if not target.parent.is_dir():
            raise RlzooError(f"cannot write {path}: the folder {path.parent} does not exist.")
        if target.exists() and not target.is_file():
            raise RlzooError(f"cannot write {path}: it exists and is not a regular file.")
        # A folder, not a file: writers keep the real name, their side files go with it, and only
        # the owner can enter it, whatever permissions they give their files.
        folder = Path(tempfile.mkdtemp(prefix=".rlzoo-", dir=target.parent))
        try:
            yield folder / path.name
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise RlzooError(f"cannot write {path}: {error.strerror or error}.") from error
