"""What the reader of a format declares, and what it is given."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import require_file


@dataclass(frozen=True)
class Signature:
    """Enough of a file or folder to tell its format by, whatever it is called."""

    folder: Path | None = None
    first_bytes: bytes = b""
    zip_members: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: Path) -> Self:
        if path.is_dir():
            return cls(folder=path)
        require_file(path, limits.CHECKPOINT_BYTES)
        with path.open("rb") as file:
            first_bytes = file.read(16)
        # Two bytes would not do: a safetensors file starts with a length, which may spell PK.
        if not first_bytes.startswith(b"PK\x03\x04"):
            return cls(first_bytes=first_bytes)
        with zipfile.ZipFile(path) as archive:
            return cls(first_bytes=first_bytes, zip_members=tuple(archive.namelist()))


@dataclass(frozen=True)
class Flags:
    """What the user says about a checkpoint. Each has the name of its flag."""

    #: Every reader takes it. One that finds statistics by itself does not look if it is given.
    normalize: StrPath | None = None
    module: str | None = None
    factory: str | None = None
    #: The zoo.toml in which `factory` is looked up. Every command takes it, so every reader does.
    config: StrPath | None = None


@dataclass(frozen=True)
class Reader:
    #: What messages call files of this format.
    files: str
    recognises: Callable[[Signature], bool]
    read: Callable[[Path, Flags], Checkpoint]
    #: The fields of Flags that it uses. Those of other readers are refused.
    flags: tuple[str, ...] = ()
    #: For a format that runs as it is, and is not rebuilt: the only options that it takes.
    options: tuple[str, ...] | None = None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file is taken apart is a fault of the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RlzooError as error:
        if str(path) in str(error):
            raise
        raise RlzooError(f"cannot read {path}: {error}") from error
    except Exception as error:
        raise RlzooError(
            f"cannot read {path}: it is cut short, damaged or of another kind "
            f"({shorten(first_line(error), 120)})."
        ) from error
