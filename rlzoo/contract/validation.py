"""Checks of a model's arguments against its ports, with errors that name the fault."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port, Ports, with_role
from rlzoo.errors import RlzooError, nearest
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import Inputs, Tensors


def checked_inputs(
    ports: Ports, inputs: Inputs, reset: Tensor | None
) -> tuple[Inputs, tuple[int, ...]]:
    """The inputs as their ports have them, and their batch size and number of steps."""
    checked = dict(require_dict(inputs))
    given = [port for port in ports.values() if port.name in inputs and port.role != "noise"]
    leading: tuple[int, ...] = ()
    for port in given:
        value = checked[port.name] = _arranged(port, inputs[port.name])
        leading = leading or tuple(getattr(value, "shape", ())[:2])
        _require_shape(f"the input {port.name}", value, leading, port.shape)
    if len(given) < len(ports):
        _require_present(ports, given)
    for port in with_role(ports, "noise"):
        # Noise that only explores may be shared within a batch.
        if port.acting and port.name in inputs:
            _require_shape(f"the input {port.name}", inputs[port.name], leading, port.shape)
    for name in inputs:
        if name == MASK and name not in ports:
            raise RlzooError(f"the input {MASK} needs discrete actions, and this model has none.")
        if name not in ports and name.removesuffix("s").endswith("mask"):
            raise RlzooError(f"the input {name} would be ignored. Masks go in as {MASK}.")
    if reset is not None:
        _require_shape("reset", reset, leading, ())
        if reset.dtype != torch.bool:
            raise RlzooError(f"reset must be bool, not {reset.dtype}. Pass reset.bool().")
    return checked, leading


def checked_outputs(ports: Ports, only: Iterable[str]) -> tuple[str, ...]:
    names = (only,) if isinstance(only, str) or not isinstance(only, Iterable) else tuple(only)
    if not names:
        raise RlzooError(f"only names no output. The model gives {', '.join(ports)}.")
    for name in names:
        if name not in ports:
            raise RlzooError(
                f"only names {name!r}, but the model gives {', '.join(ports)}."
                f"{nearest(str(name), ports)}"
            )
    return names


def checked_part(
    ports: Ports,
    needed: Collection[str],
    inputs: Inputs,
    reset: Tensor | None,
    optional: Collection[str] = (),
) -> tuple[Inputs, int]:
    """The `needed` inputs, any `optional` ones, masks, noise and targets; and the batch size."""
    kept = {}
    for name, port in ports.items():
        always_passed = port.role in ("mask", "noise", "target") or (
            port.leaf and port.leaf.is_mask
        )
        if name in needed:
            kept[name] = port if port.required else replace(port, required=True)
        elif name in optional or (always_passed and name in require_dict(inputs)):
            kept[name] = port
    given = {
        name: value
        for name, value in require_dict(inputs).items()
        if name in kept or not (name in ports or name.startswith("obs."))
    }
    checked, (batch, _) = checked_inputs(kept, given, reset)
    return checked, batch


def selected(outputs: Inputs, names: Collection[str]) -> Tensors:
    for name in names:
        if name not in outputs:
            raise RlzooError(f"{name} was not computed, since an input that it needs is missing.")
    return {name: outputs[name] for name in names}


def require_batch_first(state: Inputs, batch: int) -> None:
    for name, value in state.items():
        if value.shape[:1] != (batch,):
            raise RlzooError(
                f"the state entry {name!r} is {tuple(value.shape)} for a batch of {batch}, "
                "but the batch must come first. Transpose around nn.LSTM and nn.GRU."
            )


def require_state(ports: Ports, state: Inputs, batch: int) -> None:
    for name, port in ports.items():
        wanted = (batch, *port.shape)
        if name not in state or state[name].shape != wanted:
            found = f"has shape {tuple(state[name].shape)}" if name in state else "is missing"
            raise RlzooError(
                f"the state entry {name!r} {found}, but these inputs need {wanted}. "
                f"Start from model.initial_state({batch})."
            )


def require_dict(inputs: Inputs) -> Inputs:
    if not isinstance(inputs, Mapping):
        raise RlzooError(
            f"inputs must be a dict such as {{'obs': tensor}}, not {type(inputs).__name__}."
        )
    return inputs


def with_time(ports: Ports, inputs: Inputs) -> Tensors:
    """The inputs that have a port, with a time axis for any that are [B, ...]."""
    return {
        name: x.unsqueeze(1) if x.dim() == len(ports[name].shape) + 1 else x
        for name, x in inputs.items()
        if name in ports
    }


def checked_for_statistics(port: Port, inputs: Inputs) -> Tensor:
    """This port's input. Raises if it would spoil running statistics for good."""
    value = _arranged(port, inputs[port.name]) if port.name in inputs else None
    if not isinstance(value, Tensor):
        found = "missing" if value is None else f"of type {type(value).__name__}"
    elif not value.numel() or not _ends_in(value, port.shape):
        found = f"of shape {tuple(value.shape)}"
    elif not value.is_meta and not value.isfinite().all():
        found = "not finite"
    elif not value.is_meta and not (2.0 * value.float()).square().isfinite().all():
        found = "too large for its variance to fit float32"
    else:
        return value
    raise RlzooError(
        f"the input {port.name} is {found}. The statistics need a finite tensor of "
        f"[{', '.join(map(str, ('...', *port.shape)))}] that is not empty, and are unchanged."
    )


