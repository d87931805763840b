"""What a back end is: a class that says where it can run, and whose instances run one Step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from torch import nn

from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.tensors import Array, Arrays

#: Who can see a call's allocations: the program's `peak_bytes`, an accelerator's allocator, or
#: torch's dispatcher.
MemoryWitness = Literal["program", "allocator", "dispatcher"]


class Program(ABC):
    """A Step, ready to run on the buffers. Building one may run it, and so move the state."""

    #: The types of device that it runs on; None for all that torch has.
    devices: ClassVar[tuple[str, ...] | None] = None
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "bfloat16", "float16")
    #: The extra that it needs, if any, and the modules which that installs.
    extra: ClassVar[str] = ""
    modules: ClassVar[tuple[str, ...]] = ()
    #: Whether it can run a `live` Step, whose tensors it must then read anew in each run.
    reads_live: ClassVar[bool] = False
    #: False if it also has `whole_model`.
    only_acts: ClassVar[bool] = True
    #: The first of these that can tell gives its peak memory.
    memory_witnesses: ClassVar[tuple[MemoryWitness, ...]] = ()
    #: Whether a lower dtype is also the arithmetic that it uses, and not only how weights are kept.
    computes_in_dtype: ClassVar[bool] = True
    #: What the user should know of how this one was built.
    remark = ""
    #: Whether its checks fail on any NaN in the observation, so that no one need look first.
    doubts_nan = False

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        self.step = step
        self.buffers = buffers
        self.threads = threads
        self.dtype = dtype

    @staticmethod
    def lacks() -> str | None:
        """What this machine is missing, besides an extra."""
        return None

    @staticmethod
    def declines(step: Step, batch: int) -> str | None:
        """Why `auto` should pass it over for this Step, if it should."""
        return None

    @abstractmethod
    def run(self) -> tuple[Arrays, bool]:
        """New arrays of the outputs besides state and checks, and whether the checks hold.

        Only if they do does the state in the buffers advance.
        """

    def direct(self) -> tuple[Callable[[], int], Array] | None:
        """`run` with no Python in it: a call that says whether the checks hold, and the action."""
        return None

    @abstractmethod
    def refresh(self) -> None:
        """Take up the Step's weights, which were changed in place."""

    def peak_bytes(self) -> int | None:
        """The weights, the inputs, and the most that a run's tensors hold at one time."""
        return None

    @staticmethod
    def whole_model(model: nn.Module) -> Callable[..., Any]:
        """The model's call over sequences, with gradients, as this back end runs it."""
        return model
