"""Policies of `rlzoo.interop.sb3.policy`: a zoo model's tensors, and the header of `rlzoo.save`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo import limits
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks import zoo
from rlzoo.checkpoints.saving import FORMAT_VERSION, HEADER_KEY, VERSION_KEY, header_of
from rlzoo.contract.model import Model
from rlzoo.torch_tools.tensors import Tensors

# A policy holds its SavedHeader as `rlzoo`, and its network as `model`.
_HEADER, _MODEL = "rlzoo._extra_state", "model."


class SavedHeader(nn.Module):
    """Puts a model's header into a state dict: as bytes, since SB3's users expect only tensors."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.text = header_of(model)

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Weights are loaded into a model that exists, and its own header stays true."""


def is_zoo_policy(tensors: Tensors) -> bool:
    return _HEADER in tensors


def read_zoo_policy(
    path: Path, tensors: Tensors, algorithm: dict[str, Any], flags: LoadFlags
) -> Checkpoint:
    """`algorithm` has the attributes of an archive's algorithm."""
    limits.within(tensors[_HEADER].numel(), limits.METADATA_BYTES, "the size of its header")
    metadata = {
        VERSION_KEY: str(FORMAT_VERSION),
        HEADER_KEY: tensors[_HEADER].numpy().tobytes().decode(),
    }
    own = {name.removeprefix(_MODEL): x for name, x in tensors.items() if name.startswith(_MODEL)}
    checkpoint = zoo.FRAMEWORK.read(Contents(path, "zip", own, metadata), flags)
    translation = checkpoint.translation
    if translation and "head.epsilon" in translation.options and "exploration_rate" in algorithm:
        translation.options["head.epsilon"] = algorithm["exploration_rate"]
    return replace(checkpoint, source=f"{checkpoint.source}, trained in SB3", library="sb3")
