"""The Step that a file of a policy holds, and the check of such a file against it."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from rlzoo.contract.actions import ActionLayout, Bounds
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK
from rlzoo.data.agreement import PolicyActions, floored
from rlzoo.data.probes import ProbeKind, Probes
from rlzoo.errors import DriftError, RlzooError, first_line
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.drift import Drift, drift_batch, measure_drift, most_changed
from rlzoo.runtime.export.file_step import FileStep, require_outputs
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Written
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.snapshot import float_weights, require_finite_weights, snapshot
from rlzoo.runtime.step import POLICY, VALUE
from rlzoo.torch_tools.tensors import Inputs, Tensors, non_finite, split
from rlzoo.torch_tools.tolerance import Tolerance, differences, magnitudes

Runner = Callable[[Inputs], Tensors]

# Relative to the size of the values, with 1 as the least size.
TOLERANCE = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int8": 2.5e-1}
_BATCHES, _STEPS = (5, 1), 4
# With many denoising steps a row takes seconds. These still carry a state and meet a reset.
_MANY_ROUNDS, _FEW_BATCHES, _FEW_STEPS = 20, (2, 1), 2
# After those steps, this many rows of each further kind of observation.
_PROBES = 16
_FURTHER: dict[ProbeKind, str] = {
    "typical": "on typical observations",
    "far": "on observations with entries far out",
    "bounds": "at the observation's bounds",
}


def exported_step(model: Model, options: ExportOptions, *, narrow: bool = False) -> FileStep:
    """A `narrow` file has float32 where the model has float64."""
    whole = snapshot(model, CPU, options.dtype)
    lean = whole.for_inference()
    lean.require_policy()
    require_outputs(whole, lean, options.outputs)
    if options.mask and not lean.layout.logits:
        raise RlzooError(f"a mask needs discrete actions, and {model.name} has none.")
    held = whole if VALUE in options.outputs else lean
    require_finite_weights(model, held, NOTHING_WRITTEN)
    for box in held.layout.boxes if narrow else ():
        _keep_within_float32(box)
    return FileStep(held, options)


def _keep_within_float32(box: Bounds) -> None:
    """A bound that float32 lacks moves inwards, so that a clipped action stays in its space."""
    low, high = (bound.on(torch.empty(0)).numpy() for bound in (box.low, box.high))
    with np.errstate(over="ignore"):
        least, most = low.astype(np.float32), high.astype(np.float32)
    least = np.where(least < low, np.nextafter(least, np.float32(np.inf)), least)
    most = np.where(most > high, np.nextafter(most, np.float32(-np.inf)), most)
    box.narrow(np.where(least <= most, least, low), np.where(least <= most, most, high))


def narrowed(tensors: Inputs) -> Tensors:
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in tensors.items()}


@torch.no_grad()
def verified(
    run: Runner, step: FileStep, drift: Callable[[], Drift], *, narrow: bool = False
) -> Written:
    """Check a reloaded file against its Step, over several steps and at other batch sizes.

    A `narrow` file has float32 where the Step has float64.
    """
    options, check = step.options, _Check(run, step, narrow)
    measured = None if options.dtype == "float32" else drift()
    require_same_policy(step.model, measured, options)
    slow = step.model.in_fewer_steps(_MANY_ROUNDS) is not step.model
    batches, steps = (_FEW_BATCHES, _FEW_STEPS) if slow else (_BATCHES, _STEPS)
    # In a lower precision, values far outside the typical ones would only measure its rounding.
    usual: ProbeKind = "typical" if measured else "spanning"
    further = {} if measured else _FURTHER
    probes, rng = Probes(step.model), np.random.default_rng(0)

    def feeds_of(kind: ProbeKind, batch: int, seed: int) -> Tensors:
        feeds = step.varied_example(batch, seed)
        if kind == usual and step.observed:
            return feeds
        drawn = probes.draw(kind, batch, 1, rng)
        return feeds | {name: x[:, 0] for name, x in drawn.items() if name in feeds}

    for batch in (options.batch,) if options.batch else batches:
        state: Tensors = {}
        for seed in range(steps):
            feeds, wanted = check(
                feeds_of(usual, batch, seed) | state, f"batch {batch}, step {seed}"
            )
            state = {pair.before: wanted[pair.after] for pair in step.state}
    batch = options.batch or (_FEW_BATCHES[0] if slow else _PROBES)
    for kind, where in further.items():
        for seed in range(1 if slow else -(-_PROBES // batch)):
            check(feeds_of(kind, batch, seed), where, probes.rounding(kind))
    return Written(step.outward(feeds), step.outward(wanted), check.worst, measured)


def file_drift(model: Model, step: FileStep, run: Runner) -> Drift:
    """Of a file with float32 ports, for a Step that exposes its policy."""
    batch = step.options.batch or drift_batch(model, step.observed)
    usual = step.example(batch)

    def lowered(feeds: Inputs) -> Tensors:
        results = run(step.outward(narrowed({n: feeds.get(n, x) for n, x in usual.items()})))
        return {name: results[step.names[name]] for name in step.results}

    return measure_drift(model, batch, lowered, observed=step.observed)


def require_same_policy(model: Model, drift: Drift | None, options: ExportOptions) -> None:
    if drift and drift.changed > (limit := most_changed(model, drift)) and not options.allow_drift:
        raise _drifts(
            f"{model.name} acts otherwise in {drift.changed:.0%} of the steps, and the limit is "
            f"{limit:.0%}. Its outputs move by up to {drift.max_abs:.2g}.",
            options,
        )


def _drifts(finding: str, options: ExportOptions) -> DriftError:
    ways = ["keep float32"]
    if not options.observed:
        ways.append("measure on real observations, with --env or --data")
    ways.append("add --allow-drift to write it all the same")
    return DriftError(
        f"in {options.dtype}, {finding} {NOTHING_WRITTEN}\nYou can {'; or '.join(ways)}."
    )


class _Check:
    """Compares one call of a file with its Step, and keeps the largest difference."""

    def __init__(self, run: Runner, step: FileStep, narrow: bool) -> None:
        self._run, self._step = run, step
        self._reference = FileStep(step.model, step.options, expose=True)
        self._as_in_file = narrowed if narrow else dict
        self.worst = 0.0

    def __call__(self, drawn: Tensors, where: str, rounding: float = 0) -> tuple[Tensors, Tensors]:
        """The feeds as the file takes them, and the Step's results."""
        step, options, as_in_file = self._step, self._step.options, self._as_in_file
        feeds = as_in_file(drawn)
        copies = {name: x.to(drawn[name].dtype, copy=True) for name, x in feeds.items()}
        wanted = as_in_file(self._reference.usual(copies))
        if rounding and non_finite(wanted):
            # The model itself cannot take inputs this far out, so the file need not.
            return feeds, wanted
        _require_numbers(wanted, step.model)
        try:
            given = self._run(step.outward(feeds))
            got = {name: given[step.names[name]] for name in step.results}
        except Exception as error:
            raise RlzooError(
                f"the exported file fails ({where}): {first_line(error)}\n{NOTHING_WRITTEN}"
            ) from error
        if nudged := _noise_towards(got, wanted, feeds, step):
            wanted = as_in_file(self._reference.usual(copies | nudged))
        allowed = TOLERANCE[options.dtype]
        for name, gap in _gaps(got, wanted, step).items():
            if gap < rounding:
                continue
            self.worst = max(self.worst, gap)
            finding = (
                f"the exported file differs from the model in {name} by {gap:.3g} ({where}; "
                f"{allowed:g} is allowed)."
            )
            # An int8 file is compared with float32, so there the difference is drift.
            if options.dtype == "int8" and math.isfinite(gap):
                if gap > allowed and not options.allow_drift:
                    raise _drifts(finding, options)
            elif not gap <= allowed:
                raise RlzooError(f"{finding} {NOTHING_WRITTEN}")
        return feeds, wanted


