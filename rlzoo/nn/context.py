"""What a part needs to know about the model that it is built into."""

from dataclasses import dataclass, field, replace
from typing import Any

from gymnasium import Space

from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.references import builtin
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, leaves_of


@dataclass(frozen=True)
class BuildContext:
    """The spaces, and a log of what the parts decide. Copies made with `replace` share the log."""

    name: str
    obs_space: Space[Any]
    act_space: Space[Any]
    inference_only: bool = False
    #: The leaves that feed the encoder.
    leaves: tuple[Leaf, ...] = ()
    #: Those of them that get a conv stream.
    images: tuple[Leaf, ...] = ()
    for_critic: bool = False
    #: The width that the encoder's last layer must take, when the head has no layer of its own.
    final_width: int | None = None
    notes: list[str] = field(default_factory=list)
    decisions: dict[str, list[Any]] = field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def decide(self, key: str, value: Any) -> None:
        """Record what an option left on auto came to."""
        self.decisions.setdefault(key, []).append(value)

    def settled(self) -> dict[str, Any]:
        """The decisions that were the same everywhere, so that a saved model can state them."""
        return {
            key: values[0]
            for key, values in self.decisions.items()
            if all(value == values[0] for value in values)
        }


def with_encoder_leaves(context: BuildContext, masks: bool) -> BuildContext:
    """The context with the leaves that feed the encoder, noting those that are left out."""
    leaves = []
    for leaf in leaves_of(context.obs_space):
        if not leaf.readable:
            context.note(
                f"{leaf.key('obs')} is left out, since no network can read "
                f"{shorten(describe(leaf.space), 40)}."
            )
        elif masks and leaf.is_mask:
            context.note(f"{leaf.key('obs')} masks the actions and does not feed the encoder.")
        else:
            leaves.append(leaf)
    if not leaves:
        raise RlzooError(
            f"the observation {shorten(describe(context.obs_space))} leaves the encoder nothing to "
            "read. It needs a Box, Discrete, MultiDiscrete or MultiBinary besides any mask."
        )
    return replace(context, leaves=tuple(leaves))


def build_part(options: Options, context: BuildContext, *features: int) -> Any:
    """The part that a group of options describes; None where its kind is `none`."""
    return builtin(options.builder)(*features, options, context) if options.builder else None
