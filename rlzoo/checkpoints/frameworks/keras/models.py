"""A whole Keras model, whose config has its layers: a chain, an actor and a critic, or a duel."""

from collections import Counter
from typing import Any

import numpy as np
from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.keras.chains import Chain, chain_to, path_to
from rlzoo.checkpoints.frameworks.keras.nodes import KerasLayer
from rlzoo.checkpoints.policy.layers import SavedLayer
from rlzoo.checkpoints.policy.network import RAW_MEAN, Network, SavedTower
from rlzoo.checkpoints.policy.observations import is_given_pixels, pixel_scale
from rlzoo.checkpoints.policy.outputs import with_unknown_outputs
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.errors import RebuildError, choose

_JOINING = ("Add", "Subtract", "Mean", "Max", "Lambda")
_ACTION_AXES = (None, 1, -1, [1], [-1])
_MOST_JOINS = 8
#: A sum, as the factor of each stream as it is (""), or of its "Mean" or "Max" over the actions.
Terms = Counter[tuple[KerasLayer, str]]


def model_network(outputs: list[KerasLayer], answers: Answers) -> Network:
    if len({path_to(x)[0] for x in _ancestors(outputs) if x.kind == "InputLayer"}) > 1:
        raise RebuildError("it has several inputs")
    if len(outputs) == 1 and len(path_to(outputs[0])[0].inputs) > 1:
        network, actor = _dueling(outputs[0], answers)
    else:
        actor, *critics = sorted(map(chain_to, outputs), key=lambda x: len(x.last.weight) == 1)
        if critics and (critics[1:] or len(critics[0].last.weight) > 1):
            raise RebuildError("it has several outputs, which are not a policy's and one value")
        if critics and len(actor.last.weight) == 1:
            raise RebuildError("it does not show which of its two outputs is the action")
        network = _with_head(actor, bool(critics), answers)
        with optional_critic(answers):
            network.critics = [_value_layers(critic, actor) for critic in critics]
        network.options["critic.kind"] = "value"
    network.options |= actor.options
    if actor.shape:
        network.obs_space = spaces.Box(-np.inf, np.inf, actor.shape)
    scales_itself = "encoder.scale" in actor.options or actor.normaliser is not None
    if not scales_itself and is_given_pixels(answers):
        network.options["encoder.scale"] = pixel_scale(answers)
    elif not scales_itself and "encoder.layout" in actor.options:
        answers.assume(
            "encoder.scale",
            "It takes pixels as they are, as in Keras. If your code divided them by 255 first, "
            f"give --set encoder.scale={1 / 255}.",
        )
    return network


def _ancestors(nodes: list[KerasLayer]) -> list[KerasLayer]:
    found = list(nodes)
    for node in found:
        found += [x for x in dict.fromkeys(node.inputs) if x not in found]
    return found


def _with_head(actor: Chain, has_critic: bool, answers: Answers) -> Network:
    last = actor.last
    if actor.scale == 1:
        scores = "stochastic" if has_critic else "q"
        return with_unknown_outputs(
            actor.layers, answers, last=last.activation, scores=scores, is_whole=True
        )
    space = answers.box(len(last.weight))
    if answers.act is None and last.activation == "tanh":
        space = spaces.Box(-actor.scale, actor.scale, space.shape)
    options = {"head.mean_activation": last.activation, "head.mean_scale": actor.scale}
    return Network(actor.layers, space, options=RAW_MEAN | options)


def _value_layers(value: Chain, actor: Chain) -> list[SavedLayer]:
    if value.last.activation != "none" or value.scale != 1 or value.options != actor.options:
        raise RebuildError("its value is scaled or bounded")
    return value.layers


def _dueling(output: KerasLayer, answers: Answers) -> tuple[Network, Chain]:
    """Any sum of advantages and of numbers that all actions share has the same greedy action."""
    joins: list[KerasLayer] = []
    ends: dict[KerasLayer, Chain] = {}
    for node in (waiting := [output]):
        if node.kind not in _JOINING:
            ends[node] = chain_to(node)
        elif len(joins) < _MOST_JOINS:
            joins.append(node)
            waiting += node.inputs
        else:
            raise RebuildError("it joins its streams in more ways than a dueling head does")
    value, advantages = (
        [node for node, chain in ends.items() if (len(chain.last.weight) == 1) == is_value]
        for is_value in (True, False)
    )
    if len(value) != 1 or len(advantages) != 1:
        raise RebuildError(f"its {joins[0]} does not join a state value and advantages")
    actor, plain = ends[advantages[0]], (advantages[0], "")
    if any(node.kind == "Lambda" for node in joins):
        confirm_dueling(answers)
        is_centred = True
    else:
        terms = _terms(output)
        if terms[plain] <= 0:
            raise RebuildError(f"its {output} does not add the advantages")
        is_centred = terms == Counter({plain: 1, (advantages[0], "Mean"): -1, (value[0], ""): 1})
    if actor.last.activation != "none" or actor.scale != 1:
        raise RebuildError("its advantages are scaled or bounded")
    stream = ends[value[0]]
    fits = is_centred and stream.last.activation == "none" and stream.scale == 1
    return dueling_network(actor.layers, stream.layers if fits else [], answers), actor


def _terms(node: KerasLayer) -> Terms:
    if node.kind not in _JOINING:
        return Counter({(node, ""): 1})
    first, *others = map(_terms, node.inputs)
    if node.kind in ("Mean", "Max"):
        if node.config.get("axis") not in _ACTION_AXES:
            raise RebuildError(f"its {node} does not run over the actions")
        return Counter({(stream, node.kind): factor for (stream, _), factor in first.items()})
    if len(node.operands) > len(node.inputs):
        raise RebuildError(f"its {node} has a constant")
    for terms in others:
        (first.update if node.kind == "Add" else first.subtract)(terms)
    return first


def confirm_dueling(answers: Answers) -> None:
    about = (
        "that its streams are joined as value + advantages - their mean, since a Lambda or an "
        "operation that does so is code that rlzoo never runs"
    )
    choose("head.dueling", str(answers.setting("head.dueling", about, True)), ["true"])


def dueling_network(
    advantages: list[SavedLayer], value: list[SavedLayer], answers: Answers
) -> Network:
    """Without a `value` stream that the zoo's head can take, the advantages act alone."""
    space = answers.discrete(SavedTower.of(advantages).last.outputs)
    forms: list[list[Any]] = [
        [(getattr(x, "activation", None), [t.shape for t in x.tensors]) for x in side[:-1]]
        for side in (advantages, value)
    ]
    if not value or forms[0] != forms[1]:
        value = []
        answers.notes.append(
            "Its value stream is left out of the model, since it is unlike that of rlzoo's dueling "
            "head. So `q` holds the advantages, which give the same greedy action."
        )
    return Network(advantages, space, dueling=value, options={"head.kind": "q"})
