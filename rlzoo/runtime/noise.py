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


class EpisodeNoise(Noise):
    """Each environment has generators of its own, so its noise depends only on its seed."""

    def __init__(self, ports: Iterable[StepPort], buffers: Buffers) -> None:
        self._ports = [port for port in ports if port.role in ("gumbel", "noise")]
        self._targets = [buffers.arrays[port.name] for port in self._ports]
        values = sum(math.prod(port.shape) for port in self._ports)
        self._steps = min(max(_BLOCK_VALUES // max(values, 1), 1), 64)
        self._blocks = [np.zeros((self._steps, *x.shape), np.float32) for x in self._targets]
        self._generators: dict[int, list[np.random.Generator]] = {}
        self._position, self.used = 0, True

    def seed(self, env: int, seed: int) -> None:
        """Start this environment's noise anew from the next call."""
        # The extra numbers keep it apart from the environment's own default_rng(seed).
        keys = ([seed, 1, number] for number in range(len(self._ports)))
        self._generators[env] = [np.random.default_rng(key) for key in keys]
        self._fill(env)
        self.used = True

    def renew(self) -> None:
        if not self.used:
            return
        if self._position == self._steps:
            self._position = 0
            for env in self._generators:
                self._fill(env)
        for target, block in zip(self._targets, self._blocks, strict=True):
            target[...] = block[self._position]
        self._position, self.used = self._position + 1, False

    def _fill(self, env: int) -> None:
        for port, block, rng in zip(self._ports, self._blocks, self._generators[env], strict=True):
            rest = block[self._position :, env]
            rest[...] = _sample(port, rest.size, rng).reshape(rest.shape)


def _sample(port: StepPort, count: int, rng: np.random.Generator) -> np.ndarray:
    if port.role == "gumbel":
        # A sample of exactly 0 would give infinite noise, which beats any mask.
        gumbel: np.ndarray = -np.log(np.maximum(rng.standard_exponential(count, np.float32), 1e-20))
        return gumbel
    return rng.standard_normal(count, np.float32)


def _stream(port: StepPort, batch: int, rng: np.random.Generator) -> Iterator[memoryview]:
    """Endless Gumbel or unit normal noise: the flat values of one step at a time.

    It is drawn in blocks, since each draw has a fixed cost, and a memoryview is copied in a
    fraction of the time that a small array takes.
    """
    size = batch * math.prod(port.shape)
    count = max(1, _BLOCK_VALUES // size) * size
    while True:
        values = _sample(port, count, rng).data
        for start in range(0, count, size):
            yield values[start : start + size]
