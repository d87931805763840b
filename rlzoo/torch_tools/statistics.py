"""The statistics that a network holds for standardising its inputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.vocabulary import MEAN, VARIANCE, says


class MeanStd(NamedTuple):
    """Flat float64 arrays of one length."""

    mean: np.ndarray[Any, Any]
    std: np.ndarray[Any, Any]


def held_statistics(network: nn.Module) -> Iterator[MeanStd]:
    """Pairs of untrained arrays that look like a mean and its spread, in modules and their helpers.

    They only guide where test inputs are drawn, so a pair that is something else does no harm.
    """
    for module in network.modules():
        own = dict(module.named_buffers(recurse=False))
        own |= {n: p for n, p in module.named_parameters(recurse=False) if not p.requires_grad}
        yield from _pairs(own | vars(module))
        for helper in vars(module).values():
            # The bounds of a space would pass for such a pair, and hide the real one.
            if hasattr(helper, "__dict__") and not (callable(helper) or isinstance(helper, Space)):
                yield from _pairs(vars(helper))


def _pairs(attributes: dict[str, Any]) -> Iterator[MeanStd]:
    arrays = {
        name: array
        for name, value in attributes.items()
        if name not in ("weight", "bias") and (array := _flat(value)) is not None
    }
    means = [name for name in arrays if says(name, MEAN)] or list(arrays)[:1]
    for mean in means:
        for name, spread in arrays.items():
            if name not in means and spread.size == arrays[mean].size and (spread >= 0).all():
                yield MeanStd(arrays[mean], np.sqrt(spread) if says(name, VARIANCE) else spread)
                del arrays[name]
                break


def _flat(value: Any) -> np.ndarray[Any, Any] | None:
    """The values of a finite float array with at least one axis; None for anything else."""
    if isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta:
        value = value.detach().cpu().to_dense().double().numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.ndim:
        return None
    return value.astype(np.float64).ravel() if np.isfinite(value).all() else None
