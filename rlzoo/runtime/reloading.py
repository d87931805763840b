"""Giving an Actor's snapshot the weights of another model, which must act the same on them."""

import warnings
from collections.abc import Container, Mapping

import torch
from torch import nn

from rlzoo.contract.actions import DiscreteSpan, discrete_spans
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves, acting_names
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.copies import attribute_tensors, copied
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.private import has_hooks
from rlzoo.torch_tools.tensors import Inputs
from rlzoo.torch_tools.tolerance import Tolerance

_ROWS, _STEPS = 8, 2


def require_same_weights(
    ours: Model, theirs: Model, known: Container[Model]
) -> Mapping[str, torch.Tensor]:
    """Their state dict, if it has each of our tensors and acts through no other.

    The `known` models have been seen to compute what ours does.
    """
    if not isinstance(theirs, Model):
        raise RlzooError(f"load_weights takes an rlzoo.Model, not {type(theirs).__name__}.")
    own, given = ours.state_dict(), theirs.state_dict()
    # With a critic of its own, ours must also have every layer that theirs gives a value by.
    gives_values = "value" in ours.output_ports
    for name in (*own, *(given if gives_values else theirs.for_inference().state_dict())):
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
    if _choices(theirs) != _choices(ours) or _lengths(theirs) != _lengths(ours):
        raise RlzooError(
            f"load_weights needs the sizes and choices of {shorten(describe(ours.obs_space))}, "
            f"but the given model observes {shorten(describe(theirs.obs_space))}. "
            "Nothing was loaded."
        )
    expected, behaviour = (m.recipe.behaviour if m.recipe else {} for m in (ours, theirs))
    for key, value in behaviour.items():
        if expected.get(key, value) != value:
            raise RlzooError(
                f"load_weights needs the Actor's architecture, but {key} is {value} in the given "
                f"model and {expected[key]} in the Actor's. Nothing was loaded."
            )
    weights = {name: given[name] for name in own}
    # Without a recipe, not even two objects of one class need compute the same.
    if _undeclared(ours) != _undeclared(theirs) or (theirs.recipe is None and theirs not in known):
        _require_same_outputs(ours, theirs, weights)
    return weights


def take_the_rest(ours: Model, theirs: Model) -> None:
    """Copy the buffers that a state dict leaves out, and warn of tensors that cannot be taken."""
    given = dict(theirs.named_modules())
    for path, module in ours.named_modules():
        if (other := given.get(path)) is None or type(module).__module__.startswith("rlzoo."):
            continue
        buffers = dict(other.named_buffers(recurse=False))
        for name, old in module.named_buffers(recurse=False):
            if name in buffers and buffers[name].shape == old.shape:
                old.copy_(buffers[name].detach())
        # Hooks such as weight_norm's compute their attribute anew in every call.
        held = {} if has_hooks(module) else dict(attribute_tensors(other))
        for name, old in attribute_tensors(module):
            new = held.get(name, old)
            if not isinstance(new, nn.Parameter) and not torch.equal(new.to(old), old):
                warnings.warn(
                    f"{f'{path}.{name}'.lstrip('.')} has changed, but the Actor keeps its old "
                    "value. If forward reads it, make it a buffer with register_buffer.",
                    stacklevel=3,
                )


def _choices(model: Model) -> list[list[DiscreteSpan]]:
    return [discrete_spans(leaf) for leaf in acting_leaves(model.input_ports) if leaf.categorical]


def _lengths(model: Model) -> list[int]:
    """Of the vectors that acting reads, which may be joined to the same width."""
    leaves = [
        port.leaf for port in model.input_ports.values() if port.role == "obs" and port.acting
    ]
    return [leaf.size for leaf in leaves if leaf and len(leaf.shape) == 1 and not leaf.is_mask]


def _undeclared(model: Model) -> tuple[object, ...]:
    """What may change its outputs although no declaration says so: a user's code and options."""
    recipe = model.recipe
    if recipe is None:
        return (type(model),)
    return type(model), recipe.factory, repr(model.options) if recipe.runs_user_code else None


def _require_same_outputs(ours: Model, theirs: Model, weights: Inputs) -> None:
    """Try the weights in a copy of each model."""
    loaded, given = (copied(model, model.name).cpu().float() for model in (ours, theirs))
    loaded.load_state_dict(weights)
    with warnings.catch_warnings(action="ignore"):
        take_the_rest(loaded, given)
    loaded, given = loaded.for_inference(), given.for_inference()
    with probing(loaded, ours.name), probing(given, theirs.name):
        got, wanted = (
            model(loaded.example_inputs(_ROWS, _STEPS), model.initial_state(_ROWS), None)[0]
            for model in (loaded, given)
        )
    acting = {name: got[name] for name in acting_names(loaded.output_ports)}
    if name := Tolerance(1e-4, 0.1, per_entry=True).worst(wanted, acting):
        raise RlzooError(
            f"load_weights needs the Actor's architecture, but the given model computes "
            f"another {name} from the same weights: its code or options differ. "
            "Nothing was loaded."
        )
