"""Trained weights into a network that exists: `--weights FILE[:KEY]`, and `transfer`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from rlzoo.build import Plan
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.frameworks.draft import ACTIVATION
from rlzoo.checkpoints.load import read_checkpoint
from rlzoo.checkpoints.named_tensors import named_tensors
from rlzoo.checkpoints.reader import Flags, Signature, reading
from rlzoo.checkpoints.torch_files import is_torch_file, read_torch_file
from rlzoo.checkpoints.transfer.onto import from_model, from_tensors, other_settings, tensors_of
from rlzoo.checkpoints.transfer.pairing import renaming_between, with_sides_of
from rlzoo.checkpoints.transfer.report import Transfer
from rlzoo.checkpoints.weight_search import find_similar, find_whole, shares_names
from rlzoo.contract.model import Model
from rlzoo.custom.calling.holder import Holder
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import Obstacle, RlzooError
from rlzoo.files import user_path
from rlzoo.torch_tools.tensors import Tensors, float_reference

_NO_FLAGS = Flags()


@dataclass(frozen=True)
class _Source:
    path: Path
    tensors: Tensors
    key: str = ""
    #: The network that they belong to, if it is known, and built as the target is.
    model: Model | None = None
    notes: list[str] = field(default_factory=list)


def transfer(source: nn.Module | Mapping[str, Any] | StrPath, target: nn.Module) -> Transfer:
    """Copy what fits into `target`, which may have other inputs and actions, and report on it.

    New inputs get zero weights, and the old actions keep their outputs. `source` is a network, a
    state dict, or any checkpoint, as FILE or FILE:KEY. Nothing in a file is run.
    """
    if not isinstance(target, nn.Module) or float_reference(target).is_meta:
        raise RlzooError("transfer needs a network with weights as its target, which comes second.")
    if isinstance(target, Model):
        target.require_torch("given other weights")
    if isinstance(source, str | os.PathLike):
        return _transfer(_open(os.fspath(source), target, _NO_FLAGS), target)
    if isinstance(source, nn.Module):
        model = source if isinstance(source, Model) else None
        name = Path(model.name if model else type(source).__name__)
        return _transfer(_Source(name, tensors_of(source), model=model), target)
    if not isinstance(source, Mapping) or not (tensors := named_tensors(dict(source))):
        raise RlzooError("transfer takes a network, a state dict or a path as its source.")
    return _transfer(_Source(Path("the state dict"), tensors), target)


def load_own_weights(
    model: Model, weights: str, flags: Flags = _NO_FLAGS, *, partial: bool = False
) -> Transfer | None:
    """All that fit or none, unless `partial`. The model's notes tell what was done."""
    source, report = _open(weights, model, flags), None
    if partial:
        report = _transfer(source, model)
        model.notes += report.sentences()
    else:
        prefix, own = _own_tensors(model)
        is_object = isinstance(model, PlainModel) and isinstance(model.module, Holder)
        saved = source.tensors
        trained = source.model and with_sides_of(model, source.model)
        if trained and (renaming := renaming_between(trained, model)):
            saved = {renaming.name(name): tensor for name, tensor in saved.items()}
        found = find_whole(saved, own, source.path, source.key, model.name, is_object=is_object)
        if not any(tensor.is_meta for tensor in own.values()):
            loaded = {prefix + name: tensor for name, tensor in found.tensors.items()}
            model.load_state_dict(model.state_dict() | loaded)
        model.notes += [*source.notes, found.note]
        if trained and (unlike := other_settings(trained, model)):
            model.notes.append(f"{model.name} may act otherwise than they were trained to{unlike}.")
    model.loaded = True
    model.eval()
    return report


def _transfer(source: _Source, target: nn.Module) -> Transfer:
    name = f"{source.path.name}:{source.key}" if source.key else source.path.name
    if source.model and isinstance(target, Model):
        report = from_model(source.model, target, name)
    else:
        prefix, own = _own_tensors(target)
        found = find_similar(source.tensors, own, source.path, source.key)
        report = from_tensors({prefix + n: tensor for n, tensor in found.items()}, target, name)
    report.notes += source.notes
    if isinstance(target, Model):
        target.loaded = True
    return report


