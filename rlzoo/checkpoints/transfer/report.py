"""What a transfer did."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rlzoo.errors import shorten

_SHOWN = 6


@dataclass
class Transfer:
    """Each tensor of the target is in one of `copied`, `grown`, `cut` and `left`."""

    source: str
    #: Tensors that now equal the source's.
    copied: list[str] = field(default_factory=list)
    #: Tensors with new rows or columns.
    grown: list[str] = field(default_factory=list)
    #: Tensors that only lost those of inputs or actions that are gone.
    cut: list[str] = field(default_factory=list)
    #: Tensors that stay as they were, since the source has none that fits.
    left: list[str] = field(default_factory=list)
    #: The source's tensors that have no place in the target.
    unused: list[str] = field(default_factory=list)
    #: The shape in the source and in the target, where they differ.
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    #: In the outputs that both have, on random inputs. None if the source cannot be run.
    max_difference: float | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def sentences(self) -> list[str]:
        counts = {"copied": self.copied, "grown": self.grown, "cut": self.cut, "left": self.left}
        told = [f"{len(names)} {how}" for how, names in counts.items() if names or how != "cut"]
        lists = {
            "Grown": self.grown,
            "Cut": self.cut,
            "Left as they were": self.left,
            "Not used": self.unused,
        }
        return [
            f"Tensors from {self.source}: {', '.join(told)}.",
            *(f"{title}: {self._listed(names)}." for title, names in lists.items() if names),
            *self.notes,
        ]

    def __str__(self) -> str:
        return "\n".join(self.sentences())

    def _listed(self, names: list[str]) -> str:
        def described(name: str) -> str:
            shapes = ["x".join(map(str, shape)) for shape in self.shapes.get(name, [])]
            return shorten(name) + (f" ({' to '.join(shapes)})" if shapes else "")

        more = f", and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        return ", ".join(map(described, names[:_SHOWN])) + more
