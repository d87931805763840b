"""Finding a mistyped path at once, before the seconds that it takes to import torch."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rlzoo.blame import CODE_SUFFIXES
from rlzoo.catalog.references import is_reference, require_source
from rlzoo.errors import RlzooError, nearest
from rlzoo.files import require_file, user_path
from rlzoo.hub import is_on_hub

_MOST_SUGGESTIONS = 1000


def require_code(reference: str | None) -> None:
    """Raise if this is `file.py:NAME`, and the file is missing."""
    file = (reference or "").rpartition(":")[0]
    if is_reference(reference) and file.endswith(CODE_SUFFIXES) and not is_on_hub(file):
        require_source(file)


def require_checkpoint(name: str) -> None:
    """SB3's archives may be named without their `.zip`."""
    _require_any(name, [f"{name}.zip"])


def require_data(data: str | None) -> None:
    """Typed numbers are no file."""
    if data and re.search(r"\.[A-Za-z]+$", data):
        _require_any(data, [])


def _require_any(name: str, others: Iterable[str]) -> None:
    if is_on_hub(name) or any(os.path.exists(user_path(path)) for path in (name, *others)):  # noqa: PTH110
        return
    try:
        require_file(path := user_path(name), 0)
    except RlzooError as error:
        raise RlzooError(f"{error}{nearest(path.name, names_beside(path))}") from error


def names_beside(path: Path) -> Iterator[str]:
    """Those of the same kind in its folder, for a suggestion."""
    with suppress(OSError, ValueError):
        names = (x.name for x in path.parent.iterdir() if x.suffix == path.suffix)
        yield from islice(names, _MOST_SUGGESTIONS)
