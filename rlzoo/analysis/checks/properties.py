"""What must hold of any model. Each returns what it saw, or raises Failure or Skip."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.analysis.checks.probe import (
    BATCH,
    STATE,
    TIME,
    Failure,
    Probe,
    Skip,
    copies,
    outputs_of,
    position,
    require_same,
    rows,
    spliced,
    state_of,
    steps,
)
from rlzoo.analysis.graph.trace import trace
from rlzoo.runtime.devices import exact_float32, why_no_cuda
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs, Tensors

# What stands for a missing bound.
_LARGE = 1e6
_MIDDLE = TIME // 2


def shapes(probe: Probe) -> str:
    probe.model.require_batch_first()
    layout, results = probe.model.layout, probe.run(probe.inputs)
    wanted = {STATE + name: tuple(value.shape) for name, value in probe.fresh.items()}
    known = {
        "logits": (layout.logits,),
        "mean": (layout.means,),
        "value": (),
        "intrinsic_reward": (),
    }
    for name, value in outputs_of(results).items():
        wanted[name] = (BATCH, TIME, *known.get(name, value.shape[2:]))
    for name in wanted.keys() | results.keys():
        found = tuple(results[name].shape) if name in results else "absent"
        if found != wanted.get(name):
            raise Failure(
                f"{name} is {found} for a batch of {BATCH} x {TIME} steps, and should be "
                f"{wanted.get(name, 'in initial_state too')}"
            )
    return "outputs are [B, T, ...], and the state keeps its shapes"


def finite(probe: Probe) -> str:
    leaves = probe.model.input_leaves()
    cases: dict[str, Inputs] = {"on random inputs": probe.inputs}
    for case, value in (
        ("at the lower bounds", -np.inf),
        ("at the upper bounds", np.inf),
        ("at zero", 0),
    ):
        extremes = {name: _nearest(leaf, value) for name, leaf in leaves.items()}
        cases[case] = probe.inputs | {n: x.expand_as(probe.inputs[n]) for n, x in extremes.items()}
    for case, inputs in cases.items():
        for name, values in probe.run(inputs).items():
            if (bad := ~values.isfinite()).any():
                raise Failure(
                    f"{name} has {int(bad.sum()):,} values that are not finite {case}, "
                    f"the first being {values[bad][0]} at {position(bad)}"
                )
    return "on random inputs, at the bounds and at zero"


def repeatable(probe: Probe) -> str:
    first = probe.run(probe.inputs)
    probe.run(probe.other)
    require_same(probe.run(probe.inputs), first, "when the same call is repeated in eval mode")
    return "the same call gives the same result"


def inputs_unchanged(probe: Probe) -> str:
    reset = _one_reset(0)
    given = copies(probe.inputs), copies(probe.state), reset.clone()
    with torch.no_grad():
        probe.model(*given)
    require_same(given[0], probe.inputs, "of the input after the call", 1e-12)
    require_same(given[1], probe.state, "of the given state after the call", 1e-12)
    require_same({"reset": given[2]}, {"reset": reset}, "after the call")
    return "inputs, state and reset are left as they were"


def module_unchanged(probe: Probe) -> str:
    before = _contents(probe.model)
    probe.run(probe.inputs)
    _require_same_contents(_contents(probe.model), before, "after a call in eval mode")
    with probe.training():
        probe.run(probe.other)
    _require_same_contents(_contents(probe.model), before, "after a call in train mode")
    return "parameters, buffers and attributes are left as they were"


def independent_rows(probe: Probe) -> str:
    # The first row and the last, since a leak may run in one direction only.
    pairs = ((probe.inputs, probe.other), (probe.state, probe.fresh))
    _row_stands_alone(probe, 0, *(spliced(own, other, 1, 0) for own, other in pairs))
    last = BATCH - 1
    _row_stands_alone(probe, last, *(spliced(other, own, last, 0) for own, other in pairs))
    return "a row gives the same alone and among any others"


def _row_stands_alone(probe: Probe, number: int, inputs: Inputs, state: Inputs) -> None:
    """`inputs` and `state` are the probe's in that row, and differ in the others."""
    row, when = slice(number, number + 1), f"in row {number} when only other rows change"
    wanted = rows(probe.run(probe.inputs), row)
    require_same(rows(probe.run(inputs, state), row), wanted, when)
    alone = probe.run(rows(probe.inputs, row), rows(probe.state, row))
    require_same(alone, wanted, f"when row {number} is run alone")
    before = copies(dict(probe.model.named_buffers()))
    with probe.training():
        wanted = rows(probe.run(probe.inputs), row)
    # That a call moves a buffer, as spectral norm does, is another check's business.
    probe.model.load_state_dict(before, strict=False)
    with probe.training():
        require_same(rows(probe.run(inputs, state), row), wanted, f"{when}, in train mode")


def causal(probe: Probe) -> str:
    past = slice(0, _MIDDLE)
    got = outputs_of(probe.run(spliced(probe.inputs, probe.other, _MIDDLE, 1)))
    wanted = outputs_of(probe.run(probe.inputs))
    require_same(steps(got, past), steps(wanted, past), f"when only steps from {_MIDDLE} on change")
    return "no step sees the future"


