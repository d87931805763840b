"""Which tensors of an skrl file belong to which model, and which scaler stands before each."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise, permutations

import torch

from rlzoo import limits
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.frameworks.skrl.definitions import ModelDefinition
from rlzoo.checkpoints.policy.layer_reader import NO_ORDER, LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, Normaliser, Recurrent, SavedLayer
from rlzoo.errors import RebuildError
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import (
    ACTION,
    ACTOR,
    CRITIC,
    GAUSSIAN_MEAN,
    LOG_STD,
    LOGITS,
    STATE_VALUE,
    STD,
    says,
)

ACTORS = ("policy", "q_network")
Q_CRITICS = ("critic", "critic_1", "critic_2")

_MODELS = (*ACTORS, "value", *Q_CRITICS, "discriminator")
_ENTRY = re.compile(rf"(target_)?({'|'.join(_MODELS)})|\w*(optimizer|preprocessor|scheduler)")
# Names that only skrl gives: within a model, and anywhere in an agent's file.
_MODEL_MARK = re.compile(r"\w+_container\.\d+\.weight|log_std_parameter")
_MARK = re.compile(rf"(^|\.)({_MODEL_MARK.pattern}|\w+_preprocessor\.current_count)$")
_MOST_UNORDERED = 6
_OBSERVATION, _STATE = "observation_preprocessor", "state_preprocessor"
_SHARED = "shared_state_preprocessor"
SCALERS = (_OBSERVATION, _STATE, _SHARED)


def recognises(contents: Contents) -> bool:
    return bool(agents(contents)) or is_one_model(contents)


def agents(contents: Contents) -> list[str]:
    """What the names of each agent's roles start with: "" unless there are several."""
    if is_one_model(contents) or not isinstance(contents.tree, dict):
        return []
    if not any(map(_MARK.search, contents.tensors)):
        # People's own scripts use these words too, but then keep a step or a score beside them.
        keys = {str(key).partition(".")[0] for key in contents.tree}
        has_actor = any(role in contents.dicts and contents.has(role) for role in ACTORS)
        return [""] if has_actor and len(keys) > 1 and all(map(_ENTRY.fullmatch, keys)) else []
    if contents.has(*ACTORS):
        return [""]
    return [f"{key}." for key in contents.dicts if contents.has(*(f"{key}.{a}" for a in ACTORS))]


def is_one_model(contents: Contents) -> bool:
    """Whether it is a single model, as `store_separately` and `Model.save` write it."""
    is_alone = isinstance(contents.tree, dict) and (contents.flat or not contents.dicts)
    return is_alone and any(map(_MODEL_MARK.fullmatch, contents.tensors))


def count(contents: Contents) -> ParameterCount:
    roles = [(agent, role) for agent in agents(contents) for role in _MODELS]
    targets = [f"{a}target_{role}" for a, role in roles if contents.has(f"{a}target_{role}")]
    aids = [a + role for a, role in roles if role == "discriminator" and contents.has(a + role)]
    # Twin critics may start as copies of one another.
    models = [agent + role for agent, role in roles if role != "critic_2"]
    return count_saved(
        contents.tensors, targets=targets, copies=set(_copies(contents, models)), aids=aids
    )


def is_shared(first: Tensors, second: Tensors) -> bool:
    return _fingerprint(first) == _fingerprint(second)


def _copies(contents: Contents, models: list[str]) -> Iterator[str]:
    """The names of repeated tensors. skrl copies each role, so only values show sharing."""
    seen: set[bytes] = set()
    for model in models:
        whole = contents.under(model)
        layers: dict[str, Tensors] = defaultdict(dict)
        for name, tensor in whole.items():
            module, dot, own = name.rpartition(".")
            layers[module + dot][own] = tensor
        # Constants, such as a fresh layer norm's, are equal by chance.
        parts = [("", whole), *((start, x) for start, x in layers.items() if _varies(x))]
        prints = [_fingerprint(part) for _, part in parts]
        for (start, part), found in zip(parts, prints, strict=True):
            if found in seen:
                yield from (f"{model}.{start}{name}" for name in part)
        seen.update(prints)


