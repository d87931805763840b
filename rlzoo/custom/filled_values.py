"""Checking the constructor arguments that were filled in by name, once the network is read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.catalog.arguments import meaning
from rlzoo.custom.calling.holder import as_module
from rlzoo.custom.constructing.arguments import FactoryCall
from rlzoo.custom.constructing.from_spaces import BOUNDS, SpaceView
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.bounds import RESCALE
from rlzoo.custom.probing.prober import Prober
from rlzoo.custom.probing.watching import watched
from rlzoo.questions import Question, without

#: The model as it is with these further options, or None if it then fails.
Rebuild = Callable[[Mapping[str, Any]], PlainModel | None]
_SIZES = ("obs size", "obs shape", "act size", "act shape")


class FilledValues:
    def __init__(self, model: PlainModel, call: FactoryCall, given: Mapping[str, Any]) -> None:
        self.model, self.call, self.given = model, call, given
        self.filled = {key: value for key, value in call.values().items() if key not in given}

    def inner_sizes(self, rebuild: Rebuild) -> dict[str, Any]:
        """The defaults to restore, since the network acts on these spaces with them too."""
        found = {}
        for key, default in self._replaced(_SIZES, (int, tuple, list)):
            other = rebuild({key: default})
            if other is not None and _interface(other) == _interface(self.model):
                found[key] = default
        return found

    def add_questions(self, rebuild: Rebuild) -> None:
        """Put what was assumed into the model's notes and questions."""
        model = self.model
        sizes = [key for key in self.filled if _meaning(key) == "obs size"]
        names = dict.fromkeys(key.rpartition(".")[2] for key in sizes)
        if len(names) > 1:
            model.assumes_sizes = True
            model.notes.append(
                f"The counts assume that {' and '.join(sizes)} are each the observation's size. "
                f"If one is not, give it, as in --set {sizes[-1]}=VALUE."
            )
        if not model.acts:
            return
        asked = [*self._about_bounds(rebuild), *self._about_made_up_values()]
        if any(_meaning(key) in BOUNDS for key in (*self.given, *(q.key for q in asked))):
            # The bound that it is built with says how far its tanh reaches.
            model.questions = tuple(without(RESCALE, model.questions))
        model.questions = (*asked, *model.questions)

    def _replaced(
        self, meanings: tuple[str, ...], kinds: tuple[type, ...]
    ) -> Iterator[tuple[str, Any]]:
        defaults = self.call.sources.own_defaults if self.call.sources else {}
        for key, default in defaults.items():
            suits = key in self.filled and _meaning(key) in meanings and type(default) in kinds
            if suits and _plain(self.filled[key]) != _plain(default):
                yield key, default

    def _about_bounds(self, rebuild: Rebuild) -> Iterator[Question]:
        for key, default in self._replaced(BOUNDS, (int, float)):
            from_spaces, other = _plain(self.filled[key]), rebuild({key: default})
            kept = _holding(self.model, from_spaces) & _holding(other, default) if other else None
            # A bound in the state dict is loaded with the weights.
            if not kept:
                about = f"the {key} that it was trained with, the bounds' or its own default"
                yield Question(about, key, (from_spaces, default))

    def _about_made_up_values(self) -> Iterator[Question]:
        made_up = self.call.sources.made_up if self.call.sources else {}
        readers = {
            key: functions - {"__init__"}
            for key, functions in made_up.items()
            if type(self.filled.get(key)) in (int, float)
        }
        if not any(readers.values()) or isinstance(self.model, LibraryModel):
            return
        prober = Prober(self.model.module, self.model, {})
        seen = watched(prober, self.model.readings[0].call)
        files = {file for file, _ in seen.lines}
        ran = {code.co_name for code in seen.functions if code.co_filename in files}
        for key, functions in readers.items():
            if acting := functions & ran:
                about = f"its {key}, which {min(acting)} reads"
                yield Question(about, key, (self.filled[key], "VALUE"))


def takes_a_side_for_channels(network: object, obs_space: Space[Any]) -> bool:
    """Whether its first conv was built from the image's shape in the wrong layout."""
    if (image := SpaceView(obs_space, obs_space).image) is None:
        return False
    convs = (m for m in as_module(network, "the network").modules() if isinstance(m, nn.Conv2d))
    channels = next((conv.in_channels for conv in convs), image.channels)
    return channels != image.channels and channels in (image.height, image.width)


def _interface(model: PlainModel) -> tuple[Any, ...]:
    call = model.readings[0].call
    shapes = {name: port.shape for name, port in model.output_ports.items()}
    return model.acts, call.path, call.form, call.batched, shapes


def _holding(model: PlainModel, value: Any) -> set[str]:
    """The entries of its state dict that are this bound."""
    small = {
        name: x.flatten().tolist()
        for name, x in model.state_dict().items()
        if isinstance(x, Tensor) and not x.is_meta and 0 < x.numel() <= model.layout.means
    }
    return {
        name for name, held in small.items() if set(held) == set(np.asarray(value, np.float32).flat)
    }


def _meaning(key: str) -> str | None:
    return meaning(key.rpartition(".")[2])


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
