"""The native back end for a model that is a .c file already."""

import math
from typing import cast

import numpy as np

from rlzoo.c_model.compiled import STARTED
from rlzoo.c_model.model import STATE, CModel
from rlzoo.contract.ports import CHUNK
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import RESET, Step
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import Arrays


class OwnCode(InTorch):
    """Runs the file in this process, and hands its actions on. A crash there ends the process.

    The Step serves the calls that need more: a record, a mask, or a sample from the file's scores.
    """

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        model, arrays = cast(CModel, step.model), buffers.arrays
        self._rows = rows = model.file.rows(buffers.batch, with_state=True)
        self._call = model.file.step_here(rows)
        fields = rows.dtype.names or ()
        for name in (port.name for port in model.file.record.inputs):
            rows[name] = name == MASK
        self._inputs = [(rows[name], arrays[name]) for name in step.ports if name in fields]
        self._carried = [(rows[STATE[pair.entry]], arrays[pair.before]) for pair in step.state]
        self._reset = arrays.get(RESET) if step.state else None
        kinds = ["action", CHUNK] if model.chunk_length else ["action"]
        leaves = {leaf.key(kind): leaf for kind in kinds for leaf in model.layout.leaves}
        masked = MASK in step.ports or model.mask_leaves
        needs_more = step.record or masked or (step.sample and model.scores)
        self._direct = not needs_more and all(name in fields for name in leaves)
        self._actions = [
            (name, rows[name], leaf.dtype, None if leaf.continuous else leaf.bounds)
            for name, leaf in leaves.items()
            if self._direct
        ]

    def run(self) -> tuple[Arrays, bool]:
        if not self._direct:
            return super().run()
        for field, array in (*self._inputs, *self._carried):
            field[...] = array
        if self._reset is not None:
            self._rows[STARTED][self._reset] = 0
        self._call()
        actions, trusted = {}, True
        for name, field, dtype, bounds in self._actions:
            actions[name] = action = field.astype(dtype)
            if bounds is None:
                trusted &= math.isfinite(action.sum())
            else:
                trusted &= not np.count_nonzero((action < bounds[0]) | (action > bounds[1]))
        for field, array in self._carried if trusted else ():
            array[...] = field
        return actions, trusted
