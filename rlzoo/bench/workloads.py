"""The call that each mode times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo import memory
from rlzoo.bench.results import Case
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.errors import RlzooError
from rlzoo.runtime.actor import Actor, acting_program
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.backends.table import program_type, require_usable, why_only_acting
from rlzoo.runtime.devices import free_memory, resolve_device, synchronize
from rlzoo.runtime.drift import model_drift
from rlzoo.runtime.snapshot import DTYPES, snapshot
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Inputs, at_least_float32


@dataclass(frozen=True)
class CountedModel:
    """A model with its costs for one observation."""

    model: Model
    macs: int
    inference_macs: int
    #: Inputs and activations.
    sample_bytes: int
    #: Forward and backward. By default, backward takes two products for each of forward's.
    update_macs: int | None = None

    def flops(self, case: Case) -> int:
        update = self.update_macs or 3 * self.macs
        macs = {"act": self.inference_macs, "forward": self.macs, "train": update}[case.mode]
        return 2 * macs * case.batch * case.seq

    def needed_bytes(self, case: Case) -> int:
        # Backward keeps the activations and makes a gradient for each, and for each weight.
        copies = 2 if case.mode == "train" else 1
        return copies * (weight_bytes(self.model) + case.batch * case.seq * self.sample_bytes)


@dataclass(frozen=True)
class Workload:
    #: Returns when the work is done, on a GPU too.
    call: Callable[[], object]
    flops: int
    #: The weights, inputs and state, which stay allocated between calls.
    held_bytes: int
    backend: str
    drift: float | None = None
    #: What an Actor runs.
    program: Program | None = None
    #: For a model with action chunks, where `call` decides: a step that plays the next action.
    play: Callable[[], object] | None = None


def prepare(counted_model: CountedModel, case: Case) -> Workload:
    device = resolve_device(case.device)
    memory.require(counted_model.needed_bytes(case), "out of memory: it", "", free_memory(device))
    if case.mode == "act":
        return _acting(counted_model, case, device)
    if reason := why_only_acting(case.backend, case.dtype):
        raise RlzooError(reason)
    require_usable(case.backend, device, case.dtype)
    return _passing(counted_model, case, device)


def example_observations(model: Model, batch: int) -> Any:
    """What an Actor takes: NumPy arrays, nested as the space is."""
    inputs = model.example_inputs(batch, 1)
    rows = {f.path: inputs[f.key("obs")][:, 0].numpy() for f in acting_leaves(model.input_ports)}
    return assemble(model.obs_space, rows.get)


def deciding(actor: Actor, model: Model, obs: Any) -> Callable[[], object]:
    """A call in which the network runs. A reset keeps it from only playing a chunk out."""
    if not model.chunk_length:
        return lambda: actor(obs)
    reset = np.ones(actor.num_envs, bool)
    return lambda: actor(obs, reset=reset)


def _acting(counted_model: CountedModel, case: Case, device: torch.device) -> Workload:
    """Time an Actor from NumPy observations to sampled NumPy actions, copies included."""
    model = counted_model.model
    actor = Actor(
        model, num_envs=case.batch, backend=case.backend, device=device, dtype=case.dtype, seed=0
    )
    obs = example_observations(model, case.batch)
    rows = [leaf.pick(obs) for leaf in acting_leaves(model.input_ports)]
    weights = weight_bytes(model.for_inference()) * DTYPES[case.dtype].itemsize // 4
    return Workload(
        deciding(actor, model, obs),
        counted_model.flops(case),
        weights + sum(array.nbytes for array in (*rows, *actor.state.values())),
        actor.backend,
        actor.drift.max_abs if actor.drift else None,
        acting_program(actor),
        (lambda: actor(obs)) if model.chunk_length > 1 else None,
    )


def _passing(counted_model: CountedModel, case: Case, device: torch.device) -> Workload:
    """Time the whole model on inputs that are already on the device."""
    model = snapshot(counted_model.model, device, case.dtype)
    inputs, state = model.example_inputs(case.batch, case.seq), model.initial_state(case.batch)
    run = program_type(case.backend, model).whole_model(model)
    lowered = case.dtype != "float32" and model.acts
    drift = model_drift(counted_model.model, model).max_abs if lowered else None
    flops = counted_model.flops(case)
    held = weight_bytes(model) + sum(x.nbytes for x in (*inputs.values(), *state.values()))

    needed = {"only": model.training_outputs} if model.training_outputs else {}

    def forward() -> None:
        with torch.inference_mode():
            run(inputs, state, None)
        synchronize(device)

    def train() -> None:
        _loss(run(inputs, state, None, **needed)[0]).backward()
        synchronize(device)
        for parameter in trainable:
            parameter.grad = None

    if case.mode == "forward":
        return Workload(forward, flops, held, case.backend, drift)
    model.require_torch("trained")
    pairs = zip(model.train().parameters(), counted_model.model.parameters(), strict=True)
    trainable = [ours.requires_grad_() for ours, theirs in pairs if theirs.requires_grad]
    return Workload(train, flops, held, case.backend, drift)


def _loss(outputs: Inputs) -> Tensor:
    terms = [at_least_float32(value).mean() for value in outputs.values() if value.requires_grad]
    if not terms:
        raise RlzooError("no output depends on a trainable parameter")
    return sum(terms[1:], terms[0])
