"""What the reader of a format declares, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Signature


@dataclass(frozen=True)
class Reader:
    #: What messages call files of this format.
    files: str
    recognises: Callable[[Signature], bool]
    read: Callable[[Path, LoadFlags], Checkpoint]
    #: The fields of Flags that it uses. Those of other readers are refused.
    flags: tuple[str, ...] = ()
    #: For a format that runs as it is, and is not rebuilt: the only options that it takes.
    options: tuple[str, ...] | None = None
