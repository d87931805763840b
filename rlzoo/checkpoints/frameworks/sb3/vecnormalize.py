"""Finding the VecNormalize statistics that belong to an SB3 policy, or asking for them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Space

from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import reading
from rlzoo.checkpoints.containers.pickled_values import as_setting
from rlzoo.checkpoints.containers.pickles import as_dict
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.frameworks.sb3.last_observations import (
    LastStep,
    Normalised,
    ObservationBatch,
    batch_of,
)
from rlzoo.checkpoints.frameworks.sb3.rl_zoo import ZooRun, runs_beside
from rlzoo.checkpoints.statistics import Statistics, match_to_observation, with_default_clip
from rlzoo.checkpoints.statistics_files import (
    MOST_NEIGHBOURS,
    SB3_CLIP,
    SMALL_BYTES,
    SUFFIXES,
    statistics_in,
)
from rlzoo.errors import RlzooError
from rlzoo.hub import place_of
from rlzoo.questions import NO_STATISTICS, Question, missing_statistics
from rlzoo.spaces.leaves import leaves_of

_HEAD_BYTES = 256
_ZOO_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_ZERO_START = (
    "which frames only fill its stack, since its episodes start with an observation of zeros. "
    "Normalise the frames yourself, before you stack them"
)


@dataclass(frozen=True)
class _Candidate:
    """A file of VecNormalize that lies near the archive, and has the observation's shape."""

    path: Path
    statistics: Statistics
    #: The raw observation that the wrapper had last.
    newest: ObservationBatch | None
    #: How many observations it had seen.
    count: float


def settle_statistics(checkpoint: Checkpoint, last: LastStep, run: ZooRun, is_given: bool) -> None:
    """Give the checkpoint the statistics that belong to it, or a question if some may be missing.

    `is_given` says that the user gave --normalize, which settles it.
    """
    assert checkpoint.obs_space is not None
    archive, shown = checkpoint.path, last.normalised(checkpoint.obs_space)
    clip = SB3_CLIP if shown == "yes" or run.normalises else None
    checkpoint.as_in_training = partial(_as_in_training, last=last, clip=clip)
    checkpoint.was_behind_statistics = shown in ("yes", "likely") or bool(run.normalises)
    if is_given:
        return
    if shown != "no" and last.stacks_frames and last.starts_at_zero:
        checkpoint.questions.append(Question(_ZERO_START, "normalize", (NO_STATISTICS,)))
        return
    candidates, doubts = _files_nearby(checkpoint, last, run, shown)
    own = _own(candidates, archive, last, run, needs_proof=shown == "no")
    if own and (own.statistics.moments or not run.normalises):
        checkpoint.statistics, checkpoint.was_behind_statistics = own.statistics, True
        if last.steps and own.count > 1.01 * last.steps + 1000:
            checkpoint.notes.append(
                f"The archive is of step {last.steps:,}, and its run's statistics are of "
                f"{own.count:,.0f} observations."
            )
    elif evidence := [*_signs_of_normalising(archive, shown, run), *doubts[:3]]:
        checkpoint.questions.append(missing_statistics("; ".join(evidence)))
    elif shown == "unknown" and last.off_policy and last.steps and not run.config:
        checkpoint.notes.append(
            "Nothing in or beside it shows VecNormalize, so it takes raw observations, as after "
            "SB3's own load. --normalize FILE overrides."
        )


def _as_in_training(statistics: Statistics, last: LastStep, clip: float | None) -> Statistics:
    if last.stacks_frames and last.starts_at_zero and statistics.moments:
        raise RlzooError(f"no stack shows {_ZERO_START}: --normalize none")
    if last.stacks_frames is not None:
        statistics = replace(statistics, may_be_stacked=last.stacks_frames)
    return with_default_clip(statistics, clip)


def _own(
    candidates: list[_Candidate], archive: Path, last: LastStep, run: ZooRun, needs_proof: bool
) -> _Candidate | None:
    """The file that the best evidence points to, unless that evidence fits several that differ."""
    usable = [found for found in candidates if not found.statistics.never_updated]
    verdicts = [last.came_from(found.statistics, found.newest) for found in usable]
    proven = [found for found, verdict in zip(usable, verdicts, strict=True) if verdict]
    possible = [found for found, verdict in zip(usable, verdicts, strict=True) if verdict is None]
    named = [found for found in possible if found.path == _of_checkpoint_callback(archive)]
    counted = [found for found in possible if last.has_counted(found.count)]
    # RL Zoo keeps one file for a run, and its own loader gives that to every archive of the run.
    of_run = [f for f in possible if f.path.parent == run.folder and f.path.name in _ZOO_NAMES]
    if proven:
        return min(proven, key=lambda found: not last.has_counted(found.count))
    best = [] if needs_proof else named or counted or of_run
    return best[0] if len({found.path.read_bytes() for found in best}) == 1 else None


