"""The fixed arrays through which an Actor feeds its back end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlzoo import memory
from rlzoo.contract.ports import FEEDBACK
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.loops import first_round, loops_run_by
from rlzoo.torch_tools.sizes import layer_widths, weight_bytes
from rlzoo.torch_tools.tensors import Inputs, float_reference


class Buffers:
    """Each input of a Step as a NumPy array to write to and a tensor to compute on.

    On the CPU both are the same memory. Elsewhere the arrays belong to `staged` tensors that a
    back end uploads, and the state has no array: it stays on the device.
    """

    def __init__(self, step: Step, batch: int) -> None:
        _require_room(step, batch)
        self.batch = batch
        self.device = float_reference(step).device
        self.tensors = {}
        for name, row in step.example(1).items():
            role = step.ports[name].role
            rows = row.expand(batch, *row.shape[1:])
            self.tensors[name] = rows.clone(memory_format=torch.contiguous_format)
            if role in FEEDBACK:
                self.tensors[name].zero_()
        self.state = {pair.entry: self.tensors[pair.before] for pair in step.state}
        self.staged = {}
        if self.device.type != "cpu":
            host = {n: x.cpu() for n, x in self.tensors.items() if step.ports[n].role != "state"}
            pinned = self.device.type == "cuda"
            self.staged = {name: x.pin_memory() if pinned else x for name, x in host.items()}
        self.arrays = {name: x.numpy() for name, x in (self.staged or self.tensors).items()}

    @contextmanager
    def trial(self, feeds: Inputs) -> Iterator[None]:
        """Hold these inputs for the block. Afterwards they and the state are as they were."""
        written = {name: self.staged.get(name, self.tensors[name]) for name in feeds}
        before = [(x, x.clone()) for x in (*written.values(), *self.state.values())]
        try:
            for name, target in written.items():
                target.copy_(feeds[name])
            yield
        finally:
            for target, value in before:
                target.copy_(value)


def _require_room(step: Step, batch: int) -> None:
    model = step.model
    with torch.no_grad(), loops_run_by(first_round), layer_widths(model, 2) as widths:
        model(model.example_inputs(2, 1), model.initial_state(2), None)
    values = sum(math.prod(port.shape) for port in step.ports.values())
    # Generous room for activations, which the back ends allocate as they please.
    row_bytes = 4 * (8 * values + 2 * max(widths, default=0))
    what = f"an Actor for {batch:,} environments"
    memory.require(batch * row_bytes + weight_bytes(model), what, "Use fewer environments.")
