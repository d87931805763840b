"""rlzoo's own format: one safetensors file, with the recipe in its metadata.

A model of the user's own code is saved with one call's inputs and outputs, which is the only way to
tell later that the code is still the same.
"""

import json
from typing import Any, Literal

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat

from rlzoo import limits
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.values import plain
from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.statistics import in_front_of
from rlzoo.contract.model import Model
from rlzoo.contract.recipe import Recipe
from rlzoo.errors import RlzooError, choose
from rlzoo.files import atomic_write, require_suffix, user_path
from rlzoo.spaces.describe import describe
from rlzoo.spaces.training_env import RobotTask, Stacking
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.sizes import count_parameters, weight_bytes
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned, float_reference
from rlzoo.torch_tools.tolerance import Tolerance
from rlzoo.version import __version__

FORMAT_VERSION = 1
HEADER_KEY, VERSION_KEY = "rlzoo", "format_version"
SAMPLE_PREFIX = "rlzoo.sample."
# The plain attributes of a user's object, by what they held.
TENSOR_PREFIX, ARRAY_PREFIX = "rlzoo.tensor.", "rlzoo.array."
RULES = 2
_IN, _OUT = "in.", "out."
# One observation can agree by chance, such as when it lies where two activations do.
_BATCH_SIZE = 4
# Wide enough for a file that was saved on a GPU, with TF32.
_TOLERANCE = Tolerance(5e-3, per_entry=True)


class StatisticsHeader(BaseModel):
    """The statistics in front of the network. Their tensors are numbered in the order of `keys`."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True, allow_inf_nan=False)

    keys: list[str]
    eps: PositiveFloat
    eps_on: Literal["var", "std"]
    clip: PositiveFloat | None


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    written_by: str
    name: str
    factory: str
    options: dict[str, Any]
    obs: str
    act: str
    inference_only: bool
    params: int
    statistics: StatisticsHeader | None = None
    normalize_given: bool = False
    presses_fire: bool = False
    stacking: Stacking | None = None
    robot: tuple[RobotTask, ...] = ()
    #: Older releases wrote a file although its actions were in doubt, and listed the doubts here.
    warnings: list[str] = []
    #: The version of the rules by which a user's code was built and read.
    rules: int = 1


def save(model: Model, path: StrPath, *, dtype: str = "float32") -> None:
    """Write a model to one file that `rlzoo.load` opens without further arguments.

    The file holds the weights, every option, the spaces and any observation statistics. `path`
    must end in .safetensors; a file of that name is replaced, atomically. `dtype` is "float32",
    "bfloat16" or "float16", and rounds the parameters. Returns nothing.

    >>> save(rlzoo.create_model("mlp", "4", "2"), "policy.safetensors")
    >>> rlzoo.load("policy.safetensors").act_space
    Discrete(2)
    """
    path = user_path(path)
    if not isinstance(model, Model) or float_reference(model).is_meta:
        raise RlzooError("save takes an rlzoo.Model that has weights, as create_model returns.")
    model.require_torch("saved as weights")
    model.require_answers()
    require_suffix(path, [".safetensors"], "save")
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
        tensors |= {SAMPLE_PREFIX + name: value for name, value in _record_call(as_loaded).items()}
    for name, value in model.recipe.attributes.items() if model.recipe else ():
        kind = TENSOR_PREFIX if isinstance(value, torch.Tensor) else ARRAY_PREFIX
        tensors[kind + name] = torch.as_tensor(value).clone().contiguous()
    metadata = {VERSION_KEY: str(FORMAT_VERSION), HEADER_KEY: header_of(model)}
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def _holds_user_code(model: Model) -> bool:
    recipe = model.recipe
    if recipe is None or recipe.factory not in FACTORIES:
        return True
    return is_reference(recipe.options.get("encoder.kind"))


def header_of(model: Model) -> str:
    """The JSON from which the model can be built again."""
    kind = type(model)
    # The options of a wrapped network say how it is called.
    calling = {key: value for key, value in model.options.items() if key.startswith("call.")}
    recipe = model.recipe or Recipe(f"{kind.__module__}:{kind.__qualname__}", calling)
    options = {key: plain(value) for key, value in recipe.options.items()}
    if is_reference(options.get("encoder.kind")):
        options["encoder.kind"] = _without_folder(options["encoder.kind"])
    obs, act = describe(model.obs_space), describe(model.act_space)
    limits.within(max(len(obs), len(act)), limits.SPACE_TEXT, "the length of a space as text")
    header = Header(
        written_by=f"rlzoo {__version__}",
        name=_without_folder(model.name),
        factory=_without_folder(recipe.factory),
        options=options,
        obs=obs,
        act=act,
        inference_only=recipe.inference_only,
        params=count_parameters(model),
        rules=RULES,
        normalize_given="normalize" in model.training_env.answered,
        presses_fire=model.training_env.presses_fire,
        stacking=model.training_env.stacking,
        robot=model.training_env.run.robot,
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
    """A reference without its folder, since the file travels to other machines."""
    return reference.replace("\\", "/").rpartition("/")[2]


def _record_call(model: Model) -> Tensors:
    """Example inputs and the outputs for them, without outputs that differ from call to call."""
    inputs = model.example_inputs(_BATCH_SIZE, 1)
    outputs, again = _outputs(model, inputs), _outputs(model, inputs)
    named = {_IN + name: x for name, x in inputs.items()}
    named |= {_OUT + name: x for name, x in outputs.items() if torch.equal(x, again[name])}
    return {name: value.cpu().clone().contiguous() for name, value in named.items()}


def changed_output(model: Model, sample: Inputs) -> str | None:
    """The name of an output that the model now computes differently."""
    inputs = saved_inputs(sample)
    outputs = _outputs(model, inputs) if inputs else {}
    saved = {n: sample[_OUT + n].to(x.dtype) for n, x in outputs.items() if _OUT + n in sample}
    return _TOLERANCE.worst(outputs, saved)


def reproduces(model: Model, sample: Inputs) -> bool:
    """Whether the model gives the saved outputs, and no std that it did not give then."""
    outputs, saved = _outputs(model, saved_inputs(sample)), saved_outputs(sample)
    has_new_std = "log_std" in outputs and "log_std" not in saved
    return not has_new_std and _TOLERANCE.worst(outputs, saved) is None


def saved_inputs(sample: Inputs) -> Tensors:
    return {name.removeprefix(_IN): x for name, x in sample.items() if name.startswith(_IN)}


def saved_outputs(sample: Inputs) -> Tensors:
    return {name.removeprefix(_OUT): x for name, x in sample.items() if name.startswith(_OUT)}


def _outputs(model: Model, inputs: Inputs) -> Tensors:
    with probing(model, model.name):
        state = model.initial_state(len(next(iter(inputs.values()))))
        outputs: Tensors = model(cloned(inputs), state, None)[0]
    return outputs
