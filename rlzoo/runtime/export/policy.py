"""The Step that a file of a policy holds, and the check of such a file against it."""

import itertools
from collections.abc import Callable

import torch

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.devices import CPU
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.file_step import FileStep, require_outputs
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Written
from rlzoo.runtime.export.options import Options
from rlzoo.runtime.faults import regret
from rlzoo.runtime.snapshot import float_weights, require_finite_weights, snapshot
from rlzoo.runtime.step import POLICY, VALUE, Step
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, non_finite

Runner = Callable[[Inputs], Tensors]

# Relative to the size of the values, with 1 as the least size.
TOLERANCE = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int8": 2.5e-1}
_BATCHES, _STEPS = (5, 1), 4
# With many denoising steps a row takes seconds. These still carry a state and meet a reset.
_MANY_ROUNDS, _FEW_BATCHES, _FEW_STEPS = 20, (2, 1), 2


def exported_step(model: Model, options: Options) -> FileStep:
    whole = snapshot(model, CPU, options.dtype)
    lean = whole.for_inference()
    lean.require_policy()
    require_outputs(whole, lean, options.outputs)
    if options.mask and not lean.layout.logits:
        raise RlzooError(f"a mask needs discrete actions, and {model.name} has none.")
    held = whole if VALUE in options.outputs else lean
    require_finite_weights(model, held, NOTHING_WRITTEN)
    return FileStep(held, options)


def narrowed(tensors: Inputs) -> Tensors:
    return {name: x.float() if x.dtype == torch.float64 else x for name, x in tensors.items()}


def example(step: Step, batch: int = 3, seed: int = 0) -> Tensors:
    """Inputs with a random state, mask and noise, and some resets."""
    feeds, generator = step.example(batch, seed), torch.Generator().manual_seed(seed)
    for name, port in step.ports.items():
        value = feeds[name]
        if port.role == "mask":
            feeds[name] = torch.rand(value.shape, generator=generator) < 0.7
        elif port.role == "reset":
            feeds[name] = torch.arange(seed, seed + batch) % 3 == 2
        elif port.role == "noise":
            feeds[name] = torch.randn(value.shape, generator=generator)
        elif port.role == "state" and value.is_floating_point():
            feeds[name] = torch.rand(value.shape, generator=generator, dtype=value.dtype) - 0.5
    return feeds


@torch.no_grad()
def verified(
    run: Runner, step: FileStep, drift: Callable[[], Drift], *, narrow: bool = False
) -> Written:
    """Hold a reloaded file to its Step over several steps, at batch sizes other than the traced.

    A `narrow` file has float32 where the Step has float64.
    """
    reference, dtype = FileStep(step.model, step.options, expose=True), step.options.dtype
    as_in_file = narrowed if narrow else dict
    worst = 0.0
    slow = step.model.in_fewer_steps(_MANY_ROUNDS) is not step.model
    batches, steps = (_FEW_BATCHES, _FEW_STEPS) if slow else (_BATCHES, _STEPS)
    for batch in (step.options.batch,) if step.options.batch else batches:
        state: Tensors = {}
        for seed in range(steps):
            drawn = example(step, batch, seed) | state
            feeds = as_in_file(drawn)
            copies = {name: x.to(drawn[name].dtype, copy=True) for name, x in feeds.items()}
            wanted = as_in_file(reference.usual(copies))
            _require_numbers(wanted, step.model)
            try:
                given = run(step.outward(feeds))
                got = {name: given[step.names[name]] for name in step.results}
            except Exception as error:
                raise RlzooError(
                    f"the exported file fails at batch {batch}: {first_line(error)}\n"
                    + NOTHING_WRITTEN
                ) from error
            if nudged := _noise_towards(got, wanted, feeds, step):
                wanted = as_in_file(reference.usual(copies | nudged))
            for name, gap in _gaps(got, wanted, step.model.layout).items():
                if not gap <= TOLERANCE[dtype]:
                    raise RlzooError(
                        f"the exported file differs from the model in {name} by {gap:.3g} (batch "
                        f"{batch}, step {seed}; {TOLERANCE[dtype]:g} is allowed). {NOTHING_WRITTEN}"
                    )
                worst = max(worst, gap)
            state = {pair.before: wanted[pair.after] for pair in step.state}
    ports = step.outward(feeds), step.outward(wanted)
    return Written(*ports, worst, None if dtype == "float32" else drift())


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


def _gaps(got: Tensors, wanted: Tensors, layout: ActionLayout) -> dict[str, float]:
    policy = wanted.pop(POLICY)
    gaps = {}
    for name, value in wanted.items():
        if got[name].shape != value.shape or got[name].dtype != value.dtype:
            return {name: float("inf")}
        gap = (got[name].double() - value.double()).abs()
        # Masked scores would dwarf all others.
        masked = (value.double() < ILLEGAL / 2) & (got[name].double() < ILLEGAL / 2)
        size = value.double().masked_fill(masked, 0).abs().max().clamp(min=1)
        gaps[name] = float(gap.masked_fill(masked, 0).max() / size)
    for box, kind in itertools.product(layout.boxes, ("action", CHUNK)):
        name = box.leaf.key(kind)
        # Rounding may go either way at a half.
        if box.whole and name in got:
            near = (got[name].double() - wanted[name].double()).abs().max() <= 1
            gaps[name] = 0.0 if near else gaps[name]
    if layout.logits:
        # Two choices that tie within rounding are both right, so compare their scores.
        scores = policy[..., : layout.logits]
        size = scores.masked_fill(scores < ILLEGAL / 2, 0).abs().max().clamp(min=1)
        for leaf in dict.fromkeys(group.leaf for group in layout.groups):
            if (name := leaf.key("action")) in got:
                gaps[name] = float(regret(layout, scores, {leaf: got[name]}).abs().max() / size)
    return gaps
