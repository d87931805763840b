"""Running a model once, or for some steps in an environment."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlzoo.contract.model import Model
from rlzoo.runtime.devices import exact_float32
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Inputs


@dataclass(frozen=True)
class Stats:
    shape: list[int]
    dtype: str
    min: float | None
    mean: float | None
    max: float | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Stats":
        x = tensor.double()
        values = [float(f(x)) if x.numel() else None for f in (torch.min, torch.mean, torch.max)]
        return cls(list(tensor.shape), str(tensor.dtype).removeprefix("torch."), *values)


@dataclass(frozen=True)
class Pass:
    outputs: dict[str, Stats]
    state: dict[str, Stats]
    #: For each row, at its last step, nested as the space is. None if the model cannot act.
    action: Any


def run_pass(
    model: Model,
    inputs: Inputs,
    reset: Tensor | None,
    device: torch.device,
    *,
    seed: int,
    deterministic: bool,
) -> Pass:
    model = model if device.type == "cpu" else copied(model, model.name).to(device)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    with probing(model, model.name), exact_float32():
        state = model.initial_state(len(next(iter(inputs.values()))))
        outputs, state = model(inputs, state, None if reset is None else reset.to(device))
        action = None
        if model.acts:
            dist = model.distribution({name: value[:, -1].cpu() for name, value in outputs.items()})
            generator = torch.Generator().manual_seed(seed)
            chosen = dist.to_action(dist.mode() if deterministic else dist.sample(generator))
            listed = {leaf.path: leaf.pick(chosen).tolist() for leaf in model.layout.leaves}
            action = assemble(model.act_space, listed.__getitem__)
    return Pass(_stats(outputs), _stats(state), action)


def _stats(tensors: Inputs) -> dict[str, Stats]:
    return {name: Stats.of(value) for name, value in tensors.items()}
