"""An Actor's random numbers, which every back end takes as inputs."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import StepPort

_BLOCK_VALUES = 16_384


class Noise:
    def __init__(self, ports: Iterable[StepPort], buffers: Buffers, seed: int | None) -> None:
        rng = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        self._streams = [
            (buffers.arrays[port.name].reshape(-1).data, _stream(port, buffers.batch, rng))
            for port in ports
            if port.role in ("gumbel", "noise")
        ]
        #: A refused call leaves its noise to the next, so that it does not change a seeded run.
        self.used = True

    def renew(self) -> None:
        if self.used:
            for target, stream in self._streams:
                target[:] = next(stream)
            self.used = False


def _stream(port: StepPort, batch: int, rng: np.random.Generator) -> Iterator[memoryview]:
    """Endless Gumbel or unit normal noise: the flat values of one step at a time.

    It is drawn in blocks, since each draw has a fixed cost, and a memoryview is copied in a
    fraction of the time that a small array takes.
    """
    size = batch * math.prod(port.shape)
    count = max(1, _BLOCK_VALUES // size) * size
    while True:
        if port.role == "gumbel":
            # A draw of exactly 0 would give infinite noise, which beats any mask.
            block = -np.log(np.maximum(rng.standard_exponential(count, np.float32), 1e-20))
        else:
            block = rng.standard_normal(count, np.float32)
        values = block.data
        for start in range(0, count, size):
            yield values[start : start + size]
