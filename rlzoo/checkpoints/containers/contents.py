"""Zip files and state dicts within rlzoo's limits."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from rlzoo import limits
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import require_file


def open_zip(source: Path | IO[bytes]) -> zipfile.ZipFile:
    """The archive, unless its content is too large or packed in a way that hides its size."""
    archive = zipfile.ZipFile(source)
    members = archive.infolist()
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise RlzooError("it uses a compression other than deflate. Zip it again.")
    unpacked = sum(member.file_size for member in members)
    limits.within(unpacked, limits.CHECKPOINT_BYTES, "its unpacked size in bytes")
    packed = sum(member.compress_size for member in members)
    limits.within(unpacked, limits.METADATA_BYTES + 100 * packed, "its unpacked size in bytes")
    return archive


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
