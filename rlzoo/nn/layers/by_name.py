"""Activations and initialisers from their names, such as `tanh` or `orthogonal(0.01)`."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.calls import ACTIVATIONS, INITIALISERS, parse_call
from rlzoo.errors import RlzooError, first_line

L = TypeVar("L", bound=nn.Linear | nn.Conv1d | nn.Conv2d)

# The standard deviation of a unit normal cut at two sigmas.
_TRUNCATED_STD = 0.87962566103423978


def _normc(weight: Tensor, std: float = 1.0) -> Tensor:
    """Normal rows, each rescaled to length `std`."""
    weight.normal_()
    lengths = weight.reshape(len(weight), -1).norm(dim=1)
    return weight.mul_((std / lengths).reshape(-1, *[1] * (weight.dim() - 1)))


def _variance_scaling(scale: float) -> Callable[[Tensor], Tensor]:
    """Flax's truncated normal with variance scale / fan-in."""

    def fill(weight: Tensor) -> Tensor:
        std = math.sqrt(scale / weight[0].numel()) / _TRUNCATED_STD
        return nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)

    return fill


_OWN: dict[str, Callable[..., Tensor]] = {
    "normc": _normc,
    "he_normal": _variance_scaling(2.0),
    "lecun_normal": _variance_scaling(1.0),
}


def initialise(tensor: Tensor, spec: str) -> None:
    """Overwrite `tensor` as `spec` says; "default" leaves torch's own values."""
    call = parse_call(spec, INITIALISERS)
    if call.name == "default" or tensor.is_meta:
        return
    fill = _OWN.get(call.name) or getattr(nn.init, f"{call.name}_")
    try:
        with torch.no_grad():
            fill(tensor, **call.arguments)
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise RlzooError(
            f"the initialiser {spec} cannot fill a tensor of shape {tuple(tensor.shape)} "
            f"({first_line(error)}). Choose another; for biases: zeros, constant, normal, uniform."
        ) from error


def initialised(layer: L, init: str, bias_init: str) -> L:
    """Initialise the weight and any bias of `layer`, and return it."""
    initialise(layer.weight, init)
    if layer.bias is not None:
        initialise(layer.bias, bias_init)
    return layer


def activation_layers(spec: str, axis: int = -1) -> list[nn.Module]:
    """The activation as a list of one module, or of none. `axis` holds the features."""
    call = parse_call(spec, ACTIVATIONS)
    if call.name == "none":
        return []
    extra = {"dim": axis} if call.name in ("Softmax", "LogSoftmax", "Softmin") else {}
    try:
        module: nn.Module = getattr(nn, call.name)(**call.arguments, **extra)
        if call.arguments and torch.get_default_device().type != "meta":
            module.eval()(torch.zeros(1))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RlzooError(f"the activation {spec} is not valid: {first_line(error)}") from error
    return [module.train()]


def optional_activation(spec: str) -> nn.Module | None:
    return next(iter(activation_layers(spec)), None)
