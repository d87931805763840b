"""Norms that leave nothing of their input."""

import math
from collections.abc import Iterator

from torch import nn

from rlzoo.analysis.findings.finding import Fault


def norms_of_one_value(network: nn.Module) -> Iterator[Fault]:
    for name, layer in network.named_modules():
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm) and math.prod(layer.normalized_shape) == 1:
            left = "only its sign" if isinstance(layer, nn.RMSNorm) else "a constant"
            yield (
                name,
                f"{name} normalises a single value, which leaves {left}. Widen the layer before "
                "it, or remove the norm.",
            )
