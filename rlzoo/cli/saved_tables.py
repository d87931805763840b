"""`--save` of a table."""

from collections.abc import Sequence
from pathlib import Path

from rlzoo.cli.output import Output
from rlzoo.files import atomic_write, require_suffix, require_writable
from rlzoo.tables import FORMATS, Table


def check_destination(path: Path) -> None:
    require_suffix(path, FORMATS, "save")
    require_writable(path)


def save_table(out: Output, table: Table, paths: Sequence[Path]) -> None:
    for path in paths:
        with atomic_write(path) as scratch:
            scratch.write_bytes(FORMATS[path.suffix.lower()](table).encode())
        out.message(f"saved {path}")