def _signs_of_normalising(archive: Path, shown: Normalised, run: ZooRun) -> list[str]:
    """What the archive itself and any config of RL Zoo's beside it say."""
    if run.normalises:
        return ["its config.yml says normalize"]
    if run.config and (shown != "yes" or run.config.get("normalize")):
        # A VecNormalize for rewards alone leaves the same trace in an on-policy archive.
        return []
    if shown in ("yes", "likely"):
        was = "was" if shown == "yes" else "seems to have been"
        return [f"it {was} trained under VecNormalize"]
    others = [other.folder for other in runs_beside(archive) if other.normalises]
    return [f"the config.yml in {folder} says normalize" for folder in others[:1]]


def _files_nearby(
    checkpoint: Checkpoint, last: LastStep, run: ZooRun, shown: Normalised
) -> tuple[list[_Candidate], list[str]]:
    """The VecNormalize files that fit the observation, and why each file there raises a doubt."""
    archive, space = checkpoint.path, checkpoint.obs_space
    assert space is not None
    leaves = leaves_of(space)
    candidates, doubts = [], []
    for path in _paths_nearby(archive, run, in_subfolders=shown != "no"):
        try:
            with reading(path):
                contents = open_contents(path)
                tree = contents.tree if contents else None
                name = os.path.relpath(path, archive.parent)
                statistics = _as_in_training(statistics_in(tree, name), last, None)
                if _is_vecnormalize(path):
                    candidate = _candidate(path, as_dict(tree), statistics, space)
                else:
                    candidate = None
        except RlzooError:
            if _is_vecnormalize(path):
                doubts.append(f"{path} cannot be read")
            continue
        try:
            if statistics.moments:
                match_to_observation(statistics, leaves, leaves)
        except RlzooError:
            if path.parent == run.folder:
                doubts.append(f"{path} does not fit its observation")
            continue
        if candidate:
            candidates.append(candidate)
        if statistics.moments:
            doubt = "was never updated" if statistics.never_updated else "may be another run's"
            doubts.append(f"{path} {doubt}")
    return candidates, doubts


def _candidate(
    path: Path, wrapper: dict[Any, Any], statistics: Statistics, space: Space[Any]
) -> _Candidate:
    if statistics.moments:
        count = next(iter(statistics.moments.values())).samples
    else:
        # Rewards are counted without the first reset.
        count = as_setting(as_dict(wrapper["ret_rms"])["count"]) + wrapper["num_envs"]
    newest = None
    # That of another environment may have other keys.
    with suppress(LookupError, TypeError, AttributeError):
        newest = batch_of(wrapper.get("old_obs"), space)
    return _Candidate(path, statistics, newest, count)


def _paths_nearby(archive: Path, run: ZooRun, in_subfolders: bool) -> list[Path]:
    """The files that may hold statistics: beside the archive, and in the folder of its run."""
    # A link such as latest.zip has them where it leads, or beside itself.
    home = archive.parent
    folders = [home, place_of(archive).parent, home / archive.stem, run.folder or home]
    paths = [_of_checkpoint_callback(archive)]
    paths += [path for folder in folders for path in sorted(folder.glob("*"))]
    if in_subfolders:
        paths += [path for name in _ZOO_NAMES for path in sorted(home.glob(f"*/{name}"))]
    distinct: dict[Path, Path] = {}
    for path in paths:
        with suppress(OSError):
            is_small = path.suffix.lower() in SUFFIXES and path.stat().st_size < SMALL_BYTES
            if path.is_file() and (is_small or _is_vecnormalize(path)):
                distinct.setdefault(place_of(path), path)
    ranked = sorted(distinct.values(), key=lambda path: not _is_vecnormalize(path))
    return ranked[:MOST_NEIGHBOURS]


def _of_checkpoint_callback(archive: Path) -> Path:
    return archive.with_name(re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", archive.stem) + ".pkl")


def _is_vecnormalize(path: Path) -> bool:
    """A pickle names its class in its first bytes."""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        return head.startswith(b"\x80") and b"VecNormalize" in head
    return False
