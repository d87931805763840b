"""Which tensors of an skrl file belong to which model, and which scaler stands before each."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from rlzoo import limits
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.frameworks.framework import Saved
from rlzoo.checkpoints.frameworks.skrl.definitions import ModelDefinition
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Dense, Normaliser, Recurrent, SavedLayer
from rlzoo.errors import RebuildError
from rlzoo.torch_tools.tensors import Tensors

ACTORS = ("policy", "q_network")
Q_CRITICS = ("critic", "critic_1", "critic_2")
LOG_STD = "log_std_parameter"

_MODELS = (*ACTORS, "value", *Q_CRITICS, "discriminator")
_ENTRY = re.compile(rf"(target_)?({'|'.join(_MODELS)})|\w*(optimizer|preprocessor|scheduler)")
_MARK = re.compile(
    rf"(^|\.)(\w+_container\.\d+\.weight|{LOG_STD}|\w+_preprocessor\.current_count)$"
)
_VALUE = re.compile("value|critic|^vf?(_|$)")
_POLICY = re.compile("policy|actor|action|mean|logit|std|^(mu|pi)(_|$)")
_OBSERVATION, _STATE = "observation_preprocessor", "state_preprocessor"
_SHARED = "shared_state_preprocessor"
SCALERS = (_OBSERVATION, _STATE, _SHARED)


def recognises(saved: Saved) -> bool:
    return bool(agents(saved)) or is_one_model(saved)


def agents(saved: Saved) -> list[str]:
    """What the names of each agent's roles start with: "" unless there are several."""
    content = saved.content if isinstance(saved.content, dict) else {}
    marked = any(map(_MARK.search, saved.tensors))

    def is_agent(roles: Any) -> bool:
        if not isinstance(roles, dict) or not any(map(_is_filled, map(roles.get, ACTORS))):
            return False
        # People's own scripts use these words too, but then keep a step or a score beside them.
        return marked or (len(roles) > 1 and all(_ENTRY.fullmatch(str(key)) for key in roles))

    if is_agent(content):
        return [""]
    return [f"{name}." for name, roles in content.items() if marked and is_agent(roles)]


def _is_filled(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(x, torch.Tensor) for x in value.values())


def is_one_model(saved: Saved) -> bool:
    """As `store_separately` and `Model.save` write it."""
    flat = isinstance(saved.content, dict) and all(
        not isinstance(value, dict) for value in saved.content.values()
    )
    own = (name for name in saved.tensors if name.count(".") <= 2)
    return flat and any(_MARK.match(name) for name in own)


def count(saved: Saved) -> ParameterCount:
    roles = [(agent, role) for agent in agents(saved) for role in _MODELS]
    targets = [f"{a}target_{role}" for a, role in roles if saved.has(f"{a}target_{role}")]
    aids = [a + role for a, role in roles if role == "discriminator" and saved.has(a + role)]
    # Twin critics may start as copies of one another.
    models = [agent + role for agent, role in roles if role != "critic_2"]
    return count_saved(
        saved.tensors, targets=targets, copies=set(_copies(saved, models)), aids=aids
    )


def is_shared(first: Tensors, second: Tensors) -> bool:
    return _fingerprint(first) == _fingerprint(second)


def _copies(saved: Saved, models: list[str]) -> Iterator[str]:
    """The best checkpoint is a deep copy for each role, so sharing shows only in the values."""
    seen: set[bytes] = set()
    for model in models:
        whole = saved.under(model)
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


def modules_of(weights: LayerReader) -> dict[str, list[SavedLayer]]:
    """The layers of each of a model's modules, in the order in which it made them."""
    names = dict.fromkeys(name.partition(".")[0] for name in weights.left if "." in name)
    if len(names) > limits.LAYERS:
        raise RebuildError(f"a model has more than {limits.LAYERS:,} modules")
    modules = {name: weights.layers(name, norms=True) for name in names}
    weights.require_empty()
    return modules


def is_container(module: str) -> bool:
    """Whether skrl 1.3 or later generated it."""
    return module.endswith("_container")


def split_shared(
    modules: dict[str, list[SavedLayer]],
) -> tuple[dict[str, list[SavedLayer]], list[SavedLayer]]:
    """The modules that act, and the layers of the value that the same model gives, if it does."""
    # A container has the name that the YAML gives it, and is common to both whatever that is.
    named = [name for name in modules if not is_container(name)]
    values, policys = (set(filter(form.search, named)) for form in (_VALUE, _POLICY))
    acting = {name: layers for name, layers in modules.items() if name not in values}
    own = [layer for name, layers in modules.items() if name not in acting for layer in layers]
    trunk = [x for name, layers in acting.items() if name not in policys for x in layers]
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

    saved: Saved
    config: RunConfig
    #: The width of an action, which a Q critic reads too.
    actions: int
    answers: Answers

    def is_missing(self, definition: ModelDefinition) -> bool:
        """Whether the YAML gives the policy one that the file lacks."""
        name = self._policys(definition)
        return bool(self.config.get(f"agent.{name}")) and not self.saved.has(name)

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

    def of_critic(self, definition: ModelDefinition, layers: list[SavedLayer]) -> list[SavedLayer]:
        names = [_OBSERVATION, _STATE] if self._in_version_2 else [_SHARED, _STATE]
        if self._in_version_2 and definition:
            names = [_STATE if "STATES" in definition.source else _OBSERVATION]
        for scaler in (self._found[name] for name in names if name in self._found):
            size = scaler.mean.numel()
            if _reads(layers) in (None, size, size + self.actions * (not self.saved.has("value"))):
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
        found = {name: self._normaliser(name) for name in SCALERS if self.saved.has(name)}
        # Version 2 saves an empty one for an environment without states.
        return {name: scaler for name, scaler in found.items() if scaler.mean.numel()}

    def _normaliser(self, name: str) -> Normaliser:
        own = LayerReader(self.saved.tensors)
        mean, var = (own.tensor(f"{name}.running_{part}") for part in ("mean", "variance"))
        # Version 2 reads a YAML of version 1 as if it named the observation's.
        stated = name if self.config.get(f"agent.{name}") else _STATE
        settings = self.config.part(f"agent.{stated}_kwargs")
        eps, clip = float(settings.get("epsilon", 1e-8)), float(settings.get("clip_threshold", 5))
        return Normaliser(mean, var, eps, "std", clip, own.left.get(f"{name}.current_count"))

    def _a_critic_reads(self, width: int) -> bool:
        critics = (self.saved.under(role) for role in ("value", *Q_CRITICS))
        firsts = (next((x for x in own.values() if x.dim() == 2), None) for own in critics)
        return any(x is not None and x.shape[1] in (width, width + self.actions) for x in firsts)


def _reads(layers: list[SavedLayer]) -> int | None:
    """None for an image."""
    return layers[0].inputs if isinstance(layers[0], Dense | Recurrent) else None