def _own_tensors(target: nn.Module) -> tuple[str, Tensors]:
    """By the names that the user's own code gives them, and what the Model puts before those."""
    prefix = "module." if isinstance(target, PlainModel) else ""
    tensors = tensors_of(target).items()
    return prefix, {n.removeprefix(prefix): t for n, t in tensors if n.startswith(prefix)}


def _open(weights: str, target: nn.Module, flags: Flags) -> _Source:
    path, key = _split(weights)
    recipe = target.recipe if isinstance(target, Model) else None
    is_built_in = recipe is not None and recipe.factory in FACTORIES
    with reading(path):
        is_raw = flags == _NO_FLAGS and path.is_file() and is_torch_file(Signature.of(path))
        raw = named_tensors(read_torch_file(path)) if is_raw else {}
    if raw and (key or not is_built_in or shares_names(raw, tensors_of(target))):
        return _Source(path, raw, key)
    checkpoint = read_checkpoint(path, flags)
    model, notes = None, list[str]()
    if not key and isinstance(target, Model) and is_built_in and checkpoint.translation:
        try:
            model = _answered_by(target, checkpoint, notes)
        except Obstacle as obstacle:
            # `inspect` takes an Obstacle to be about MODEL, which it then lists.
            raise RlzooError(str(obstacle)) from obstacle
    elif not key and isinstance(target, Model):
        model = _as_trained(target, checkpoint)
    tensors = tensors_of(model) if model else checkpoint.tensors
    if not tensors:
        raise RlzooError(f"{path} holds no state dict. Give it as MODEL to run it as it is.")
    if is_built_in and not (model or key or shares_names(tensors, tensors_of(target))):
        raise RlzooError(f"no layer of {path} can be found in a zoo model: {checkpoint.obstacle}.")
    return _Source(path, tensors, key, model, notes)


def _answered_by(target: Model, checkpoint: Checkpoint, notes: list[str]) -> Model:
    """The file's own network. What the file does not say, the target says in its place."""
    # The question on the activation is about all hidden layers, wherever the target has those.
    activations = (x for key, x in target.options.items() if key.endswith(".activation"))
    said = {ACTIVATION: next(activations, "none")} | target.options
    keys = [question.key for question in checkpoint.questions if question.key in said]
    options = {key: said[key] for key in keys}
    if keys:
        notes.append(
            f"{checkpoint.path.name} does not say its {', '.join(keys)}: {target.name}'s is used."
        )
    for question in (question for question in checkpoint.questions if question.key == "act"):
        with suppress(RlzooError):
            return checkpoint.model(None, target.act_space, options, to_count=True)
        # Its actions are fewer or more, and of the target's kind. A Box is the last answer.
        act = question.answers[-1 if target.layout.means else 0]
        return checkpoint.model(None, act, options, to_count=True)
    return checkpoint.model(None, None, options, to_count=True)


def _as_trained(target: Model, checkpoint: Checkpoint) -> Model | None:
    """The user's own network, built again for the spaces that a file of its weights names."""
    recipe, obs, act = target.recipe, checkpoint.obs_space, checkpoint.act_space
    if recipe is None or not recipe.runs_user_code or obs is None or act is None:
        return None
    try:
        model = Plan(target.name, recipe.factory, obs, act, [dict(target.options)]).build(seed=0)
        prefix, own = _own_tensors(model)
        found = find_whole(checkpoint.tensors, own, checkpoint.path, "", "", is_object=False)
    except RlzooError:
        return None
    model.load_state_dict(model.state_dict() | {prefix + n: t for n, t in found.tensors.items()})
    return model.eval()


def _split(weights: str) -> tuple[Path, str]:
    """A colon may be the file's own, as after a Windows drive."""
    file, colon, key = weights.rpartition(":")
    in_path = (len(file) == 1 and not Path(file).is_file()) or re.search(r"\\", key)
    if not colon or in_path or user_path(weights).exists():
        return user_path(weights), ""
    return user_path(file), key
