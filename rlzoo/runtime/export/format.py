"""What a format is: the dtypes that it holds, and a function that writes and checks one file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlzoo.contract.model import Model
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.torch_tools.tensors import Inputs

NOTHING_WRITTEN = "Nothing was written."


@dataclass(frozen=True)
class Written:
    """What a writer found. `inputs` and `outputs` hold an example for each port of the file."""

    inputs: Inputs = field(default_factory=dict)
    outputs: Inputs = field(default_factory=dict)
    max_error: float | None = 0.0
    drift: Drift | None = None
    #: The fields of an Export that only this format has.
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TargetReport:
    """A C file on an emulated microcontroller, built at -std=c99 -O2."""

    name: str
    #: The file's constants and code.
    flash_bytes: int
    #: The further flash for what it calls in libm, libc and libgcc.
    library_bytes: int
    #: One state, and any variables of the self-test.
    ram_bytes: int
    #: The most that one of the recorded steps took. None unless it `ran`.
    stack_bytes: int | None = None
    instructions: int | None = None
    ran: bool = False
    #: Why it did not run.
    obstacle: str | None = None


@dataclass(frozen=True)
class Format:
    dtypes: tuple[str, ...]
    #: Its path is a scratch one.
    write: Callable[[Model, Path, ExportOptions], Written]
    #: The options that it follows, of those that only some formats do.
    takes: tuple[str, ...] = ()
    #: The endings of the files that `write` puts beside that path, under the same name.
    beside: tuple[str, ...] = ()


def described(ports: Inputs) -> dict[str, dict[str, Any]]:
    """The dtype of each, and its shape after the batch axis."""
    return {
        name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
        for name, value in ports.items()
    }
