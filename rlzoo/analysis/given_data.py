"""Running a model on the observations that a user gives."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo import memory
from rlzoo.analysis.graph.costs import Costs
from rlzoo.analysis.single_pass import Pass, chosen_action, fault_of, listed, on_device, stats_of
from rlzoo.contract.distributions import Bernoulli, Gaussian, SquashedGaussian
from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, Port, with_role
from rlzoo.data.reading import data_request, has_memory
from rlzoo.errors import RlzooError
from rlzoo.runtime.devices import exact_float32
from rlzoo.spaces.data import read_data
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, float_reference, non_finite

_CHUNK_BYTES = 64 * 2**20
# A number in a list, and then as indented JSON.
_BYTES_TO_SHOW = 160


@dataclass(frozen=True)
class Given:
    #: [rows, ...], by the name of the model's input.
    inputs: Tensors
    #: [rows]: where an episode starts. The first row always does.
    reset: Tensor
    warnings: list[str]


def read_given(model: Model, source: str) -> Given:
    """The observations of `--data`, and the model's other inputs as far as it has them."""
    data = read_data(*data_request(model, source))
    inputs = {name: torch.from_numpy(array) for name, array in data.arrays.items()}
    require_other_inputs(model, inputs)
    reset = inputs.pop("reset", torch.zeros(data.rows, dtype=torch.bool))
    reset[0] = True
    return Given(inputs, reset, data.warnings)


def require_other_inputs(model: Model, given: Container[str]) -> None:
    ports = model.input_ports.items()
    needed = [n for n, port in ports if port.required and port.role not in ("obs", *FEEDBACK)]
    if missing := [name for name in needed if name not in given]:
        raise RlzooError(
            f"{model.name} also reads {', '.join(missing)}. Give an .npz with arrays of those "
            "names beside the observations."
        )


def run_given(
    model: Model, given: Given, device: torch.device, *, seed: int, deterministic: bool
) -> tuple[Pass, dict[str, Any]]:
    """The pass, and what the policy makes of each row. There are no values after a fault."""
    if not given.inputs.keys() >= set(model.critic_inputs):
        model = model.for_inference()
    rows, in_order = len(given.reset), has_memory(model)
    costs = Costs(model)
    costs.require_room(1, 1)
    widths = sum(int(np.prod(port.shape)) for port in model.output_ports.values())
    layout = model.layout
    shown = 2 * math.prod(layout.agents) * (layout.logits + layout.means + 1) * _BYTES_TO_SHOW
    memory.require(rows * (16 * widths + shown), f"the result of {rows:,} rows", "Give fewer.")
    size = 1 if in_order else max(_CHUNK_BYTES // max(costs.pass_bytes(1, 1), 1), 1)
    model, generator = on_device(model, device), torch.Generator().manual_seed(seed)
    previous = {p.name: nothing_before(p, model) for p in with_role(model.input_ports, *FEEDBACK)}
    results: list[Tensors] = []
    actions: list[Any] = []
    with probing(model, model.name), without_validation(), exact_float32():
        state = model.initial_state(1)
        for start in range(0, rows, size):
            inputs = previous | {name: x[start : start + size] for name, x in given.inputs.items()}
            inputs = {name: x[:, None].to(device) for name, x in inputs.items()}
            if not deterministic:
                inputs |= model.sample_noise(min(size, rows - start), 1, generator)
            reset = given.reset[start : start + 1, None].to(device) if in_order else None
            outputs, state = model(inputs, state if in_order else None, reset)
            results.append({name: x.cpu() for name, x in outputs.items()})
            # That reads every weight, which is too slow for each step.
            suspect = start == 0 or non_finite(outputs) or non_finite(state)
            if fault := fault_of(model, inputs, outputs, state) if suspect else None:
                fault = f"in row {start}, {fault}" if in_order else fault
                break
            if model.acts:
                actions.append(chosen_action(model, outputs, deterministic, generator))
                taken = {f.key("prev_action"): f.pick(actions[-1]) for f in model.layout.leaves}
                previous = {name: taken.get(name, x) for name, x in previous.items()}
        joined = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        timed = {name: x.transpose(0, 1) if in_order else x for name, x in joined.items()}
        result = Pass(stats_of(timed), stats_of(state), None, fault)
        if fault:
            return result, {}
        values = {name: x.tolist() for name, x in _values(model, joined)}
    if not model.acts:
        return result, values
    leaves = {
        f.path: torch.cat([f.pick(action) for action in actions]) for f in model.layout.leaves
    }
    every = listed(model, assemble(model.act_space, leaves.__getitem__))
    last = listed(model, actions[-1]) if in_order else every
    return replace(result, action=last), {"action": every, **values}


def _values(model: Model, timed: Inputs) -> Iterator[tuple[str, Tensor]]:
    """[rows, 1, ...] outputs -> those of probs, q, mean, std and value that exist."""
    outputs = {name: x[:, 0] for name, x in timed.items()}
    rows = (len(next(iter(outputs.values()))), *model.layout.agents)
    if model.acts:
        dist = model.distribution(outputs)
        if dist.discrete and "logits" in outputs:
            yield "probs", _side_by_side([_probabilities(piece) for piece in dist.discrete], rows)
        if "q" in outputs and outputs["q"].shape == (*rows, model.layout.logits):
            yield "q", outputs["q"].masked_fill(outputs["q"] <= ILLEGAL / 2, -torch.inf)
        normals = [p.base if isinstance(p, SquashedGaussian) else p for p in dist.continuous]
        if normals and "log_std" in outputs and all(isinstance(p, Gaussian) for p in normals):
            gaussians: list[Any] = normals
            yield "mean", _side_by_side([p.mean for p in gaussians], rows)
            yield "std", _side_by_side([p.log_std.exp().expand_as(p.mean) for p in gaussians], rows)
        elif normals:
            yield "mean", _side_by_side([piece.mode() for piece in dist.continuous], rows)
    for name in ("value", "intrinsic_reward"):
        if name in outputs:
            yield name, outputs[name]


def _probabilities(piece: Any) -> Tensor:
    logits: Tensor = piece.logits
    return logits.sigmoid() if isinstance(piece, Bernoulli) else logits.softmax(-1)


def _side_by_side(parts: list[Tensor], rows: tuple[int, ...]) -> Tensor:
    return torch.cat([part.reshape(*rows, -1) for part in parts], -1)


def nothing_before(port: Port, model: Model) -> Tensor:
    """A previous action or reward for a row that has none. The reset hides it from the model."""
    if port.leaf and port.leaf.categorical:
        return torch.tensor(port.leaf.bounds[0])[None]
    dtype = port.dtype if port.leaf else float_reference(model).dtype
    return torch.zeros(1, *port.shape, dtype=dtype)
