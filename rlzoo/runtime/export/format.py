"""What a format is: the dtypes that it holds, and a function that writes and checks one file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlzoo.contract.model import Model
from rlzoo.runtime.drift import Drift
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
class Format:
    dtypes: tuple[str, ...]
    #: Takes the model, a scratch path, the dtype, and whether a mask input was asked for.
    write: Callable[[Model, Path, str, bool], Written]
    #: The endings of the files that `write` puts beside that path, under the same name.
    beside: tuple[str, ...] = ()
