"""Running a user's method without its randomness, and picking tensors out of the middle of it.

A method that returns only a sample still computes the distribution. A `Tap` names such a tensor by
the place in the code where it passes through a torch function.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: A function's name, the lines of the calls that led to it, and how often those came before.
Place = tuple[str, tuple[tuple[str, int], ...], int]

_ALMOST_ONE = 0.999
_OF_MODULE = vars(torch.nn.modules.module)
_OURS = f"{Path(__file__).parents[1]}{os.sep}"
# Which of torch's lines lead to a layer depends on hooks and on export. Distributions are alike.
_TORCH, _DISTRIBUTIONS = (
    f"{Path(str(m.__file__)).parent}{os.sep}" for m in (torch, torch.distributions)
)


def _mean_of_normal(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    return mean + 0 * std if size is None else torch.full(size, float(mean))


#: Each function that draws, and what it gives in its place: the likeliest value, or the mean.
#: A uniform draw is almost 1, so that `rand < epsilon` never explores.
DRAWS: dict[str, Callable[..., Tensor]] = {
    "normal": _mean_of_normal,
    "normal_": lambda x, mean=0.0, *_, **__: x.fill_(mean),
    "randn": lambda *size, generator=None, **kwargs: torch.zeros(*size, **kwargs),
    "randn_like": torch.zeros_like,
    "rand": lambda *size, generator=None, **kwargs: torch.ones(*size, **kwargs) * _ALMOST_ONE,
    "rand_like": lambda x, **kwargs: torch.full_like(x, _ALMOST_ONE, **kwargs),
    "multinomial": lambda probs, *_, **__: probs.argmax(-1, keepdim=True),
    "bernoulli": lambda probs, **_: (probs > 0.5).to(probs.dtype),
    "_sample_dirichlet": lambda weights, **_: weights / weights.sum(-1, keepdim=True),
}
_REPLACED = DRAWS | {
    # Only diagonal covariances are read, and ONNX has no Cholesky factor.
    "linalg_cholesky": lambda x, **_: x.diagonal(0, -2, -1).sqrt().diag_embed(),
    # Gradients are on even where the user's code turned them off.
    "numpy": lambda x, **_: x.detach().cpu().numpy(),
}


@dataclass(frozen=True)
class Tap:
    """The tensor at this `position` among the arguments of a call, or among its results."""

    place: Place
    position: int
    result: bool


class Enough(BaseException):
    """Every tap has its tensor. Not an Exception, so that it passes the user's own handlers."""


class Interceptor(TorchFunctionMode):
    """Fills `found` from the `taps`, and puts the tensors in `given` where their taps point.

    With `stop`, it ends the method after the last tap, before any `.item()` or `.numpy()`.
    """

    def __init__(
        self,
        taps: Collection[Tap] = (),
        given: Mapping[Tap, Tensor] | None = None,
        stop: bool = False,
    ) -> None:
        super().__init__()
        self.taps, self.given, self.stop = set(taps), given or {}, stop
        self.names = {tap.place[0] for tap in (*taps, *self.given)}
        self.found: dict[Tap, Tensor] = {}
        self.visits: Counter[Any] = Counter()
        self.gradients = torch.is_grad_enabled()
        self._start: FrameType | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        """The function's result; None if it was stopped. Places are counted from here."""
        self._start = sys._getframe()
        try:
            with self:
                return function()
        except Enough:
            return None
        finally:
            self._start = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        # Not from inside a layer: export would lose track of which layers are running.
        if self.stop and len(self.found) == len(self.taps) and not self._inside_a_layer():
            raise Enough
        if name not in self.names:
            return self.run(name, func, args, kwargs)
        place = self.place(name)
        args, kwargs = self._passing((args, kwargs), place, result=False)
        return self._passing(self.run(name, func, args, kwargs), place, result=True)

    def run(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        func = _REPLACED.get(name, func)
        if self.gradients and not torch.is_grad_enabled() and name != "_set_grad_enabled":
            # Methods that act run under no_grad, but the model's outputs must be trainable.
            with torch.enable_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def place(self, name: str) -> Place:
        lines = [
            (file, frame.f_lineno)
            for frame in _frames(self._start)
            if not (file := frame.f_code.co_filename).startswith((_TORCH, _OURS))
            or file.startswith(_DISTRIBUTIONS)
        ]
        self.visits[name, *lines] += 1
        return name, tuple(lines), self.visits[name, *lines]

    def _inside_a_layer(self) -> bool:
        layers = (frame for frame in _frames(self._start) if frame.f_globals is _OF_MODULE)
        return any(frame.f_code.co_name == "_call_impl" for frame in layers)

    def _passing(self, values: Any, place: Place, result: bool) -> Any:
        for position, tensor in enumerate(operands(values)):
            tap = Tap(place, position, result)
            if tap in self.given:
                values = _swapped(
                    values, tensor, self.given[tap].reshape(tensor.shape).to(tensor.dtype)
                )
            elif tap in self.taps:
                # A copy, since a later step may work in place.
                self.found[tap] = self.run("clone", torch.clone, (tensor,), {})
        return values


def _frames(start: FrameType | None) -> Iterator[FrameType]:
    """The calls in progress since `Interceptor.call`, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    # Not by its code: reading `f_code` calls every audit hook, and this runs in each step.
    while frame is not None and frame is not start:
        yield frame
        frame = frame.f_back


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


def _swapped(values: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(values, dict):
        return {key: _swapped(value, old, new) for key, value in values.items()}
    if type(values) in (list, tuple):
        return type(values)(_swapped(value, old, new) for value in values)
    return new if values is old else values
