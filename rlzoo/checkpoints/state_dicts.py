"""Files of torch.save that hold state dicts and name no network. They can only be listed."""

from pathlib import Path

from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.named_tensors import named_buffers, named_tensors
from rlzoo.checkpoints.reader import Flags, Reader, Signature
from rlzoo.checkpoints.torch_files import is_torch_file, is_torchscript, read_torch_file
from rlzoo.errors import RlzooError


def _read(path: Path, flags: Flags) -> Checkpoint:
    if is_torchscript(Signature.of(path)):
        raise RlzooError("it is TorchScript, which is code. Give rlzoo the weights.")
    content = read_torch_file(path)
    if not (tensors := named_tensors(content)):
        raise RlzooError("it holds no state dict.")
    count = count_saved(tensors, buffers=named_buffers(content))
    obstacle = "it is a bare state dict, which names no spaces, layers or activations"
    return Checkpoint(path, "torch.save", tensors, *count, obstacle=obstacle)


READER = Reader("torch's state dicts (for inspect)", is_torch_file, _read)
