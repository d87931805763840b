"""What an export is asked for, besides the model and the name of the file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.tensors import Inputs

LEAST_OPSET = 13


@dataclass(frozen=True)
class ExportOptions:
    dtype: str = "float32"
    #: Whether a mask input was asked for.
    mask: bool = False
    opset: int | None = None
    #: The outputs besides the next state. None are the action's.
    outputs: tuple[str, ...] = ()
    #: The name in the file, for the usual name of a port.
    rename: Mapping[str, str] = field(default_factory=dict)
    #: None for a free batch axis.
    batch: int | None = None
    #: Whether a lower precision is written although it acts differently.
    allow_drift: bool = False
    #: Real observations, [rows, ...] by input, to use in place of random ones.
    observed: Inputs = field(default_factory=dict)
    #: Whether C gets a function that checks it on the board.
    self_test: bool = False
    #: The microcontroller on whose emulation C is run and measured.
    target: str | None = None

    @property
    def without_double(self) -> bool:
        """Whether C must do without float64, which a microcontroller computes in software."""
        return self.dtype == "int8" or self.target is not None

    @property
    def records_steps(self) -> bool:
        """Whether a board is to repeat some steps of the C."""
        return self.self_test or self.target is not None

    def __post_init__(self) -> None:
        opset = self.opset
        if opset is not None and (not isinstance(opset, Integral) or opset < LEAST_OPSET):
            raise RlzooError(f"--opset must be a whole number from {LEAST_OPSET}, not {opset!r}.")
        if self.batch is not None:
            limits.count("--batch", self.batch, limits.BATCH)


def output_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """From `"action,q"`, or a list of names."""
    if given is None:
        return ()
    listed = given.split(",") if isinstance(given, str) else given
    names = [str(name).strip() for name in listed] if isinstance(listed, Iterable) else []
    if not any(names):
        raise RlzooError(f"--outputs takes names, such as action,value, not {shorten(given)!r}.")
    return tuple(dict.fromkeys(filter(None, names)))


def new_names(given: Mapping[str, str] | str | Iterable[str] | None) -> dict[str, str]:
    """From a mapping, or from texts of the form OLD=NEW."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        split = (str(text).rpartition("=") for text in texts if text is not None)
        pairs = [(old.strip(), new.strip()) for old, _, new in split]
    names: dict[str, str] = {}
    for old, new in pairs:
        if not (isinstance(old, str) and isinstance(new, str) and old and new):
            shown = shorten(f"{old}={new}".lstrip("="))
            raise RlzooError(f"--rename takes OLD=NEW, such as obs=obs_0, not {shown!r}.")
        if not new.isprintable():
            raise RlzooError(f"a port cannot be called {shorten(new)!r}. Choose a plainer name.")
        if names.setdefault(old, new) != new:
            raise RlzooError(f"--rename gives {old} two names: {names[old]} and {new}.")
    return names
