"""The tensors inside a nested result: tuples, dicts, dataclasses and distributions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlzoo.torch_tools.tensors import Tensors


def tensors_in(result: Any, name: str = "") -> Tensors:
    """The tensors of a nested result, by their dotted position or key."""
    if isinstance(result, Tensor):
        return {name: result}
    # A trace asks this of every argument of every call.
    if result is None or type(result) in (int, float, bool, str):
        return {}
    if isinstance(result, list | tuple) and _all_categorical(result):
        result = {"logits": torch.cat([part.logits for part in result], -1)}
    if isinstance(result, torch.distributions.Independent):
        result = result.base_dist
    if isinstance(result, torch.distributions.Categorical | torch.distributions.Bernoulli):
        result = {"logits": result.logits}
    elif isinstance(result, torch.distributions.Normal):
        result = {"mean": result.loc, "log_std": result.scale.log()}
    elif isinstance(result, torch.distributions.Distribution):
        result = {type(result).__name__: _arguments(result)}
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, list | tuple):
        result = dict(enumerate(result))
    found: Tensors = {}
    for key, value in result.items() if isinstance(result, Mapping) else ():
        found |= tensors_in(value, f"{name}.{key}" if name else str(key))
    return found


def _all_categorical(parts: Sequence[Any]) -> bool:
    """Whether they are the distributions of the entries of a MultiDiscrete action."""
    return bool(parts) and all(isinstance(p, torch.distributions.Categorical) for p in parts)


def _arguments(distribution: torch.distributions.Distribution) -> dict[str, Any]:
    """The tensors of a distribution that rlzoo cannot sample, under names that have no role."""
    inner = torch.distributions.Distribution
    values = vars(distribution).items()
    return {f"{k}_": _arguments(v) if isinstance(v, inner) else v for k, v in values}
