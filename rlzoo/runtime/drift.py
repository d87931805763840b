"""How far a lower precision moves a policy's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.nn.model import Model
from rlzoo.nn.tensors import Inputs, float_reference
from rlzoo.runtime.step import POLICY, Step, example_feeds, snapshot

BATCH = 16
_OBSERVATIONS, _MOST_CALLS = 64, 16


@dataclass(frozen=True)
class Drift:
    """Against float32, over the logits or Q-values, means and log-stds of random observations."""

    max_abs: float
    #: `max_abs` as a share of the largest float32 output.
    relative: float

    def __str__(self) -> str:
        return f"outputs move by up to {self.max_abs:.2g} ({self.relative:.2%} of the largest)"


def measure_drift(
    model: Model, batch: int, policy: Callable[[Inputs], Tensor], noise: Inputs
) -> Drift:
    """`policy` maps the feeds of a Step to its `policy` output, given the model's `noise`."""
    reference = Step(
        snapshot(model, torch.device("cpu"), "float32").for_inference(), sample=False, expose=True
    )
    error = size = 0.0
    for seed in range(min(-(-_OBSERVATIONS // batch), _MOST_CALLS)):
        feeds = example_feeds(reference.model, batch, seed)
        with torch.no_grad():
            wanted = reference({**feeds, **noise})[POLICY]
        gap = (policy(feeds) - wanted).abs().nan_to_num(float("inf"), float("inf"))
        error, size = max(error, float(gap.max())), max(size, float(wanted.abs().max()))
    return Drift(error, error / size if size else 0.0)


def model_drift(model: Model, lowered: Model) -> Drift:
    """Of a copy in a lower precision that runs in torch, on any device."""
    step = Step(lowered.for_inference(), sample=False, expose=True)
    device = float_reference(lowered).device

    @torch.no_grad()
    def policy(feeds: Inputs) -> Tensor:
        return step.forward({name: x.to(device) for name, x in feeds.items()})[POLICY].cpu()

    return measure_drift(model, BATCH, policy, {})
