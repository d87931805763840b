"""The file of `--weights`, opened for the network that is to get them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gymnasium import Space
from torch import nn

from rlzoo.build import Plan
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.values import nest
from rlzoo.catalog.references import split_key
from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import reading
from rlzoo.checkpoints.containers.named_tensors import loose_values
from rlzoo.checkpoints.frameworks.skrl.agents import observation_scaler
from rlzoo.checkpoints.load import open_checkpoint, read_checkpoint
from rlzoo.checkpoints.policy.draft import ACTIVATION
from rlzoo.checkpoints.saving import HEADER_KEY, Header
from rlzoo.checkpoints.statistics import WHOLE, MeanVar, Statistics, in_front_of
from rlzoo.checkpoints.transfer.onto import tensors_of
from rlzoo.checkpoints.weights.search import find_whole, shares_names
from rlzoo.contract.model import GIVEN_STATISTICS, Model
from rlzoo.custom.calling.attributes import SELF, AttributeValue
from rlzoo.custom.libraries.model import LibraryModel
from rlzoo.custom.plain import PlainModel
from rlzoo.errors import RebuildError, RlzooError
from rlzoo.questions import Question
from rlzoo.spaces.parse import read_space
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.private import children_of
from rlzoo.torch_tools.tensors import Tensors


@dataclass(frozen=True)
class WeightSource:
    path: Path
    tensors: Tensors
    key: str = ""
    #: The network that they belong to, if it is known, and built as the target is.
    model: Model | None = None
    #: Its tensors, arrays and numbers, whether in a state dict or not.
    values: Mapping[str, AttributeValue] = field(default_factory=dict)
    #: What it was trained to act in, if the file or its config says.
    act_space: Space[Any] | None = None
    obs_space: Space[Any] | None = None
    #: What neither the file nor the target says.
    questions: list[Question] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Those that stand in front of its network, and so are not among `tensors`.
    statistics: Statistics | None = None
    #: The normaliser that its framework puts before the actor, which a user's class may lack.
    normaliser: Statistics | None = None
    #: All that a training script saved; of rlzoo's own file, its options.
    tree: Any = None
    #: What its library built the policy's class with.
    arguments: dict[str, Any] = field(default_factory=dict)


def open_weights(
    weights: str, target: nn.Module, flags: LoadFlags, stated: Collection[str] | None
) -> WeightSource:
    """Open FILE or FILE:KEY. `stated` has the user's own options, or is None if all are."""
    file, key = split_key(weights)
    is_zoo_model = is_built_in(target)
    contents, framework = open_checkpoint(file)
    path = contents.path
    with reading(path):
        is_state_dict = flags.module is None and not framework.is_export
        raw = contents.stored_tensors if is_state_dict else {}
        source = WeightSource(
            path,
            raw,
            key,
            values=loose_values(contents.tree) | raw,
            tree=contents.tree if raw else None,
        )
    if raw and (key or not is_zoo_model or shares_names(raw, tensors_of(target))):
        with suppress(RlzooError), reading(path):
            source = replace(source, normaliser=observation_scaler(contents, key))
        # A file that no reader opens as a whole may still hold the weights.
        with suppress(RlzooError):
            return _with_its_training(source, read_checkpoint(path, flags), target)
        return source
    checkpoint = read_checkpoint(path, flags)
    if not key and isinstance(target, Model) and is_zoo_model and checkpoint.translation:
        try:
            return _answered_by(target, checkpoint, stated)
        except RebuildError as error:
            # `inspect` takes a RebuildError to be about MODEL, which it then lists.
            raise RlzooError(str(error)) from error
    model = _as_trained(target, checkpoint) if not key and isinstance(target, Model) else None
    tensors = tensors_of(model) if model else checkpoint.tensors
    if not tensors:
        raise RlzooError(f"{path} holds no state dict. Give it as MODEL to run it as it is.")
    if is_zoo_model and not (model or key or shares_names(tensors, tensors_of(target))):
        raise RlzooError(
            f"no layer of {path} can be found in a zoo model: {checkpoint.rebuild_error}."
        )
    source = WeightSource(
        path, tensors, key, model, {**checkpoint.attributes, **checkpoint.tensors}
    )
    if HEADER_KEY in contents.metadata:
        options = Header.model_validate_json(contents.metadata[HEADER_KEY]).options
        arguments = {k: x for k, x in options.items() if not k.startswith(("call.", SELF))}
        source = replace(source, tree={"options": nest(arguments)})
    return _with_its_training(source, checkpoint, target)


def is_built_in(target: nn.Module) -> bool:
    recipe = target.recipe if isinstance(target, Model) else None
    return recipe is not None and recipe.factory in FACTORIES


def code_of(target: nn.Module) -> nn.Module:
    """The network as its own code has it."""
    return target.module if isinstance(target, PlainModel) else target


def own_tensors(target: nn.Module) -> tuple[str, Tensors]:
    """The prefix that the Model adds, and the tensors by the names of the user's own code."""
    prefix = "module." if isinstance(target, PlainModel) else ""
    tensors = tensors_of(target).items()
    return prefix, {n.removeprefix(prefix): t for n, t in tensors if n.startswith(prefix)}


