"""Comparing the action that a user's method returns with the one that rlzoo reads from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution, scores_of
from rlzoo.contract.actions import ActionLayout
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs, Tensors

_TOLERANCE = 1e-4


def numbers_in(result: Any, name: str = "") -> Tensors:
    """The arrays and numbers of a nested result, by their dotted position or key."""
    if (
        isinstance(result, np.ndarray | np.number | int | float)
        and np.asarray(result).dtype.kind in "iuf"
    ):
        return {name: torch.from_numpy(np.array(result))}
    if isinstance(result, list) and result and all(isinstance(x, int | float) for x in result):
        return {name: torch.tensor(result)}
    parts = enumerate(result) if isinstance(result, list | tuple) else ()
    found: Tensors = {}
    for key, value in result.items() if isinstance(result, Mapping) else parts:
        found |= numbers_in(value, f"{name}.{key}" if name else str(key))
    return found


def returned(result: Any) -> Tensors:
    return tensors_in(result) | numbers_in(result)


def best_action(layout: ActionLayout, outputs: Inputs) -> Tensor:
    """The deterministic action of these outputs, as [B, entries]."""
    distribution = ActionDistribution(layout, outputs)
    action = distribution.fit_leaves(distribution.mode_leaves())
    return torch.cat([x.reshape(len(x), -1).cpu().double() for x in action.values()], -1)


def agrees(layout: ActionLayout, outputs: Inputs, own: Tensor | None, space: ActionLayout) -> bool:
    """Whether `own` is the deterministic action of the outputs, once it is clipped to the space."""
    ours = best_action(layout, outputs)
    if own is None or own.numel() != ours.numel():
        return False
    own = own.detach().cpu().double().reshape(ours.shape)
    low, high = (
        ours.new_tensor(np.concatenate([leaf.bounds[n].ravel() for leaf in space.leaves]))
        for n in (0, 1)
    )
    if not layout.logits:
        return torch.allclose(own.clamp(low, high), ours, _TOLERANCE, _TOLERANCE / 10, True)
    scores = scores_of(outputs)
    if (
        scores is None
        or not is_one_discrete_action(layout)
        or not _are_discrete_actions(own, layout)
    ):
        return torch.equal(own + low, ours)
    # Two actions that tie within rounding are both right.
    scores = scores.detach().cpu().double()
    return torch.allclose(scores.gather(1, own.long()), scores.amax(1, True), 0, 1e-6, True)


def is_one_discrete_action(layout: ActionLayout) -> bool:
    return not layout.means and layout.groups[0].choices == layout.logits


def as_returned(read: Tensor | None, own: Tensor, layout: ActionLayout) -> Tensor | None:
    """Make [B, ...] means or scores whose best action is `own`, with the gradients of `read`.

    `read` is None if the method returned without computing them. Returns None if `own` is no valid
    action.
    """
    if layout.means:
        return own if read is None else own.to(read) + (read - read.detach()).reshape(own.shape)
    if not _are_discrete_actions(own, layout):
        return None
    chosen = own == torch.arange(layout.logits, device=own.device)
    if read is None:
        return chosen.float()
    scores = read.reshape(chosen.shape)
    best = scores.argmax(-1, keepdim=True)
    overruled = chosen.to(read.device) & (best != own.to(read.device))
    return torch.where(overruled, scores.gather(1, best) + 1, scores)


def _are_discrete_actions(own: Tensor, layout: ActionLayout) -> bool:
    return bool(((own >= 0) & (own < layout.logits)).all())
