"""The files that --normalize takes, read as data."""

import base64
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.containers.contents import reading
from rlzoo.checkpoints.containers.pickled_values import as_array
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject, as_dict
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.statistics import WHOLE, MeanVar, Statistics
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import require_file
from rlzoo.hub import local_file
from rlzoo.vocabulary import (
    MEAN,
    NORMALISER,
    OBSERVATION,
    REWARD,
    VARIANCE,
    meaning,
    says,
    says_only,
)

#: VecNormalize's default.
SB3_CLIP = 10.0
#: Statistics beside a checkpoint are sought in small files of these kinds.
SUFFIXES, SMALL_BYTES, MOST_NEIGHBOURS = (".pkl", ".pickle", ".npz"), 2**21, 200
_NORMALISING = NORMALISER | MEAN | meaning("norm")
# What RLlib adds to the std.
_RLLIB_EPS = 1e-6
_FORMS = (
    "--normalize takes what VecNormalize.save wrote, a pickled NormalizeObservation or its "
    "obs_rms, an .npz of mean and var (or std), or none."
)
_OF_THE_WHOLE, _RMS = frozenset(["running", "obs", "ob"]), meaning("rms")
_MOMENT = re.compile(
    r"(?:(?P<before>.+?)[._/])?(?:running_)?(?P<kind>mean|var|std|count)"
    r"|(?P<first>mean|var|std|count)[._/](?P<after>.+)"
)


def read_statistics(file: StrPath) -> Statistics:
    """Read the statistics in a file. Raises for statistics that were never updated."""
    path = local_file(file, (".pkl", ".pickle", ".npz"))
    require_file(path, limits.METADATA_BYTES)
    with reading(path):
        contents = open_contents(path)
        statistics = statistics_in(contents.tree if contents else None, path.name)
    if statistics.never_updated:
        raise RlzooError(
            f"the statistics in {path} were never updated: every mean is still 0. Save those of "
            "the training environment, after training."
        )
    return statistics


def statistics_beside(checkpoint: Path, sizes: Collection[int]) -> str | None:
    """The name of a file in its folder that seems to hold statistics of one of these sizes."""
    files = (path for path in sorted(checkpoint.parent.glob("*")) if path != checkpoint)
    likely = (path for path in files if path.suffix in SUFFIXES or says(path.stem, _NORMALISING))
    for path in islice(filter(Path.is_file, likely), MOST_NEIGHBOURS):
        try:
            if path.stat().st_size < SMALL_BYTES:
                found = [moments.mean.size for moments in read_statistics(path).moments.values()]
                if found and not {*found, sum(found)}.isdisjoint(sizes):
                    return path.name
        except (RlzooError, OSError):
            # As `obs_mean.npy` is, which lacks its spread.
            is_named = says(path.stem, _NORMALISING) and says(path.stem, OBSERVATION)
            if is_named and path.suffix in (".npy", ".pt", ".pth", ".json"):
                return path.name
    return None


def statistics_in(content: Any, name: str) -> Statistics:
    """The statistics in the tree of a container. `name` is what messages call them."""
    if isinstance(content, list) and len(held := list(filter(_has_moments, content))) == 1:
        content = held[0]
    state = _attributes(content)
    if "norm_obs" in state:
        moments = _by_key(state["obs_rms"]) if state["norm_obs"] else {}
        eps, clip = _number(state["epsilon"]), _clip(state["clip_obs"])
        return Statistics(name, moments, eps, clip=clip, may_be_stacked=True)
    filters = [found for found in state.values() if "running_stats" in _attributes(found)]
    if len(filters) == 1:
        return filter_statistics(filters[0], name)
    for _ in range(limits.CHECKPOINT_DEPTH):
        if "obs_rms" in state or "env" not in state or not isinstance(content, PickledObject):
            break
        if "Observation" in content.kind:
            raise RlzooError(
                f"its {shorten(content.kind)} changes the observations, and rlzoo cannot see how. "
                "Pickle env.get_wrapper_attr('obs_rms'), or write an .npz of mean, var and clip."
            )
        content, state = state["env"], _attributes(state["env"])
    running = state.get("obs_rms", content)
    moments = _by_key(running)
    first: Any = next((x for x in (running, *_attributes(running).values()) if _has_moments(x)), {})
    settings = _attributes(first) | _attributes(running) | state
    eps = next((_number(settings[key]) for key in ("epsilon", "eps") if key in settings), 1e-8)
    has_var = any(says(str(key), VARIANCE) for key in settings)
    # The second is Tianshou's name.
    clips = [_clip(settings[key]) for key in ("clip", "clip_max", "clip_obs") if key in settings]
    maker = getattr(first, "maker", None)
    if isinstance(maker, PickledName) and maker.module.startswith("stable_baselines3."):
        clips.append(SB3_CLIP)
    clip = clips[0] if clips else None
    return Statistics(name, moments, eps, "var" if has_var else "std", clip, bool(clips))


