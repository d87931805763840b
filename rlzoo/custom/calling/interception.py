"""Running a user's method without its randomness, and capturing tensors from the middle of it.

A method that returns only a sample still computes the distribution. Its tensors are found again in
each call by their location: the place in the code where they pass through a torch function.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlzoo.graph.calls import TorchCall, function_name, operands
from rlzoo.graph.nodes import CallSite, TensorLocation
from rlzoo.torch_tools.private import is_module_call

_ALMOST_ONE = 0.999
_OURS = f"{Path(__file__).parents[1]}{os.sep}"
# Which of torch's lines lead to a layer depends on hooks and on export. Distributions are alike.
_TORCH, _DISTRIBUTIONS = (
    f"{Path(str(m.__file__)).parent}{os.sep}" for m in (torch, torch.distributions)
)


def _mean_of_normal(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    return mean + 0 * std if size is None else torch.full(size, float(mean))


# Each function that samples gives its likeliest value, or its mean. A uniform sample is almost 1,
# so that `rand < epsilon` never explores.
_REPLACED: dict[str, Callable[..., Any]] = {
    "normal": _mean_of_normal,
    "normal_": lambda x, mean=0.0, *_, **__: x.fill_(mean),
    "randn": lambda *size, generator=None, **kwargs: torch.zeros(*size, **kwargs),
    "randn_like": torch.zeros_like,
    "rand": lambda *size, generator=None, **kwargs: torch.ones(*size, **kwargs) * _ALMOST_ONE,
    "rand_like": lambda x, **kwargs: torch.full_like(x, _ALMOST_ONE, **kwargs),
    "multinomial": lambda probs, *_, **__: probs.argmax(-1, keepdim=True),
    "bernoulli": lambda probs, **_: (probs > 0.5).to(probs.dtype),
    "_sample_dirichlet": lambda weights, **_: weights / weights.sum(-1, keepdim=True),
    # Only diagonal covariances are read, and ONNX has no Cholesky factor.
    "linalg_cholesky": lambda x, **_: x.diagonal(0, -2, -1).sqrt().diag_embed(),
    # Gradients are on even where the user's code turned them off.
    "numpy": lambda x, **_: x.detach().cpu().numpy(),
}


class _AllCaptured(BaseException):
    """Ends the method early. It is no Exception, so that the user's handlers do not catch it."""


class Interceptor(TorchFunctionMode):
    """Runs a user's method with each random sample replaced by its likeliest value.

    It captures the tensors at the `wanted` locations, and puts those in `given` at theirs. With
    `stop`, it ends the method after the last capture, before any `.item()` or `.numpy()`. An
    `observer` is shown every call instead.
    """

    def __init__(
        self,
        wanted: Collection[TensorLocation] = (),
        given: Mapping[TensorLocation, Tensor] | None = None,
        stop: bool = False,
        observer: Callable[[TorchCall, CallSite], None] | None = None,
    ) -> None:
        super().__init__()
        self.wanted, self.given, self.stop = set(wanted), given or {}, stop
        self.captured: dict[TensorLocation, Tensor] = {}
        self._observer = observer
        self._functions = {location.site.function for location in (*wanted, *self.given)}
        self._visits: Counter[Any] = Counter()
        self._gradients = torch.is_grad_enabled()
        self._start: FrameType | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        """Returns the function's result, or None if it was stopped. Call sites start here."""
        self._start = sys._getframe()
        try:
            with self:
                return function()
        except _AllCaptured:
            return None
        finally:
            self._start = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if self._observer:
            site = self._call_site(name)
            result = self._run(name, func, args, kwargs)
            self._observer(TorchCall.of(func, args, kwargs, result), site)
            return result
        # Not from inside a layer: export would lose track of which layers are running.
        has_all = self.stop and len(self.captured) == len(self.wanted)
        if has_all and not any(map(is_module_call, self._frames())):
            raise _AllCaptured
        if name not in self._functions:
            return self._run(name, func, args, kwargs)
        site = self._call_site(name)
        args, kwargs = self._intercept((args, kwargs), site, is_result=False)
        return self._intercept(self._run(name, func, args, kwargs), site, is_result=True)

    def _run(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        func = _REPLACED.get(name, func)
        if self._gradients and not torch.is_grad_enabled() and name != "_set_grad_enabled":
            # Methods that act run under no_grad, but the model's outputs must be trainable.
            with torch.enable_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _call_site(self, name: str) -> CallSite:
        lines = tuple(
            (file, frame.f_lineno)
            for frame in self._frames()
            if not (file := frame.f_code.co_filename).startswith((_TORCH, _OURS))
            or file.startswith(_DISTRIBUTIONS)
        )
        self._visits[name, lines] += 1
        return CallSite(name, lines, self._visits[name, lines])

    def _frames(self) -> Iterator[FrameType]:
        """The calls in progress since `call`, from the innermost outwards."""
        frame: FrameType | None = sys._getframe(1)
        # Not by its code: reading `f_code` calls every audit hook, and this runs in each step.
        while frame is not None and frame is not self._start:
            yield frame
            frame = frame.f_back

    def _intercept(self, values: Any, site: CallSite, is_result: bool) -> Any:
        for position, tensor in enumerate(operands(values)):
            location = TensorLocation(site, position, is_result)
            if location in self.given:
                given = self.given[location].reshape(tensor.shape).to(tensor.dtype)
                values = _swapped(values, tensor, given)
            elif location in self.wanted:
                # A copy, since a later step may work in place.
                self.captured[location] = self._run("clone", torch.clone, (tensor,), {})
        return values


def _swapped(values: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(values, dict):
        return {key: _swapped(value, old, new) for key, value in values.items()}
    if type(values) in (list, tuple):
        return type(values)(_swapped(value, old, new) for value in values)
    return new if values is old else values
