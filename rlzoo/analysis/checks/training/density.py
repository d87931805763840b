"""The true log-probability of the actions that a method samples, found without asking the method.

A discrete action has the chance with which it was drawn. A continuous one is a function of normal
noise, and so has the noise's density over the determinant of that function's Jacobian.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.analysis.checks.training.calling import BatchCaller, CallResults
from rlzoo.analysis.checks.training.methods import Path

# In standard deviations.
_STEP = 0.005
_MOST_ENTRIES, _MOST_SAMPLES = 128, 3
# In nats, for each root of an entry: far above rounding, and far below any term that is left out.
_MARGIN = 0.02
# Past this a tanh is so flat that the epsilon in a correction, or a clip before an atanh, shows.
_SATURATED = 2.5
_LEAST_ROWS, _MOST_STRAYS = 6, 2


@dataclass(frozen=True)
class Density:
    log_prob: Tensor
    #: How far off each may be. It is infinite in a row that tells nothing, as one at a clip does.
    margin: Tensor


def densities(caller: BatchCaller, sampler: Path, outcome: CallResults) -> dict[str | int, Density]:
    """By the key of each action, and by the position of each input of a tanh that is a sample."""
    if caller.choices:
        found = {key: _drawn(caller, outcome, key) for key in sampler.roles.actions}
        return {key: density for key, density in found.items() if density}
    if caller.width > _MOST_ENTRIES or outcome.normal_samples > _MOST_SAMPLES:
        return {}
    start = _samples(caller, sampler, outcome)
    moved: dict[str | int, list[Density]] = {}
    for sample in range(outcome.normal_samples):
        sides = [
            [
                _samples(caller, sampler, caller.run(sampler.method, shift=(sample, entry, step)))
                for entry in range(caller.width)
            ]
            for step in (_STEP, -_STEP)
        ]
        of_noise = -0.5 * caller.noise(sample).square().sum(-1)
        for key, values in start.items():
            changes = [torch.stack([x[key] - values for x in side], -1) for side in sides]
            if changes[0].any():
                ahead, behind = (torch.linalg.slogdet(x / _STEP).logabsdet for x in changes)
                # The two differ by rounding, by curvature and at a kink, and so measure all three.
                margin = _MARGIN * caller.width**0.5 + (ahead - behind).abs()
                margin[~(margin < 1) | saturated(caller, outcome)] = torch.inf
                moved.setdefault(key, []).append(Density(of_noise - (ahead + behind) / 2, margin))
    return {key: found[0] for key, found in moved.items() if len(found) == 1}


def saturated(caller: BatchCaller, outcome: CallResults) -> Tensor:
    """The rows in which an entry is far into a tanh."""
    flags = [(x.abs() > _SATURATED).any(-1) for x in outcome.before_squash]
    return torch.stack([torch.zeros(caller.rows, dtype=torch.bool), *flags]).any(0)


def error_against(pairs: list[tuple[Tensor, Density]], *, exact: bool) -> float | None:
    """The largest error of a claimed log-probability: 0 if it is right, None if too few rows tell.

    Unless it must be `exact`, it may be off by a constant such as the log of the action's scale,
    which changes no gradient and no ratio.
    """
    margin = torch.cat([true.margin for _, true in pairs])
    gap = torch.cat([claimed.double() - true.log_prob for claimed, true in pairs])
    gap, margin = gap[margin.isfinite()], margin[margin.isfinite()]
    if len(gap) < _LEAST_ROWS:
        return None
    gap = (gap if exact else gap - gap.nanmedian()).abs().nan_to_num(torch.inf, torch.inf)
    return float(gap.max()) if (gap > margin).sum() > _MOST_STRAYS else 0.0


def _samples(caller: BatchCaller, sampler: Path, outcome: CallResults) -> dict[str | int, Tensor]:
    found: dict[str | int, Tensor] = dict(enumerate(outcome.before_squash))
    found |= {key: outcome.results[key] for key in sampler.roles.actions}
    return {key: x.double().reshape(caller.rows, caller.width) for key, x in found.items()}


def _drawn(caller: BatchCaller, outcome: CallResults, key: str) -> Density | None:
    """None unless each entry of the action is one of torch's discrete samples."""
    unused = [pair for x, chances in outcome.choices for pair in zip(x.T, chances.T, strict=True)]
    total = torch.zeros(caller.rows, dtype=torch.float64)
    for entry in outcome.results[key].reshape(caller.rows, caller.width).T:
        place = next((n for n, (x, _) in enumerate(unused) if bool((x == entry).all())), None)
        if place is None:
            return None
        total += unused.pop(place)[1]
    return Density(total, torch.full_like(total, _MARGIN))
