"""Taking a Stable-Baselines3 archive apart, without SB3."""

import base64
import json
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints.containers import checked_tensors, open_zip
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.pickled_spaces import as_space
from rlzoo.checkpoints.pickled_values import describe_class
from rlzoo.checkpoints.pickles import as_dict, read_pickle
from rlzoo.checkpoints.reader import Flags, Reader, Signature
from rlzoo.checkpoints.sb3.last_observations import Normalised, were_normalised
from rlzoo.checkpoints.sb3.policies import translate
from rlzoo.checkpoints.sb3.vecnormalize import fold_statistics, tell_of_missing_statistics
from rlzoo.checkpoints.torch_files import read_torch_file
from rlzoo.errors import Obstacle
from rlzoo.files import user_path


def _recognises(found: Signature) -> bool:
    return {"data", "policy.pth"} <= set(found.zip_members)


def _read(path: Path, flags: Flags) -> Checkpoint:
    with open_zip(path) as archive:
        size = archive.getinfo("data").file_size
        limits.within(size, limits.METADATA_BYTES, "the size of its settings in bytes")
        data = json.loads(archive.read("data"))
        tensors = checked_tensors(read_torch_file(archive.read("policy.pth")))
    parts = dict.fromkeys(name.partition(".")[0] for name in tensors)
    targets = [part for part in parts if part.endswith("_target")]
    online = {n: t for n, t in tensors.items() if n.partition(".")[0] not in targets}
    policy = _entry(data, "policy_class")
    checkpoint = Checkpoint(
        path,
        f"SB3's {describe_class(policy).rpartition('.')[2]}",
        tensors,
        *count_saved(tensors, targets=targets),
        as_space(_entry(data, "observation_space")),
        as_space(_entry(data, "action_space")),
        library="sb3",
    )
    try:
        kwargs = as_dict(_entry(data, "policy_kwargs") or {})
        checkpoint.translation = translate(policy, kwargs, data, checkpoint, online)
    except Obstacle as obstacle:
        checkpoint.obstacle = str(obstacle)
        return checkpoint
    if flags.normalize is None:
        tell_of_missing_statistics(checkpoint, _were_normalised(data, checkpoint))
    else:
        fold_statistics(user_path(flags.normalize), checkpoint)
    return checkpoint


def _were_normalised(data: dict[str, Any], checkpoint: Checkpoint) -> Normalised:
    assert checkpoint.obs_space is not None
    # Only off-policy algorithms have a replay buffer.
    off_policy = "buffer_size" in data
    try:
        seen, original = _entry(data, "_last_obs"), _entry(data, "_last_original_obs")
        return were_normalised(seen, original, checkpoint.obs_space, off_policy)
    except (ValueError, LookupError, TypeError, AttributeError):
        # An environment may have returned anything, and the policy is sound all the same.
        return "likely" if data.get("_last_original_obs") and not off_policy else "unknown"


def _entry(data: dict[str, Any], key: str) -> Any:
    """An entry of `data`; those that JSON could not hold are pickles in base64."""
    entry = data.get(key)
    if isinstance(entry, dict) and ":serialized:" in entry:
        return read_pickle(base64.b64decode(entry[":serialized:"]))
    return entry


READER = Reader("SB3 archives", _recognises, _read, ("normalize",))
