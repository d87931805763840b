"""What a network's actions depend on, and the file of its weights did not give it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from rlzoo.checkpoints.statistics import is_observation_mean, stray_statistics
from rlzoo.checkpoints.transfer.onto import Transfer
from rlzoo.checkpoints.weights.sources import WeightSource, code_of, own_tensors
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import AttributeValue, attributes, dotted, left_unchanged
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question, missing_statistics
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, stated_bounds
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Inputs

_BATCH_SIZE, _STEPS = 4, 2


def untrained_parts(model: Model, untouched: Inputs, file: str) -> list[Question]:
    """Ask for the weights of each part that got none, if the action depends on it."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in untouched.items():
        parts[name.partition(".")[0]].append(tensor)
    needed = [part for part, tensors in parts.items() if acts_through(model, tensors)]
    if not needed:
        return []
    about = f"the weights of {shorten(', '.join(needed))}, which acting needs and {file} lacks"
    return [Question(about, "weights", ("FILE",))]


def untrained_actor(model: Model, loaded: Collection[str], file: str) -> list[Question]:
    """Ask after a partial load if none of the loaded tensors bears on the action."""
    own = own_tensors(model)[1]
    if acts_through(model, (own[name] for name in loaded)):
        return []
    return untrained_parts(model, {n: x for n, x in own.items() if n not in loaded}, file)


def dropped_statistics(model: Model, report: Transfer) -> list[Question]:
    """Ask for statistics if a zoo model lacks the normaliser that its source has."""
    had_some = any(re.fullmatch(r"encoder\..*standardize\.mean", name) for name in report.unused)
    if had_some and model.options.get("encoder.normalize") is False:
        return [missing_statistics(f"{report.source} has some, which need encoder.normalize=true")]
    return []


def unused_statistics(
    model: Model, source: WeightSource, loaded: Collection[str]
) -> list[Question]:
    """Ask if the file has statistics that the model lacks, or its code expects some."""
    stray = stray_statistics(source.values, _sizes(model))
    if stray or source.normaliser:
        held = shorten(stray or "a normaliser")
        return [missing_statistics(f"its file holds {held}, which it has no place for")]
    for name, mean in _means(model).items():
        if name not in loaded and not mean.any() and acts_through(model, [mean]):
            return [missing_statistics(f"it acts through {name}, which its file lacks")]
    return _bypassed_statistics(model)


def _bypassed_statistics(model: Model) -> list[Question]:
    """Ask if the part that acts is fed past statistics that the code around it holds."""
    if not isinstance(model, PlainModel) or not (model.acts and model.acting_part):
        return []
    path = model.readings[0].call.path
    for name, mean in _means(model).items():
        if mean.any() and not acts_through(model, [mean]):
            return [missing_statistics(f"its code holds {name}, which {path} does not apply")]
    return []


def _means(model: Model) -> dict[str, AttributeValue]:
    """The attributes and buffers that are named and sized as a mean of the observation."""
    network = code_of(model)
    values = {dotted(key): value for key, value in attributes(network).items()}
    values |= dict(network.named_buffers())
    for name, holder in list(values.items()):
        if isinstance(holder, RunningMeanStd):
            values[f"{name}.mean"] = holder.mean
    arrays = {name: x for name, x in values.items() if isinstance(x, Tensor | np.ndarray)}
    return {n: x for n, x in arrays.items() if is_observation_mean(n, arrays, _sizes(model))}


def _sizes(model: Model) -> list[int]:
    sizes = [leaf.size for leaf in model.obs_leaves]
    return [*sizes, sum(sizes)]


def other_action_bounds(trained: Space[Any] | None, model: Model) -> list[Question]:
    """Ask if the action's bounds are not those of training, since they clip or scale it."""
    if trained is None:
        return []
    own = {leaf.name: leaf for leaf in leaves_of(model.act_space)}
    for leaf in leaves_of(trained):
        if leaf.continuous and leaf.name in own and own[leaf.name].shape == leaf.shape:
            old, new = np.array(stated_bounds(leaf)), np.array(stated_bounds(own[leaf.name]))
            if (np.isfinite(old) & ~np.isclose(old, new, 1e-3, 1e-6)).any():
                given = shorten(describe(model.act_space))
                about = f"the bounds of its actions, which were not {given}"
                return [Question(about, "act", (describe(trained),))]
    return []


def acts_through(model: Model, values: Iterable[AttributeValue]) -> bool:
    """Whether other numbers in these tensors or arrays give another deterministic action."""
    if not model.runs:
        return False
    before = _decision(model)
    try:
        with _shaken(values):
            after = _decision(model)
    except RlzooError:
        return True
    return not all(torch.allclose(x, after[name], 0, 0, True) for name, x in before.items())


def _decision(model: Model) -> Inputs:
    with probing(model, model.name), generators_restored(), left_unchanged(model):
        inputs = model.example_inputs(_BATCH_SIZE, _STEPS)
        outputs, _ = model(inputs, model.initial_state(_BATCH_SIZE), None)
    acting = [name for name, port in model.output_ports.items() if port.acting]
    return {name: outputs[name] for name in acting if name != "log_std"}


@contextmanager
def _shaken(values: Iterable[AttributeValue]) -> Iterator[None]:
    # These share their memory with the arrays.
    tensors = [x for x in map(torch.as_tensor, values) if x.is_floating_point()]
    kept = [tensor.detach().clone() for tensor in tensors]
    generator = torch.Generator().manual_seed(0)
    try:
        for tensor in tensors:
            tensor.detach().add_(torch.rand(tensor.shape, generator=generator).to(tensor))
        yield
    finally:
        for tensor, old in zip(tensors, kept, strict=True):
            tensor.detach().copy_(old)
