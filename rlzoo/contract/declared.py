"""The graph that a network declares if torch does not compute it, and so cannot trace it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

Bound = Literal["lower", "upper", "assumed"]


class DeclaredLayer(nn.Module):
    """Stands for one operation in the tree of layers, and holds its weights. It is never called."""

    def __init__(self, kind: str, settings: list[str], shape: list[int] | None) -> None:
        super().__init__()
        self.kind = kind
        self.settings = settings
        #: Of its output, for one observation at one step.
        self.shape = shape


@dataclass(frozen=True)
class Operation:
    """`reads` and `writes` name values of the graph. The figures are for one observation."""

    kind: str
    layer: str
    reads: Sequence[str]
    writes: Sequence[str]
    #: None when they cannot be counted.
    macs: int | None
    new_bytes: int
    #: Whether it lies in a branch or a loop, whose values cannot be given out.
    nested: bool = False
    #: How often a loop repeats it, where that is known. `macs` covers them all.
    rounds: int = 1


@dataclass(frozen=True)
class FilePort:
    """An input or output as the file has it, and what it is taken for."""

    side: Literal["input", "output"]
    name: str
    dtype: str
    #: Text stands for a size that is free.
    shape: list[int | str]
    role: str


@dataclass(frozen=True)
class DeclaredGraph:
    #: Each comes after those that it reads from.
    operations: Sequence[Operation]
    #: The value that each parameter, input and state entry is, by their names in the model.
    parameters: Mapping[str, str]
    inputs: Mapping[str, str]
    state_in: Mapping[str, str]
    state_out: Mapping[str, str]
    #: The values that each output is made of, and under `file` all that the file computes.
    outputs: Mapping[str, Sequence[str]]
    ports: Sequence[FilePort]
    #: The figures that are not exact, besides those that follow from uncounted operations.
    bounds: Mapping[str, Bound]
    #: The recurrent layers whose state is a constant.
    frozen_cells: Sequence[str] = ()