def _noise_towards(got: Inputs, wanted: Inputs, feeds: Inputs, step: FileStep) -> Tensors:
    """Where the file drew another class, the noise moved towards that class by the tolerance.

    Two classes that tie within rounding are both right. On this noise the model draws the file's,
    so all that follows from the draw can still be compared. A wrong draw stays wrong.
    """
    nudged = {}
    for pair in step.state:
        noise = step.model.state_ports[pair.entry].drawn_by
        own, other = wanted[pair.after], got[pair.after]
        if noise and noise in feeds and other.shape == own.shape and not torch.equal(other, own):
            nudged[noise] = feeds[noise] + TOLERANCE[step.options.dtype] * (other - own).sign()
    return nudged


def _require_numbers(results: Inputs, model: Model) -> None:
    """NaN from the model itself is no fault of the file."""
    if broken := [name for name, value in results.items() if value.isnan().any()]:
        infinite = "".join(f" {n} is not finite." for n in non_finite(float_weights(model)))
        raise RlzooError(
            f"{model.name} itself gives NaN as its {broken[0]} on random observations.{infinite} "
            + NOTHING_WRITTEN
        )


def _gaps(got: Tensors, wanted: Tensors, step: FileStep) -> dict[str, float]:
    """The difference in each result, as a share of its size."""
    layout, tolerance = step.model.layout, Tolerance(TOLERANCE[step.options.dtype])
    scores = wanted.pop(POLICY)[..., : layout.logits]
    for name, value in wanted.items():
        if got[name].shape != value.shape or got[name].dtype != value.dtype:
            return {name: math.inf}
    gaps = {name: tolerance.error(floored(got[name]), floored(x)) for name, x in wanted.items()}
    for box, kind in itertools.product(layout.boxes, ("action", CHUNK)):
        name = box.leaf.key(kind)
        # Rounding may go either way at a half.
        if box.whole and name in got and differences(got[name], wanted[name]).max() <= 1:
            gaps[name] = 0.0
    if layout.logits:
        # Two actions that tie within rounding are both right, so compare their scores.
        regrets = _regrets(got, scores, layout)
        size = float(magnitudes(scores).max().clamp(min=1))
        gaps |= {name: regret / size for name, regret in regrets.items() if name in got}
    return gaps


def _regrets(got: Inputs, scores: torch.Tensor, layout: ActionLayout) -> dict[str, float]:
    """For each discrete part of the action, how far the file's falls below the best score."""
    # The file may give only some parts.
    leading = scores.shape[:-1]
    action = {f: got.get(f.key("action"), torch.zeros(*leading, *f.shape)) for f in layout.leaves}
    discrete = [leaf for leaf in layout.leaves if not leaf.continuous]
    regrets = split(PolicyActions.of(layout, action).regret(scores), [f.size for f in discrete])
    return {f.key("action"): float(x.sum(-1).max()) for f, x in zip(discrete, regrets, strict=True)}