def _varies(tensors: Tensors) -> bool:
    return any(
        bool((x != x.flatten()[:1].reshape(())).any()) for x in tensors.values() if x.numel()
    )


def _fingerprint(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(ascii((name, tensor.shape)).encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def modules_of(weights: LayerReader, keeps_order: bool) -> dict[str, list[SavedLayer]]:
    """The layers of each of a model's modules, in the order in which it made them."""
    names = dict.fromkeys(name.partition(".")[0] for name in weights.left if "." in name)
    if len(names) > limits.LAYERS:
        raise RebuildError(f"a model has more than {limits.LAYERS:,} modules")
    # Within a module, only numbers show an order.
    stems = {re.sub(r"\.?\d+", "", name.rpartition(".")[0]) for name in weights.left if "." in name}
    if not keeps_order and len({stem.partition(".")[0] for stem in stems}) < len(stems):
        raise RebuildError(NO_ORDER)
    modules = {name: weights.layers(name, norms=True) for name in names}
    weights.require_empty()
    return modules if keeps_order else _in_running_order(modules)


def _in_running_order(modules: dict[str, list[SavedLayer]]) -> dict[str, list[SavedLayer]]:
    """The trunk, the policy's own modules and the value's, each in the one order that fits."""
    groups: dict[str, list[str]] = {"trunk": [], "policy": [], "std": [], "value": []}
    for name in modules:
        groups[part_of(name)].append(name)
    ordered: list[str] = []
    for names in groups.values():
        orders = permutations(names) if len(names) <= _MOST_UNORDERED else []
        fitting = [order for order in orders if _could_run(order, modules)]
        if len(fitting) != 1:
            raise RebuildError(NO_ORDER)
        ordered += fitting[0]
    return {name: modules[name] for name in ordered}


def _could_run(order: tuple[str, ...], modules: dict[str, list[SavedLayer]]) -> bool:
    """Whether each layer fits the one before it, with `fc1` before `fc2`."""
    numbers = list(modules)
    for first, second in combinations(order, 2):
        is_series = re.sub(r"\d", "", first) == re.sub(r"\d", "", second)
        if is_series and numbers.index(first) > numbers.index(second):
            return False
    for before, after in pairwise(layer for name in order for layer in modules[name]):
        if isinstance(before, Dense | Recurrent):
            if not isinstance(after, Dense | Recurrent) or before.outputs != after.inputs:
                return False
        elif isinstance(after, Conv) and len(before.tensors[0]) != after.weight.shape[1]:
            return False
    return True


def part_of(module: str) -> str:
    """By its name, whether a module is part of the "trunk", the "policy", its "std" or "value"."""
    # A container has the name that the YAML gives it, and is common to all whatever that is.
    if is_container(module):
        return "trunk"
    if says(module, CRITIC | STATE_VALUE):
        return "value"
    if says(module, STD | LOG_STD):
        return "std"
    return "policy" if says(module, ACTOR | ACTION | GAUSSIAN_MEAN | LOGITS) else "trunk"


def is_container(module: str) -> bool:
    """Whether skrl 1.3 or later generated it."""
    return module.endswith("_container")


def split_shared(
    modules: dict[str, list[SavedLayer]],
) -> tuple[dict[str, list[SavedLayer]], list[SavedLayer]]:
    """The modules that act, and the layers of the value that the same model gives, if it does."""
    acting = {name: layers for name, layers in modules.items() if part_of(name) != "value"}
    own = [layer for name, layers in modules.items() if name not in acting for layer in layers]
    trunk = [x for name, layers in acting.items() if part_of(name) == "trunk" for x in layers]
    if not own or not isinstance(own[0], Dense | Recurrent):
        return acting, own
    # The value reads the last of the common layers that is as wide as its input.
    while trunk and getattr(trunk[-1], "outputs", own[0].inputs) != own[0].inputs:
        trunk.pop()
    if not acting:
        raise RebuildError("it holds a value, and no policy")
    return acting, trunk + own


@dataclass
class Scalers:
    """In version 1 `state_preprocessor` scales the observation, and in 2 a critic's states."""

    contents: Contents
    config: RunConfig
    #: The width of an action, which a Q critic reads too.
    actions: int
    answers: Answers

    def is_missing(self, definition: ModelDefinition) -> bool:
        """Whether the YAML gives the policy one that the file lacks."""
        name = self._policys(definition)
        return bool(self.config.get(f"agent.{name}")) and not self.contents.has(name)

    def of_policy(self, definition: ModelDefinition, layers: list[SavedLayer]) -> list[SavedLayer]:
        if (scaler := self._found.get(self._policys(definition))) is None:
            return []
        if _reads(layers) in (None, scaler.mean.numel()):
            if not (self._in_version_2 or self.config):
                self.answers.notes.append(
                    f"Its {_STATE} is taken to scale the policy's input, as in skrl 1."
                )
            return [scaler]
        if not self._in_version_2 and self._a_critic_reads(scaler.mean.numel()):
            return []
        raise RebuildError("its first layer does not read the observation as its scaler leaves it")

    def of_observation(self) -> Normaliser | None:
        """For a policy whose layers are not known."""
        return self._found.get(_OBSERVATION if self._in_version_2 else _STATE)

    def of_critic(self, definition: ModelDefinition, layers: list[SavedLayer]) -> list[SavedLayer]:
        names = [_OBSERVATION, _STATE] if self._in_version_2 else [_SHARED, _STATE]
        if self._in_version_2 and definition:
            names = [_STATE if "STATES" in definition.source else _OBSERVATION]
        for scaler in (self._found[name] for name in names if name in self._found):
            size = scaler.mean.numel()
            actions = 0 if self.contents.has("value") else self.actions
            if _reads(layers) in (None, size, size + actions):
                return [scaler]
        return []

    def _policys(self, definition: ModelDefinition) -> str:
        reads_states = not self._in_version_2 or (definition and "STATES" in definition.source)
        return _STATE if reads_states else _OBSERVATION

    @cached_property
    def _in_version_2(self) -> bool:
        return _OBSERVATION in self._found or _OBSERVATION in self.config.get("agent", {})

    @cached_property
    def _found(self) -> dict[str, Normaliser]:
        found = {name: self._normaliser(name) for name in SCALERS if self.contents.has(name)}
        # Version 2 saves an empty one for an environment without states.
        return {name: scaler for name, scaler in found.items() if scaler.mean.numel()}

    def _normaliser(self, name: str) -> Normaliser:
        own = LayerReader(self.contents.tensors)
        mean, var = (own.tensor(f"{name}.running_{part}") for part in ("mean", "variance"))
        # Version 2 reads a YAML of version 1 as if it named the observation's.
        stated = name if self.config.get(f"agent.{name}") else _STATE
        settings = self.config.part(f"agent.{stated}_kwargs")
        eps, clip = float(settings.get("epsilon", 1e-8)), float(settings.get("clip_threshold", 5))
        return Normaliser(mean, var, eps, "std", clip, own.left.get(f"{name}.current_count"))

    def _a_critic_reads(self, width: int) -> bool:
        critics = (self.contents.under(role) for role in ("value", *Q_CRITICS))
        firsts = (next((x for x in own.values() if x.dim() == 2), None) for own in critics)
        return any(x is not None and x.shape[1] in (width, width + self.actions) for x in firsts)


def _reads(layers: list[SavedLayer]) -> int | None:
    """The width that the first layer reads, or None for an image."""
    return layers[0].inputs if isinstance(layers[0], Dense | Recurrent) else None
