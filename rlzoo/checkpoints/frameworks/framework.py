"""What the reader of a framework declares, and the checkpoint that it becomes."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.contents import Checkpoint, Rebuilt
from rlzoo.checkpoints.counting import Count, statistics
from rlzoo.checkpoints.frameworks.network import Network, Side
from rlzoo.checkpoints.frameworks.placement import translate
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle, RlzooError, first_line, shorten
from rlzoo.torch_tools.tensors import Tensors

_NOT_THE_ACTORS = re.compile(
    "critic|privileged|teacher|value|reward|return|assymetric|state_preprocessor|amp_|rnd_|disc"
)


@dataclass(frozen=True)
class Saved:
    path: Path
    #: What torch.save was given.
    content: Any
    #: By dotted name, without an optimiser's, and without the prefix that torch.compile adds.
    tensors: Tensors

    @classmethod
    def of(cls, path: Path, content: Any, tensors: Tensors) -> "Saved":
        return cls(path, content, {n.replace("_orig_mod.", ""): x for n, x in tensors.items()})

    def has(self, *prefixes: str) -> bool:
        """Whether there is a tensor under any of these."""
        return any(prefix in self.tensors or self._span(prefix) for prefix in prefixes)

    def under(self, prefix: str) -> Tensors:
        """Those tensors, in the file's order, by the rest of their names."""
        found = sorted((self._sorted[n] for n in self._span(prefix)), key=lambda pair: pair[1])
        return {name[len(prefix) + 1 :]: self.tensors[name] for name, _ in found}

    def _span(self, prefix: str) -> range:
        # In sorted order, a slash comes right after a dot.
        return range(*(bisect_left(self._sorted, (prefix + end, 0)) for end in "./"))

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        return sorted((name, place) for place, name in enumerate(self.tensors))


@dataclass(frozen=True)
class Framework:
    name: str
    recognises: Callable[[Saved], bool]
    #: It must hold also for a network that cannot be rebuilt.
    count: Callable[[Saved], Count]
    #: Called anew with whatever the user says. Raises Obstacle for a network that is not standard.
    network: Callable[[Saved, Told], Network]
    #: A sentence for the error that asks, on where the library keeps the answers.
    hint: str = ""

    def checkpoint(self, saved: Saved) -> Checkpoint:
        checkpoint = Checkpoint(saved.path, self.name, saved.tensors, *self.count(saved))
        checkpoint.hint = self.hint
        return rebuilt_from(checkpoint, lambda told: self._network(saved, told))

    def _network(self, saved: Saved, told: Told) -> Network:
        network = self.network(saved, told)
        network.warnings += _lost_statistics(saved, network)
        return network


def _lost_statistics(saved: Saved, network: Network) -> list[str]:
    """A warning if there are signs of a normaliser, and the actor has none."""
    actor = Side.of(network.actor)
    if any(stream.normaliser for stream in actor.streams.values()):
        return []
    for name in statistics(saved.tensors):
        fits = saved.tensors[name].numel() == actor.inputs
        if fits and name.endswith("mean") and not _NOT_THE_ACTORS.search(name):
            return [
                f"{saved.path} holds {shorten(name)}, which its library does not save, so rlzoo "
                "cannot apply it. If that normalised the observations, the actions on raw ones "
                "are wrong."
            ]
    lost = (
        f"The config of {saved.path} says that observations were normalised, but the file holds "
        "no statistics. Its actions on raw observations are wrong."
    )
    return [lost] * network.normalised


def rebuilt_from(checkpoint: Checkpoint, describe: Callable[[Told], Network]) -> Checkpoint:
    """The checkpoint, with a translation that follows what the user says of it."""

    def rebuild(told: Told) -> Rebuilt:
        try:
            network = describe(told)
            translation, obs_space = translate(network, told)
        except RlzooError:
            raise
        except (
            LookupError,
            TypeError,
            AttributeError,
            ValueError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            raise Obstacle(
                f"its tensors and settings are not those of a standard network of "
                f"{checkpoint.source} ({first_line(error)})"
            ) from error
        checkpoint.warnings = network.warnings
        return Rebuilt(translation, obs_space, network.act_space)

    checkpoint.rebuild = rebuild
    checkpoint.tell(Told(checkpoint.path))
    return checkpoint
