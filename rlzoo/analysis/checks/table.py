"""Running every check on a model. The zoo's own tests use this too."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import nn

from rlzoo import memory
from rlzoo.analysis.checks import actions, gradients, leaks, outputs, side_effects
from rlzoo.analysis.checks.probe import (
    BATCH,
    LARGE,
    TIME,
    Failure,
    HoldsTrivially,
    Mismatch,
    Probe,
    Skip,
    outputs_of,
)
from rlzoo.analysis.checks.training.table import (
    FOUND,
    TRAINING_PROPERTIES,
    holds,
    training_evidence,
)
from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.findings.table import find, is_surely_a_bug
from rlzoo.blame import blame
from rlzoo.contract.model import Model, require_model
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import RlzooError, TooLargeError, first_line, is_interrupt, is_out_of_memory
from rlzoo.guard.scope import guard
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import eagerly, without_validation
from rlzoo.torch_tools.sizes import weight_bytes

#: Each returns what it saw, or raises Failure or Skip.
PROPERTIES: dict[str, Callable[[Probe], str]] = {
    "shapes": outputs.shapes,
    "finite": outputs.finite,
    "repeatable": side_effects.repeatable,
    "inputs-unchanged": side_effects.inputs_unchanged,
    "module-unchanged": side_effects.module_unchanged,
    "independent-rows": leaks.independent_rows,
    "causal": leaks.causal,
    "sequence-equals-steps": leaks.sequence_equals_steps,
    "reset": leaks.reset_restarts,
    "gradients": gradients.gradients,
    "actions-in-space": actions.actions_in_space,
    "masks": actions.masks_obeyed,
    "not-saturated": actions.not_saturated,
    "cuda-agrees": outputs.cuda_agrees,
}
FINDINGS = "findings"
# In standard deviations.
_FAR_SAMPLE = 5.0


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    message: str


def check_model(model: Model, *, raise_on_failure: bool = True) -> list[Check]:
    """Test a copy of `model` for faults such as wrong shapes, leaks and missing gradients.

    Any failures raise one AssertionError, so that a call of this function is a test for pytest.
    With `raise_on_failure=False` they are only reported.

    Returns one Check for each property, whose status is "pass", "fail" or "skip". Code that gives a
    log-probability also has those of its training path.

    >>> checks = check_model(rlzoo.create_model("mlp", options={"encoder.hiddens": [8]}))
    >>> checks[0].name, checks[0].status
    ('shapes', 'pass')
    """
    checks, _ = examine(model)
    failed = [f"{check.name}: {check.message}" for check in checks if check.status == "fail"]
    if failed and raise_on_failure:
        raise AssertionError(
            "\n  ".join([f"{model.name} fails {len(failed)} of its checks:", *failed])
        )
    return checks


def examine(model: Model) -> tuple[list[Check], list[Finding]]:
    """Every check, and the findings of `inspect`."""
    require_model(model)
    model.require_running()
    model.unadapted().require_answers()
    costs = _costs_if_it_fits(model)
    checks = [*(run_check(name, model) for name in PROPERTIES), *training_checks(model)]
    findings: list[Finding] = []

    def no_sure_bug() -> str:
        if costs is None:
            raise Skip("a pass of the model fails")
        with _isolated():
            findings.extend(find(costs))
        if bugs := [f"{x.code}: {x.message}" for x in findings if is_surely_a_bug(x, costs)]:
            raise Failure(" ".join(bugs).rstrip("."))
        codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
        return f"none that is surely a bug; see {codes}" if codes else "`inspect` has none"

    return [*checks, _outcome(FINDINGS, no_sure_bug)], findings


def training_checks(model: Model) -> list[Check]:
    """The checks of the methods that give a log-probability. Without one, there are none."""
    try:
        with _isolated(), training_evidence(model) as evidence:
            if evidence is None:
                return []
            names = TRAINING_PROPERTIES if evidence.scorers or evidence.samplers else [FOUND]
            return [_outcome(name, partial(holds, name, evidence)) for name in names]
    except Exception as error:
        _require_ordinary(error)
        return [Check(FOUND, "skip", f"rlzoo could not look for it: {first_line(error)}")]


def run_check(name: str, model: Model) -> Check:
    return _outcome(name, lambda: _confirmed(name, model))


def _outcome(name: str, run: Callable[[], str]) -> Check:
    try:
        return Check(name, "pass", run())
    except Skip as skip:
        return Check(name, "skip", str(skip))
    except Failure as failure:
        return Check(name, "fail", str(failure))
    except Exception as error:
        _require_ordinary(error)
        if isinstance(error, RlzooError) or blame(error) or _raised_in_a_module(error):
            return Check(name, "fail", f"the model raised: {blame(error) or first_line(error)}")
        return Check(name, "skip", f"rlzoo could not run it on this model: {first_line(error)}")


def _require_ordinary(error: Exception) -> None:
    if is_interrupt(error):
        raise KeyboardInterrupt from None
    if isinstance(error, TooLargeError) or is_out_of_memory(error):
        raise error


def _costs_if_it_fits(model: Model) -> Costs | None:
    """Refuse a model that is too large to check. Returns None for one whose pass fails."""

    def require(size: int) -> None:
        memory.require(
            size, f"checking {model.name}", "Check a smaller version, or smaller spaces."
        )

    # Copies of the weights, their gradients, and the snapshots that are compared.
    require(weights := 5 * weight_bytes(model))
    twin = copied(model, model.name)
    try:
        costs = Costs(twin)
    except TooLargeError:
        raise
    except Exception:
        # The checks will say where it fails.
        return None
    require(weights + costs.pass_bytes(BATCH, TIME))
    return costs


def _confirmed(name: str, model: Model) -> str:
    """Run a check, and again in float64 if it finds a mismatch, which may be float32's rounding."""
    try:
        return _seeded(name, model, double=False)
    except Mismatch as mismatch:
        try:
            return f"{_seeded(name, model, double=True)} (in float64; float32 rounds too much)"
        except HoldsTrivially:
            raise
        except Exception:
            raise mismatch from None


