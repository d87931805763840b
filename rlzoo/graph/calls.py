"""One call of a torch function, under the same name whether Python or TorchScript made it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlzoo.graph.operations import IGNORE_FIRST_VALUES, READ_ONLY_FIRST_VALUES, TO_HOST, TRUTH_TESTS
from rlzoo.torch_tools.private import operator_name, view_base


@dataclass
class TorchCall:
    """A torch function that has run, with its arguments and the tensors that it returned."""

    function: Any
    #: Such as `add`, for `torch.add`, `Tensor.add_` and the kernel `aten::add` alike.
    name: str
    #: False for a TorchScript function, and for an operator that another library registered.
    from_torch: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> "TorchCall":
        name, from_torch = identify(function)
        name, args = as_in_python(name, tuple(args))
        results = [args[0]] if name == "setitem" else operands(result)
        return cls(function, name, from_torch, args, kwargs, results)

    @property
    def out(self) -> Tensor:
        return self.results[0]

    @property
    def in_place(self) -> bool:
        name = getattr(self.function, "__name__", "").partition(".")[0]
        return name.startswith(("__i", "__set")) or (name.endswith("_") and name[-2:] != "__")

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def tensors_read(self) -> list[Tensor]:
        """The arguments whose values go into the results, and not just their shape or dtype."""
        if self.name in IGNORE_FIRST_VALUES:
            return operands([self.args[1:], self.kwargs])
        if self.name in READ_ONLY_FIRST_VALUES:
            return operands([self.args[:1], self.kwargs])
        return operands([self.args, self.kwargs])

    def for_each_result(self) -> list["TorchCall"]:
        """The same call once for each result, as if that were its only one."""
        if self.name == "broadcast_tensors" and len(self.args) == len(self.results):
            # Each result comes from one argument, as a Normal's mean does not come from its std.
            pairs = zip(self.args, self.results, strict=True)
            return [replace(self, args=(given,), results=[out]) for given, out in pairs]
        return [replace(self, results=[out]) for out in self.results]

    def new_bytes(self) -> int:
        """The memory of those results that are neither an argument nor a view of one."""
        if getattr(self.function, "is_view", False):
            return 0
        given = operands([self.args, self.kwargs])
        old = {id(x) for x in (*given, *map(view_base, given)) if x is not None}
        new = (x for x in self.results if id(x) not in old and id(view_base(x)) not in old)
        return sum(x.numel() * x.element_size() for x in new if not is_lazy(x))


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
    if qualified := operator_name(func):
        namespace, _, name = qualified.partition("::")
        return (name.strip("_"), True) if namespace == "aten" else (qualified, False)
    name = function_name(func)
    package = (getattr(func, "__module__", None) or "torch").partition(".")[0]
    # `float(x)` leaves torch, and `x.float()` does not.
    keeps_underscores = name in TO_HOST or name in TRUTH_TESTS
    return name if keeps_underscores else name.strip("_"), package == "torch"


def function_name(func: Any) -> str:
    """`tanh`, `add_` or `__radd__`; for a property such as `data`, its name."""
    name: str = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name == "__get__" else name


def operands(values: Any) -> list[Tensor]:
    """The tensors among the arguments or results of a torch function, in order."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return (
        [x for part in values for x in operands(part)] if isinstance(values, list | tuple) else []
    )
