"""rlzoo's own format: one safetensors file, with the recipe in its metadata."""

import json
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat

from rlzoo import limits
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.catalog.options.values import plain
from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.answers import LoadFlags, named_code
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Signature
from rlzoo.checkpoints.containers.named_tensors import checked_tensors
from rlzoo.checkpoints.frameworks.table import count_flat
from rlzoo.checkpoints.reader import Reader
from rlzoo.checkpoints.saved_call import take_sample
from rlzoo.checkpoints.statistics import MeanVar, Statistics, in_front_of
from rlzoo.checkpoints.translation import Translation
from rlzoo.contract.model import GIVEN_STATISTICS, Model
from rlzoo.contract.recipe import Recipe
from rlzoo.errors import RlzooError, choose, shorten
from rlzoo.files import atomic_write, user_path
from rlzoo.questions import missing_statistics
from rlzoo.spaces.describe import describe
from rlzoo.spaces.parse import read_space
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.sizes import count_parameters, weight_bytes
from rlzoo.torch_tools.tensors import Tensors, float_reference
from rlzoo.version import __version__

FORMAT_VERSION = 1
_KEY, _VERSION_KEY = "rlzoo", "format_version"
_SAMPLE = "rlzoo.sample."
# The plain attributes of a user's object, by what they held.
_TENSOR, _ARRAY = "rlzoo.tensor.", "rlzoo.array."
_MOMENTS = ("mean", "var", "count")
_RULES = 2