def sequence_equals_steps(probe: Probe) -> str:
    for reset in (None, _one_reset(_MIDDLE)):
        whole, state = probe.run(probe.inputs, reset=reset), probe.state
        for time in range(TIME):
            now = slice(time, time + 1)
            got = probe.run(
                steps(probe.inputs, now), state, None if reset is None else reset[:, now]
            )
            wanted = steps(whole if time == TIME - 1 else outputs_of(whole), now)
            with_reset = "" if reset is None else f", with a reset at step {_MIDDLE}"
            require_same(got, wanted, f"of step {time} when run step by step{with_reset}")
            state = state_of(got)
    return f"over {TIME} steps, with and without a reset"


def reset_restarts(probe: Probe) -> str:
    if not probe.fresh and not any(name.startswith("prev_") for name in probe.model.reads):
        raise Skip("the model has no memory")
    plain = probe.run(probe.inputs)
    for time in (0, _MIDDLE):
        got = probe.run(probe.inputs, reset=_one_reset(time))
        when = f"when row 0 resets at step {time}"
        require_same(
            rows(got, slice(1, None)), rows(plain, slice(1, None)), f"of the other rows {when}"
        )
        rest = copies(steps(probe.inputs, slice(time, None)))
        for name in (name for name in rest if name.startswith("prev_")):
            rest[name][:, 0] = 0
        wanted = rows(probe.run(rest, probe.fresh), slice(0, 1))
        require_same(
            rows(steps(got, slice(time, None)), slice(0, 1)), wanted, f"from a fresh start {when}"
        )
    return "a reset equals a fresh start and touches only its row"


def gradients(probe: Probe) -> str:
    if strays := trace(probe.model).unregistered:
        raise Failure(
            f"{strays[0][0] or 'the model'} uses trainable tensors that are not among the "
            f"parameters ({sum(x.numel() for _, x in strays):,} values in all), so no optimiser "
            "sees them. Use nn.ModuleList, nn.ModuleDict or nn.Parameter"
        )
    trainable = {name: p for name, p in probe.model.named_parameters() if p.requires_grad}
    if not trainable:
        raise Skip("the model has no trainable parameter")
    missing = _unreached(probe, trainable)
    if missing:
        # A layer that starts at zero blocks gradients only until the first update.
        with torch.no_grad():
            for parameter in trainable.values():
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
        missing = _unreached(probe, {name: trainable[name] for name in missing})
    if missing:
        count = sum(trainable[name].numel() for name in missing)
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise Failure(f"no gradient reaches {', '.join(missing[:4])}{more} ({count:,} parameters)")
    return f"they reach all {len(trainable)} trainable tensors"


def cuda_agrees(probe: Probe) -> str:
    if reason := why_no_cuda():
        raise Skip(reason)
    arguments = (probe.inputs, probe.state, {"reset": _one_reset(_MIDDLE)})
    wanted = probe.run(probe.inputs, reset=arguments[2]["reset"])
    inputs, state, reset = ({name: x.cuda() for name, x in given.items()} for given in arguments)
    probe.model.cuda()
    with exact_float32():
        require_same(probe.run(inputs, state, reset["reset"]), wanted, "between CUDA and the CPU")
    return "with TF32 off"


def _one_reset(time: int) -> Tensor:
    reset = torch.zeros(BATCH, TIME, dtype=torch.bool)
    reset[0, time] = True
    return reset


def _nearest(leaf: Leaf, value: float) -> Tensor:
    """The value in the leaf's space that is nearest to `value`, short of an absent bound."""
    large = min(_LARGE, float(np.finfo(leaf.dtype).max)) if leaf.dtype.kind == "f" else _LARGE
    low, high = (bound.astype(np.float64) for bound in leaf.bounds)
    low, high = (
        np.where(low < -1e18, np.minimum(-large, high), low),
        np.where(high > 1e18, np.maximum(large, low), high),
    )
    return torch.from_numpy(np.array(np.clip(value, low, high), leaf.dtype))


def _contents(model: nn.Module) -> dict[str, Any]:
    """Every tensor and number that the model's modules hold, by name."""
    found: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name != "_modules"}
        own |= own.pop("_parameters") | own.pop("_buffers")
        for name, value in own.items():
            path = f"{prefix}.{name}".lstrip(".")
            found |= copies(tensors_in(value, path))
            if type(value) in (int, float):
                found[path] = torch.tensor(value, dtype=torch.float64)
    return found


def _require_same_contents(after: Tensors, before: Tensors, when: str) -> None:
    if new := after.keys() - before.keys():
        raise Failure(f"{min(new)} is kept on the module {when}. Return it as state instead")
    require_same(after, before, when, 1e-12)


def _unreached(probe: Probe, parameters: dict[str, nn.Parameter]) -> list[str]:
    with probe.training(), torch.enable_grad():
        # A live first state and a reset, since that state may be learned.
        state = probe.model.initial_state(BATCH)
        outputs, _ = probe.model(copies(probe.inputs), state, _one_reset(_MIDDLE))
        # Features would carry gradients round a head that is cut off from them.
        terms = [
            (value * torch.randn_like(value)).sum()
            for name, value in outputs.items()
            if value.requires_grad and (name != "features" or not probe.model.acts)
        ]
        if not terms:
            return list(parameters)
        found = torch.autograd.grad(
            torch.stack(terms).sum(), list(parameters.values()), allow_unused=True
        )
    for name, gradient in zip(parameters, found, strict=True):
        if gradient is not None and not gradient.to_dense().isfinite().all():
            raise Failure(f"the gradient of {name} is not finite")
    return [
        n for n, g in zip(parameters, found, strict=True) if g is None or not g.to_dense().any()
    ]
