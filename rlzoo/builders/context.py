"""What a builder needs to know about the model, and the log of what it decides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gymnasium import Space

from rlzoo.catalog.options.declaration import ObservationKey
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import could_be_image, holds_pixels, is_image
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of
from rlzoo.spaces.padding import is_sequence_of_arrays, is_text


@dataclass(frozen=True)
class BuildContext:
    """The spaces, and logs of what builders decide. Copies made with `replace` share the logs."""

    name: str
    obs_space: Space[Any]
    act_space: Space[Any]
    inference_only: bool = False
    #: What builds a user's own encoder. That code lies above this package, so it is passed in.
    custom_encoder: Callable[[CustomEncoderOptions, "BuildContext"], ObservationEncoder] | None = (
        None
    )
    #: The observation keys that feed an encoder, each with the description that options go by.
    leaves: Mapping[Leaf, ObservationKey] = field(default_factory=dict)
    #: The observation keys that make up each set.
    sets: dict[str, list[str]] = field(default_factory=dict)
    #: The observation keys that the encoder being built reads, in order. None stands for all.
    side: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    #: The open questions about a user's own encoder.
    questions: list[Question] = field(default_factory=list)
    #: The value that was chosen for an option on auto, each time that one was needed.
    decisions: dict[str, list[Any]] = field(default_factory=dict)
    #: What applies to each observation key, for options with several spellings, such as scale.
    key_settings: dict[str, Any] = field(default_factory=dict)
    #: With several agents, all that they observe. `obs_space` then has one agent's part of it.
    team_space: Space[Any] | None = None

    @property
    def inputs(self) -> list[ObservationKey]:
        return list(self.leaves.values())

    @property
    def read(self) -> list[Leaf]:
        """What the encoder being built reads. `inputs` has the keys of all encoders."""
        by_name = {key.name: leaf for leaf, key in self.leaves.items()}
        return [by_name[name] for name in self.side or by_name]

    @property
    def read_inputs(self) -> list[str]:
        """The names of `read` among the model's inputs."""
        return [leaf.key("obs") for leaf in self.read]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def ask_for_encoder(self, questions: Iterable[Question]) -> None:
        self.questions.extend(question.under("encoder.") for question in questions)

    def decide(self, key: str, value: Any) -> None:
        self.decisions.setdefault(key, []).append(value)

    def settled(self) -> dict[str, Any]:
        """The decisions that were the same everywhere, so that a saved model can state them."""
        return {
            key: values[0]
            for key, values in self.decisions.items()
            if all(value == values[0] for value in values)
        }

    def read_with(self, leaf: Leaf, **settings: Any) -> None:
        # By position, since weights do not depend on what a key is called.
        place = f"the encoder's input {list(self.leaves).index(leaf) + 1}"
        self.key_settings.update({f"the {name} of {place}": x for name, x in settings.items()})

    def reading(self, side: list[str] | None, who: str) -> Self:
        """The context for an encoder that reads these observation keys, such as the actor's."""
        context = replace(self, side=side)
        fed = (leaf for leaf in leaves_of(self.obs_space) if leaf.readable and not leaf.is_mask)
        place = {leaf.path: number for number, leaf in enumerate(fed, 1)}
        places = [place.get(leaf.path, MASK) for leaf in context.read]
        self.key_settings[f"the choice of observation keys for the {who}"] = places
        return context

    def with_encoder_keys(self, reads_masks: bool, *, pads: bool = True) -> Self:
        """The context with the keys that feed the encoder, and notes on those that are left out.

        An encoder that `pads` has options for reading a Sequence or a text.
        """
        leaves, ways = {}, []
        for leaf in leaves_of(self.obs_space):
            if not leaf.readable:
                if pads and (way := _way_to_read(leaf)):
                    ways.append(way)
                    self.note(f"{leaf.key('obs')} is left out; {way}.")
                else:
                    who = "no network can" if pads else f"{self.name} cannot"
                    space = shorten(describe(leaf.space), 40)
                    self.note(f"{leaf.key('obs')} is left out, since {who} read {space}.")
            elif leaf.is_mask and not reads_masks:
                self.note(f"{leaf.key('obs')} masks the actions and does not feed the encoder.")
            else:
                leaves[leaf] = _described(leaf)
        if not leaves:
            raise RlzooError(
                f"the observation {shorten(describe(self.obs_space))} leaves the encoder nothing "
                "to read. It needs a Box, Discrete, MultiDiscrete or MultiBinary besides any mask."
                + "".join(f" Or {way}." for way in dict.fromkeys(ways))
            )
        return replace(self, leaves=leaves)


def _described(leaf: Leaf) -> ObservationKey:
    return ObservationKey(
        leaf.name or "obs",
        len(leaf.shape),
        box=leaf.continuous,
        discrete=leaf.categorical,
        could_be_image=could_be_image(leaf),
        looks_like_image=is_image(leaf),
        pixels=holds_pixels(leaf),
        shape=leaf.shape,
    )


def _way_to_read(leaf: Leaf) -> str:
    if is_sequence_of_arrays(leaf.space):
        return "encoder.max_elements=N reads it as a set of up to N elements"
    return "encoder.text=words reads it" if is_text(leaf.space) else ""
