"""Finding the runs of consecutive steps in a batch, whichever sampler made it.

TorchRL's losses treat the last batch axis as time, also for a shuffled batch, and mark no episode
starts among the next observations. So each step carries a number: random at the start of an
episode, and one more at each later step. Zero stands for a step that no actor has numbered.
"""

import torch
from torch import Tensor

_LONGEST_EPISODE = 2**31


def first_numbers(like: Tensor) -> Tensor:
    return torch.randint_like(like, 1, 2**31) * _LONGEST_EPISODE


def is_first(numbers: Tensor) -> Tensor:
    return (numbers > 0) & (numbers % _LONGEST_EPISODE == 0)


class Runs:
    """Lays [..., T] steps out as [runs, longest run], padded with each run's last step."""

    def __init__(self, is_init: Tensor, numbers: Tensor) -> None:
        before, after = numbers[..., :-1], numbers[..., 1:]
        follows = (after == before + 1) | ((before == 0) & (after == 0))
        starts = is_init.clone()
        starts[..., 0] = True
        starts[..., 1:] |= ~follows
        starts = starts.flatten()
        #: Where each run starts, among the flattened steps.
        self.first = starts.nonzero().squeeze(1)
        last = torch.cat([self.first[1:], self.first.new_tensor([len(starts)])]) - 1
        offsets = torch.arange(int((last - self.first).max()) + 1, device=starts.device)
        self.index = torch.minimum(self.first[:, None] + offsets, last[:, None])
        self.run = starts.cumsum(0) - 1
        self.offset = torch.arange(len(starts), device=starts.device) - self.first[self.run]

    def spread(self, steps: Tensor) -> Tensor:
        """[steps, ...] -> [runs, longest run, ...]"""
        return steps[self.index]

    def gather(self, runs: Tensor) -> Tensor:
        """[runs, longest run, ...] -> [steps, ...]"""
        return runs[self.run, self.offset]
