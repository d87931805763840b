"""The back end that runs a Step through torch.compile."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import Step


class Compiled(InTorch):
    devices = ("cpu", "cuda")
    # Its first call takes too long.
    only_acts = False
    memory_witnesses = ("allocator",)

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        self.function = self.whole_model(step)
        try:
            self.run()
        except Exception as error:
            raise RlzooError(
                f"torch.compile failed (it needs a C++ compiler): {first_line(error)}"
            ) from error

    @staticmethod
    def whole_model(model: torch.nn.Module) -> Callable[..., Any]:
        compiled = torch.compile(_call, dynamic=False)
        # torch keeps 8 graphs for one function and then stops compiling it, but every model and
        # batch size needs its own. Any call may compile, so the limits are lifted for each.
        config: Any = torch.compiler.config
        unlimited = config.patch(
            recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize
        )

        def call(*arguments: Any) -> Any:
            with unlimited:
                return compiled(model, *arguments)

        return call


def _call(model: torch.nn.Module, *arguments: Any) -> Any:
    """Graphs are cached on this function, and so count against no limit of the user's own code."""
    return model(*arguments)
