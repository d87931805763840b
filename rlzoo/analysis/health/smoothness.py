"""How fast a policy's deterministic action changes from one step to the next."""

import torch
from torch import Tensor

from rlzoo.analysis.health.policy import entry_name
from rlzoo.contract.action_distribution import ByLeaf
from rlzoo.contract.actions import NO_BOUND
from rlzoo.data.stream import Chunk
from rlzoo.spaces.leaves import Leaf

#: A smaller change, as a share of the range, is no flip.
LEAST_FLIP = 0.05


class EntryChanges:
    """Sums for each entry of one part of the action, over all agents."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        low, high = (torch.tensor(x, dtype=torch.float64).flatten() for x in leaf.bounds)
        is_bounded = (low.abs() < NO_BOUND) & (high.abs() < NO_BOUND) & (high > low)
        # Unbounded actions are trained to be of about unit size.
        self.range = torch.where(is_bounded, high - low, 2)
        #: The sum of the changes, the count of the flips, and the sum of the flips' sizes.
        self.changes, self.flips, self.flip_sizes = torch.zeros(3, leaf.size, dtype=torch.float64)
        #: How many steps followed another in their episode, and how many followed two.
        self.pairs = self.triples = 0
        self._last: tuple[Tensor, Tensor] | None = None

    def add(self, action: Tensor, chunk: Chunk) -> None:
        """`action` is [B, T, ...]. The last two steps are kept for the chunk that goes on."""
        action = action.double().reshape(*chunk.reset.shape, -1, self.leaf.size)
        reset = chunk.reset.cpu()
        if chunk.first or self._last is None:
            blank = torch.full_like(action[:, [0, 0]], torch.nan)
            self._last = blank, torch.ones_like(reset[:, [0, 0]])
        action, reset = torch.cat([self._last[0], action], 1), torch.cat([self._last[1], reset], 1)
        self._last = action[:, -2:], reset[:, -2:]
        moves = action.diff(dim=1) / self.range
        follows = ~reset[:, 1:, None] & moves.isfinite().all(-1)
        now = moves[:, 1:][follows[:, 1:]]
        self.pairs += len(now)
        self.changes += (now.abs() if self.leaf.continuous else now != 0).sum(0)
        both = follows[:, 1:] & follows[:, :-1]
        before, now = moves[:, :-1][both], moves[:, 1:][both]
        # A flip goes most of the way back. A fast gait turns often too, but moves on.
        size = before.abs().minimum(now.abs())
        flipped = (size > LEAST_FLIP) & ((before + now).abs() < size / 2)
        self.triples += len(now)
        self.flips += flipped.sum(0)
        self.flip_sizes += (size * flipped).sum(0)

    def name(self, place: int) -> str:
        return entry_name(self.leaf.key("action"), self.leaf.shape, place)


class ActionChanges:
    def __init__(self) -> None:
        self._parts: dict[str, EntryChanges] = {}

    def add(self, action: ByLeaf, chunk: Chunk) -> None:
        for leaf, values in action.items():
            if leaf.name not in self._parts:
                self._parts[leaf.name] = EntryChanges(leaf)
            self._parts[leaf.name].add(values, chunk)

    @property
    def boxes(self) -> list[EntryChanges]:
        return [part for part in self._parts.values() if part.leaf.continuous and part.triples]

    def mean_change(self) -> float | None:
        """Over all entries, as a share of the range. Another discrete action counts as 1."""
        changes = [part.changes / part.pairs for part in self._parts.values() if part.pairs]
        return float(torch.cat(changes).mean()) if changes else None

    def most_flips(self) -> float | None:
        """The share of the steps that are flips, in the Box entry that has the most."""
        return max((float(box.flips.max()) / box.triples for box in self.boxes), default=None)
