"""Running every check on a model. The zoo's own tests use this too."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from rlzoo import memory
from rlzoo.analysis.checks import actions, gradients, leaks, outputs, side_effects
from rlzoo.analysis.checks.own_code import ensured_by_rlzoo
from rlzoo.analysis.checks.probe import BATCH, TIME, Probe
from rlzoo.analysis.checks.verdicts import Ensured, Failure, Mismatch, Skip
from rlzoo.analysis.counting.costs import Costs
from rlzoo.blame import blame
from rlzoo.contract.model import Model, require_model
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


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    message: str


def check_model(model: Model, *, raise_on_failure: bool = True) -> list[Check]:
    """Test the contract on a copy of `model`. Failures raise one AssertionError, for pytest."""
    require_model(model)
    model.require_running()
    model.unadapted().require_answers()
    _require_room(model)
    checks = [run_check(name, model) for name in PROPERTIES]
    failed = [f"{check.name}: {check.message}" for check in checks if check.status == "fail"]
    if failed and raise_on_failure:
        raise AssertionError(
            "\n  ".join([f"{model.name} fails {len(failed)} of its checks:", *failed])
        )
    return checks


def run_check(name: str, model: Model) -> Check:
    try:
        return Check(name, "pass", _confirmed(name, model))
    except Skip as skip:
        return Check(name, "skip", str(skip))
    except Failure as failure:
        return Check(name, "fail", str(failure))
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        if isinstance(error, TooLargeError) or is_out_of_memory(error):
            raise
        if isinstance(error, RlzooError) or blame(error) or _raised_in_a_module(error):
            return Check(name, "fail", f"the model raised: {blame(error) or first_line(error)}")
        return Check(name, "skip", f"rlzoo could not run it on this model: {first_line(error)}")


def _require_room(model: Model) -> None:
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
        return
    require(weights + costs.pass_bytes(BATCH, TIME))


def _confirmed(name: str, model: Model) -> str:
    """Large inputs can make float32's rounding look like a fault. A real one stays in float64."""
    try:
        return _seeded(name, model, double=False)
    except Mismatch as mismatch:
        try:
            return f"{_seeded(name, model, double=True)} (in float64; float32 rounds too much)"
        except Ensured:
            raise
        except Exception:
            raise mismatch from None


def _seeded(name: str, model: Model, *, double: bool) -> str:
    # A distribution would refuse the NaN that `finite` is there to name.
    with guard, torch.random.fork_rng(devices=[]), eagerly(), without_validation():
        torch.default_generator.manual_seed(0)
        probe = Probe(model, double=double)
        seen = PROPERTIES[name](probe)
        if reason := ensured_by_rlzoo(name, probe):
            raise Ensured(reason)
        return seen


def _raised_in_a_module(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame, _ in frames)