def _with_its_training(
    source: WeightSource, checkpoint: Checkpoint, target: nn.Module
) -> WeightSource:
    """Add the statistics and bounds of training, for a target that has its own code."""
    checkpoint = checkpoint.as_weights()
    if checkpoint.rebuild is not None and isinstance(target, Model):
        with suppress(RlzooError):
            checkpoint.translate_with(Answers(checkpoint.path, None, target.act_space))
    is_known = checkpoint.knows("act") and not (checkpoint.rebuild and checkpoint.rebuild_error)
    return replace(
        source,
        act_space=checkpoint.act_space if is_known else None,
        obs_space=checkpoint.obs_space,
        questions=[question for question in checkpoint.questions if question.key == "normalize"],
        statistics=checkpoint.statistics,
        normaliser=_normaliser_of(checkpoint) if checkpoint.translation else source.normaliser,
        arguments=checkpoint.arguments,
    )


def _normaliser_of(checkpoint: Checkpoint) -> Statistics | None:
    """The statistics of an actor that starts by standardising its one array."""
    if checkpoint.rebuild is None or checkpoint.translation is None:
        return None
    options, named = checkpoint.translation.options, checkpoint.translation.named
    own = [x.double().numpy() for name, x in named.items() if name.startswith("encoder.")]
    before = [options.get(f"encoder.{key}") for key in ("scale", "offset", "clip")]
    if len(own) != len(MeanVar._fields) or before[0] != 1 or any(before[1:]):
        return None
    eps, eps_on, clip = (options[f"encoder.normalize_{key}"] for key in ("eps", "eps_on", "clip"))
    moments = {WHOLE: MeanVar(own[0], own[1], float(own[2]))}
    return Statistics(checkpoint.path.name, moments, eps, eps_on, clip)


def source_of(model: Model, path: Path) -> WeightSource:
    """The model's network, with any statistics that stand in front of it kept apart."""
    statistics, network = in_front_of(model), shallow_copy(model)
    children_of(network).pop(GIVEN_STATISTICS, None)
    asked = [question for question in model.open_questions if question.key == "normalize"]
    return WeightSource(
        path, tensors_of(network), "", network, questions=asked, statistics=statistics
    )


def _answered_by(
    target: Model, checkpoint: Checkpoint, stated: Collection[str] | None
) -> WeightSource:
    """The file's own network. What the file does not say, the target says in its place."""
    assert target.recipe is not None
    said = {key: target.recipe.options[key] for key in target.options}
    # The question on the activation is about all hidden layers, wherever the target has those.
    hidden = sorted(
        (key for key in said if key.endswith(".activation")),
        key=lambda key: key not in (stated or ()),
    )
    places = {ACTIVATION: hidden[0]} if hidden else {}
    obs, act = _spaces_for(target, checkpoint)
    options: dict[str, Any] = {}
    questions = []
    while new := [q for q in checkpoint.questions if places.get(q.key, q.key) in said]:
        for question in new:
            key = places.get(question.key, question.key)
            value = options[question.key] = said.pop(key)
            # A name such as `mlp` does not say how a file was trained, unless its library agrees.
            if not (stated is None or key in stated or question.answers == (value,)):
                others = () if value in question.answers else (value,)
                questions.append(replace(question, key=key, answers=(*question.answers, *others)))
        if checkpoint.rebuild is not None:
            checkpoint.translate_with(Answers(checkpoint.path, obs, act, dict(options)))
    model = checkpoint.model(obs, act, options, to_count=True)
    questions += map(_as_weights_question, model.questions)
    keys = ", ".join(options)
    notes = [f"{checkpoint.path.name} does not say its {keys}: {target.name}'s is used."]
    notes = [*checkpoint.notes, *(notes if options else [])]
    source = source_of(model, checkpoint.path)
    return replace(source, act_space=model.act_space, questions=questions, notes=notes)


def _spaces_for(target: Model, checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Tell a file that names no spaces those of the target, as far as its weights fit them."""
    if checkpoint.rebuild is None:
        return None, None
    obs = None if checkpoint.knows("obs") else target.obs_space
    # Its actions may be fewer or more, and of the target's kind. A Box is the last answer.
    offered = [
        read_space(question.answers[-1 if target.layout.means else 0], "act")
        for question in checkpoint.questions
        if question.key == "act"
    ]
    for act in (target.act_space, *offered, None):
        with suppress(RlzooError):
            checkpoint.translate_with(Answers(checkpoint.path, obs, act))
            return obs, act
    raise Answers(checkpoint.path, target.obs_space).misfit("obs", checkpoint.obs_space or "")


def _as_weights_question(question: Question) -> Question:
    """Reword a question that the target has no option for, so that only the file can take it."""
    if question.key == "normalize":
        return question
    about = f"{question.about} (export the file as MODEL with {question.flags}, and give that)"
    return Question(about, "weights", ("EXPORTED.safetensors",))


def _as_trained(target: Model, checkpoint: Checkpoint) -> Model | None:
    """The user's own network, built again for the spaces that a file of its weights names."""
    recipe, obs, act = target.recipe, checkpoint.obs_space, checkpoint.act_space
    if recipe is None or not recipe.runs_user_code or obs is None or act is None:
        return None
    if checkpoint.arguments and isinstance(target, LibraryModel):
        # It is built again with those.
        return None
    try:
        plan = Plan(target.name, recipe.factory, obs, act, [dict(target.options)])
        model = replace(plan, attributes=checkpoint.attributes).build(seed=0)
        prefix, own = own_tensors(model)
        found = find_whole(checkpoint.tensors, own, checkpoint.path, "", "", is_object=False)
    except RlzooError:
        return None
    model.load_state_dict(model.state_dict() | {prefix + n: t for n, t in found.tensors.items()})
    return model.eval()
