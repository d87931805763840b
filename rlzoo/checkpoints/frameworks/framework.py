"""What the reader of a framework declares, and the checkpoint that it becomes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.checkpoint import Checkpoint, Rebuilt
from rlzoo.checkpoints.containers.named_tensors import loose_values
from rlzoo.checkpoints.containers.reparametrised import without_masks
from rlzoo.checkpoints.counting import ParameterCount
from rlzoo.checkpoints.policy.network import Network, SavedTower
from rlzoo.checkpoints.policy.placement import translate
from rlzoo.checkpoints.statistics import stray_statistics, with_default_clip
from rlzoo.custom.trained_attributes import Value
from rlzoo.errors import RebuildError, RlzooError, first_line, shorten
from rlzoo.questions import missing_statistics
from rlzoo.torch_tools.tensors import Tensors


@dataclass(frozen=True)
class Saved:
    path: Path
    #: What torch.save was given.
    content: Any
    #: By dotted name, without an optimiser's, pruning masks, or the prefix of torch.compile.
    tensors: Tensors

    @classmethod
    def of(cls, path: Path, content: Any, tensors: Tensors) -> "Saved":
        plain = without_masks(tensors).items()
        return cls(path, content, {n.replace("_orig_mod.", ""): x for n, x in plain})

    @cached_property
    def values(self) -> dict[str, Value]:
        """The tensors, and the arrays and numbers beside them."""
        return loose_values(self.content) | self.tensors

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
    count: Callable[[Saved], ParameterCount]
    #: Called anew with whatever the user says. Raises Obstacle for a network that is not standard.
    network: Callable[[Saved, Answers], Network]
    #: A sentence for the error that asks, on where the library keeps the answers.
    hint: str = ""
    #: Whether its Atari wrappers press FIRE to start a game or a life.
    presses_fire: bool = False
    #: The size to which it clips normalised observations, for statistics that name none.
    statistics_clip: float | None = None
    #: The name of the file in which it saves observation statistics beside a checkpoint.
    statistics_file: str = ""

    def checkpoint(self, saved: Saved) -> Checkpoint:
        checkpoint = Checkpoint(saved.path, self.name, saved.tensors, *self.count(saved))
        checkpoint.hint, checkpoint.presses_fire = self.hint, self.presses_fire
        checkpoint.as_in_training = partial(with_default_clip, clip=self.statistics_clip)
        return rebuilt_from(checkpoint, lambda answers: self._network(saved, answers))

    def _network(self, saved: Saved, answers: Answers) -> Network:
        network = self.network(saved, answers)
        actor = SavedTower.of(network.actor)
        if not any(stream.normaliser for stream in actor.streams.values()):
            stray = stray_statistics(saved.values, {actor.inputs})
            if evidence := network.normalised or (stray and f"the file holds {shorten(stray)}"):
                answers.ask(missing_statistics(evidence))
        return network


def rebuilt_from(checkpoint: Checkpoint, describe: Callable[[Answers], Network]) -> Checkpoint:
    """The checkpoint, with a translation that follows what the user says of it."""

    def rebuild(answers: Answers) -> Rebuilt:
        try:
            network = describe(answers)
            translation, obs_space = translate(network, answers)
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
            raise RebuildError(
                f"its tensors and settings are not those of a standard network of "
                f"{checkpoint.source} ({first_line(error)})"
            ) from error
        return Rebuilt(translation, obs_space, network.act_space)

    checkpoint.rebuild = rebuild
    checkpoint.tell(Answers(checkpoint.path))
    return checkpoint
