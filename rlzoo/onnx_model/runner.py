"""Running a graph on a batch of any size, whatever size it was exported with."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from rlzoo.errors import RlzooError, first_line
from rlzoo.onnx_model.arrays import Values, as_dtype, library_of
from rlzoo.onnx_model.graph import OnnxGraph, TensorInfo
from rlzoo.onnx_model.inputs import BatchedValue
from rlzoo.onnx_model.names import is_mask
from rlzoo.onnx_model.sessions import session
from rlzoo.torch_tools.tensors import Array, Arrays
from rlzoo.torch_tools.tolerance import Tolerance


class GraphRunner:
    """Takes and returns batch-first arrays, by the names of the graph's values.

    It never changes, so the copies of a model share it and its sessions.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        inputs: Sequence[BatchedValue],
        outputs: Sequence[BatchedValue],
        batch: int,
    ) -> None:
        self.graph, self.inputs, self.batch = graph, inputs, batch
        self.outputs = list({slot.name: slot for slot in outputs}.values())
        self._names = [slot.name for slot in self.outputs]
        self._sessions: dict[tuple[int, bool], Any] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def __call__(self, feeds: Mapping[str, Array], rows: int, threads: int | None = None) -> Arrays:
        threads = threads or torch.get_num_threads()
        if rows == self.batch or (rows > self.batch and self.takes_any_batch):
            return self._call(feeds, rows, threads)
        return self._in_turns(feeds, rows, threads)

    def in_one_call(self) -> Self:
        """A runner that passes the whole batch in one call, as the file's own user may."""
        runner = copy.copy(self)
        runner.takes_any_batch = True
        return runner

    @cached_property
    def takes_any_batch(self) -> bool:
        """Whether one call on a larger batch gives what several calls do, as it mostly does."""
        # Two sizes, since one may happen to equal another axis.
        return self._takes(2 * self.batch + 1) and self._takes(2 * self.batch + 3)

    @cached_property
    def takes_one_row(self) -> bool:
        return self.batch == 1 or (self.takes_any_batch and self._takes(1))

    def _takes(self, rows: int) -> bool:
        if any(slot.axis is None for slot in self.inputs):
            return False
        feeds, threads = self.trial_feeds(rows), torch.get_num_threads()
        try:
            return agree(self._call(feeds, rows, threads), self._in_turns(feeds, rows, threads))
        except RlzooError:
            return False

    def trial_feeds(self, rows: int) -> Arrays:
        rng = np.random.default_rng(0)
        feeds: Arrays = {}
        for slot in self.inputs:
            shape, top = (rows, *slot.row), 256 if slot.dtype == np.uint8 else 2
            values = (
                rng.normal(size=shape) if slot.dtype.kind == "f" else rng.integers(0, top, shape)
            )
            # Masked scores are so large that they would hide any difference.
            feeds[slot.name] = np.ones(shape) if is_mask(slot.name) else values
        return feeds

    def _in_turns(self, feeds: Mapping[str, Array], rows: int, threads: int) -> Arrays:
        turns = []
        for start in range(0, rows, self.batch):
            end = start + self.batch
            # The last row fills up a turn that is short.
            which = slice(start, end) if end <= rows else np.arange(start, end).clip(max=rows - 1)
            turns.append(self._call({n: x[which] for n, x in feeds.items()}, self.batch, threads))
        join = library_of(turns[0][self._names[0]]).concatenate
        return {name: join([turn[name] for turn in turns])[:rows] for name in self._names}

    def results(self, given: Mapping[str, Values], rows: int, threads: int) -> list[Values]:
        """One call, on values in the graph's own shapes."""
        key = (threads, rows == self.batch)
        running = self._sessions.get(key) or self._start(*key)
        return running.run(self._names, given)  # type: ignore[no-any-return]

    def _call(self, feeds: Mapping[str, Array], rows: int, threads: int) -> Arrays:
        try:
            given = {slot.name: packed(slot, feeds[slot.name], rows) for slot in self.inputs}
            results = zip(self.outputs, self.results(given, rows, threads), strict=True)
            return {slot.name: _unpacked(slot, value, rows) for slot, value in results}
        except RlzooError:
            raise
        except Exception as error:
            raise RlzooError(f"ONNX Runtime fails on these inputs: {first_line(error)}") from error

    def _start(self, threads: int, fixed: bool) -> Any:
        """With fixed sizes, ONNX Runtime works out all shapes beforehand."""
        inputs = []
        for slot in self.inputs:
            dims = (n if fixed or i != slot.axis else "rows" for i, n in enumerate(slot.shape))
            inputs.append(TensorInfo(slot.name, slot.dtype, tuple(dims)))
        part = self.graph.part(inputs, self._names).SerializeToString()
        return self._sessions.setdefault((threads, fixed), session(part, threads))


def agree(got: Arrays, wanted: Arrays) -> bool:
    """Whether they differ by no more than rounding."""
    for name, value in wanted.items():
        ours, exact = (torch.from_numpy(np.array(x, np.float64)) for x in (got[name], value))
        # A file may mask with any large number, which says nothing of the others' rounding.
        size = np.abs(exact[exact.abs() < 1e4].numpy()).max(initial=1e-2)
        if not Tolerance(1e-5, size, per_entry=True).allows(ours, exact):
            return False
    return True


def packed(slot: BatchedValue, value: Values, rows: int) -> Values:
    """[rows, ...] -> the shape and dtype that the graph takes."""
    value = as_dtype(value, slot.dtype)
    if slot.axis is None or rows == slot.shape[slot.axis] == 1:
        return value.reshape(slot.shape)
    return library_of(value).moveaxis(value.reshape(rows, *slot.row), 0, slot.axis)


def _unpacked(slot: BatchedValue, value: Values, rows: int) -> Values:
    """[rows, values]"""
    if rows == 1:
        return value.reshape(1, slot.size)
    if slot.axis is None or math.prod(value.shape) == slot.size:
        # Such as a log-std that does not depend on the observation.
        return library_of(value).tile(value.reshape(1, slot.size), (rows, 1))
    if value.shape[slot.axis] != rows:
        raise ValueError(f"{slot.name} does not have a row for each observation")
    return library_of(value).moveaxis(value, slot.axis, 0).reshape(rows, slot.size)
