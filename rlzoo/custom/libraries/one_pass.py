"""Running a library's methods for one step: without sampling, and each layer only once."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from rlzoo.custom.calling.interception import Interceptor
from rlzoo.graph.calls import operands
from rlzoo.torch_tools.private import version_of

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "lstm", "gru", "lstm_cell", "gru_cell")
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "einsum", "multi_head_attention_forward")
_PLAIN = (int, float, str, slice, torch.dtype, torch.device, torch.memory_format, torch.SymInt)


class OnePass(Interceptor):
    """Replaces each sample by its likeliest value, and notes what a choice was made from.

    With `reuse`, a layer that is called again on the same values gives its first result. A
    library's methods for the action and for the value often run one trunk each.
    """

    def __init__(self, reuse: bool) -> None:
        super().__init__()
        #: The tensors whose largest entry was looked for.
        self.compared: list[Tensor] = []
        #: Whether the code took len() of a tensor, which fixes the batch size in an export.
        self.takes_length = False
        self._normalised: list[tuple[Tensor, Tensor]] = []
        self._summed: tuple[Tensor, Tensor] | None = None
        # Tensors of inference mode do not show whether they were changed in place.
        self._reuses = reuse and not torch.is_inference_mode_enabled()
        # Tensors that were computed alike have one number. Holding each keeps its id its own.
        self._numbered: dict[int, tuple[Tensor, int, int]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._results: dict[Hashable, Any] = {}

    def unnormalised(self, logits: Tensor) -> Tensor:
        """The logits as a Categorical was given them, before it subtracted their logsumexp."""
        for after, before in reversed(self._normalised):
            logits = before if after is logits else logits
        return logits

    def _run(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._reuses:
            result = self._reused(name, func, args, kwargs)
        else:
            result = super()._run(name, func, args, kwargs)
        if name in ("argmax", "max") and args:
            self.compared.append(args[0])
        elif name == "__len__":
            self.takes_length = True
        elif name == "logsumexp" and args:
            self._summed = args[0], result
        elif name == "sub" and self._summed and list(map(id, args)) == list(map(id, self._summed)):
            self._normalised.append((result, args[0]))
        return result

    def _reused(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = name, self._described(args), self._described(kwargs)
        if call in self._results:
            result = self._copied(self._results[call])
        else:
            result = super()._run(name, func, args, kwargs)
            if name in _LAYERS or name in _PRODUCTS:
                # A copy, since an activation may go on to work in place.
                self._results[call] = self._copied(result)
        # Dropout in train mode gives other values each time.
        drops = "dropout" in name and kwargs.get("training", True)
        for position, tensor in enumerate(operands(result)):
            self._number(tensor, None if drops else (call, position))
        return result

    def _copied(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self._copied, result))
        return None if result is None else super()._run("clone", torch.clone, (result,), {})

    def _number(self, tensor: Tensor, origin: Hashable = None) -> int:
        """The number of the tensor's present values, which come from `origin` if they are new."""
        version = 0 if tensor.is_inference() else version_of(tensor)
        known = self._numbered.get(id(tensor))
        if known is None or known[1] != version:
            number = self._numbers.setdefault(origin or object(), len(self._numbers))
            known = self._numbered[id(tensor)] = tensor, version, number
        return known[2]

    def _described(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self._number(value)
        if isinstance(value, list | tuple):
            return tuple(map(self._described, value))
        if isinstance(value, dict):
            return tuple((key, self._described(x)) for key, x in value.items())
        is_plain = value is None or value is Ellipsis or isinstance(value, _PLAIN)
        return repr(value) if is_plain else object()
