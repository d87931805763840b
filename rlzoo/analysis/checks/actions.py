"""What must hold of a policy's actions."""

import math
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import torch

from rlzoo.analysis.checks.probe import (
    BATCH,
    LARGE,
    TIME,
    Failure,
    Probe,
    Skip,
    outputs_of,
    position,
)
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import CHUNK
from rlzoo.data.probes import ProbeKind, Probes
from rlzoo.errors import shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, stated_bounds
from rlzoo.torch_tools.tensors import Inputs, split, torch_dtype

_SAMPLES, _LONG = 25, 16
_ROUNDING = 1e-6
_LEAST_ENTROPY = 0.25


def actions_in_space(probe: Probe) -> str:
    probe.require_policy()
    if probe.model.exported:
        return _own_actions_in_space(probe)
    for action in _actions(probe, probe.inputs):
        for leaf in probe.model.layout.joint_leaves():
            name, value = leaf.key("action"), leaf.pick(action)
            wanted = ((BATCH, TIME, *leaf.shape), torch_dtype(leaf.dtype))
            if (value.shape, value.dtype) != wanted:
                raise Failure(f"{name} is {tuple(value.shape)} of {value.dtype}, not {wanted}")
            low, high = (torch.tensor(bound).double() for bound in leaf.bounds)
            if (outside := ~((low <= value.double()) & (value.double() <= high))).any():
                raise Failure(
                    f"{name} is {value[outside][0]} at {position(outside)}, outside the space"
                )
    return f"the mode and {_SAMPLES} samples at each of {BATCH * TIME} steps"


def _own_actions_in_space(probe: Probe) -> str:
    """For a file, whose numbers reach the environment with no clip of rlzoo's."""
    model = probe.model
    bounded = [box for box in model.layout.boxes if np.isfinite(stated_bounds(box.leaf)).any()]
    if not bounded:
        raise Skip("the action has no bounds to keep; --act or --env gives those of a Box")
    probes, rng = Probes(model), np.random.default_rng(0)
    for kind in get_args(ProbeKind):
        outputs = probe.run(probes.draw(kind, BATCH, _LONG, rng), probe.fresh)
        action = model.distribution(outputs_of(outputs)).mode_leaves()
        for box in bounded:
            value = action[box.leaf].double()
            low, high = (torch.tensor(bound).double() for bound in box.leaf.bounds)
            excess = (value - value.clamp(low, high)).abs()
            if excess.max() > _ROUNDING * max(float(value.abs().max()), 1):
                raise Failure(
                    f"{box.leaf.key('action')} reaches {value.flatten()[excess.argmax()]:.3g}, "
                    f"outside {shorten(describe(box.leaf.space))}. Its caller must clip it"
                )
    return "the file's own outputs, on typical and extreme observations"


