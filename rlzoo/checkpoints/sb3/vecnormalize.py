"""Folding the statistics of SB3's VecNormalize into a model, or telling that they are missing."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rlzoo import limits
from rlzoo.build import Plan
from rlzoo.catalog.references import is_reference
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.pickled_values import as_array, as_setting
from rlzoo.checkpoints.pickles import PickledObject, as_dict, read_pickle
from rlzoo.checkpoints.reader import reading
from rlzoo.checkpoints.sb3.last_observations import Normalised
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.inputs import Values
from rlzoo.spaces.leaves import leaves_of

_MOST_NEIGHBOURS, _HEAD_BYTES = 200, 256


def fold_statistics(path: Path, checkpoint: Checkpoint) -> None:
    assert checkpoint.obs_space is not None
    with reading(path):
        wrapper = read_pickle(read_bytes(path, limits.METADATA_BYTES))
        if not isinstance(wrapper, PickledObject) or wrapper.kind != "VecNormalize":
            raise RlzooError("it is not a file that VecNormalize.save wrote.")
        state = as_dict(wrapper)
        if not state["norm_obs"]:
            checkpoint.notes.append(f"{path.name} normalises only rewards, so it changes nothing.")
            return
        moments = state["obs_rms"]
        by_key = moments if isinstance(moments, dict) else {"obs": moments}
        by_leaf = {name: [as_dict(running)] for name, running in by_key.items()}
        leaves = leaves_of(checkpoint.obs_space)
        if not leaves[0].path and "desired_goal" in by_leaf:
            # Before 1.1, HER joined these two after they were normalised.
            by_leaf = {"obs": by_leaf["observation"] + by_leaf["desired_goal"]}
        names = [leaf.name or "obs" for leaf in leaves]
        statistics = {}
        for name, parts in by_leaf.items():
            mean, var = (_joined([as_array(p[key]) for p in parts]) for key in ("mean", "var"))
            if name not in names or leaves[names.index(name)].shape != mean.shape:
                raise RlzooError(
                    f"its statistics for {name} have the shape {mean.shape}, which does not fit "
                    f"the observation of {checkpoint.path.name}."
                )
            count = round(as_setting(parts[0]["count"]))
            statistics[name] = {"mean": mean, "var": var, "count": count}
        clip = as_setting(state["clip_obs"])
        options = {
            "normalize_clip": clip if clip < 1e30 else None,
            "normalize_eps": max(as_setting(state["epsilon"]), 1e-30),
            "normalize_eps_on": "var",
            "normalize_double": True,
        }
    _put_first(statistics, options, checkpoint)
    checkpoint.notes.append(
        f"The statistics of {path.name} are folded in: give it raw observations."
    )


def _joined(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _put_first(
    statistics: dict[str, dict[str, Any]], options: dict[str, Any], checkpoint: Checkpoint
) -> None:
    """Standardise these leaves before all else, in each of the translation's encoders."""
    translation, space = checkpoint.translation, checkpoint.obs_space
    assert translation is not None and space is not None and checkpoint.act_space is not None
    given, reads = translation.options, translation.options.get("actor_reads")
    statistics = {name: x for name, x in statistics.items() if reads is None or name in reads}
    options = options | {"normalize": list(statistics)}
    places = {}
    if inputs := given.get("encoder.sb3_inputs"):
        given["encoder.sb3_inputs"] = inputs | options
        towers = ["encoder", *["critic.encoder"] * (given.get("shared") is False)]
        for tower, (number, leaf) in product(towers, enumerate(leaves_of(space))):
            places[f"{tower}.streams.{number}.standardize"] = leaf.name or "obs"
    else:
        if is_reference(given.get("encoder.kind")) or given.get("encoder.normalize"):
            raise RlzooError(
                f"--normalize cannot be folded into {checkpoint.path}, whose encoder standardises "
                "or is your own. Give it observations that VecNormalize has normalised."
            )
        given |= {f"encoder.{key}": value for key, value in options.items()}
        outline = Plan(checkpoint.path.name, "policy", space, checkpoint.act_space, [given])
        places = dict(_standardisers(outline.outline()))
    for place, name in places.items():
        found = statistics.get(name, {}).items()
        translation.named |= {f"{place}.{key}": torch.tensor(value) for key, value in found}


def _standardisers(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name of each, and of the leaf that it reads."""
    encoders = ((n, part) for n, part in model.named_modules() if isinstance(part, Encoder))
    for tower, encoder in encoders:
        for number, (leaf, stream) in enumerate(zip(encoder.leaves, encoder.streams, strict=True)):
            for name, part in stream.named_modules(prefix=f"{tower}.streams.{number}"):
                if isinstance(part, Values) and part.standardize is not None:
                    if part.scale != 1 or part.offset or part.clip:
                        raise RlzooError(
                            f"--normalize cannot be folded in, since the encoder scales or clips "
                            f"{leaf.key('obs')} first. Give it normalised observations."
                        )
                    yield f"{name}.standardize", leaf.name or "obs"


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
