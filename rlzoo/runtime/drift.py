"""How far a lower precision moves a policy's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.actions import NO_BOUND
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.snapshot import snapshot
from rlzoo.runtime.step import POLICY, Step
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

BATCH = 16
OVERFLOW = "they are not finite at the observation's bounds; scale it down with encoder.scale"
_OBSERVATIONS, _MOST_CALLS = 64, 16


@dataclass(frozen=True)
class Drift:
    """Against float32, over the logits or Q-values, means and log-stds."""

    max_abs: float
    #: `max_abs` as a share of the largest float32 output.
    relative: float
    #: Whether outputs that float32 keeps finite are lost at the observation's bounds.
    overflows: bool = False
    #: How many real observations it was measured on; 0 for random ones.
    observations: int = 0

    def __str__(self) -> str:
        moved = f"outputs move by up to {self.max_abs:.2g} ({self.relative:.2%} of the largest)"
        if self.observations:
            moved += f" on {self.observations:,} observation{'s' * (self.observations > 1)}"
        return f"{moved}, but {OVERFLOW}" if self.overflows else moved


def measure_drift(
    model: Model,
    batch: int,
    policy: Callable[[Inputs], Tensor],
    *,
    sample: bool = False,
    observed: Inputs | None = None,
) -> Drift:
    """`policy` maps the feeds of a Step to its `policy` output. With `sample`, noise is zero."""
    reference = Step(snapshot(model, CPU, "float32").for_inference(), sample=sample, expose=True)
    reference.observed = observed or {}
    error = size = 0.0
    state: Tensors = {}
    for seed in range(
        reference.observed_calls(batch) or min(-(-_OBSERVATIONS // batch), _MOST_CALLS)
    ):
        feeds = reference.example(batch, seed) | state
        with torch.no_grad():
            results = reference({name: x.clone() for name, x in feeds.items()})
        wanted = results[POLICY]
        if observed:
            state = {pair.before: results[pair.after] for pair in reference.state}
        gap = (policy(feeds) - wanted).abs().nan_to_num(float("inf"), float("inf"))
        error, size = max(error, float(gap.max())), max(size, float(wanted.abs().max()))
    # Random observations keep to usual sizes, however wide the space is.
    feeds |= _farthest(model, feeds)
    with torch.no_grad():
        lost = reference(feeds)[POLICY].isfinite() & ~policy(feeds).isfinite()
    rows = reference.observed_calls(1)
    return Drift(error, error / size if size else 0.0, bool(lost.any()), rows)


def _farthest(model: Model, feeds: Inputs) -> Tensors:
    """Each bounded entry of a Box at whichever of its bounds is farther from 0."""
    found = {}
    for port in with_role(model.input_ports, "obs"):
        if (leaf := port.leaf) is None or not (leaf.continuous and port.acting):
            continue
        low, high = (np.abs(bound.astype(np.float64)) for bound in leaf.bounds)
        bound, name = np.where(low > high, *leaf.bounds), port.name
        bounded = np.maximum(low, high) < NO_BOUND
        found[name] = torch.from_numpy(np.where(bounded, bound, feeds[name].numpy()))
    return found


def model_drift(model: Model, lowered: Model, observed: Inputs | None = None) -> Drift:
    """Of a copy in a lower precision that runs in torch, on any device."""
    step = Step(lowered.for_inference(), expose=True)
    device = float_reference(lowered).device

    @torch.no_grad()
    def policy(feeds: Inputs) -> Tensor:
        return step.forward({n: tensor_on(x, device) for n, x in feeds.items()})[POLICY].cpu()

    return measure_drift(model, BATCH, policy, observed=observed)
