"""Measured time of each layer."""

import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch import nn

from rlzoo.contract.model import Model
from rlzoo.torch_tools.modes import probing

_WARM_UP, _LEAST_PASSES, _SECONDS = 2, 5, 0.5


def layer_times(model: Model, batch: int, seq: int) -> dict[str, float]:
    """Median seconds in each called layer, its children included, for one eager pass on the CPU."""
    names = {m: n for n, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
    passes: list[Counter[str]] = []
    starts: list[int] = []

    def leave(module: nn.Module, *_: Any) -> None:
        passes[-1][names[module]] += time.perf_counter_ns() - starts.pop()

    handles = [
        m.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter_ns())) for m in names
    ]
    handles += [module.register_forward_hook(leave) for module in names]
    try:
        with probing(model, model.name):
            arguments = (model.example_inputs(batch, seq), model.initial_state(batch), None)
            end = time.perf_counter() + _SECONDS
            while len(passes) < _WARM_UP + _LEAST_PASSES or time.perf_counter() < end:
                passes.append(Counter())
                model(*arguments)
    finally:
        for handle in handles:
            handle.remove()
    return {
        name: statistics.median(p[name] for p in passes[_WARM_UP:]) / 1e9 for name in passes[-1]
    }
