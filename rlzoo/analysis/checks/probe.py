"""What the checks share: a private copy of a model, inputs for it, and how a check ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.model import Model
from rlzoo.spaces.leaves import Leaf, stated_bounds
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.tensors import Inputs, Tensors
from rlzoo.torch_tools.tolerance import Tolerance, differences

BATCH, TIME = 4, 6
MIDDLE = TIME // 2
# A first step and a last. A hundred would make the checks take an hour, and run no other code.
_DENOISING = 2
#: What stands for a missing bound.
LARGE = 1e6
#: Sets the state's entries apart from the outputs, in the one dict that `Probe.run` returns.
STATE = "state."
# Relative to a tensor's largest value, taken to be at least `_LEAST_SIZE`.
TOLERANCE, _LEAST_SIZE = 1e-4, 0.05
#: The tolerance for what must not change at all.
UNCHANGED = 1e-12


class Probe:
    """A copy of the model on the CPU in eval mode, with inputs and a state from mid-episode."""

    def __init__(self, model: Model, *, double: bool = False) -> None:
        own = copied(model.unadapted(), model.name, live=True)
        self.model = own.in_fewer_steps(_DENOISING).cpu().eval()
        self.double = double
        if double:
            self.model.double()
        self.inputs, self.other = self._random(TIME, seed=1), self._random(TIME, seed=2)
        self.fresh = copies(self.model.initial_state(BATCH))
        self.state = self.fresh
        if self.fresh:
            self.state = state_of(self.run(self._random(2, seed=3), self.fresh))

    def _random(self, time: int, seed: int) -> Tensors:
        inputs = self.model.example_inputs(BATCH, time, seed=seed)
        inputs |= self.model.sample_noise(BATCH, time, torch.Generator().manual_seed(seed))
        return {
            n: x.double() if self.double and x.is_floating_point() else x for n, x in inputs.items()
        }

    def inputs_at(self, value: float) -> Tensors:
        """Every entry as near to `value` as its space allows."""
        return self.inputs | {
            name: _nearest(port.leaf, value).expand_as(self.inputs[name])
            for name, port in self.model.input_ports.items()
            if port.leaf
        }

    def modest_inputs(self, too_wide: float) -> Tensors:
        """The inputs, but near zero in the entries of a Box that have a bound this far from it."""
        inputs = dict(self.inputs)
        for name, port in self.model.input_ports.items():
            if (leaf := port.leaf) and leaf.continuous:
                low, high = (np.nan_to_num(abs(b), posinf=0) for b in stated_bounds(leaf))
                wide = torch.tensor(np.maximum(low, high) >= too_wide)
                small = _nearest(leaf, torch.randn(inputs[name].shape).numpy())
                inputs[name] = (
                    torch.where(wide, small, inputs[name]) if wide.any() else inputs[name]
                )
        return inputs

    def run(
        self, inputs: Inputs, state: Inputs | None = None, reset: Tensor | None = None
    ) -> Tensors:
        """Outputs and `state.<name>` in one dict. The model gets copies, which it may spoil."""
        state = self.state if state is None else state
        with torch.no_grad():
            outputs, after = self.model(
                copies(inputs), copies(state), None if reset is None else reset.clone()
            )
        results: dict[str, Any] = {**outputs, **{STATE + name: x for name, x in after.items()}}
        for name, value in results.items():
            if not isinstance(value, Tensor):
                raise Failure(f"{name} is {type(value).__name__}, and should be a tensor")
        return copies(results)

    def require_policy(self) -> None:
        if not self.model.acts:
            raise Skip("the model chooses no action")

    def require_sequences(self) -> None:
        if self.model.exported:
            raise Skip("the file computes one step, and its caller makes the sequence")

    @contextmanager
    def training(self) -> Iterator[None]:
        """Train mode, with the same random numbers each time."""
        torch.default_generator.manual_seed(0)
        self.model.train()
        try:
            yield
        finally:
            self.model.eval()


def copies(tensors: Inputs) -> Tensors:
    return {name: value.detach().clone() for name, value in tensors.items()}


def state_of(results: Inputs) -> Tensors:
    return {n.removeprefix(STATE): x for n, x in results.items() if n.startswith(STATE)}


def outputs_of(results: Inputs) -> Tensors:
    return {name: value for name, value in results.items() if not name.startswith(STATE)}


def elements(tensors: Inputs, which: slice) -> Tensors:
    return {name: value[which] for name, value in tensors.items()}


def steps(tensors: Inputs, which: slice) -> Tensors:
    """These steps of the inputs or outputs; state entries have no time axis and stay whole."""
    return {n: x if n.startswith(STATE) else x[:, which] for n, x in tensors.items()}


def spliced(first: Inputs, second: Inputs, at: int, axis: int) -> Tensors:
    """`first` up to position `at` along the axis, and `second` from there on."""
    return {
        name: torch.cat(
            [value.tensor_split([at], axis)[0], second[name].tensor_split([at], axis)[1]], axis
        )
        for name, value in first.items()
    }


def one_reset(time: int) -> Tensor:
    """Reset flags in which batch element 0 begins a new episode at this step."""
    reset = torch.zeros(BATCH, TIME, dtype=torch.bool)
    reset[0, time] = True
    return reset


def _nearest(leaf: Leaf, values: Any) -> Tensor:
    """The values in the leaf's space that are nearest to these, short of an absent bound."""
    large = min(LARGE, float(np.finfo(leaf.dtype).max)) if leaf.dtype.kind == "f" else LARGE
    low, high = stated_bounds(leaf)
    low, high = (
        np.where(np.isinf(low), np.minimum(-large, high), low),
        np.where(np.isinf(high), np.maximum(large, low), high),
    )
    return torch.from_numpy(np.array(np.clip(values, low, high), leaf.dtype))


class Failure(Exception):
    """A property does not hold. The message says where and by how much."""


class Mismatch(Failure):
    """Two ways to compute a result disagree, which may yet be rounding."""


class Skip(Exception):
    """A property does not apply. The message says why."""


class HoldsTrivially(Skip):
    """A property holds, but rlzoo's own way of calling the code would make it hold anyway."""


def require_same(got: Inputs, wanted: Inputs, when: str, tolerance: float = TOLERANCE) -> None:
    """Fail on the entry that differs most, relative to its size."""
    if (name := Tolerance(tolerance, _LEAST_SIZE).worst(got, wanted)) is None:
        return
    if name not in got or got[name].shape != wanted[name].shape:
        found = f"has shape {tuple(got[name].shape)}" if name in got else "is missing"
        raise Failure(f"{name} {found} instead of {tuple(wanted[name].shape)} {when}")
    gap = differences(got[name], wanted[name])
    message = f"{name} differs by {gap.max():.3g} at {position(gap == gap.max())} {when}"
    raise Failure(message) if tolerance == UNCHANGED else Mismatch(message)


def position(flags: Tensor) -> list[int]:
    """The index of the first true entry."""
    return flags.nonzero()[0].tolist()
