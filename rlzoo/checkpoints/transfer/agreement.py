"""Whether a target computes what its source does, whatever its new inputs hold."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlzoo.checkpoints.transfer.units import LayerUnit, Renaming, output_units
from rlzoo.contract.model import Model
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.torch_tools.tolerance import differences

TOLERANCE = 1e-4
_BATCH_SIZE, _STEPS = 4, 3


def largest_difference(source: Model, target: Model, renaming: Renaming) -> float | None:
    """The largest difference in the outputs that both have, on random inputs, if they have any."""
    old_inputs, new_inputs = _alike_inputs(source, target, renaming)
    old, new = _outputs(source, old_inputs), _outputs(target, new_inputs)
    old = {renaming.unit(unit): values for unit, values in old.items()}
    entries: dict[LayerUnit, list[LayerUnit]] = defaultdict(list)
    for unit in old.keys() & new.keys():
        is_discrete = unit.role == "logits" and len(unit.place) > 1
        entry = unit._replace(place=unit.place[:-1]) if is_discrete else unit
        entries[entry].append(unit)
    gaps = []
    for units in entries.values():
        before, after = (torch.stack([outputs[unit] for unit in units]) for outputs in (old, new))
        # Logits may be normalised, which shifts all of one action's by the same amount.
        shift = (after - before).mean(0) if len(units) > 1 else 0
        gaps.append(float(differences(after - shift, before).max()))
    return max(gaps, default=None)


def other_bounds(source: Model, target: Model, renaming: Renaming) -> Iterator[str]:
    """The actions whose old entries are now mapped or clipped to other bounds."""
    boxes = {leaf.name: leaf for leaf in target.layout.leaves if leaf.continuous}
    for old in source.layout.leaves:
        new = boxes.get(renaming.action.get(old.name, old.name))
        if new and old.continuous and (shared := _shared(old, new)):
            before, after = ([np.atleast_1d(b)[shared] for b in f.bounds] for f in (old, new))
            if not np.allclose(before, after):
                yield new.key("action")


def _shared(old: Leaf, new: Leaf) -> tuple[slice, ...]:
    shapes = old.shape or (1,), new.shape or (1,)
    return tuple(slice(min(sizes)) for sizes in zip(*shapes, strict=False))


def _alike_inputs(source: Model, target: Model, renaming: Renaming) -> tuple[Tensors, Tensors]:
    old, new = (
        source.example_inputs(_BATCH_SIZE, _STEPS),
        target.example_inputs(_BATCH_SIZE, _STEPS, seed=1),
    )
    given = (target.input_ports[name] for name in new)
    ports = {(str(p.role), p.leaf.name if p.leaf else ""): p for p in given}
    for name, values in old.items():
        port = source.input_ports[name]
        unit = renaming.unit(LayerUnit(port.role, port.leaf.name if port.leaf else "", ()))
        if (twin := ports.get((unit.role, unit.name))) is None:
            continue
        shared = _shared(port.leaf, twin.leaf) if port.leaf and twin.leaf else ()
        ours, theirs = (
            (x if x.dim() > 2 else x.unsqueeze(-1))[slice(None), slice(None), *shared]
            for x in (values, new[twin.name])
        )
        if twin.leaf and twin.leaf.categorical:
            bounds = (torch.tensor(np.atleast_1d(b)[shared]).to(ours) for b in twin.leaf.bounds)
            ours.clamp_(*bounds)
        if ours.shape == theirs.shape:
            theirs.copy_(ours)
    return old, new


def _outputs(model: Model, inputs: Tensors) -> dict[LayerUnit, Tensor]:
    with probing(model, model.name):
        outputs, _ = model(inputs, model.initial_state(len(next(iter(inputs.values())))), None)
    found: dict[LayerUnit, Tensor] = {}
    for name in outputs.keys() & {"logits", "mean", "log_std", "q", "value", "intrinsic_reward"}:
        columns = outputs[name].cpu().float().reshape(_BATCH_SIZE * _STEPS, -1).unbind(1)
        acts = name not in ("value", "intrinsic_reward") and model.output_ports[name].acting
        units = output_units(model.layout, name) if acts else []
        if len(units) != len(columns):
            units = [LayerUnit("layer", name, (number,)) for number in range(len(columns))]
        found |= zip(units, columns, strict=True)
    return found
