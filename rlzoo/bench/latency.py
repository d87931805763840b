"""One figure for a model's speed: the time of one action, from one observation."""

import statistics
import time
from dataclasses import dataclass

from rlzoo.bench.timing import without_collection
from rlzoo.bench.workloads import deciding, example_observations
from rlzoo.contract.model import Model
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.backends.table import backend_name, require_usable
from rlzoo.runtime.devices import CPU

_WARM_UP, _SECONDS, _LEAST_CALLS = 0.02, 0.2, 5


@dataclass(frozen=True)
class Latency:
    seconds: float
    backend: str


def usable_backend(name: str) -> str:
    """Refuse a back end that cannot run on this CPU, before any model is built for it."""
    name = backend_name(name)
    require_usable(name, CPU, "float32")
    return name


def measure_latency(model: Model, backend: str = "auto") -> Latency:
    """The median call of an Actor on the CPU, as a row of `bench --mode act --batch 1` has it."""
    actor = Actor(model, backend=backend, seed=0)
    decide = deciding(actor, model, example_observations(model, 1))

    def calls(seconds: float, least: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < least:
            decide()
            times.append(time.perf_counter() - start)
        return times

    with without_collection():
        calls(_WARM_UP, 1)
        return Latency(statistics.median(calls(_SECONDS, _LEAST_CALLS)), actor.backend)
