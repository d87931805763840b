"""Giving an Actor's snapshot the weights of another model, which must act the same on them."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.contract.choices import Run, runs_of
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.encoders.inputs import Values
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.copies import attribute_tensors

# How the keys end of options that change no tensor's shape.
_BEHAVIOUR = (
    *("activation", "scale", "offset", "flatten", "layout", "temperature", "rescale"),
    *("_min", "_max", "_bound", "_clip", "_eps", "expln", "head.kind", "core.memory"),
)


def require_same_weights(ours: Model, theirs: Model) -> Mapping[str, torch.Tensor]:
    """Their state dict, if it has each of our tensors and acts through no other."""
    if not isinstance(theirs, Model):
        raise RlzooError(f"load_weights takes an rlzoo.Model, not {type(theirs).__name__}.")
    own, given = ours.state_dict(), theirs.state_dict()
    for name in (*own, *theirs.for_inference().state_dict()):
        shapes = [tuple(d[name].shape) if name in d else "absent" for d in (given, own)]
        if shapes[0] != shapes[1]:
            raise RlzooError(
                f"load_weights needs the Actor's architecture, but {name} is {shapes[0]} in the "
                f"given model and {shapes[1]} in the Actor's. Nothing was loaded."
            )
    if theirs.act_space != ours.act_space:
        raise RlzooError(
            f"load_weights needs the Actor's action space, {shorten(describe(ours.act_space))}, "
            f"but the given model has {shorten(describe(theirs.act_space))}. Nothing was loaded."
        )
    if _choices(theirs) != _choices(ours):
        raise RlzooError(
            f"load_weights needs the choices of {shorten(describe(ours.obs_space))}, but the "
            f"given model observes {shorten(describe(theirs.obs_space))}. Nothing was loaded."
        )
    behaviour = _behaviour(ours)
    for key, value in _behaviour(theirs).items():
        if (expected := behaviour.get(key, value)) != value:
            raise RlzooError(
                f"load_weights needs the Actor's architecture, but {key} is {value} in the given "
                f"model and {expected} in the Actor's. Nothing was loaded."
            )
    return {name: given[name] for name in own}


def take_the_rest(ours: Model, theirs: Model) -> None:
    """Copy the buffers that a state dict leaves out, and warn of tensors that cannot be taken."""
    given = dict(theirs.named_modules())
    for path, module in ours.named_modules():
        if (other := given.get(path)) is None or type(module).__module__.startswith("rlzoo."):
            continue
        for name in module._non_persistent_buffers_set:
            old, new = module._buffers.get(name), other._buffers.get(name)
            if old is not None and new is not None and old.shape == new.shape:
                old.copy_(new.detach())
        # Hooks such as weight_norm's compute their attribute anew in every call.
        held = {} if module._forward_pre_hooks else dict(attribute_tensors(other))
        for name, old in attribute_tensors(module):
            new = held.get(name, old)
            if not isinstance(new, nn.Parameter) and not torch.equal(new.to(old), old):
                warnings.warn(
                    f"{f'{path}.{name}'.lstrip('.')} has changed, but the Actor keeps its old "
                    "value. If forward reads it, make it a buffer with register_buffer.",
                    stacklevel=3,
                )


def _choices(model: Model) -> list[list[Run]]:
    return [runs_of(leaf) for leaf in model.obs_leaves if leaf.categorical]


def _behaviour(model: Model) -> dict[str, Any]:
    """The built-in options and settings of layers that change what the same weights compute."""
    if model.recipe is None or model.recipe.factory not in FACTORIES:
        return {}
    stated = model.recipe.options
    found = {key: stated[key] for key in model.options if key.endswith(_BEHAVIOUR)}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            found[f"(stride, padding) of {name}"] = module.stride, module.padding
        elif isinstance(module, Values):
            found[f"(scale, offset) of {name}"] = module.scale, module.offset
    return found
