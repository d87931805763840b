"""Activations by name."""

import torch
from torch import nn

from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.errors import RlzooError, first_line


def activation(spec: str, axis: int = -1) -> list[nn.Module]:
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
    return next(iter(activation(spec)), None)
