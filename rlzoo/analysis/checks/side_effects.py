"""A call changes nothing: not its arguments, not the module, and so not the next call."""

import torch
from torch import nn

from rlzoo.analysis.checks.probe import UNCHANGED, Failure, Probe, copies, one_reset, require_same
from rlzoo.torch_tools.copies import attribute_tensors
from rlzoo.torch_tools.tensors import Tensors


def repeatable(probe: Probe) -> str:
    if probe.model.only_samples:
        raise Failure("the file acts at random. Export it in eval mode, without sampling")
    first = probe.run(probe.inputs)
    probe.run(probe.other)
    require_same(probe.run(probe.inputs), first, "when the same call is repeated in eval mode")
    return "the same call gives the same result"


def inputs_unchanged(probe: Probe) -> str:
    reset = one_reset(0)
    given = copies(probe.inputs), copies(probe.state), reset.clone()
    with torch.no_grad():
        probe.model(*given)
    require_same(given[0], probe.inputs, "of the input after the call", UNCHANGED)
    require_same(given[1], probe.state, "of the given state after the call", UNCHANGED)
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


def _contents(model: nn.Module) -> Tensors:
    """Every tensor and number that the model's modules hold, by name."""
    found: Tensors = dict((*model.named_parameters(), *model.named_buffers()))
    for prefix, module in model.named_modules():
        own = dict(attribute_tensors(module))
        for name, value in vars(module).items():
            if type(value) in (int, float):
                own[name] = torch.tensor(value, dtype=torch.float64)
        found |= {f"{prefix}.{name}".lstrip("."): value for name, value in own.items()}
    return copies({name: x for name, x in found.items() if not nn.parameter.is_lazy(x)})


def _require_same_contents(after: Tensors, before: Tensors, when: str) -> None:
    if new := after.keys() - before.keys():
        raise Failure(f"{min(new)} is kept on the module {when}. Return it as state instead")
    require_same(after, before, when, UNCHANGED)
