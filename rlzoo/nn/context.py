"""What a part needs to know about the model that it is built into."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space

from rlzoo.spaces.leaves import Leaf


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
