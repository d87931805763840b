"""How far a lower precision moves a policy, over sequences in which each keeps its own state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import NO_BOUND, ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.data.agreement import PolicyActions, deterministic_action, floored, score_groups
from rlzoo.data.probes import Probes, is_small
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.snapshot import snapshot
from rlzoo.runtime.step import POLICY, Step
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, cloned, float_reference, split
from rlzoo.torch_tools.tolerance import differences, magnitudes

OVERFLOW = "they are not finite at the observation's bounds; scale it down with encoder.scale"
# A discrete action differs if float32 scores it lower by this share of the usual gap between its
# best and worst choice. A continuous one differs by half its spread, and this share of its range.
_CLEARLY_WORSE, _LEAST_MOVE = 0.1, 0.005
_ROWS, _FEW_ROWS, _SEQUENCE = 1024, 128, 128

#: The feeds of a Step to its `policy` output and its next state.
Lowered = Callable[[Inputs], Tensors]


@dataclass(frozen=True)
class Drift:
    """The difference from float32 in the logits or Q-values, means and log-stds."""

    max_abs: float
    #: `max_abs` as a share of the largest float32 output.
    relative: float
    #: Whether outputs that float32 keeps finite are lost at the observation's bounds.
    overflows: bool = False
    #: How many real observations it was measured on; 0 for random ones.
    observations: int = 0
    #: The share of the steps in which the deterministic action is clearly another.
    changed: float = 0.0

    def __str__(self) -> str:
        moved = f"outputs move by up to {self.max_abs:.2g} ({self.relative:.2%} of the largest)"
        if self.observations:
            noun = "observation" if self.observations == 1 else "observations"
            moved += f" on {self.observations:,} {noun}"
        if self.changed:
            moved += f", and it acts otherwise in {self.changed:.1%} of the steps"
        return f"{moved}, but {OVERFLOW}" if self.overflows else moved


def most_changed(model: Model, drift: Drift) -> float:
    """The share of the steps in which a policy may act otherwise, and still be the same policy.

    A trained one meets closer decisions in its task than on made-up observations.
    """
    return 0.05 if model.loaded and not drift.observations else 0.1


def drift_batch(model: Model, observed: Inputs | None = None) -> int:
    """A batch size that leaves a recurrent policy long sequences, where the caller is free."""
    if not model.for_inference().state_ports:
        return 16
    if observed:
        return min(max(max(map(len, observed.values())) // _ROWS, 1), 16)
    return _rows_for(model) // _SEQUENCE


@torch.no_grad()
def measure_drift(
    model: Model,
    batch: int,
    lowered: Lowered,
    *,
    sample: bool = False,
    observed: Inputs | None = None,
) -> Drift:
    """Compare `lowered` with float32 on `observed`, or on typical rows. Any noise is zero."""
    reference = Step(snapshot(model, CPU, "float32").for_inference(), sample=sample, expose=True)
    reference.observed = observed or {}

    def in_float32(feeds: Inputs) -> Tensors:
        return reference.forward(cloned(feeds))

    runs = (in_float32, lowered)
    policies: list[list[Tensor]] = [[], []]
    states: list[Tensors] = [{}, {}]
    for feeds in _steps(reference, batch):
        for run, policy, state in zip(runs, policies, states, strict=True):
            results = run(feeds | state)
            policy.append(results[POLICY].float())
            state |= {pair.before: results[pair.after] for pair in reference.state}
    wanted, got = map(torch.cat, policies)
    error = float(differences(floored(got), floored(wanted)).max())
    size = float(magnitudes(wanted).max())
    # Typical observations keep to usual sizes, however wide the space is.
    exact, rounded = (run(feeds | _farthest(model, feeds))[POLICY].isfinite() for run in runs)
    # Made-up observations are of two kinds, and choices are closer in one than in the other.
    kinds = zip(*(x.chunk(1 if observed else 2) for x in (wanted, got)), strict=True)
    changed = max(_acts_otherwise(reference.model.layout, *pair).float().mean() for pair in kinds)
    return Drift(
        error,
        error / size if size else 0.0,
        bool((exact & ~rounded).any()),
        reference.observed_calls(1),
        float(changed),
    )


def model_drift(model: Model, lowered: Model, observed: Inputs | None = None) -> Drift:
    """The drift of a copy of `model` in a lower precision, which runs in torch on any device."""
    step = Step(lowered.for_inference(), expose=True)
    device = float_reference(lowered).device

    def run(feeds: Inputs) -> Tensors:
        results = step.forward({name: tensor_on(x.clone(), device) for name, x in feeds.items()})
        return {name: x.cpu() for name, x in results.items()}

    return measure_drift(model, drift_batch(model, observed), run, observed=observed)


def _rows_for(model: Model) -> int:
    """How many made-up observations to try: fewer where a step is slow."""
    return _ROWS if is_small(model) else _FEW_ROWS


def _steps(step: Step, batch: int) -> Iterator[Tensors]:
    """The feeds of consecutive steps. Each holds the initial state, for the caller to replace."""
    if step.observed:
        yield from step.observed_examples(batch)
        return
    probes, rng = Probes(step.model), np.random.default_rng(0)
    steps = min(max(_rows_for(step.model) // batch, 8 if step.state else 2), _SEQUENCE)
    blank = step.example(batch)
    for number in range(steps):
        drawn = probes.draw("typical" if number < steps / 2 else "calm", batch, 1, rng)
        yield blank | {name: x[:, 0] for name, x in drawn.items() if name in blank}


def _acts_otherwise(layout: ActionLayout, wanted: Tensor, got: Tensor) -> Tensor:
    """[rows, ...] `policy` outputs -> [rows]: whether any part of the action is clearly another."""
    exact, rounded = _actions(layout, wanted), _actions(layout, got)
    alike = [got.isfinite() | ~wanted.isfinite()]
    if exact.scores is not None:
        ranges = [
            group.amax(-1) - group.masked_fill(group <= ILLEGAL / 2, math.inf).amin(-1)
            for group in score_groups(layout, exact.scores)
        ]
        alike.append(exact.discrete_alike(rounded, _CLEARLY_WORSE * torch.cat(ranges, -1).mean(0)))
    if layout.boxes:
        margins = []
        for box, own in zip(layout.boxes, split(exact.continuous, layout.box_widths), strict=True):
            extent = 2 * (box.radius.on(own) if box.finite else own.square().mean().sqrt())
            margins.append((own.std(0, correction=0) / 2).maximum(_LEAST_MOVE * extent))
        alike.append(exact.continuous_alike(rounded, torch.cat(margins, -1)))
    return ~torch.cat([flags.flatten(1) for flags in alike], 1).all(1)


def _actions(layout: ActionLayout, policy: Tensor) -> PolicyActions:
    """The deterministic actions that a Step's `policy` output stands for."""
    logits, means = policy[..., : layout.logits], policy[..., layout.logits :]
    outputs = {"logits": logits, "mean": means[..., : layout.means]}
    if layout.units == "beta":
        outputs["log_std"] = means[..., layout.means :]
    action = deterministic_action(ActionDistribution(layout, outputs))
    return PolicyActions.of(layout, action, logits)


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
