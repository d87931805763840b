"""`file.py:factory` and `package.module:factory`: telling them from names, and finding the file."""

import re
from pathlib import Path

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.errors import RlzooError, nearest
from rlzoo.files import user_path
from rlzoo.hub import is_on_hub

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


def split_key(weights: str) -> tuple[str, str]:
    """Split FILE:KEY. A colon may also be part of the path, as after a Windows drive or `hf`."""
    file, colon, key = weights.rpartition(":")
    in_path = (len(file) == 1 and not Path(file).is_file()) or re.search(r"\\", key)
    in_scheme = is_on_hub(weights) and not is_on_hub(file)
    if not colon or in_path or in_scheme or user_path(weights).exists():
        return weights, ""
    return file, key
