"""Files of torch.save: those of a known framework, and others, which can only be listed."""

from pathlib import Path
from typing import Any

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.named_tensors import named_buffers, named_tensors
from rlzoo.checkpoints.containers.torch_files import is_torch_file, read_torch_file
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.frameworks.framework import Saved
from rlzoo.checkpoints.frameworks.sb3.files import is_policy_file, read_policy_file
from rlzoo.checkpoints.frameworks.table import FRAMEWORKS
from rlzoo.checkpoints.reader import Reader
from rlzoo.checkpoints.statistics_files import read_statistics
from rlzoo.errors import RlzooError, shorten

_NAMES = ", ".join(["SB3's policy.save", *(framework.name for framework in FRAMEWORKS)])


def _read(path: Path, flags: LoadFlags) -> Checkpoint:
    content = read_torch_file(path)
    if flags.module is not None:
        content = _entry(content, flags.module)
    if is_policy_file(content):
        return read_policy_file(path, content, flags)
    if flags.factory is not None:
        raise RlzooError(
            f"--factory has no effect on {path}: it is for SB3's policies, and this is none."
        )
    if not (tensors := named_tensors(content)):
        raise RlzooError("it holds no state dict.")
    saved = Saved.of(path, content, tensors)
    if framework := next((known for known in FRAMEWORKS if known.recognises(saved)), None):
        checkpoint = framework.checkpoint(saved)
        if (
            flags.normalize is None
            and (beside := path.parent / framework.statistics_file).is_file()
        ):
            checkpoint.statistics = read_statistics(beside)
        return checkpoint
    count = count_saved(tensors, buffers=named_buffers(content))
    reason = "it is a bare state dict, which names no spaces, layers or activations"
    return Checkpoint(path, "torch.save", tensors, *count, rebuild_error=reason)


def _entry(content: Any, key: str) -> Any:
    """One agent of several."""
    entries = content.items() if isinstance(content, dict) else ()
    found = {str(name): value for name, value in entries if isinstance(value, dict)}
    if key not in found:
        known = shorten(", ".join(found), 200) or "none"
        raise RlzooError(f"--module names no dict in it: {shorten(key)}. Its dicts: {known}.")
    return found[key]


READER = Reader(
    f"torch.save's files ({_NAMES}; others for inspect)",
    is_torch_file,
    _read,
    ("module", "factory"),
)