@contextmanager
def _isolated() -> Iterator[None]:
    # A distribution would refuse the NaN that `finite` is there to name.
    with guard, torch.random.fork_rng(devices=[]), eagerly(), without_validation():
        torch.default_generator.manual_seed(0)
        yield


def _seeded(name: str, model: Model, *, double: bool) -> str:
    with _isolated():
        probe = Probe(model, double=double)
        seen = PROPERTIES[name](probe)
        if reason := ensured_by_rlzoo(name, probe):
            raise HoldsTrivially(reason)
        return seen


def _raised_in_a_module(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame, _ in frames)


def ensured_by_rlzoo(name: str, probe: Probe) -> str | None:
    """What rlzoo does, if that is why this check found no fault."""
    model = probe.model
    if not isinstance(model, PlainModel):
        return None
    reading, call = model.readings[0], model.readings[0].call
    match name:
        case "repeatable" if reading.quiets_noise:
            return "rlzoo replaces the noise inside the network by its mean"
        case "inputs-unchanged" if call.slots or _gets_a_copy(probe, call.form):
            return "rlzoo gives the code copies"
        case "module-unchanged" if call.attributes or call.logs:
            return "rlzoo puts back what the code keeps from a call"
        case "causal" | "sequence-equals-steps" if model.state_ports or not call.batched:
            return "rlzoo calls the code one step at a time"
        case "reset":
            return "rlzoo zeroes the hidden state itself"
        case "masks":
            return "rlzoo applies the mask itself"
        case "actions-in-space" if _needs_a_clip(probe, model):
            return "its own actions can leave the bounds, and rlzoo clips them"
    return None


def _gets_a_copy(probe: Probe, form: ObservationForm) -> bool:
    model = probe.model
    inputs = {name: x[:, 0] for name, x in probe.inputs.items()}
    dtype = torch.float64 if probe.double else torch.float32
    given = form.tensors(model.obs_leaves, inputs, dtype).items()
    return form.numpy or any(x.data_ptr() != inputs[name].data_ptr() for name, x in given)


def _needs_a_clip(probe: Probe, model: PlainModel) -> bool:
    """Whether the code's own action leaves the space, on extreme observations or extreme noise."""
    layout, transform = model.layout, model.readings[0].transform
    if not layout.means:
        return False
    low, high = layout.box_bounds()
    for inputs in (probe.inputs, probe.inputs_at(-LARGE), probe.inputs_at(LARGE)):
        outputs = outputs_of(probe.run(inputs))
        distribution = model.distribution(outputs)
        gumbel = torch.zeros(BATCH, TIME, layout.logits) if layout.logits else None
        for noise in (-_FAR_SAMPLE, _FAR_SAMPLE) if "log_std" in outputs else (0.0,):
            sample = distribution.sample_leaves(gumbel, torch.full_like(outputs["mean"], noise))
            parts = [sample[box.leaf].reshape(BATCH * TIME, -1) for box in layout.boxes]
            own = np.clip(torch.cat(parts, -1).double().numpy(), transform.low, transform.high)
            if not np.allclose(own, own.clip(low, high), equal_nan=True):
                return True
    return False
