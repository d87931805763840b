"""The commonest call of an Actor in one function: one array in, and one array out.

For a small network in compiled code, Python's own calls would otherwise take most of the time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlzoo.runtime.arguments import Arguments
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.noise import Noise
from rlzoo.torch_tools.tensors import Array

#: Returns the action. If the call needs full validation, it returns None and leaves the hidden
#: state as it was.
Shortcut = Callable[[Any], Array | None]


def shortcut_to(program: Program, arguments: Arguments, noise: Noise) -> Shortcut | None:
    target, direct = arguments.whole_observation(), program.direct()
    if target is None or direct is None:
        return None
    (step, action), shape, dtype = direct, target.shape, target.dtype
    left_over, samples = arguments.written, program.step.sample

    def shortcut(obs: Any) -> Array | None:
        if type(obs) is not np.ndarray or obs.shape != shape or obs.dtype is not dtype or left_over:
            return None
        target[...] = obs
        if samples:
            noise.renew()
        if not step():
            return None
        if samples:
            noise.used = True
        return action.copy()

    return shortcut
