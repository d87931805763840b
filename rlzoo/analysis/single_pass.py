"""Running a model once, and summing up what it gives."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlzoo.analysis.findings.weights import spoilt_weights, summed_up
from rlzoo.contract.model import Model
from rlzoo.runtime.devices import exact_float32
from rlzoo.spaces.leaves import assemble
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.placement import module_on, tensor_on
from rlzoo.torch_tools.tensors import Inputs, non_finite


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
    #: What is not finite, among the weights or the results. There is no action then.
    fault: str | None


def run_pass(
    model: Model,
    inputs: Inputs,
    reset: Tensor | None,
    device: torch.device,
    *,
    seed: int,
    deterministic: bool,
) -> Pass:
    model = on_device(model, device)
    inputs = {name: tensor_on(value, device) for name, value in inputs.items()}
    # A distribution would refuse a NaN without saying where it comes from.
    with probing(model, model.name), without_validation(), exact_float32():
        batch, time = next(iter(inputs.values())).shape[:2]
        state, generator = model.initial_state(batch), torch.Generator().manual_seed(seed)
        inputs |= {} if deterministic else model.sample_noise(batch, time, generator)
        outputs, state = model(inputs, state, None if reset is None else reset.to(device))
        action, fault = None, fault_of(model, inputs, outputs, state)
        if model.acts and fault is None:
            action = listed(model, chosen_action(model, outputs, deterministic, generator))
    return Pass(stats_of(outputs), stats_of(state), action, fault)


def on_device(model: Model, device: torch.device) -> Model:
    if device.type == "cpu":
        return model
    model.require_torch(f"run on {device}")
    return module_on(copied(model, model.name), device)


def chosen_action(
    model: Model, outputs: Inputs, deterministic: bool, generator: torch.Generator
) -> Any:
    """The action of each row at its last step, on the CPU and nested as the space is."""
    dist = model.distribution({name: value[:, -1].cpu() for name, value in outputs.items()})
    return dist.to_action(dist.mode() if deterministic else dist.sample(generator))


def listed(model: Model, action: Any) -> Any:
    """An action with lists in place of its tensors."""
    lists = {leaf.path: leaf.pick(action).tolist() for leaf in model.layout.leaves}
    return assemble(model.act_space, lists.__getitem__)


def fault_of(model: Model, inputs: Inputs, outputs: Inputs, state: Inputs) -> str | None:
    """What is not finite, among the weights or these results."""
    results = {**outputs, **{f"state.{name}": value for name, value in state.items()}}
    if model.acts and (legal := model.action_mask(inputs)) is not None:
        # Minus infinity is a fair score for an action that the mask forbids.
        for name in {"logits", "q"} & outputs.keys():
            if (scores := outputs[name]).shape == legal.shape:
                results[name] = scores.masked_fill(~legal & scores.isneginf(), 0)
    # An entry that starts out infinite, as a running maximum does, may stay so.
    for name in non_finite(model.initial_state(1)).keys() & state.keys():
        results[f"state.{name}"] = state[name].masked_fill(state[name].isinf(), 0)
    spoilt = non_finite(results)
    if weights := list(spoilt_weights(model, outputs_finite=not spoilt)):
        return summed_up(weights)
    if not spoilt:
        return None
    where = ", ".join(f"{count:,} values of {name}" for name, count in spoilt.items())
    if given := non_finite(inputs):
        return f"{where} are not finite, and neither is the input {', '.join(given)}."
    return (
        f"{where} are not finite, although the weights and the inputs are. Look for a division by "
        "zero, an overflow, or the logarithm or root of a negative number."
    )


def stats_of(tensors: Inputs) -> dict[str, Stats]:
    return {name: Stats.of(value) for name, value in tensors.items()}
