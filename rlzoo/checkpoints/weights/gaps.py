"""What a network's actions depend on, and the file of its weights did not give it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from rlzoo.blame import CODE_SUFFIXES, is_installed
from rlzoo.checkpoints.statistics import (
    Statistics,
    is_observation_mean,
    names_observation_mean,
    stray_statistics,
)
from rlzoo.checkpoints.statistics_files import statistics_beside
from rlzoo.checkpoints.transfer.onto import Transfer
from rlzoo.checkpoints.weights.attributes import matches
from rlzoo.checkpoints.weights.sources import WeightSource, code_of, own_tensors
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import (
    AttributeValue,
    attributes,
    dotted,
    left_unchanged,
)
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.script_use import ScriptUse
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question, missing_statistics
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, stated_bounds
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.tensors import Inputs
from rlzoo.vocabulary import MEAN, STD, VARIANCE, says, words

_BATCH_SIZE, _STEPS = 4, 2
# Beyond the clips that are usual on observations.
_LARGER = 1000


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
    own = tuple(f".{name}" for name in own_tensors(model)[1])
    loose = {n: x for n, x in source.values.items() if not f".{n}".endswith(own)}
    used = {match.name for match in matches(loose, code_of(model))}
    stray = stray_statistics({n: x for n, x in loose.items() if n not in used}, _sizes(model))
    if stray or source.normaliser:
        held = shorten(stray or "a normaliser")
        return [missing_statistics(f"its file holds {held}, which it has no place for")]
    if name := untrained_mean(model, loaded):
        return [missing_statistics(f"it acts through {name}, which its file lacks")]
    if bypassed := _bypassed_statistics(model):
        return bypassed
    is_of_training = source.tree is not None and source.model is None
    if is_of_training and (file := statistics_beside(source.path, _sizes(model))):
        return [missing_statistics(f"{file} lies beside its weights")]
    if (script := script_of(model)) and (place := script.normaliser(_sizes(model))):
        return [missing_statistics(place)]
    return []


def has_loaded_mean(model: Model, loaded: Collection[str]) -> bool:
    """Whether a library's module took the file's normaliser, even if that was never updated."""
    return isinstance(model, LibraryModel) and any(name in loaded for name in _means(model))


def untrained_mean(model: Model, loaded: Collection[str]) -> str | None:
    """The name of a mean of the observation that acting reads, and that is still all zeros."""
    means = ((name, mean) for name, mean in _means(model).items() if name not in loaded)
    return next((n for n, mean in means if not mean.any() and acts_through(model, [mean])), None)


def script_of(model: Model) -> ScriptUse | None:
    """None for a network that is not from a file of the user's own."""
    origin = model.built_from
    if origin is None or origin.file is None or origin.file.suffix not in CODE_SUFFIXES:
        return None
    return None if is_installed(origin.file) else ScriptUse(origin.file, origin.name)


def lacking_statistics(model: Model, loaded: Collection[str]) -> dict[str, str]:
    """The attributes of a normaliser in its code that is as it starts, each with what it holds.

    That is "mean", "std" or "var". Empty unless there is just one such normaliser.
    """
    values = {name: x for name, x in _held(model).items() if name not in loaded}
    fitting = {n: x for n, x in values.items() if x is None or has_observations_size(model, x)}
    means = [
        n for n, x in fitting.items() if names_observation_mean(n) and (x is None or not x.any())
    ]
    if len(means) != 1:
        return {}
    found, others = {means[0]: "mean"}, set(words(means[0])) - MEAN - {"mu"}
    for name in fitting:
        for role, said in (("std", STD | {"sigma"}), ("var", VARIANCE)):
            if says(name, said) and set(words(name)) - said == others:
                found[name] = role
    return found


def own_statistics(
    model: Model, lacking: Mapping[str, str], statistics: Statistics
) -> dict[str, AttributeValue]:
    """The values that these statistics give to the attributes of `lacking_statistics`."""
    if len(statistics.moments) != 1:
        return {}
    (mean, var, _), held = next(iter(statistics.moments.values())), _held(model)
    if mean.size not in _sizes(model):
        return {}
    moments = {"mean": mean, "std": np.sqrt(var), "var": var}
    in_numpy = isinstance(model, PlainModel) and model.readings[0].call.form.numpy
    found: dict[str, AttributeValue] = {}
    for name, role in lacking.items():
        values = moments[role] if held[name] is not None else moments[role].astype(np.float32)
        found[name] = values if in_numpy else torch.tensor(values)
    return found


def has_observations_size(model: Model, value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and math.prod(value.shape or [0]) in _sizes(model)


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
    arrays = {name: x for name, x in _held(model).items() if isinstance(x, Tensor | np.ndarray)}
    return {n: x for n, x in arrays.items() if is_observation_mean(n, arrays, _sizes(model))}


def _held(model: Model) -> dict[str, Any]:
    network = code_of(model)
    values = {dotted(key): value for key, value in attributes(network).items()}
    values |= dict(network.named_buffers())
    for name, holder in list(values.items()):
        if isinstance(holder, RunningMeanStd):
            values |= {f"{name}.mean": holder.mean, f"{name}.var": holder.var}
    return values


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
    before = decisions(model)
    try:
        with _shaken(values):
            return differ(before, decisions(model))
    except RlzooError:
        return True


def decisions(model: Model) -> list[Tensor]:
    """What its deterministic actions follow from, on usual observations and on larger ones."""
    found = []
    for factor in (1, _LARGER):
        try:
            outputs = _outputs(model, factor)
        except RlzooError:
            # Code may refuse observations outside its space.
            if factor == 1:
                raise
            continue
        for name, port in model.output_ports.items():
            if port.acting and name in outputs and name != "log_std":
                x = outputs[name].double()
                if name in ("logits", "q"):
                    # A temperature changes no deterministic action.
                    x = x - x.mean(-1, keepdim=True)
                    x = x / x.abs().max()
                found.append(x)
        if model.acts and "mean" in outputs:
            distribution = model.distribution(outputs)
            found += [
                x.double() for x in distribution.fit_leaves(distribution.mode_leaves()).values()
            ]
    return found


def differ(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return [x.shape for x in first] != [x.shape for x in second] or not all(
        torch.allclose(a, b, 1e-5, 1e-6, True) for a, b in zip(first, second, strict=True)
    )


def _outputs(model: Model, factor: float) -> Inputs:
    """For observations of floats times this factor."""
    inputs = model.example_inputs(_BATCH_SIZE, _STEPS)
    for leaf in model.obs_leaves:
        if leaf.continuous and not leaf.is_mask and inputs[leaf.key("obs")].is_floating_point():
            inputs[leaf.key("obs")] *= factor
    with probing(model, model.name), generators_restored(), left_unchanged(model):
        torch.default_generator.manual_seed(0)
        outputs: Inputs = model(inputs, model.initial_state(_BATCH_SIZE), None)[0]
    return outputs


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
