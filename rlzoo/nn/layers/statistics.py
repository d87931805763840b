"""Layers with running statistics, which only an explicit update changes."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import cast

_MAGNIFIED = 2.0**32
_WARM_UP = 100_000
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0


class RunningStatistics(nn.Module):
    """A layer with running statistics, which no call of it changes."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("var", torch.ones(shape, dtype=dtype))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Statistics follow the model's device, but a variance would not fit its half precision."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            lowered = result.dtype.itemsize < 4 and any(tensor is x for x in self.buffers())
            return tensor.to(result.device) if lowered else result

        return super()._apply(moved, recurse)  # type: ignore[no-any-return, no-untyped-call]


class Standardize(RunningStatistics):
    """(x - mean) / std by running statistics, which only `update` changes."""

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        clip: float | None = None,
        eps: float = 1e-8,
        eps_on_std: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.clip, self.eps, self.eps_on_std = clip, eps, eps_on_std

    def forward(self, x: Tensor) -> Tensor:
        # The floor is for an epsilon that is too small for the dtype.
        floor = max(self.eps, torch.finfo(x.dtype).tiny)
        if self.eps_on_std:
            x = (x - self.mean) / self._plus_eps(self.var.sqrt()).clamp(min=floor)
        else:
            x = (x - self.mean) * self._plus_eps(self.var).clamp(min=floor).rsqrt()
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def _plus_eps(self, spread: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return spread + self.eps
        # The ONNX exporter drops the addition of 1e-8 or less. A power of two changes no digit.
        return (spread * _MAGNIFIED + self.eps * _MAGNIFIED) / _MAGNIFIED

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Merge the moments of this batch with those so far (Chan et al., 1979)."""
        batch = x.reshape(-1, *self.mean.shape)
        share = len(batch) / (self.count + len(batch))
        shift = batch.mean(0) - self.mean
        self.var.lerp_(batch.var(0, correction=0), share).add_(shift * shift * share * (1 - share))
        self.mean.add_(shift * share)
        self.count.add_(len(batch))


class BatchLayer(RunningStatistics):
    """A gain and a bias on what the batch's statistics, or the running ones, have standardised."""

    def __init__(self, features: int, eps: float = 1e-5) -> None:
        super().__init__((features,))
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batch = cast(x, self.mean.dtype).reshape(-1, len(self.mean))
        return batch.mean(0), batch.var(0)

    def _momentum(self) -> float:
        return 0.01


class BatchNorm(BatchLayer):
    """[N, features, ...] -> the same (Ioffe and Szegedy, 2015). The first update counts in full."""

    def forward(self, x: Tensor) -> Tensor:
        by_batch = self.training and x.numel() > len(self.mean)
        mean, var = (None, None) if by_batch else (self.mean, self.var)
        wide, weight, bias = (cast(t, self.mean.dtype) for t in (x, self.weight, self.bias))
        normed = functional.batch_norm(wide, mean, var, weight, bias, by_batch, eps=self.eps)
        return cast(normed, x.dtype)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super()._moments(x.movedim(1, -1))

    def _momentum(self) -> float:
        return 0.1 if self.count else 1.0


class BatchRenorm(BatchLayer):
    """[..., features] -> [..., features] (Ioffe, 2017).

    In eval mode, and for a batch of one, it standardises by its running statistics. In train mode
    it takes those of the batch, which after a warm-up it corrects towards the running ones.
    """

    def forward(self, x: Tensor) -> Tensor:
        mean, var = self.mean, self.var
        if self.training and x.numel() > len(mean):
            mean, var = self._corrected(*self._moments(x))
        scaled = (x - mean) * (self.weight * (var + self.eps).rsqrt()) + self.bias
        return cast(scaled, self.weight.dtype)

    def _corrected(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        running_std, warm = (self.var + self.eps).sqrt(), self.count > _WARM_UP
        ratio = ((var.detach() + self.eps).sqrt() / running_std).clamp(1 / _MOST_RATIO, _MOST_RATIO)
        shift = ((mean.detach() - self.mean) / running_std).clamp(-_MOST_SHIFT, _MOST_SHIFT)
        var = var / torch.where(warm, ratio, 1).square()
        # The root's slope is infinite for a unit that the whole batch leaves at zero.
        return mean - shift * warm * var.clamp(min=1e-20).sqrt(), var


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, BatchLayer) for layer in model.modules())


@torch.no_grad()
def update_batch_norms(model: nn.Module, run: Callable[[], object]) -> None:
    """Move the running statistics towards those of one pass, in which these layers train."""
    modes = {layer: layer.training for layer in model.modules() if isinstance(layer, BatchLayer)}
    seen: list[tuple[BatchLayer, Tensor]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, given: seen.append((layer, given[0])))
        for layer in modes
    ]
    try:
        for layer in modes:
            layer.train()
        run()
    finally:
        for (layer, training), hook in zip(modes.items(), hooks, strict=True):
            layer.train(training)
            hook.remove()
    if any(x.numel() == len(layer.mean) for layer, x in seen):
        raise RlzooError("a batch norm needs a batch of at least two to update its statistics.")
    moments = [(layer, *layer._moments(x)) for layer, x in seen]
    if not all(var.isfinite().all() for _, _, var in moments):
        raise RlzooError("the batch gives values that are not finite. Nothing was folded in.")
    for layer, mean, var in moments:
        layer.mean.lerp_(mean, layer._momentum())
        layer.var.lerp_(var, layer._momentum())
        layer.count.add_(1)


def keeps_statistics(module: nn.Module) -> bool:
    return any(isinstance(part, RunningStatistics) for part in module.modules())