def _require_present(ports: Ports, given: list[Port]) -> None:
    names = [port.name for port in given]
    # The optional keys of one space come together or not at all.
    optional = (port for port in ports.values() if port.leaf and not port.required)
    together = [port for port in optional if port.acting or port.role != "obs"]
    begun = [port.role for port in together if port.name in names]
    for port in (port for port in ports.values() if port.role != "noise"):
        wanted = port.required or (port.role in begun and port in together)
        if port.name not in names and (wanted or (port.acting and not given)):
            read = [name for name, other in ports.items() if other.role not in ("mask", "noise")]
            raise RlzooError(
                f"the input {port.name} is missing. The model reads {', '.join(read)}."
            )


def _arranged(port: Port, value: Tensor) -> Tensor:
    if isinstance(value, Tensor) and not _ends_in(value, port.shape):
        return port.arranged(value)
    return value


def _ends_in(value: Tensor, shape: tuple[int, ...]) -> bool:
    return value.shape[max(value.dim() - len(shape), 0) :] == shape


def _require_shape(
    what: str, value: Tensor, leading: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    if not isinstance(value, Tensor):
        raise RlzooError(f"{what} must be a tensor, not {type(value).__name__}.")
    if len(leading) != 2 or 0 in leading or value.shape != (*leading, *shape):
        wanted = ", ".join(map(str, ("B", "T", *shape)))
        raise RlzooError(
            f"{what} has shape {tuple(value.shape)}, but the model needs [{wanted}], with the "
            "same batch B and time T, both at least 1, for every input."
        )


def checked_entry(state: Inputs, name: str, shape: tuple[int, ...]) -> Tensor:
    """The entry of `state` that a step starts from, [..., *shape]."""
    value = state.get(name) if isinstance(state, Mapping) else None
    if not isinstance(value, Tensor) or value.shape[value.dim() - len(shape) :] != shape:
        wanted = ", ".join(map(str, ("...", *shape)))
        raise RlzooError(
            f"the state needs `{name}` [{wanted}], from a call's outputs or from an imagined step."
        )
    return value


def checked_action(
    layout: ActionLayout, action: Any, leading: tuple[int, ...], device: torch.device
) -> Tensors:
    """An action that is nested as its space is, as the inputs that ActionFeatures reads."""
    taken = {}
    for leaf in layout.leaves:
        name, shape = leaf.key("action"), (*leading, *leaf.shape)
        try:
            taken[name] = torch.as_tensor(leaf.pick(action), device=device)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RlzooError(
                f"{name} must be a tensor or an array of shape {shape}, in an action that is "
                "nested as its space is."
            ) from error
        if taken[name].shape != shape:
            raise RlzooError(f"{name} has shape {tuple(taken[name].shape)}, but needs {shape}.")
    return taken
