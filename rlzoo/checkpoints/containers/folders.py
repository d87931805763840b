"""The files of a folder that is one checkpoint."""

from pathlib import Path

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten
from rlzoo.hub import place_of


def files_inside(folder: Path) -> list[Path]:
    """Its regular files at any depth. Raises if they are too many or too large, or lie outside."""
    home, waiting = folder.resolve(), [folder]
    files, size = [], 0
    for path in waiting:
        if not place_of(path).is_relative_to(home):
            raise RlzooError(
                f"its {shorten(path.relative_to(folder))} is a link that leads out of the folder. "
                "Copy the folder with the files that its links stand for, as `cp -rL` does."
            )
        if path.is_dir():
            waiting += sorted(path.iterdir())
            limits.within(len(waiting), limits.FOLDER_ENTRIES, "its number of files and folders")
        elif path.is_file():
            files.append(path)
            size += path.stat().st_size
            limits.within(size, limits.CHECKPOINT_BYTES, "its size in bytes")
    return files
