"""Running every property against a model. The zoo's own tests use this too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from rlzoo import memory
from rlzoo.analysis.checks import action_properties, properties
from rlzoo.analysis.checks.probe import Failure, Probe, Skip
from rlzoo.blame import blame
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import first_line, is_interrupt
from rlzoo.torch_tools.modes import eagerly
from rlzoo.torch_tools.sizes import weight_bytes

PROPERTIES: dict[str, Callable[[Probe], str]] = {
    "shapes": properties.shapes,
    "finite": properties.finite,
    "repeatable": properties.repeatable,
    "inputs-unchanged": properties.inputs_unchanged,
    "module-unchanged": properties.module_unchanged,
    "independent-rows": properties.independent_rows,
    "causal": properties.causal,
    "sequence-equals-steps": properties.sequence_equals_steps,
    "reset": properties.reset_restarts,
    "gradients": properties.gradients,
    "actions-in-space": action_properties.actions_in_space,
    "masks": action_properties.masks_obeyed,
    "not-saturated": action_properties.not_saturated,
    "cuda-agrees": properties.cuda_agrees,
}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["pass", "fail", "skip"]
    message: str


def check_model(model: Model, *, raise_on_failure: bool = True) -> list[Check]:
    """Test the contract on a copy of `model`. Failures raise one AssertionError, for pytest."""
    require_model(model)
    memory.require(5 * weight_bytes(model), f"checking {model.name}", "Check a smaller version.")
    checks = [_run(name, check, model) for name, check in PROPERTIES.items()]
    failed = [f"{check.name}: {check.message}" for check in checks if check.status == "fail"]
    if failed and raise_on_failure:
        raise AssertionError(
            "\n  ".join([f"{model.name} fails {len(failed)} of its checks:", *failed])
        )
    return checks


def _run(name: str, check: Callable[[Probe], str], model: Model) -> Check:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            with eagerly():
                return Check(name, "pass", check(Probe(model)))
        except Skip as skip:
            return Check(name, "skip", str(skip))
        except Failure as failure:
            return Check(name, "fail", str(failure))
        except Exception as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from None
            return Check(name, "fail", f"the model raised: {blame(error) or first_line(error)}")
