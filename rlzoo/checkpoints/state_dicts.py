"""Files of torch.save that hold state dicts and name no network. They can only be listed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers import checked_tensors, read_torch_file
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.reader import Flags, Reader, Signature
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes

# The start of torch.save's format from before it was a zip file.
_OLD_FORMAT = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_OPTIMISER_KEYS = ("param_groups", "exp_avg", "square_avg", "momentum_buffer")


def _recognises(found: Signature) -> bool:
    zipped = any(name.endswith("/data.pkl") for name in found.zip_members)
    return zipped or found.first_bytes.startswith(_OLD_FORMAT)


def _read(path: Path, flags: Flags) -> Checkpoint:
    content = read_torch_file(read_bytes(path, limits.CHECKPOINT_BYTES))
    tensors = checked_tensors(_named_tensors(content))
    if not tensors:
        raise RlzooError("it holds no state dict.")
    obstacle = "it is a bare state dict, which names no spaces, layers or activations"
    return Checkpoint(path, "torch.save", tensors, *count_saved(tensors), obstacle=obstacle)


def _named_tensors(content: Any) -> dict[str, Tensor]:
    """The tensors in dicts, and in lists of dicts, by dotted name. An optimiser's are left out."""
    found: dict[str, Tensor] = {}
    # A pickle can refer to one dict many times, even from inside it.
    without_tensors: set[int] = set()

    def visit(value: Any, path: tuple[str, ...]) -> int:
        """Returns how many tensors it has."""
        if isinstance(value, Tensor):
            found[".".join(path)] = value
            return 1
        if not isinstance(value, dict | list | tuple) or id(value) in without_tensors:
            return 0
        limits.within(len(path), limits.CHECKPOINT_DEPTH, "the nesting of its dicts")
        count = 0
        for key, child in _children(value):
            count += visit(child, (*path, str(key)))
            limits.within(count, limits.TENSORS, "its number of tensors")
        if not count:
            without_tensors.add(id(value))
        return count

    if not isinstance(content, Tensor):
        visit(content, ())
    return found


def _children(value: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return () if any(key in value for key in _OPTIMISER_KEYS) else value.items()
    return ((number, item) for number, item in enumerate(value) if isinstance(item, dict))


READER = Reader("torch's state dicts (for inspect)", _recognises, _read)
