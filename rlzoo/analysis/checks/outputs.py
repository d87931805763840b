"""A model's results have the declared shapes, are finite, and are the same on every device."""

import math

import torch

from rlzoo.analysis.checks.probe import (
    BATCH,
    MIDDLE,
    STATE,
    TIME,
    Failure,
    Probe,
    Skip,
    one_reset,
    outputs_of,
    position,
    require_same,
    steps,
)
from rlzoo.analysis.findings.weights import spoilt_weights, summed_up
from rlzoo.contract.ports import CHUNK
from rlzoo.runtime.devices import exact_float32, why_no_cuda
from rlzoo.torch_tools.tensors import Inputs


def shapes(probe: Probe) -> str:
    model, layout = probe.model, probe.model.layout
    model.require_batch_first()
    contract = dict.fromkeys(("value", "intrinsic_reward"), torch.Size())
    widths = {"logits": layout.logits, "mean": layout.means}
    contract |= {name: torch.Size([*layout.agents, width]) for name, width in widths.items()}
    results = probe.run(probe.inputs)
    if CHUNK in results:
        contract[CHUNK] = torch.Size([*(results[CHUNK].shape[2:3] or [1]), layout.means])
    # A single step too, whose time axis a bare squeeze() would drop.
    for time, found in ((TIME, results), (1, probe.run(steps(probe.inputs, slice(0, 1))))):
        for name, value in outputs_of(found).items():
            _require_shape(name, found, (BATCH, time, *contract.get(name, value.shape[2:])), time)
    declared = {name: (BATCH, TIME, *port.shape) for name, port in model.output_ports.items()}
    declared |= {STATE + name: (BATCH, *port.shape) for name, port in model.state_ports.items()}
    for name, shape in declared.items():
        _require_shape(name, results, shape, TIME)
    if extra := results.keys() - declared.keys():
        place = "initial_state" if min(extra).startswith(STATE) else "output_ports"
        raise Failure(f"{min(extra)} is returned, and should be in {place} too")
    return "outputs are [B, T, ...] as declared, and the state keeps its shapes"


def _require_shape(name: str, results: Inputs, shape: tuple[int, ...], time: int) -> None:
    found = tuple(results[name].shape) if name in results else "absent"
    if found != shape:
        raise Failure(
            f"{name} is {found} for a batch of {BATCH} x {time} steps, and should be {shape}"
        )


def finite(probe: Probe) -> str:
    _require_sound_weights(probe, outputs_finite=True)
    cases = {
        "on random inputs": probe.inputs,
        "at the lower bounds": probe.inputs_at(-math.inf),
        "at the upper bounds": probe.inputs_at(math.inf),
        "at zero": probe.inputs_at(0),
    }
    for case, inputs in cases.items():
        for name, values in probe.run(inputs).items():
            if (bad := ~values.isfinite()).any():
                if inputs is probe.inputs:
                    _require_sound_weights(probe, outputs_finite=False)
                raise Failure(
                    f"{name} has {int(bad.sum()):,} values that are not finite {case}, "
                    f"the first being {values[bad][0]} at {position(bad)}"
                )
    return "on random inputs, at the bounds and at zero"


def _require_sound_weights(probe: Probe, *, outputs_finite: bool) -> None:
    if faults := list(spoilt_weights(probe.model, outputs_finite=outputs_finite)):
        raise Failure(summed_up(faults).rstrip("."))


def cuda_agrees(probe: Probe) -> str:
    if probe.model.declared_graph is not None:
        raise Skip("a finished graph runs on the CPU only")
    if reason := why_no_cuda():
        raise Skip(reason)
    arguments = (probe.inputs, probe.state, {"reset": one_reset(MIDDLE)})
    wanted = probe.run(probe.inputs, reset=arguments[2]["reset"])
    inputs, state, reset = ({name: x.cuda() for name, x in given.items()} for given in arguments)
    probe.model.cuda()
    with exact_float32():
        require_same(probe.run(inputs, state, reset["reset"]), wanted, "between CUDA and the CPU")
    return "with TF32 off"
