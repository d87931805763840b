"""One call of a torch function, under the same name whether Python or TorchScript made it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """A torch function with its arguments and its first output tensor."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Tensor

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


# TorchScript's calls arrive as the kernels that Python's functions are made of.
_PYTHON_NAMES = {
    "to_copy": "to",
    "unsafe_view": "view",
    "t": "transpose",
    "max_pool2d_with_indices": "max_pool2d",
    "native_batch_norm": "batch_norm",
    "scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "scaled_dot_product_flash_attention": "scaled_dot_product_attention",
    "scaled_dot_product_efficient_attention": "scaled_dot_product_attention",
}


def as_in_python(name: str, args: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """A kernel's name and arguments as torch.nn.functional has them."""
    if name == "constant_pad_nd":
        return "pad", args[:2]
    if name == "convolution" and len(args) >= 9:
        transposed, output_padding, groups = args[6:9]
        axes = args[1].dim() - 2
        if transposed:
            return f"conv_transpose{axes}d", (*args[:5], output_padding, groups, args[5])
        return f"conv{axes}d", (*args[:6], groups)
    return _PYTHON_NAMES.get(name, name), args


def identify(func: Any) -> tuple[str, bool]:
    """A function's bare name (`add` for `add_` and `__add__`), and whether it is torch's own."""
    if isinstance(func, torch.ScriptMethod | torch.jit.ScriptFunction):
        return f"TorchScript {func.name}", False
    if qualified := getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None):
        namespace, _, name = qualified.partition("::")
        return (name.strip("_"), True) if namespace == "aten" else (qualified, False)
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        name = func.__self__.__name__
    package = (getattr(func, "__module__", None) or "torch").partition(".")[0]
    return name.strip("_"), package == "torch"


def writes_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def new_bytes(func: Any, made: list[Tensor], given: list[Tensor]) -> int:
    """The memory of those results that are neither an argument nor a view of one."""
    if getattr(func, "is_view", False):
        return 0
    old = {id(tensor) for x in given for tensor in (x, x._base) if tensor is not None}
    return sum(x.numel() * x.element_size() for x in made if old.isdisjoint((id(x), id(x._base))))
