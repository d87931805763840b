"""Opening any checkpoint that rlzoo reads."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints import pickled_values as values
from rlzoo.checkpoints.contents import Checkpoint, count_distinct
from rlzoo.checkpoints.rllib.folders import read_rllib
from rlzoo.checkpoints.sb3.archive import read_sb3
from rlzoo.checkpoints.zoo_format import read_native
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes, require_file, user_path
from rlzoo.spaces.parse import SpaceLike

# The start of torch.save's format from before it was a zip file.
_OLD_TORCH = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_ONLY_FOR = {"normalize": "sb3", "module": "rllib", "factory": "safetensors"}
_KINDS = {"sb3": "SB3 archives", "rllib": "RLlib checkpoints", "safetensors": "rlzoo's own files"}


def load(
    path: StrPath,
    obs_space: SpaceLike | None = None,
    act_space: SpaceLike | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    inference_only: bool = False,
    normalize: StrPath | None = None,
    module: str | None = None,
    factory: str | None = None,
) -> Model:
    """A trained model, in eval mode, from rlzoo's own file, an SB3 archive or an RLlib folder.

    Nothing that the file names is imported or run. Spaces, if given, must fit the saved ones.
    `normalize` is a VecNormalize file to fold in, `module` chooses among RLlib modules, and
    `factory` names your own code again for a file that was saved from it.
    """
    checkpoint = read_checkpoint(path, normalize=normalize, module=module, factory=factory)
    return checkpoint.model(obs_space, act_space, options, inference_only)


def read_checkpoint(
    path: StrPath,
    *,
    normalize: StrPath | None = None,
    module: str | None = None,
    factory: str | None = None,
    config: StrPath | None = None,
) -> Checkpoint:
    path = user_path(path)
    # SB3's own load adds the suffix too.
    if not path.exists() and Path(f"{path}.zip").exists():
        path = Path(f"{path}.zip")
    with values.reading(path):
        kind = _kind(path)
        for name, value in {"normalize": normalize, "module": module, "factory": factory}.items():
            if value is not None and _ONLY_FOR[name] != kind:
                raise RlzooError(
                    f"--{name} has no effect on {path}: it is for {_KINDS[_ONLY_FOR[name]]}."
                )
        if kind == "rllib":
            return read_rllib(path, module)
        if kind == "sb3":
            return read_sb3(path, None if normalize is None else user_path(normalize))
        if kind == "safetensors":
            return read_native(path, factory, config)
        return _read_state_dict(path)


def _kind(path: Path) -> str:
    """By content, whatever the file is called."""
    if path.is_dir():
        return "rllib"
    require_file(path, limits.CHECKPOINT_BYTES)
    with path.open("rb") as file:
        head = file.read(16)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < limits.METADATA_BYTES:
        return "safetensors"
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            from_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
        return "torch" if from_torch else "sb3"
    if head.startswith(_OLD_TORCH):
        return "torch"
    raise RlzooError(
        "it is not a checkpoint that rlzoo knows. Those are .safetensors files from rlzoo, "
        "SB3 .zip archives, RLlib checkpoint folders and, for inspect, torch state dicts."
    )


def _read_state_dict(path: Path) -> Checkpoint:
    content = values.torch_file(read_bytes(path, limits.CHECKPOINT_BYTES))
    tensors = values.checked_tensors(_weights_in(content))
    if not tensors:
        raise RlzooError("it holds no state dict.")
    obstacle = "it is a bare state dict, which names no spaces, layers or activations"
    params = count_distinct(t for name, t in tensors.items() if not values.is_statistic(name))
    return Checkpoint(path, "torch.save", tensors, params, obstacle=obstacle)


def _weights_in(content: Any) -> dict[Any, Tensor]:
    """Tensors at the top or one dict down, which leaves out an optimiser's."""
    found = {}
    for key, value in content.items() if isinstance(content, dict) else ():
        inner = value if isinstance(value, dict) else {None: value}
        for name, tensor in inner.items():
            if isinstance(tensor, Tensor):
                found[str(key) if name is None else f"{key}.{name}"] = tensor
        limits.within(len(found), limits.TENSORS, "its number of tensors")
    return found
