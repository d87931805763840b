"""The properties that hold of a user's network only because of how rlzoo calls it."""

import numpy as np
import torch

from rlzoo.analysis.checks.probe import BATCH, LARGE, TIME, Probe, outputs_of
from rlzoo.custom.calling.observation_forms import Form
from rlzoo.custom.plain import PlainModel

# In standard deviations.
_FAR_DRAW = 5.0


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
            return "rlzoo clears the memory itself"
        case "masks":
            return "rlzoo applies the mask itself"
        case "actions-in-space" if _needs_a_clip(probe, model):
            return "its own actions can leave the bounds, and rlzoo clips them"
    return None


def _gets_a_copy(probe: Probe, form: Form) -> bool:
    model = probe.model
    inputs = {name: x[:, 0] for name, x in probe.inputs.items()}
    dtype = torch.float64 if probe.double else torch.float32
    given = form.tensors(model.obs_leaves, inputs, dtype).items()
    return form.numpy or any(x.data_ptr() != inputs[name].data_ptr() for name, x in given)


def _needs_a_clip(probe: Probe, model: PlainModel) -> bool:
    """Whether the code's own action leaves the space, on extreme observations or extreme draws."""
    layout, stretch = model.layout, model.readings[0].stretch
    if not layout.means:
        return False
    low, high = (np.concatenate([b.leaf.bounds[n].ravel() for b in layout.boxes]) for n in (0, 1))
    for inputs in (probe.inputs, probe.inputs_at(-LARGE), probe.inputs_at(LARGE)):
        outputs = outputs_of(probe.run(inputs))
        distribution = model.distribution(outputs)
        gumbel = torch.zeros(BATCH, TIME, layout.logits) if layout.logits else None
        for noise in (-_FAR_DRAW, _FAR_DRAW) if "log_std" in outputs else (0.0,):
            sample = distribution.sample_leaves(gumbel, torch.full_like(outputs["mean"], noise))
            parts = [sample[box.leaf].reshape(BATCH * TIME, -1) for box in layout.boxes]
            own = np.clip(torch.cat(parts, -1).double().numpy(), stretch.low, stretch.high)
            if not np.allclose(own, own.clip(low, high), equal_nan=True):
                return True
    return False