class _StatisticsHeader(BaseModel):
    """Those in front of the network. Their tensors are numbered in the order of `keys`."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True, allow_inf_nan=False)

    keys: list[str]
    eps: PositiveFloat
    eps_on: Literal["var", "std"]
    clip: PositiveFloat | None


class _Header(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    written_by: str
    name: str
    factory: str
    options: dict[str, Any]
    obs: str
    act: str
    inference_only: bool
    params: int
    statistics: _StatisticsHeader | None = None
    normalize_given: bool = False
    presses_fire: bool = False
    #: Of files that were written although their actions were in doubt.
    warnings: list[str] = []
    #: The version of the rules by which a user's code was built and read.
    rules: int = 1


def save(model: Model, path: StrPath, *, dtype: str = "float32") -> None:
    """Write the weights, every option and the spaces, atomically. `dtype` rounds the parameters."""
    path = user_path(path)
    if not isinstance(model, Model) or float_reference(model).is_meta:
        raise RlzooError("save takes an rlzoo.Model that has weights, as create_model returns.")
    model.require_torch("saved as weights")
    model.require_answers()
    if path.suffix.lower() != ".safetensors":
        raise RlzooError(f"cannot save to {path}: the name must end in .safetensors.")
    limits.within(
        weight_bytes(model),
        limits.CHECKPOINT_BYTES - limits.METADATA_BYTES,
        "the model's size in bytes",
    )
    stored = getattr(torch, choose("dtype", dtype, ("float32", "bfloat16", "float16")))
    rounded = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tensors = {}
    for name, tensor in model.state_dict().items():
        cast = dtype != "float32" and name in rounded and tensor.is_floating_point()
        # Copied, since safetensors refuses tied weights.
        tensors[name] = tensor.to("cpu", stored if cast else None, copy=True).contiguous()
        if cast and tensors[name].isinf().sum() > tensor.isinf().sum().cpu():
            raise RlzooError(f"{name} holds values too large for {dtype}. Save it as float32.")
    if _holds_user_code(model):
        as_loaded = model
        if dtype != "float32":
            as_loaded = copied(model, model.name)
            as_loaded.load_state_dict(tensors)
        tensors |= {_SAMPLE + name: value for name, value in take_sample(as_loaded).items()}
    for name, value in model.recipe.attributes.items() if model.recipe else ():
        kind = _TENSOR if isinstance(value, torch.Tensor) else _ARRAY
        tensors[kind + name] = torch.as_tensor(value).clone().contiguous()
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _KEY: _header(model)}
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def _recognises(found: Signature) -> bool:
    """A safetensors file starts with the length of its JSON header, and then the header."""
    length, brace = found.first_bytes[:8], found.first_bytes[8:9]
    return brace == b"{" and int.from_bytes(length, "little") < limits.METADATA_BYTES


def _read(path: Path, flags: LoadFlags) -> Checkpoint:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        limits.within(len(file.keys()), limits.TENSORS, "its number of tensors")
        tensors = checked_tensors({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    if _KEY not in metadata:
        reason = "it is a safetensors file that rlzoo did not write, so it names no network"
        count = count_flat(path, tensors)
        return Checkpoint(path, "safetensors", tensors, *count, rebuild_error=reason)
    if (version := int(metadata[_VERSION_KEY])) != FORMAT_VERSION:
        raise RlzooError(
            f"it has format version {version}, and rlzoo {__version__} reads version "
            f"{FORMAT_VERSION}. Upgrade rlzoo to open a newer file."
        )
    sample = {
        n.removeprefix(_SAMPLE): tensors.pop(n) for n in list(tensors) if n.startswith(_SAMPLE)
    }
    header = _Header.model_validate_json(metadata[_KEY])
    spaces = read_space(header.obs, "obs"), read_space(header.act, "act")
    source, note = f"rlzoo's {shorten(header.name)}", "The parameters were counted at saving."
    checkpoint = Checkpoint(path, source, tensors, header.params, note, *spaces)
    checkpoint.normalize_given = header.normalize_given
    checkpoint.presses_fire = header.presses_fire
    if header.statistics:
        checkpoint.statistics = _take_statistics(header.statistics, tensors, path.name)
    if header.warnings:
        doubts = shorten(" ".join(header.warnings[:10]), 1000)
        checkpoint.questions = [missing_statistics(f"it was saved with the warning: {doubts}")]
        checkpoint.opens_unanswered = True
    for name in [name for name in tensors if name.startswith((_TENSOR, _ARRAY))]:
        value = tensors.pop(name).numpy() if name.startswith(_ARRAY) else tensors.pop(name)
        checkpoint.attributes[name.split(".", 2)[2]] = value
    if header.options.get("encoder.kind") == "timm":
        # The file has the weights, and nothing is fetched on its word.
        header.options["encoder.pretrained"] = False
    if header.factory not in FACTORIES and header.rules < _RULES:
        header.options["call.rules"] = header.rules
    translation = Translation(
        header.options, named=tensors, factory=header.factory, inference_only=header.inference_only
    )
    translation.sample = sample
    own_code = (
        header.factory if header.factory not in FACTORIES else header.options.get("encoder.kind")
    )
    if header.factory in FACTORIES:
        resolve(FACTORIES[header.factory], [], header.options)
    if header.factory in FACTORIES and not is_reference(own_code):
        if flags.factory is not None:
            raise RlzooError("it holds a built-in network, so --factory would have no effect.")
    elif flags.factory is None:
        checkpoint.rebuild_error = (
            f"it was saved from your own code ({shorten(own_code)}), which rlzoo never imports on "
            "a file's word. Name it again: --factory FILE.py:FACTORY, or factory= in rlzoo.load"
        )
        return checkpoint
    else:
        _name_code(translation, named_code(flags.factory, flags.config))
    checkpoint.translation = translation
    return checkpoint


def _take_statistics(saved: _StatisticsHeader, tensors: Tensors, name: str) -> Statistics:
    moments = {}
    for number, key in enumerate(saved.keys):
        own = (tensors.pop(f"{GIVEN_STATISTICS}.leaves.{number}.{part}") for part in _MOMENTS)
        mean, var, count = (tensor.double().numpy() for tensor in own)
        moments[key] = MeanVar(mean, var, float(count))
    return Statistics(name, moments, saved.eps, saved.eps_on, saved.clip, may_be_stacked=True)


def _name_code(translation: Translation, reference: str) -> None:
    """Put the code that the user named where the file had its own reference."""
    if translation.factory in FACTORIES:
        translation.options["encoder.kind"] = reference
    else:
        translation.factory = reference


def _holds_user_code(model: Model) -> bool:
    recipe = model.recipe
    if recipe is None or recipe.factory not in FACTORIES:
        return True
    return is_reference(recipe.options.get("encoder.kind"))


def _header(model: Model) -> str:
    kind = type(model)
    # The options of a wrapped network say how it is called.
    calling = {key: value for key, value in model.options.items() if key.startswith("call.")}
    recipe = model.recipe or Recipe(f"{kind.__module__}:{kind.__qualname__}", calling)
    options = {key: plain(value) for key, value in recipe.options.items()}
    if is_reference(options.get("encoder.kind")):
        options["encoder.kind"] = _without_folder(options["encoder.kind"])
    obs, act = describe(model.obs_space), describe(model.act_space)
    limits.within(max(len(obs), len(act)), limits.SPACE_TEXT, "the length of a space as text")
    header = _Header(
        written_by=f"rlzoo {__version__}",
        name=_without_folder(model.name),
        factory=_without_folder(recipe.factory),
        options=options,
        obs=obs,
        act=act,
        inference_only=recipe.inference_only,
        params=count_parameters(model),
        rules=_RULES,
        normalize_given="normalize" in model.training_env.answered,
        presses_fire=model.training_env.presses_fire,
    )
    fields = header.model_dump(exclude={"options", "warnings"}) | {"options": options}
    if given := in_front_of(model):
        own = {"eps": given.eps, "eps_on": given.eps_on, "clip": given.clip}
        fields["statistics"] = {"keys": list(given.moments), **own}
    try:
        return json.dumps(fields)
    except TypeError as error:
        raise RlzooError(
            f"the options of {model.name} cannot be saved: {error}. "
            "A factory's options must be numbers, text, booleans or lists of those."
        ) from error


def _without_folder(reference: str) -> str:
    """A file travels to other machines, and should not carry this one's paths."""
    return reference.replace("\\", "/").rpartition("/")[2]


READER = Reader("rlzoo's .safetensors files", _recognises, _read, ("factory",))
