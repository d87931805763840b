"""One pass of a model that torchinfo and our own recorder both watch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torchinfo
from torch import Tensor, nn
from torchinfo import ModelStatistics

from rlzoo import limits
from rlzoo.analysis.counting.costs import Costs
from rlzoo.errors import RlzooError, first_line
from rlzoo.graph.nodes import Node
from rlzoo.graph.recorder import Recorder
from rlzoo.graph.size_limits import PassLimit, PassTooLarge
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.nested import tensors_in

# A model may loop over the steps, and torchinfo prints a row for each call of a layer.
_SPARE_CALLS = 20_000
_COLUMNS = ("output_size", "num_params", "mult_adds")


def run_torchinfo(
    costs: Costs, batch: int, seq: int, depth: int | None
) -> tuple[ModelStatistics, list[Node]]:
    """What torchinfo makes of a pass of this size, and the torch calls of that same pass."""
    model = costs.trace.model
    settings: dict[str, Any] = {
        "depth": depth or limits.LAYERS,
        "row_settings": ("depth", "var_names"),
        "col_width": 20,
        "verbose": 0,
    }
    if not model.runs:
        return torchinfo.summary(model, col_names=["num_params"], **settings), []
    if not costs.on_meta:
        costs.require_room(batch, seq)
    recorder = Recorder(model)
    try:
        with (
            probing(model, model.name),
            without_validation(),
            torch.random.fork_rng(devices=[]),
            _readable_outputs(model),
            recorder.following_layers(),
        ):
            noise = model.sample_noise(batch, seq, torch.Generator().manual_seed(0))
            given = [model.example_inputs(batch, seq) | noise, model.initial_state(batch)]
            most_calls = 2 * len(costs.trace.nodes) + _SPARE_CALLS
            with PassLimit(float("inf"), most_calls), recorder.recording(inside_torchscript=True):
                return _summary(model, given, settings), recorder.nodes
    except PassTooLarge:
        raise RlzooError(
            f"--torchinfo needs a whole pass of {model.name}, and one over {batch:,} x {seq:,} "
            "steps is too long. Use a smaller --batch or --seq."
        ) from None


def _summary(model: nn.Module, given: list[Any], settings: dict[str, Any]) -> ModelStatistics:
    try:
        return torchinfo.summary(model, input_data=given, col_names=_COLUMNS, **settings)
    except RuntimeError as error:
        raise RlzooError(
            f"torchinfo cannot read this network: {first_line(error.__cause__ or error)}\n"
            "Without --torchinfo, inspect shows its own table."
        ) from error


@contextmanager
def _readable_outputs(model: nn.Module) -> Iterator[None]:
    """Show torchinfo a tensor where a layer returns what it refuses, such as a distribution.

    One hook swaps the result ahead of torchinfo's, and another swaps it back behind it.
    """
    layers = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    results: list[Any] = []

    def swap(layer: nn.Module, arguments: Any, result: Any) -> Any:
        results.append(result)
        return None if result is None else _shown(result)

    def swap_back(layer: nn.Module, arguments: Any, shown: Any) -> Any:
        return results.pop()

    def behind_torchinfo(layer: nn.Module, arguments: Any) -> None:
        starting.remove()
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(swap_back))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(swap))
        starting = hooks.enter_context(model.register_forward_pre_hook(behind_torchinfo))
        yield


def _shown(result: Any) -> Any:
    """The result if torchinfo finds a tensor where it looks, or else the first that it holds."""
    first = result
    if isinstance(first, dict) and first:
        first = list(first.values())[-1]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, Tensor) and first.dim():
        return result
    # It multiplies a layer's weights by the first axis, so there has to be one.
    return torch.atleast_1d(next(iter(tensors_in(result).values()), torch.empty(0)))