def masks_obeyed(probe: Probe) -> str:
    probe.require_policy()
    model, layout = probe.model, probe.model.layout
    if not layout.logits:
        raise Skip("the actions are continuous")
    if model.exported and not model.always_masks:
        raise Skip("the file takes no mask")
    wanted = torch.rand(BATCH, TIME, *layout.mask_shape) < 0.5
    # What the contract makes of that mask, in which a group with nothing legal is unmasked.
    legal = layout.masked(torch.zeros(wanted.shape), wanted) == 0
    inputs = probe.inputs | {MASK: legal}
    if leaves := model.mask_leaves:
        widths = [leaf.size // math.prod(layout.agents) for leaf in leaves]
        for leaf, flags in zip(leaves, split(legal, widths), strict=True):
            shaped = flags.reshape(BATCH, TIME, *leaf.shape)
            inputs[leaf.key("obs")] = shaped.to(torch_dtype(leaf.dtype))
    chosen = ActionFeatures(layout, "action")
    for action in _actions(probe, inputs):
        flat = {leaf.key("action"): leaf.pick(action) for leaf in layout.leaves}
        if (illegal := chosen(flat, torch.float32)[..., : layout.logits].bool() & ~legal).any():
            *place, choice = position(illegal)
            advice = "Apply self.layout.masked(logits, self.action_mask(inputs))"
            raise Failure(
                f"{int(illegal.sum())} actions break `action_mask`, the first being entry {choice} "
                f"at {place}. {'The file ignores it' if model.exported else advice}"
            )
    return "no illegal action under random masks"


def not_saturated(probe: Probe) -> str:
    probe.require_policy()
    if probe.model.loaded:
        raise Skip("the weights are from a file, and a trained policy may well be certain")
    if probe.model.implicit and probe.model.acting_noise:
        raise Skip("its actions are made from noise, and have no spread to judge")
    # Bounds that wide mostly stand for none, and tell nothing of real observations.
    outputs = outputs_of(probe.run(probe.modest_inputs(LARGE), probe.fresh))
    if CHUNK in outputs:
        outputs["mean"] = outputs[CHUNK][..., 0, :]
    if not outputs.keys() & {"logits", "mean"}:
        raise Skip("Q-values are not a distribution")
    advice = "Scale the inputs, or start the last layer smaller"
    seen = []
    if "logits" in outputs and (share := _entropy_share(probe, outputs)) is not None:
        seen.append(f"the entropy is {share:.0%} of a uniform policy's")
        if not share >= _LEAST_ENTROPY:
            raise Failure(
                f"{seen[0]}, from logits up to {outputs['logits'].abs().max():.3g}. {advice}"
            )
    if "mean" in outputs:
        share = _stuck_share(probe, outputs)
        seen.append(f"{share:.0%} of the continuous actions are stuck at a bound or have no spread")
        if share > 0.5:
            raise Failure(f"{seen[-1]}. {advice}")
    return "; ".join(seen) or "there is only one action"


def _actions(probe: Probe, inputs: Inputs) -> Iterator[Any]:
    outputs = outputs_of(probe.run(inputs))
    dist = probe.model.distribution(outputs | {"exploration": torch.tensor(0.5)})
    yield dist.to_action(dist.mode())
    # A file's own action is its likeliest. Any sampling would be rlzoo's.
    for _ in range(0 if probe.model.exported else _SAMPLES):
        yield dist.to_action(dist.sample())


def _entropy_share(probe: Probe, outputs: Inputs) -> float | None:
    uniform = sum(group.count * math.log(group.choices or 2) for group in probe.model.layout.groups)
    pieces = probe.model.distribution(outputs).discrete
    decisions = BATCH * TIME * math.prod(probe.model.layout.agents)
    entropy = sum(float(piece.entropy().sum()) for piece in pieces) / decisions
    return entropy / uniform if uniform else None


def _stuck_share(probe: Probe, outputs: Inputs) -> float:
    """Entries that give all but the same action for noise of 2.5 sigmas either way."""
    layout, dist = probe.model.layout, probe.model.distribution(outputs)
    gumbel = torch.zeros(BATCH, TIME, *layout.mask_shape) if layout.logits else None
    low, high = (
        dist.sample_leaves(gumbel, torch.full_like(outputs["mean"], z)) for z in (-2.5, 2.5)
    )
    stuck = []
    for box in layout.boxes:
        mode = dist.mode_leaves()[box.leaf].reshape(-1, box.leaf.size)
        bottom, top = (x[box.leaf].clamp(box.low.on(mode), box.high.on(mode)) for x in (low, high))
        radius = box.radius.on(mode)
        flags = (top - bottom).reshape(mode.shape) < 1e-3 * radius
        if box.finite and "log_std" not in outputs:
            flags = (mode - box.centre.on(mode)).abs() > 0.99 * radius
        elif not probe.model.has_log_prob:
            flags = torch.zeros_like(flags)
        stuck.append(flags)
    return float(torch.cat(stuck, -1).float().mean())
