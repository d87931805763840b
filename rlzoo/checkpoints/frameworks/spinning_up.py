"""Spinning Up's modules, which it saves whole. People copy its code, so only class names count."""

from dataclasses import replace

import numpy as np

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.containers.pickled_values import as_array
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, stacked
from rlzoo.checkpoints.policy.network import Network, log_std_limits
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.checkpoints.policy.steps import as_layers, pickled_steps
from rlzoo.errors import RebuildError

#: The children of each kind of actor. The first is its nn.Sequential.
_ACTORS = {
    "MLPCategoricalActor": ("logits_net",),
    "MLPGaussianActor": ("mu_net",),
    "MLPActor": ("pi",),
    "SquashedGaussianMLPActor": ("net", "mu_layer", "log_std_layer"),
}
_CRITICS = {"v": "v_net", "q": "q", "q1": "q", "q2": "q"}


def _actor_at(whole: PickledModule) -> str | None:
    """What the actor's names start with, in an actor-critic or in an actor that was saved alone."""
    for start, actor in (("", whole), ("pi.", whole.at("pi"))):
        is_actor = actor.kind in _ACTORS and tuple(actor.children) == _ACTORS[actor.kind]
        if is_actor and (not start or whole.children.keys() <= {"pi", *_CRITICS}):
            return start
    return None


def _network(contents: Contents, answers: Answers) -> Network:
    whole, weights = PickledModule(contents.tree), LayerReader(contents.tensors)
    start = _actor_at(whole)
    assert start is not None
    actor = whole.at(start)

    def layers(name: str) -> list[Dense | Conv]:
        return as_layers(pickled_steps(whole.at(name), name, weights))

    own = layers(start + _ACTORS[actor.kind][0])
    size, last = len(own[-1].weight), own[-1].activation
    if actor.kind == "MLPCategoricalActor":
        if last != "none":
            raise RebuildError(f"its logits pass through {last}")
        network = Network(own, answers.discrete(size))
    elif actor.kind == "MLPGaussianActor":
        std = weights.tensor(f"{start}log_std")
        network = Network(own, answers.box(size), std=std, options={"head.mean_activation": last})
    else:
        options = {"head.kind": "deterministic", "head.mean_activation": last}
        if actor.kind == "SquashedGaussianMLPActor":
            [mean], [log_std] = layers(f"{start}mu_layer"), layers(f"{start}log_std_layer")
            own, size = [*own, stacked(mean, log_std)], len(mean.weight)
            options = {"head.kind": "squashed"} | log_std_limits(-20.0, 2.0)
        limit = np.broadcast_to(as_array(actor.attribute("act_limit")), size)
        space = answers.saved_box(-limit, limit)
        network = Network(own, space, raw_actions=True, options=options | {"critic.kind": "q"})
    names = [name for name in _CRITICS if start and whole.at(name)]
    with optional_critic(answers):
        network = replace(network, critics=[layers(f"{n}.{_CRITICS[n]}") for n in names])
    weights.take(*names)
    weights.require_empty()
    return network


FRAMEWORK = state_dict_framework(
    "Spinning Up", lambda contents: _actor_at(PickledModule(contents.tree)) is not None, _network
)
