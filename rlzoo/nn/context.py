"""What a part needs to know about the model that it is built into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gymnasium import Space

from rlzoo.catalog.options.declaration import ObservationKey, Options
from rlzoo.catalog.references import builtin
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import could_be_image, holds_pixels, is_image
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of
from rlzoo.spaces.padding import is_sequence_of_arrays, is_text


@dataclass(frozen=True)
class BuildContext:
    """The spaces, and logs of what the parts decide. Copies made with `replace` share the logs."""

    name: str
    obs_space: Space[Any]
    act_space: Space[Any]
    inference_only: bool = False
    #: The leaves that feed the encoder, each with the description that options choose it by.
    leaves: Mapping[Leaf, ObservationKey] = field(default_factory=dict)
    #: The names of the leaves that make up each set.
    sets: dict[str, list[str]] = field(default_factory=dict)
    #: The names of the leaves that the encoder being built reads, in order. None: all.
    side: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    #: Those of a user's own encoder.
    questions: list[Question] = field(default_factory=list)
    #: What options left on auto came to, each time that one was needed.
    decisions: dict[str, list[Any]] = field(default_factory=dict)
    #: What each leaf got of the options that have several spellings, such as its scale.
    leaf_settings: dict[str, Any] = field(default_factory=dict)
    #: With several agents, all that they observe. `obs_space` then has one agent's part of it.
    team_space: Space[Any] | None = None

    @property
    def inputs(self) -> list[ObservationKey]:
        return list(self.leaves.values())

    @property
    def read(self) -> list[Leaf]:
        """The leaves of this encoder. Options choose among those of all encoders."""
        by_name = {found.name: leaf for leaf, found in self.leaves.items()}
        return [by_name[name] for name in self.side or by_name]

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
        # By position, since weights do not depend on what a leaf is called.
        place = f"the encoder's input {list(self.leaves).index(leaf) + 1}"
        self.leaf_settings.update({f"the {name} of {place}": x for name, x in settings.items()})

    def reading(self, side: list[str] | None, who: str) -> Self:
        """For the encoder of the actor or the critic, which reads these leaves."""
        context = replace(self, side=side)
        fed = (leaf for leaf in leaves_of(self.obs_space) if leaf.readable and not leaf.is_mask)
        place = {leaf.path: number for number, leaf in enumerate(fed, 1)}
        places = [place.get(leaf.path, MASK) for leaf in context.read]
        self.leaf_settings[f"the choice of leaves for the {who}"] = places
        return context

    def with_encoder_leaves(self, reads_masks: bool, *, pads: bool = True) -> Self:
        """With the leaves that feed the encoder, noting those that are left out.

        An encoder that `pads` has options for reading a Sequence or a text.
        """
        leaves, ways = {}, []
        for leaf in leaves_of(self.obs_space):
            if not leaf.readable:
                ways.append(way := _way_to_read(leaf) if pads else "")
                who = "no network can" if pads else f"{self.name} cannot"
                unread = f"since {who} read {shorten(describe(leaf.space), 40)}"
                self.note(f"{leaf.key('obs')} is left out{f'; {way}' if way else f', {unread}'}.")
            elif leaf.is_mask and not reads_masks:
                self.note(f"{leaf.key('obs')} masks the actions and does not feed the encoder.")
            else:
                leaves[leaf] = _described(leaf)
        if not leaves:
            raise RlzooError(
                f"the observation {shorten(describe(self.obs_space))} leaves the encoder nothing "
                "to read. It needs a Box, Discrete, MultiDiscrete or MultiBinary besides any mask."
                + "".join(f" Or {way}." for way in dict.fromkeys(ways) if way)
            )
        return replace(self, leaves=leaves)


def build_part(options: Options, context: BuildContext, *features: int) -> Any:
    """The part that a group of options describes; None where its kind is `none`."""
    return builtin(options.builder)(*features, options, context) if options.builder else None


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
