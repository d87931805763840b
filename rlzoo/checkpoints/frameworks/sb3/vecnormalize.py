"""Finding the VecNormalize statistics that belong to an SB3 policy, or asking for them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rlzoo import limits
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import reading
from rlzoo.checkpoints.containers.pickled_values import as_setting
from rlzoo.checkpoints.containers.pickles import as_dict, read_pickle
from rlzoo.checkpoints.frameworks.sb3.last_observations import (
    LastStep,
    Normalised,
    ObservationBatch,
    batch_of,
)
from rlzoo.checkpoints.frameworks.sb3.rl_zoo import ZooRun
from rlzoo.checkpoints.statistics import Statistics, placed, with_default_clip
from rlzoo.checkpoints.statistics_files import SB3_CLIP, statistics_in
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes
from rlzoo.questions import NO_STATISTICS, Question, missing_statistics
from rlzoo.spaces.leaves import leaves_of

_MOST_NEIGHBOURS, _HEAD_BYTES = 200, 256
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
    rows: float


def settle_statistics(checkpoint: Checkpoint, last: LastStep, run: ZooRun, is_given: bool) -> None:
    """Unless --normalize `is_given`: take those that belong to it, or ask if any are missing."""
    assert checkpoint.obs_space is not None
    shown = last.normalised(checkpoint.obs_space)
    clip = SB3_CLIP if shown == "yes" or run.normalises else None
    checkpoint.as_in_training = partial(_as_in_training, last=last, clip=clip)
    if is_given or shown == "no":
        return
    if last.stacks_frames and last.starts_at_zero:
        checkpoint.questions.append(Question(_ZERO_START, "normalize", (NO_STATISTICS,)))
        return
    candidates = list(_candidates(checkpoint, last))
    if own := _own(candidates, checkpoint.path, last, run):
        checkpoint.statistics = own.statistics
        if last.steps and own.rows > 1.01 * last.steps + 1000:
            checkpoint.notes.append(
                f"The archive is of step {last.steps:,}, and its run's statistics are of "
                f"{own.rows:,.0f} observations."
            )
    elif run.normalises is False and (shown != "yes" or run.config.get("normalize")):
        # A VecNormalize for rewards alone leaves the same trace in an on-policy archive.
        return
    elif evidence := _evidence(shown, run, candidates):
        checkpoint.questions.append(missing_statistics(evidence))
    elif last.off_policy and last.steps:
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
    candidates: list[_Candidate], archive: Path, last: LastStep, run: ZooRun
) -> _Candidate | None:
    """The file that the best evidence points to, unless that evidence fits several that differ."""
    usable = [found for found in candidates if not found.statistics.never_updated]
    verdicts = [last.came_from(found.statistics, found.newest) for found in usable]
    proven = [found for found, verdict in zip(usable, verdicts, strict=True) if verdict]
    possible = [found for found, verdict in zip(usable, verdicts, strict=True) if verdict is None]
    named = [found for found in possible if found.path == _of_checkpoint_callback(archive)]
    counted = [found for found in possible if last.has_counted(found.rows)]
    # RL Zoo keeps one file for a run, and its own loader gives that to every archive of the run.
    of_run = [f for f in possible if f.path.parent == run.folder and f.path.name in _ZOO_NAMES]
    if proven:
        return min(proven, key=lambda found: not last.has_counted(found.rows))
    best = named or counted or of_run
    return best[0] if len({found.path.read_bytes() for found in best}) == 1 else None


def _evidence(shown: Normalised, run: ZooRun, candidates: list[_Candidate]) -> str:
    """Why statistics seem to be missing; empty if they do not."""
    reasons = []
    if run.normalises:
        reasons.append("its config.yml says normalize")
    elif shown != "unknown":
        was = "was" if shown == "yes" else "seems to have been"
        reasons.append(f"it {was} trained under VecNormalize")
    for found in [found for found in candidates if found.statistics.moments][:3]:
        doubt = "was never updated" if found.statistics.never_updated else "may be another run's"
        reasons.append(f"{found.path} {doubt}")
    return "; ".join(reasons)


def _candidates(checkpoint: Checkpoint, last: LastStep) -> Iterator[_Candidate]:
    archive, space = checkpoint.path, checkpoint.obs_space
    assert space is not None
    leaves, home = leaves_of(space), archive.parent
    near = [*sorted(home.glob("*.pkl")), *sorted(home.glob("*/vecnormalize.pkl"))]
    if (own := _of_checkpoint_callback(archive)).is_file():
        near.insert(0, own)
    for path in list(dict.fromkeys(near))[:_MOST_NEIGHBOURS]:
        with suppress(RlzooError), reading(path):
            if not _is_vecnormalize(path):
                continue
            wrapper = read_pickle(read_bytes(path, limits.METADATA_BYTES))
            state, found = as_dict(wrapper), statistics_in(wrapper, str(path.relative_to(home)))
            found = _as_in_training(found, last, None)
            if found.moments:
                placed(found, leaves, leaves)
                rows = next(iter(found.moments.values())).rows
            else:
                # Rewards are counted without the first reset.
                rows = as_setting(as_dict(state["ret_rms"])["count"]) + state["num_envs"]
            yield _Candidate(path, found, batch_of(state.get("old_obs"), space), rows)


def _of_checkpoint_callback(archive: Path) -> Path:
    return archive.with_name(re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", archive.stem) + ".pkl")


def _is_vecnormalize(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"VecNormalize" in file.read(_HEAD_BYTES)
