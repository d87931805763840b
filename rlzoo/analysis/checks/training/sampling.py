"""Choosing the noise that a user's method samples with, and seeing what it draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlzoo.graph.calls import TorchCall, function_name
from rlzoo.graph.operations import NORMAL_SAMPLES

SQUASHES = frozenset(("tanh", "sigmoid"))


class ChosenNoise(TorchFunctionMode):
    """Leaves a method's arithmetic and gradients alone, and sets only its normal noise.

    The n-th sample that has the size of the actions gets `noise(n)`, in standard deviations. Other
    normal samples are their mean. Without `noise` all are, and so is a uniform perturbation, such
    as the one that RPO adds to the policy in an update.
    """

    def __init__(self, rows: int, width: int, noise: Callable[[int], Tensor] | None) -> None:
        super().__init__()
        self.rows, self.size, self.noise = rows, rows * width, noise
        self.normal_samples = 0
        #: Each discrete sample, and the log of the chance with which it was drawn, as [rows, n].
        self.choices: list[tuple[Tensor, Tensor]] = []
        #: What went into each tanh or sigmoid that has the size of the actions, as [rows, width].
        self.before_squash: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function_name(func) in ("numpy", "array"):
            # A method that acts may count on its caller's no_grad.
            args = (args[0].detach(), *args[1:])
        # A copy from before the call, which may work in place.
        first = args[0] if args and isinstance(args[0], Tensor) else None
        given = first.detach().clone() if first is not None and first.numel() == self.size else None
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        call = TorchCall.of(func, args, kwargs, result)
        if call.name in NORMAL_SAMPLES:
            self._set_normal(call)
        elif call.name == "uniform" and self.noise is None:
            result.data.fill_((call.arg(1, "from", 0) + call.arg(2, "to", 1)) / 2)
        elif call.name in SQUASHES and given is not None:
            self.before_squash.append(given.reshape(self.rows, -1))
        elif call.name == "multinomial" and first is not None:
            chances = first.detach() / first.detach().sum(-1, keepdim=True)
            self._note(result, chances.gather(-1, result))
        elif call.name == "bernoulli" and given is not None:
            self._note(result, torch.where(result > 0, given, 1 - given))
        return result

    def _set_normal(self, call: TorchCall) -> None:
        mean, std, noise = 0.0, 1.0, torch.zeros_like(call.out)
        if call.name == "normal":
            first = 1 if call.in_place else 0
            mean, std = call.arg(first, "mean", mean), call.arg(first + 1, "std", std)
        if self.noise and noise.numel() == self.size:
            noise = self.noise(self.normal_samples).reshape(noise.shape)
            self.normal_samples += 1
        with torch.no_grad():
            call.out.data.copy_(mean + std * noise)

    def _note(self, sample: Tensor, chance: Tensor) -> None:
        if sample.numel() % self.rows == 0:
            values = sample.detach().clone().reshape(self.rows, -1)
            self.choices.append((values, chance.log().reshape(self.rows, -1)))
