"""The tools of the checks: a private copy of a model, inputs for it, and comparisons."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlzoo.contract.model import Model
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors

BATCH, TIME = 4, 6
# Relative to a tensor's largest value, taken to be at least `_LEAST_SIZE`.
TOLERANCE, _LEAST_SIZE = 1e-4, 0.05
STATE = "state."


class Failure(Exception):
    """A property does not hold. The message says where and by how much."""


class Skip(Exception):
    """A property does not apply. The message says why."""


class Probe:
    """A copy of the model on the CPU in eval mode, with inputs and a state from mid-episode."""

    def __init__(self, model: Model) -> None:
        self.model = copied(model, model.name, live=True).cpu().eval()
        self.inputs = self.model.example_inputs(BATCH, TIME, seed=1)
        self.other = self.model.example_inputs(BATCH, TIME, seed=2)
        self.fresh = copies(self.model.initial_state(BATCH))
        self.state = self.fresh
        if self.fresh:
            warm_up = self.model.example_inputs(BATCH, 2, seed=3)
            self.state = state_of(self.run(warm_up, self.fresh))

    def run(
        self, inputs: Inputs, state: Inputs | None = None, reset: Tensor | None = None
    ) -> Tensors:
        """Outputs and `state.<name>` in one dict. The model gets copies, which it may spoil."""
        state = self.state if state is None else state
        with torch.no_grad():
            outputs, after = self.model(
                copies(inputs), copies(state), None if reset is None else reset.clone()
            )
        return copies({**outputs, **{STATE + name: value for name, value in after.items()}})

    def require_policy(self) -> None:
        if not self.model.acts:
            raise Skip("the model chooses no action")

    @contextmanager
    def training(self) -> Iterator[None]:
        """Train mode, with the same random draws each time."""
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


def rows(tensors: Inputs, which: slice) -> Tensors:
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


def require_same(got: Inputs, wanted: Inputs, when: str, tolerance: float = TOLERANCE) -> None:
    """Fail on the entry that differs most, relative to its size."""
    worst, message = 1.0, ""
    for name, value in wanted.items():
        if name not in got or got[name].shape != value.shape:
            found = f"has shape {tuple(got[name].shape)}" if name in got else "is missing"
            raise Failure(f"{name} {found} instead of {tuple(value.shape)} {when}")
        if not value.numel():
            continue
        ours, theirs = got[name].cpu().double(), value.cpu().double()
        equal = (ours == theirs) | (ours.isnan() & theirs.isnan())
        gap = (ours - theirs).abs().nan_to_num(float("inf"), float("inf")).masked_fill(equal, 0)
        size = theirs.abs().nan_to_num(0, 0).masked_fill(theirs < ILLEGAL / 2, 0).max()
        excess = float(gap.max()) / (tolerance * max(float(size), _LEAST_SIZE))
        if excess > worst:
            place = position(gap == gap.max())
            worst, message = excess, f"{name} differs by {gap.max():.3g} at {place} {when}"
    if message:
        raise Failure(message)


def position(flags: Tensor) -> list[int]:
    """The index of the first true entry."""
    return flags.nonzero()[0].tolist()
