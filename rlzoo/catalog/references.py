"""`file.py:factory` and `package.module:factory`: telling them from names, and finding the file."""

import re
from pathlib import Path

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.errors import RlzooError, nearest
from rlzoo.files import user_path

_REFERENCE = re.compile(r"(?:.+\.(?:py|ipynb)|[^\W\d][\w.]*):[^\W\d][\w.]*")


def is_reference(text: object) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def anchored(reference: str, folder: Path) -> str:
    """Make a file reference absolute from `folder`. A module reference stays as it is."""
    target, _, attribute = reference.rpartition(":")
    if not target.endswith(CODE_SUFFIXES):
        return reference
    return f"{(folder / user_path(target)).resolve()}:{attribute}"


def require_source(target: str) -> Path:
    path = user_path(target).resolve()
    if not path.is_file():
        siblings = [file.name for file in path.parent.glob(f"*{path.suffix}")]
        raise RlzooError(f"there is no file {target}.{nearest(path.name, siblings)}")
    return path