def filter_statistics(state: Mapping[Any, Any], name: str) -> Statistics:
    """From one agent's state of RLlib's MeanStdFilter connector."""
    if len(state["running_stats"]) != 1:
        raise RlzooError("its MeanStdFilter is for several arrays, and does not say their keys.")
    [running] = state["running_stats"]
    count = _number(running["num_pushes"])
    mean = _unpacked(running["mean_array"])
    squares = _unpacked(running.get("sum_sq_diff_array") or running["std_array"])
    var = squares / max(count - 1, 1)
    if not state["de_mean_to_zero"]:
        mean = np.zeros_like(mean)
    if not state["de_std_to_one"]:
        var = np.ones_like(var)
    eps = _RLLIB_EPS if state["de_std_to_one"] else 0.0
    moments = {WHOLE: _checked(mean, var, count)}
    return Statistics(name, moments, eps, "std", _clip(state["clip_by_value"]))


def _unpacked(value: Any) -> np.ndarray:
    """RLlib keeps an array as a .npy file, compressed, in base64."""
    if not isinstance(value, str):
        return _array(value)
    data = zlib.decompressobj().decompress(base64.b64decode(value), limits.METADATA_BYTES)
    return _array(np.load(io.BytesIO(data), allow_pickle=False))


def _by_key(running: Any) -> dict[str, MeanVar]:
    """From one holder of a mean and its spread, a dict of those, or arrays such as `goal.mean`."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in _attributes(running).items():
        if _has_moments(value):
            groups[str(name)] = _attributes(value)
        elif found := _MOMENT.fullmatch(str(name)):
            key = found["before"] or found["after"] or WHOLE
            key = WHOLE if says_only(key, _OF_THE_WHOLE, _RMS) else key.removeprefix("obs.")
            groups[key][found["kind"] or found["first"]] = value
    moments = {}
    for key, group in groups.items():
        if says_only(key, REWARD, _RMS) or group.keys() == {"count"}:
            continue
        if not _has_moments(group):
            raise RlzooError(f"it needs both a mean and a var or std for {shorten(key)}.")
        spread = _array(group["var"] if "var" in group else group["std"])
        var = spread if "var" in group else spread * np.abs(spread)
        moments[key] = _checked(_array(group["mean"]), var, _number(group.get("count", 0)))
    if not moments:
        raise RlzooError(f"it holds no observation statistics. {_FORMS}")
    return moments


def _checked(mean: np.ndarray, var: np.ndarray, count: float) -> MeanVar:
    if mean.shape != var.shape or not mean.size:
        raise RlzooError(f"its mean has the shape {mean.shape}, and its spread {var.shape}.")
    if not (np.isfinite(mean).all() and np.isfinite(var).all() and (var >= 0).all()):
        raise RlzooError("its statistics hold NaN, an infinity or a spread below 0.")
    return MeanVar(mean, var, count)


def _has_moments(value: Any) -> bool:
    names = _attributes(value)
    return "mean" in names and ("var" in names or "std" in names)


def _attributes(value: Any) -> dict[Any, Any]:
    try:
        return as_dict(value)
    except TypeError:
        return {}


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.double().numpy()
    if isinstance(value, list):
        limits.within(len(value), limits.SPACE_VALUES, "the length of a list")
        return np.array([_number(item) for item in value])
    return (value if isinstance(value, np.ndarray) else as_array(value)).astype(np.float64)


def _number(value: Any) -> float:
    if isinstance(value, list) or np.isnan(number := float(_array(value).flat[0])):
        raise TypeError("a number was expected")
    return number


def _clip(value: Any) -> float | None:
    size = 0 if value is None else _number(value)
    return size if 0 < size < 1e30 else None
