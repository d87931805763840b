"""Taking a Stable-Baselines3 archive apart, without SB3."""

import base64
import json
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints import pickled_values as values
from rlzoo.checkpoints.contents import Checkpoint, count_distinct
from rlzoo.checkpoints.pickles import mapping, read_pickle
from rlzoo.checkpoints.sb3.policies import translate
from rlzoo.checkpoints.sb3.vecnormalize import fold_statistics, unused_statistics
from rlzoo.errors import Obstacle, RlzooError


def read_sb3(path: Path, normalize: Path | None) -> Checkpoint:
    with values.open_zip(path) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise RlzooError("it is a zip file, but lacks an SB3 archive's data and policy.pth.")
        size = archive.getinfo("data").file_size
        limits.within(size, limits.METADATA_BYTES, "the size of its settings in bytes")
        data = json.loads(archive.read("data"))
        tensors = values.checked_tensors(values.torch_file(archive.read("policy.pth")))
    online = {n: t for n, t in tensors.items() if not n.partition(".")[0].endswith("_target")}
    policy = _entry(data, "policy_class")
    checkpoint = Checkpoint(
        path,
        f"SB3's {values.describe_class(policy).rpartition('.')[2]}",
        tensors,
        count_distinct(t for name, t in online.items() if not values.is_statistic(name)),
        values.space(_entry(data, "observation_space")),
        values.space(_entry(data, "action_space")),
    )
    try:
        kwargs = mapping(_entry(data, "policy_kwargs") or {})
        checkpoint.translation = translate(policy, kwargs, data, checkpoint, online)
    except Obstacle as obstacle:
        checkpoint.obstacle = str(obstacle)
        return checkpoint
    if normalize is not None:
        fold_statistics(normalize, checkpoint)
    elif beside := unused_statistics(path):
        checkpoint.notes.append(
            f"{beside.name} lies beside the archive and is not used. If the policy was trained "
            f"with it, pass --normalize {beside}."
        )
    return checkpoint


def _entry(data: dict[str, Any], key: str) -> Any:
    """An entry of `data`; those that JSON could not hold are pickles in base64."""
    entry = data.get(key)
    if isinstance(entry, dict) and ":serialized:" in entry:
        return read_pickle(base64.b64decode(entry[":serialized:"]))
    return entry
