"""Folding the statistics of SB3's VecNormalize into a model, or telling that they are missing."""

from contextlib import suppress
from pathlib import Path

import torch

from rlzoo import limits
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.pickled_values import as_array, as_setting
from rlzoo.checkpoints.pickles import PickledObject, as_dict, read_pickle
from rlzoo.checkpoints.reader import reading
from rlzoo.checkpoints.sb3.last_observations import Normalised
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes
from rlzoo.spaces.leaves import leaves_of

_MOST_NEIGHBOURS, _HEAD_BYTES = 200, 256


def fold_statistics(path: Path, checkpoint: Checkpoint) -> None:
    translation = checkpoint.translation
    assert translation is not None and checkpoint.obs_space is not None
    with reading(path):
        wrapper = read_pickle(read_bytes(path, limits.METADATA_BYTES))
        if not isinstance(wrapper, PickledObject) or wrapper.kind != "VecNormalize":
            raise RlzooError("it is not a file that VecNormalize.save wrote.")
        state = as_dict(wrapper)
        if not state["norm_obs"]:
            checkpoint.notes.append(f"{path.name} normalises only rewards, so it changes nothing.")
            return
        moments = state["obs_rms"]
        by_leaf = moments if isinstance(moments, dict) else {"obs": moments}
        leaves = leaves_of(checkpoint.obs_space)
        names = [leaf.name or "obs" for leaf in leaves]
        towers = [part for part in translation.parts if part.endswith("encoder")]
        for name, running in by_leaf.items():
            mean, var = (as_array(as_dict(running)[key]) for key in ("mean", "var"))
            if name not in names or leaves[names.index(name)].shape != mean.shape:
                raise RlzooError(
                    f"its statistics for {name} have the shape {mean.shape}, which does not fit "
                    f"the observation of {checkpoint.path.name}."
                )
            count = round(as_setting(as_dict(running)["count"]))
            tensors = {"mean": mean, "var": var, "count": count}
            convolved = name in translation.options.get("encoder.images", ())
            reader = f"streams.{names.index(name)}{'.pixels' if convolved else ''}.standardize"
            for tower in towers:
                translation.named |= {
                    f"{tower}.{reader}.{k}": torch.tensor(v) for k, v in tensors.items()
                }
        clip = as_setting(state["clip_obs"])
        translation.options |= {
            "encoder.normalize": list(by_leaf),
            "encoder.normalize_clip": clip if clip < 1e30 else None,
            "encoder.normalize_eps": max(as_setting(state["epsilon"]), 1e-30),
            "encoder.normalize_double": True,
        }
    checkpoint.notes.append(
        f"The statistics of {path.name} are folded in: give it raw observations."
    )


def tell_of_missing_statistics(checkpoint: Checkpoint, normalised: Normalised) -> None:
    if normalised == "no":
        return
    beside = _statistics_beside(checkpoint.path)
    if normalised != "unknown":
        was = "was" if normalised == "yes" else "seems to have been"
        way_out = (
            f"If {beside.name} is its own, pass --normalize {beside}"
            if beside
            else "Pass the file that VecNormalize.save wrote: --normalize FILE.pkl"
        )
        checkpoint.warnings.append(
            f"{checkpoint.path} {was} trained under VecNormalize, whose statistics it does not "
            "hold. Unless only rewards were normalised, its actions on raw observations are "
            f"wrong. {way_out} (normalize= in rlzoo.load)."
        )
    elif beside:
        checkpoint.notes.append(
            f"{beside.name} lies beside the archive and is not used. If the policy was trained "
            f"with it, pass --normalize {beside}."
        )


def _statistics_beside(archive: Path) -> Path | None:
    """A VecNormalize file beside the archive, or one folder down as RL Baselines3 Zoo has it."""
    for pattern in ("*.pkl", "*/vecnormalize.pkl"):
        for file in sorted(archive.parent.glob(pattern))[:_MOST_NEIGHBOURS]:
            with suppress(OSError):
                if file.is_file():
                    with file.open("rb") as opened:
                        if b"VecNormalize" in opened.read(_HEAD_BYTES):
                            return file
    return None
