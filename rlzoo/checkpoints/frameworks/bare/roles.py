"""Which modules of a bare state dict act, which give a std, and which are a critic's."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import (
    ACTION,
    ACTION_VALUE,
    ACTOR,
    CRITIC,
    GAUSSIAN_MEAN,
    LOG_STD,
    LOGITS,
    STATE_VALUE,
    STD,
    VARIANCE,
    meaning,
    says,
)

SCALE = STD | LOG_STD | VARIANCE | meaning("sigma logvar")
_ADVANTAGE, _VALUE = meaning("advantage adv"), meaning("value val")
_POLICY = ACTOR | GAUSSIAN_MEAN | LOGITS


@dataclass
class ModuleRoles:
    """The names of the modules, in the order in which they were made."""

    #: What all of their names start with, and which therefore says nothing.
    prefix: str
    acting: list[str] = field(default_factory=list)
    stds: list[str] = field(default_factory=list)
    critics: list[str] = field(default_factory=list)

    def is_actors(self, name: str) -> bool:
        """Whether an acting module is named as the actor's own, so that no critic reads it."""
        return says(name.removeprefix(self.prefix), _POLICY | ACTION | _ADVANTAGE)

    @property
    def is_dueling(self) -> bool:
        return any(_gives_scores(name.removeprefix(self.prefix)) for name in self.acting)


def roles_of(tensors: Tensors) -> ModuleRoles:
    names = [n.rpartition(".")[0] for n in tensors if f".{n}".endswith((".weight", ".running_var"))]
    names = list(dict.fromkeys(names))
    if not any(tensor.dim() == 2 and n.endswith("weight") for n, tensor in tensors.items()):
        raise RebuildError("it has no dense layer")
    prefix = _common_start(names)
    own = {name: name.removeprefix(prefix) for name in names}
    has_policy = any(says(x, _POLICY) and not says(x, CRITIC) for x in own.values())
    roles = ModuleRoles(prefix)
    for name, short in own.items():
        if _is_critic(short, has_policy):
            roles.critics.append(name)
        else:
            (roles.stds if says(short, SCALE) else roles.acting).append(name)
    last = tensors.get(f"{roles.critics[-1]}.weight") if roles.critics else None
    if not any(map(roles.is_actors, roles.acting)) and last is not None and len(last) > 1:
        # Several values, with no actor beside them, are Q-values.
        return ModuleRoles(prefix, names)
    _require_one_network(roles.acting, tensors)
    return roles


def _is_critic(name: str, has_policy: bool) -> bool:
    if has_policy:
        return says(name, CRITIC | STATE_VALUE | ACTION_VALUE | _VALUE)
    return says(name, CRITIC | STATE_VALUE | _VALUE) and not _gives_scores(name)


def _gives_scores(name: str) -> bool:
    """Whether it is named as advantages, or as the values of actions."""
    return says(name, _ADVANTAGE) or (says(name, _VALUE) and says(name, ACTION | ACTION_VALUE))


def _common_start(names: list[str]) -> str:
    start = os.path.commonprefix(names)  # noqa: RUF071
    return start[: start.rfind(".") + 1]


def _require_one_network(names: list[str], tensors: Tensors) -> None:
    """Two agents, or two residual blocks, may have widths that fit one after the other."""
    holders: dict[str, list[tuple[str, object]]] = defaultdict(list)
    for name in names:
        weight = tensors.get(f"{name}.weight")
        if weight is not None and weight.dim() == 2:
            holder, _, own = name.rpartition(".")
            holders[holder].append((own, weight.shape))
    seen: dict[object, str] = {}
    for holder, layers in holders.items():
        if len(layers) > 1 and (twin := seen.setdefault(tuple(layers), holder)) != holder:
            raise RebuildError(
                f"its {shorten(twin)} and {shorten(holder)} are alike, as two networks or two "
                "residual blocks are"
            )
