"""Trained weights into a network that exists: `--weights FILE[:KEY]`, and `transfer`."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rlzoo.build import Plan
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.containers.named_tensors import named_tensors
from rlzoo.checkpoints.containers.reparametrised import is_plain, plain_weights
from rlzoo.checkpoints.statistics import Statistics, add_assumption, holds_statistics, put_in_front
from rlzoo.checkpoints.statistics_files import read_statistics
from rlzoo.checkpoints.transfer.agreement import TOLERANCE, largest_difference
from rlzoo.checkpoints.transfer.onto import Transfer, from_model, from_tensors, tensors_of
from rlzoo.checkpoints.transfer.pairing import (
    as_trained,
    renaming_between,
    unlike_settings,
    with_sides_of,
)
from rlzoo.checkpoints.weights import gaps
from rlzoo.checkpoints.weights.attributes import matches, trained_attributes
from rlzoo.checkpoints.weights.library_arguments import as_recorded, in_recorded_order
from rlzoo.checkpoints.weights.own_code import load_as_trained
from rlzoo.checkpoints.weights.search import FoundWeights, find_similar, find_whole
from rlzoo.checkpoints.weights.settings import settings_text
from rlzoo.checkpoints.weights.sources import (
    WeightSource,
    code_of,
    is_built_in,
    open_weights,
    own_tensors,
    source_of,
)
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import SELF, set_attributes
from rlzoo.custom.calling.holder import ObjectAsModule
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.errors import RlzooError, shorten
from rlzoo.models.policy.network import Policy
from rlzoo.questions import NO_STATISTICS, Question, missing_statistics, without
from rlzoo.torch_tools.targets import target_networks
from rlzoo.torch_tools.tensors import Tensors, float_reference

_NO_FLAGS = LoadFlags()


class LoadedWeights(NamedTuple):
    model: Model
    #: For a partial load.
    report: Transfer | None
    #: Whether the network's own code took the statistics that were given.
    took_statistics: bool = False


def transfer(
    source: nn.Module | Mapping[str, Any] | StrPath,
    target: nn.Module,
    *,
    normalize: StrPath | None = None,
) -> Transfer:
    """Copy the weights that fit into a network that may have other inputs and actions.

    `source` is a network, a state dict, or any checkpoint as FILE or FILE:KEY; nothing in a file
    is run. `target` is changed in place: its new inputs get zero weights, and the old actions keep
    their outputs. `normalize` is for a checkpoint, as in `load`.

    Returns a report that lists which tensors were copied, grown, cut or left as they were.

    >>> old, new = (rlzoo.create_model("mlp", size, "2") for size in ("4", "6"))
    >>> report = transfer(old, new)
    >>> len(report.grown), report.max_difference < 1e-4
    (1, True)
    """
    if not isinstance(target, nn.Module) or float_reference(target).is_meta:
        raise RlzooError("transfer needs a network with weights as its target, which comes second.")
    if isinstance(target, Model):
        target.require_torch("given other weights")
    if normalize is not None and normalize != NO_STATISTICS:
        if not isinstance(source, str | os.PathLike):
            raise RlzooError('normalize takes a file only for a checkpoint. Otherwise give "none".')
        # A fault in it should not pass for a checkpoint that only opens as a state dict.
        read_statistics(normalize)
    if isinstance(source, str | os.PathLike):
        opened = open_weights(os.fspath(source), target, LoadFlags(normalize=normalize), None)
    elif isinstance(source, Model):
        opened = source_of(source, Path(source.name))
    elif isinstance(source, nn.Module):
        opened = WeightSource(Path(type(source).__name__), tensors_of(source))
    elif isinstance(source, Mapping) and (tensors := named_tensors(dict(source))):
        opened = WeightSource(Path("the state dict"), tensors)
    else:
        raise RlzooError("transfer takes a network, a state dict or a path as its source.")
    report = _transfer(opened, target)
    if isinstance(target, Model):
        target.loaded = True
        questions = gaps.dropped_statistics(target, report)
        if opened.statistics and target.given_statistics is None:
            try:
                put_in_front(target, opened.statistics)
            except RlzooError as error:
                questions.append(missing_statistics(str(error).rstrip(".")))
        questions += _remaining(opened, target, {*report.copied, *report.grown}, normalize)
        _ask(target, questions, normalize)
    return report


def load_own_weights(
    model: Model,
    weights: str,
    flags: LoadFlags = _NO_FLAGS,
    *,
    partial: bool = False,
    plan: Plan | None = None,
    seed: int = 0,
    statistics: Statistics | None = None,
) -> LoadedWeights:
    """Load all of a file's weights, or with `partial` those that fit. Notes say what was done.

    Given its `plan`, the model is built anew where the file has settings or attributes for it.
    `statistics` are those of --normalize, which a user's code may have a place for.
    """
    stated = canonical(plan.options) if plan else None
    source = open_weights(weights, model, flags, stated)
    if plan is None or model.built_from is None or partial:
        return _load_into(model, source, flags, partial, plan, seed)

    asked, notes = list[Question](), list[str]()
    if isinstance(model, LibraryModel) and model.takes:
        ordered = in_recorded_order(plan, source)
        is_reordered = ordered is not plan
        plan, asked, notes = as_recorded(model, ordered, seed, source)
        model = plan.build(seed) if notes or is_reordered else model

    def load(built: Model, plan: Plan, seed: int) -> Model:
        return _load_into(built, source, flags, False, plan, seed).model

    normalize = statistics or (NO_STATISTICS if flags.normalize == NO_STATISTICS else None)
    model, took_statistics = load_as_trained(model, plan, seed, source, load, normalize)
    model.questions += tuple(asked)
    for note in notes:
        add_assumption(model, note)
    return LoadedWeights(model, None, took_statistics)


def _load_into(
    model: Model,
    source: WeightSource,
    flags: LoadFlags,
    partial: bool,
    plan: Plan | None,
    seed: int,
) -> LoadedWeights:
    stated, notes = canonical(plan.options) if plan else None, list[str]()
    if plan and source.model and not plan.runs_user_code:
        plan, taken = as_trained(plan, with_sides_of(model, source.model))
        if taken:
            model = plan.build(seed)
            notes.append(f"It is built as {source.path.name} says, with {settings_text(taken)}.")
    found = None if partial else _find(source, model)
    places = found.places if found else [source.key]
    trained = (
        {} if is_built_in(model) else trained_attributes(source.values, code_of(model), places)
    )
    given = set(stated or ())
    if trained := {name: x for name, x in trained.items() if given.isdisjoint((name, SELF + name))}:
        if plan:
            # How the code acts is read as it is built, and may depend on these.
            model = replace(plan, attributes={**plan.attributes, **trained}).build(seed)
        else:
            set_attributes(code_of(model), trained)
        notes.append(f"Its attributes {shorten(', '.join(trained), 200)} are from the file too.")
    if found:
        report, questions = None, _load(found, source, model)
        notes += [*source.notes, found.note]
        # A critic reads its action in units of the bounds, so it differs while those do.
        if not questions:
            notes += _overridden(source, model, stated or {})
        loaded = set(found.tensors)
    else:
        report = _transfer(source, model)
        notes += report.sentences()
        loaded = {*report.copied, *report.grown, *report.cut}
        questions = gaps.untrained_actor(model, loaded, source.path.name)
        questions += gaps.dropped_statistics(model, report)
    model.eval()
    questions += _remaining(source, model, {*loaded, *trained}, flags.normalize)
    _ask(model, questions, flags.normalize)
    model.loaded, model.notes = True, [*model.notes, *notes]
    model.assumptions = (*model.assumptions, *notes)
    return LoadedWeights(model, report)


def _remaining(
    source: WeightSource, model: Model, loaded: Collection[str], normalize: StrPath | None
) -> list[Question]:
    """The file's questions, and any on statistics. A framework's own are applied if they can be."""
    if source.model is None and (holds_statistics(model) or gaps.has_loaded_mean(model, loaded)):
        return without("normalize", source.questions)
    if normalize is not None or any(asked.key == "normalize" for asked in source.questions):
        return source.questions
    if source.normaliser and not source.key:
        # With --partial, they may be those of a shorter observation.
        with suppress(RlzooError):
            put_in_front(model, source.normaliser)
            return source.questions
    return source.questions + gaps.unused_statistics(model, source, loaded)


def _find(source: WeightSource, model: Model) -> FoundWeights:
    saved, own = _layers(source, model), own_tensors(model)[1]
    trained = source.model and with_sides_of(model, source.model)
    if trained and (renaming := renaming_between(trained, model)):
        saved = {renaming.name(name): tensor for name, tensor in saved.items()}
    if isinstance(model, LibraryModel):
        # RLlib's learner adds target networks to a module after it is built.
        lacking = {n for n in target_networks(saved) if not hasattr(model.module, n)}
        saved = {n: x for n, x in saved.items() if n.partition(".")[0] not in lacking}
    is_object = isinstance(code_of(model), ObjectAsModule)
    return find_whole(saved, own, source.path, source.key, model.name, is_object=is_object)


def _layers(source: WeightSource, target: nn.Module) -> Tensors:
    """The file's tensors as the target's state dict would have them."""
    own = own_tensors(target)[1]
    saved = plain_weights(source.tensors) if is_plain(own) else source.tensors
    loose = {match.name for match in matches(saved, code_of(target))}
    # A script may save a buffer or a parameter of its own as an array.
    arrays = {
        name: torch.as_tensor(value)
        for name, value in source.values.items()
        if name not in source.tensors and name.rpartition(".")[2] in own
    }
    return {name: tensor for name, tensor in saved.items() if name not in loose} | arrays


def _load(found: FoundWeights, source: WeightSource, model: Model) -> list[Question]:
    """Load the tensors. Returns the questions about what acting needs besides."""
    prefix, own = own_tensors(model)
    if any(tensor.is_meta for tensor in own.values()):
        return []
    model.load_state_dict(model.state_dict() | {prefix + n: x for n, x in found.tensors.items()})
    untouched = {name: tensor for name, tensor in own.items() if name not in found.tensors}
    questions = gaps.untrained_parts(model, untouched, source.path.name)
    return questions + gaps.other_action_bounds(source.act_space, model)


def _overridden(source: WeightSource, model: Model, stated: Collection[str]) -> list[str]:
    """A note on the settings of the file that the user changed. Any other difference raises."""
    if not (isinstance(source.model, Policy) and isinstance(model, Policy)):
        return []
    trained = with_sides_of(model, source.model)
    renaming = renaming_between(trained, model)
    unlike = unlike_settings(trained, model)
    if changed := {key: value for key, value in unlike.items() if key in stated}:
        listed = settings_text(changed)
        return [f"Your options take the place of {listed}, which {source.path.name} has."]
    gap = renaming and largest_difference(trained, model, renaming)
    if (gap and gap > TOLERANCE) or trained.layout.units != model.layout.units:
        raise RlzooError(
            f"{model.name} computes other outputs from these weights than {source.path}, and no "
            "option of its layers can change that.\n"
            "Give the file itself as MODEL, or add --partial to load them all the same."
        )
    return []


def _transfer(source: WeightSource, target: nn.Module) -> Transfer:
    name = f"{source.path.name}:{source.key}" if source.key else source.path.name
    if source.model and isinstance(target, Model):
        report = from_model(source.model, target, name)
    else:
        prefix, own = own_tensors(target)
        found = find_similar(_layers(source, target), own, source.path, source.key)
        report = from_tensors({prefix + n: tensor for n, tensor in found.items()}, target, name)
    report.notes += source.notes
    return report


def _ask(model: Model, questions: list[Question], normalize: StrPath | None) -> None:
    every = [*model.questions, *questions]
    model.questions = tuple(without("normalize", every) if normalize == NO_STATISTICS else every)
