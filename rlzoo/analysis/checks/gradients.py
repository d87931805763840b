"""Gradients are finite, and reach every parameter that is meant to be trained."""

import torch

from rlzoo.analysis.checks.probe import BATCH, MIDDLE, Failure, Probe, Skip, copies, one_reset
from rlzoo.analysis.checks.training.table import reached_by_log_probs
from rlzoo.analysis.counting.trace import trace
from rlzoo.contract.groups import lies_in
from rlzoo.errors import first_line, is_out_of_memory
from rlzoo.torch_tools.tensors import Inputs

# Inputs beyond this can saturate every unit of a tanh, whose gradient is then exactly zero.
_SATURATING = 1000


def gradients(probe: Probe) -> str:
    if strays := trace(probe.model).unregistered:
        raise Failure(
            f"{strays[0][0] or 'the model'} uses trainable tensors that are not among the "
            f"parameters ({sum(x.numel() for _, x in strays):,} values in all), so no optimiser "
            "sees them. Use nn.ModuleList, nn.ModuleDict or nn.Parameter"
        )
    counted, idle = probe.model.counted_parameters(), probe.model.idle_parts
    for name, module in probe.model.named_modules():
        idle += tuple(f"{name}.{part}" for part in getattr(module, "inert_parts", ()))
    trainable = {
        name: p for name, p in counted.items() if p.requires_grad and not lies_in(name, idle)
    }
    if not trainable:
        raise Skip("the model has no trainable parameter")
    missing = _unreached(probe, probe.inputs, trainable)
    if missing:
        # A layer that starts at zero blocks gradients only until the first update.
        with torch.no_grad():
            for parameter in trainable.values():
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
        inputs = probe.modest_inputs(_SATURATING)
        missing = _unreached(probe, inputs, {name: trainable[name] for name in missing})
    if missing:
        # The outputs may lack what only the log-probability uses, such as the std of gSDE.
        trained = reached_by_log_probs(probe.model)
        missing = [name for name in missing if name not in trained]
    if missing:
        count = sum(trainable[name].numel() for name in missing)
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise Failure(f"no gradient reaches {', '.join(missing[:4])}{more} ({count:,} parameters)")
    return f"they reach all {len(trainable)} trainable tensors"


def _unreached(probe: Probe, inputs: Inputs, parameters: Inputs) -> list[str]:
    with probe.training(), torch.enable_grad():
        # A live first state and a reset, since that state may be learned.
        state = probe.model.initial_state(BATCH)
        outputs, _ = probe.model(copies(inputs), state, one_reset(MIDDLE))
        # Features would carry gradients round a head that is cut off from them.
        terms = [
            (value * torch.randn_like(value)).sum()
            for name, value in outputs.items()
            if value.requires_grad and (name != "features" or not probe.model.acts)
        ]
        if not terms:
            return list(parameters)
        loss = torch.stack(terms).sum()
        try:
            found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise Failure(f"the backward pass raised {first_line(error)}") from error
    for name, gradient in zip(parameters, found, strict=True):
        if gradient is not None and not gradient.to_dense().isfinite().all():
            raise Failure(f"the gradient of {name} is not finite")
    return [
        n for n, g in zip(parameters, found, strict=True) if g is None or not g.to_dense().any()
    ]
