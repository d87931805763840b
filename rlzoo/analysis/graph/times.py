"""Measured time of each layer."""

import statistics
import time
from collections import Counter
from typing import Any

from rlzoo.contract.model import Model
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.modes import probing

_WARM_UP, _LEAST_PASSES, _SECONDS = 2, 5, 0.5


def layer_times(model: Model, batch: int, seq: int) -> dict[str, float]:
    """Median seconds in each called layer, its children included, for one eager pass on the CPU."""
    model.require_torch("timed layer by layer")
    passes: list[Counter[str]] = []
    starts: list[int] = []

    def enter(name: str) -> None:
        starts.append(time.perf_counter_ns())

    def leave(name: str, result: Any) -> None:
        passes[-1][name] += time.perf_counter_ns() - starts.pop()

    with probing(model, model.name), watching(model, enter, leave):
        arguments = (model.example_inputs(batch, seq), model.initial_state(batch), None)
        end = time.perf_counter() + _SECONDS
        while len(passes) < _WARM_UP + _LEAST_PASSES or time.perf_counter() < end:
            passes.append(Counter())
            model(*arguments)
    return {
        name: statistics.median(p[name] for p in passes[_WARM_UP:]) / 1e9 for name in passes[-1]
    }
