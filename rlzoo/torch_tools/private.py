"""Every private name of torch that rlzoo uses. Check this file against each new release."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode

_MODULE_GLOBALS = vars(torch.nn.modules.module)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which takes a second.

    As it stands, it makes each kernel call from Python and changes nothing.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def without_function_modes() -> AbstractContextManager[object]:
    """No TorchFunctionMode sees the calls in the block."""
    return torch._C.DisableTorchFunction()


def dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def distributions_validate() -> bool:
    return Distribution._validate_args


# Tensors


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of, if it is a view."""
    return None if nn.parameter.is_lazy(x) else x._base


def version_of(x: Tensor) -> int:
    """A number that rises whenever `x` is changed in place."""
    return x._version


def is_inside_vmap(x: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(x)


# Operators


def operator_name(function: Any) -> str | None:
    """Such as `aten::add`. None for a function that is no registered operator."""
    return getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)


def schema_of(operator: Any) -> Any:
    return operator._schema


# Modules


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The dict in which the module keeps its children, including one that has two names."""
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict in which the module keeps its own buffers."""
    return module._buffers


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that torch.compile wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_module_call(frame: FrameType) -> bool:
    """Whether the frame is that of `nn.Module.__call__`."""
    return frame.f_globals is _MODULE_GLOBALS and frame.f_code.co_name == "_call_impl"


def under_vmap() -> bool:
    """Whether `torch.vmap`, or another transform of torch.func, runs this code."""
    return torch._C._are_functorch_transforms_active()


def is_vmapped(tensor: Tensor) -> bool:
    """Whether `torch.vmap` hides an axis of this tensor."""
    return torch._C._functorch.is_batchedtensor(tensor)
