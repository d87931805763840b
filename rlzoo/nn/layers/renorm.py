"""Batch norm, and CrossQ's batch renormalisation, whose statistics no call changes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.errors import RlzooError
from rlzoo.nn.layers.standardize import Moments
from rlzoo.torch_tools.tensors import cast

BATCH_STATISTICS = (
    "In train mode, {} uses the batch's statistics. Acting uses running ones, which change only "
    "through model.update_statistics."
)

_WARM_UP = 100_000
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0


class BatchLayer(Moments):
    """A gain and a bias on what the batch's statistics, or the running ones, have standardised."""

    def __init__(self, features: int, eps: float = 1e-5) -> None:
        super().__init__((features,))
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = cast(x, self.mean.dtype).reshape(-1, len(self.mean))
        return rows.mean(0), rows.var(0)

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

    In eval mode, and for a single row, it standardises by its running statistics. In train mode it
    takes those of the batch, which after a warm-up it corrects towards the running ones.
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


def renormalises(model: nn.Module) -> bool:
    return any(isinstance(layer, BatchLayer) for layer in model.modules())


@torch.no_grad()
def update_renorms(model: nn.Module, run: Callable[[], object]) -> None:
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
        raise RlzooError("a batch norm needs at least two rows to update its statistics.")
    moments = [(layer, *layer._moments(x)) for layer, x in seen]
    if not all(var.isfinite().all() for _, _, var in moments):
        raise RlzooError("the batch gives values that are not finite. Nothing was folded in.")
    for layer, mean, var in moments:
        layer.mean.lerp_(mean, layer._momentum())
        layer.var.lerp_(var, layer._momentum())
        layer.count.add_(1)
