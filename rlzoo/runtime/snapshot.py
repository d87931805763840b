"""The frozen copy of a model that an Actor or an export runs, and the dtypes that it can have."""

import itertools

import torch
from torch import nn

from rlzoo.contract.model import Model, require_model, require_weights
from rlzoo.errors import RlzooError, choose
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.placement import module_on
from rlzoo.torch_tools.sizes import count_values
from rlzoo.torch_tools.tensors import Tensors, float_reference, non_finite

# int8 weights exist only inside a back end or a file; the model that they start from is float32.
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.float32,
}
_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return choose("dtype", _DTYPE_SPELLINGS.get(name.lower(), name), DTYPES)


def snapshot(model: Model, device: torch.device, dtype: str) -> Model:
    """A copy in eval mode that later training of `model` does not change."""
    require_model(model)
    require_weights(model)
    if DTYPES[dtype] != torch.float32 or device.type != "cpu":
        model.require_torch(f"run in {dtype}" if device.type == "cpu" else f"run on {device}")
    model.require_batch_first()
    twin = module_on(copied(model, model.name).eval().requires_grad_(False), device)
    # Casting only when it must leaves float64 statistics as they are.
    return twin if float_reference(twin).dtype == DTYPES[dtype] else twin.to(DTYPES[dtype])


def named_weights(module: nn.Module) -> Tensors:
    """Its parameters and buffers, each under every name that it has."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def float_weights(module: nn.Module) -> Tensors:
    """Its floating parameters and buffers that have values, by name."""
    return {
        name: x
        for name, x in itertools.chain(module.named_parameters(), module.named_buffers())
        if x.is_floating_point() and x.layout == torch.strided and not x.is_meta and count_values(x)
    }


def require_finite_weights(source: nn.Module, held: nn.Module, outcome: str) -> None:
    """Refuse a weight of `source` that is not finite in the dtype in which `held` keeps it.

    An infinity that the same buffer of `held` has too is taken as meant, as in an attention mask.
    """
    given = float_weights(source)
    for name, own in float_weights(held).items():
        if name not in given:
            continue
        value = given[name].detach().to(own.dtype)
        # A sum is many times quicker than a count, and nearly always settles it.
        if value.sum().isfinite():
            continue
        if not isinstance(own, nn.Parameter) and own.shape == value.shape:
            value = value.masked_fill(given[name].isinf() & own.isinf().to(value.device), 0)
        if count := non_finite({name: value}).get(name):
            broken = non_finite({name: given[name]})
            fault = "NaN or infinite" if broken else f"too large for {dtype_name(own.dtype)}"
            raise RlzooError(
                f"the weight {name} is {fault} in {count:,} of its {value.numel():,} values. "
                f"{outcome}"
            )
