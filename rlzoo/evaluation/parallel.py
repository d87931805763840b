"""Sharing episodes among processes, through joblib."""

import io
import json
import marshal
import math
import os
import pickle
import sys
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from rlzoo.errors import RlzooError, first_line
from rlzoo.evaluation.episodes import EpisodeResult, EpisodeWrapper, Player
from rlzoo.guard.callers import PRIVATE
from rlzoo.guard.scope import guard

# More tasks report progress more often, and fewer keep the batch fuller.
_MOST_TASKS_PER_JOB = 16

# A worker keeps its Player from one task to the next.
_worker = threading.local()


@dataclass(frozen=True)
class _Shipment:
    """What a worker needs to make the same Player."""

    key: str
    #: The Setup, and the environment's entry in Gymnasium's registry, which a worker may lack.
    setup: bytes
    #: Relative names of files stay valid in a worker that was started in another folder.
    folder: str
    runs_user_code: bool


def play_in_parallel(
    player: Player,
    seeds: Sequence[int],
    report: Callable[[EpisodeResult], None],
    wrapper: EpisodeWrapper | None,
    jobs: int,
) -> None:
    """As `player.play`, in the workers of joblib's current back end."""
    import joblib

    shipment, workers = _ship(player), joblib.effective_n_jobs(jobs)
    rounds = min(math.ceil(len(seeds) / (player.batch * workers)), _MOST_TASKS_PER_JOB)
    parts = [part.tolist() for part in np.array_split(seeds, rounds * workers) if len(part)]
    try:
        parallel = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
    except ValueError:
        # Some back ends give their results only at the end.
        parallel = joblib.Parallel(jobs, batch_size=1)
    waiting = set(seeds)

    def report_once(result: EpisodeResult) -> None:
        if result.seed in waiting:
            waiting.remove(result.seed)
            report(result)

    with (
        tempfile.TemporaryDirectory(prefix="rlzoo-", ignore_cleanup_errors=True) as folder,
        warnings.catch_warnings(),
    ):
        # joblib warns of the tasks that an error or Ctrl-C leaves undone.
        warnings.filterwarnings("ignore", module="joblib")
        tasks = (joblib.delayed(_play)(shipment, part, wrapper, folder) for part in parts)
        try:
            for results in parallel(tasks):
                for result in results:
                    report_once(result)
        finally:
            if waiting:
                for result in _logged_episodes(folder):
                    report_once(result)


def _logged_episodes(folder: str) -> Iterator[EpisodeResult]:
    for log in Path(folder).iterdir():
        # A worker may have been ended in the middle of its last line.
        *lines, _ = log.read_bytes().split(b"\n")
        yield from (EpisodeResult(*json.loads(line)) for line in lines)


def _ship(player: Player) -> _Shipment:
    # A worker on another machine must not fall back on another back end.
    setup = replace(player.setup, backend=player.actor.backend)
    spec = player.pool.spec and gymnasium.registry.get(player.pool.spec.id)
    # No other process can import the modules that rlzoo has made of a user's files.
    own = [module for name, module in list(sys.modules.items()) if name.startswith(PRIVATE)]
    with ExitStack() as stack:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(packed := io.BytesIO()).dump((setup, spec))
        except Exception as error:
            raise RlzooError(
                f"{setup.model.name} or its environment cannot be sent to another process: "
                f"{first_line(error)}\nUse one job, or give a function that makes the environment."
            ) from error
    return _Shipment(uuid.uuid4().hex, packed.getvalue(), str(Path.cwd()), bool(own))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names in code, which cloudpickle drops and a user's network is read by."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _play(
    shipment: _Shipment, seeds: list[int], wrapper: EpisodeWrapper | None, folder: str
) -> list[EpisodeResult]:
    """Each episode is also logged in `folder`, since Ctrl-C ends a task without its result."""
    if getattr(_worker, "key", None) != shipment.key:
        _worker.player, _worker.key = _unpack(shipment), shipment.key
    results: list[EpisodeResult] = []

    def finish(result: EpisodeResult) -> None:
        results.append(result)
        # A worker on another machine has no such folder.
        with suppress(OSError), Path(folder, f"{seeds[0]}.jsonl").open("ab") as log:
            log.write(f"{json.dumps(astuple(result))}\n".encode())

    _worker.player.play(seeds, finish, wrapper)
    return results


def _unpack(shipment: _Shipment) -> Player:
    if hasattr(_worker, "player"):
        _worker.player.close()
    with suppress(OSError):
        os.chdir(shipment.folder)
    if shipment.runs_user_code:
        guard.enable()
    # It was pickled by this very program, a moment ago.
    setup, spec = pickle.loads(shipment.setup)
    if spec:
        gymnasium.registry.setdefault(spec.id, spec)
    return Player(setup)
