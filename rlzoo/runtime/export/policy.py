"""The Step that a file of a policy holds, and the check of such a file against it."""

from collections.abc import Callable

import torch

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Written
from rlzoo.runtime.faults import regret
from rlzoo.runtime.snapshot import float_weights, require_finite_weights, snapshot
from rlzoo.runtime.step import POLICY, Step
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, non_finite

Runner = Callable[[Inputs], Tensors]

# Relative to the size of the values, with 1 as the least size.
TOLERANCE = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int8": 2.5e-1}
_BATCHES, _STEPS = (5, 1), 4


def exported_step(model: Model, dtype: str, mask: bool) -> Step:
    """Deterministic, with one bool mask that stands for any mask leaves."""
    lean = snapshot(model, CPU, dtype).for_inference()
    lean.require_policy()
    if mask and not lean.layout.logits:
        raise RlzooError(f"a mask needs discrete actions, and {model.name} has none.")
    require_finite_weights(model, lean, NOTHING_WRITTEN)
    return Step(lean, masked=mask or lean.always_masks, mask_leaves=False)


def example(step: Step, batch: int = 3, seed: int = 0) -> Tensors:
    """Inputs with a random state and mask, and some resets."""
    feeds, generator = step.example(batch, seed), torch.Generator().manual_seed(seed)
    for name, port in step.ports.items():
        value = feeds[name]
        if port.role == "mask":
            feeds[name] = torch.rand(value.shape, generator=generator) < 0.7
        elif port.role == "reset":
            feeds[name] = torch.arange(seed, seed + batch) % 3 == 2
        elif port.role == "state" and value.is_floating_point():
            feeds[name] = torch.rand(value.shape, generator=generator, dtype=value.dtype) - 0.5
    return feeds


@torch.no_grad()
def verified(run: Runner, step: Step, dtype: str, drift: Callable[[], Drift]) -> Written:
    """Hold a reloaded file to its Step over several steps, at batch sizes other than the traced."""
    masked = any(port.role == "mask" for port in step.ports.values())
    reference = Step(step.model, masked=masked, mask_leaves=False, expose=True)
    worst = 0.0
    for batch in _BATCHES:
        state: Tensors = {}
        for seed in range(_STEPS):
            feeds = example(step, batch, seed) | state
            wanted = reference({name: value.clone() for name, value in feeds.items()})
            _require_numbers(wanted, step.model)
            try:
                got = run(feeds)
            except Exception as error:
                raise RlzooError(
                    f"the exported file fails at batch {batch}: {first_line(error)}\n"
                    + NOTHING_WRITTEN
                ) from error
            for name, gap in _gaps(got, wanted, step.model.layout).items():
                if not gap <= TOLERANCE[dtype]:
                    raise RlzooError(
                        f"the exported file differs from the model in {name} by {gap:.3g} (batch "
                        f"{batch}, step {seed}; {TOLERANCE[dtype]:g} is allowed). {NOTHING_WRITTEN}"
                    )
                worst = max(worst, gap)
            state = {pair.before: wanted[pair.after] for pair in step.state}
    return Written(feeds, wanted, worst, None if dtype == "float32" else drift())


def _require_numbers(results: Inputs, model: Model) -> None:
    """NaN from the model itself is no fault of the file."""
    if broken := [name for name, value in results.items() if value.isnan().any()]:
        infinite = "".join(f" {n} is not finite." for n in non_finite(float_weights(model)))
        raise RlzooError(
            f"{model.name} itself gives NaN as its {broken[0]} on random observations.{infinite} "
            + NOTHING_WRITTEN
        )


def _gaps(got: Tensors, wanted: Tensors, layout: ActionLayout) -> dict[str, float]:
    policy = wanted.pop(POLICY)
    gaps = {}
    for name, value in wanted.items():
        if got[name].shape != value.shape or got[name].dtype != value.dtype:
            return {name: float("inf")}
        gap = (got[name].double() - value.double()).abs()
        gaps[name] = float(gap.max() / value.double().abs().max().clamp(min=1))
    for box in layout.boxes:
        name = box.leaf.key("action")
        # Rounding may go either way at a half.
        if box.whole and (got[name].double() - wanted[name].double()).abs().max() <= 1:
            gaps[name] = 0.0
    if layout.logits:
        # Two choices that tie within rounding are both right, so compare their scores.
        scores = policy[:, : layout.logits]
        size = scores.masked_fill(scores < ILLEGAL / 2, 0).abs().max().clamp(min=1)
        for leaf in dict.fromkeys(group.leaf for group in layout.groups):
            name = leaf.key("action")
            gaps[name] = float(regret(layout, scores, {leaf: got[name]}).abs().max() / size)
    return gaps
