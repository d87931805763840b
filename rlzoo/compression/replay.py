"""The latest labelled steps, in a fixed amount of memory."""

import torch
from torch import Tensor

from rlzoo.data.stream import Chunk
from rlzoo.torch_tools.tensors import Tensors

MOST_STEPS, MOST_BYTES = 2**18, 2**29


class Replay:
    """A ring for each environment, in which its steps lie in order."""

    def __init__(self, first: Chunk) -> None:
        self.streams = len(first.reset)
        step_bytes = sum(x[0, 0].numel() * x.itemsize for x in first.inputs.values())
        steps = min(MOST_STEPS, MOST_BYTES // step_bytes)
        self.length = max(steps // self.streams, first.reset.shape[1])
        self._inputs = {
            name: x.new_empty(self.streams, self.length, *x.shape[2:])
            for name, x in first.inputs.items()
        }
        self._reset = torch.zeros(self.streams, self.length, dtype=torch.bool)
        #: How many steps each ring has ever been given. A time counts from the first of them.
        self.end = 0
        self.add(first)

    @property
    def start(self) -> int:
        """The time of the oldest step that is still held."""
        return max(self.end - self.length, 0)

    def add(self, chunk: Chunk) -> None:
        places = (self.end + torch.arange(chunk.reset.shape[1])) % self.length
        for name, ring in self._inputs.items():
            ring[:, places] = chunk.inputs[name]
        self._reset[:, places] = chunk.reset
        self.end += len(places)

    def at(self, streams: Tensor, times: Tensor) -> tuple[Tensors, Tensor]:
        """The inputs and resets for [B] streams at [B, T] times."""
        places = (streams[:, None] * self.length + times % self.length).flatten()

        def taken(ring: Tensor) -> Tensor:
            return ring.flatten(0, 1).index_select(0, places).view(*times.shape, *ring.shape[2:])

        return {name: taken(ring) for name, ring in self._inputs.items()}, taken(self._reset)

    def random_steps(self, count: int) -> tuple[Tensors, Tensor]:
        """As [count, 1]."""
        times = torch.randint(self.start, self.end, (count, 1))
        return self.at(torch.randint(self.streams, (count,)), times)

    def episode_starts(self, last: int) -> Tensor:
        """[N, 2]: the stream and time of each start up to `last`, or else of the oldest steps."""
        starts = self._reset[:, torch.arange(self.start, last + 1) % self.length]
        if not starts.any():
            starts[:, 0] = True
        return starts.nonzero() + torch.tensor([0, self.start])


class Windows:
    """Readers that each go through a ring from the start of an episode, one window at a time.

    So the hidden state that a student carries from window to window is the one that it would have.
    """

    def __init__(self, replay: Replay, count: int, steps: int) -> None:
        self._replay, self._steps = replay, steps
        self._streams = torch.zeros(count, dtype=torch.int64)
        self._times = torch.full((count,), -1)

    def next(self) -> tuple[Tensors, Tensor]:
        replay = self._replay
        steps = min(self._steps, replay.end - replay.start)
        lost = (self._times < replay.start) | (self._times + steps > replay.end)
        if lost.any():
            starts = replay.episode_starts(replay.end - steps)
            chosen = starts[torch.randint(len(starts), (int(lost.sum()),))]
            self._streams[lost], self._times[lost] = chosen.unbind(1)
        inputs, reset = replay.at(self._streams, self._times[:, None] + torch.arange(steps))
        reset[:, 0] |= lost
        self._times += steps
        return inputs, reset
