"""Unity ML-Agents' checkpoints: each sensor's encoder, Swish layers, any LSTM, and the actions."""

import math
import re
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import (
    Conv,
    Dense,
    Normaliser,
    PerKey,
    SavedLayer,
    activated,
    stacked,
)
from rlzoo.checkpoints.policy.network import (
    NATURE,
    Network,
    SavedTower,
    log_std_limits,
    with_strides,
)
from rlzoo.checkpoints.policy.observations import image_layout, square_image
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.contract.actions import ActionLayout
from rlzoo.errors import RebuildError, choose
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import forms_of, leaves_of

Sensors = dict[int, list[SavedLayer]]

_GAUSSIAN = "action_model._continuous_distribution"
_BRANCHES = "action_model._discrete_distribution.branches"
#: The convs of vis_encode_type simple, match3 and nature_cnn.
_CONVS = (((16, 8, 4), (32, 4, 2)), ((35, 3, 1), (144, 3, 1)), NATURE)
_NOT_READ = {
    r"\.rsa\.": "it attends over entities",
    r"\.hypernet\.": "its weights depend on a goal",
    r"processors\.\d+\.sequential\.": "its visual encoder is a ResNet",
}
#: The constants of the export, which are saved as parameters, and the counters.
_CONSTANT = re.compile(
    r"^global_step\.|\.normalizer\.|(version_number|size_vector|_deprecated|max_agents)$"
)
#: PPO's continuous actions are clipped to this size, and then divided by it.
_CLIP = 3


def _count(contents: Contents) -> ParameterCount:
    tensors = contents.tensors
    twice = [
        name
        for name in tensors
        if ".network_body.processors." in name
        and name.replace(".processors.", ".observation_encoder.processors.") in tensors
    ]
    return count_saved(
        tensors,
        targets=list(filter(contents.has, ["Optimizer:target_network"])),
        buffers=list(filter(_CONSTANT.search, tensors)),
        copies=twice,
        aids=[key for key in contents.dicts if key.startswith("Module:")],
    )


def _network(contents: Contents, answers: Answers) -> Network:
    own = contents.under("Policy")
    weights = LayerReader({n: x for n, x in own.items() if "." in n})
    # Until 2021 the critic was a part of the policy, as a shared one still is.
    weights.take("critic", "value_heads")
    for pattern, reason in _NOT_READ.items():
        if any(re.search(pattern, name) for name in weights.left):
            raise RebuildError(f"{reason}, which rlzoo lacks. Give the ONNX file of its run")
    sensors, body = _body(weights)
    network = _with_actions(body, weights, answers)
    weights.require_empty()
    keys = _observe(network, sensors, answers)
    network.actor = [*_joined(sensors, keys), *network.actor]
    if layout := image_layout(SavedTower.of(network.actor), answers, "chw"):
        # Unity's pixels are 0..1, so bytes are divided by 255.
        network.options |= {"encoder.layout": layout, "encoder.scale": None}
    with optional_critic(answers):
        network.critics = [_critic(contents, keys)]
    return network


def _body(weights: LayerReader) -> tuple[Sensors, list[SavedLayer]]:
    """The layers of each sensor that has any, by its number, and those that follow."""
    weights.take("network_body.observation_encoder.processors")
    start = "network_body.processors."
    numbers = {name[len(start) :].split(".")[0] for name in weights.left if name.startswith(start)}
    sensors = {n: _sensor(weights, f"{start}{n}") for n in sorted(map(int, numbers))}
    hidden = weights.layers("network_body._body_endoder", "network_body.linear_encoder")
    return sensors, activated(hidden, "silu") + weights.layers("network_body.lstm.lstm")


def _sensor(weights: LayerReader, prefix: str) -> list[SavedLayer]:
    if own := weights.module(f"{prefix}.normalizer"):
        # Its running_variance is the sum of squares, and has no epsilon.
        steps = own["normalization_steps"]
        variance = own["running_variance"] / steps
        return [Normaliser(own["running_mean"], variance, LEAST_POSITIVE, clip=5.0, count=steps)]
    layers = weights.layers(f"{prefix}.conv_layers", f"{prefix}.dense")
    return activated(with_strides(layers, *_CONVS), "leakyrelu")


def _are_vectors(sensors: Sensors) -> bool:
    return all(isinstance(layers[0], Normaliser) for layers in sensors.values())


def _joined(sensors: Sensors, keys: list[str]) -> list[SavedLayer]:
    if not _are_vectors(sensors):
        return [PerKey({key: sensors.get(number, []) for number, key in enumerate(keys)})]
    normalisers = [x for layers in sensors.values() for x in layers if isinstance(x, Normaliser)]
    if not normalisers:
        return []
    mean, var = map(torch.cat, zip(*(each.tensors for each in normalisers), strict=True))
    return [replace(normalisers[0], mean=mean, var=var)]


def _observe(network: Network, sensors: Sensors, answers: Answers) -> list[str]:
    """The observation key of each sensor, in the order in which they are joined."""
    space = answers.obs
    if space is None and not _are_vectors(sensors):
        space = network.obs_space = _likely_sensors(sensors, SavedTower.of(network.actor).inputs)
        about = "the shapes of its sensors, which the ONNX file of its run has"
        answers.ask(Question(about, "obs", (describe(space),), shapes=True))
    if space is None:
        answers.notes.append(
            "It reads its sensors as one array, in their order. For one key each, as in its ONNX "
            'file, give --obs "Dict(obs_0=N, obs_1=M)".'
        )
        return [""]
    names = [leaf.name for leaf in leaves_of(space) if leaf.readable and not leaf.is_mask]
    # obs_10 comes after obs_9.
    keys = sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    if _are_vectors(sensors):
        network.reads = keys if len(keys) > 1 else ()
    elif len(keys) <= max(sensors):
        raise answers.misfit("obs", _likely_sensors(sensors, SavedTower.of(network.actor).inputs))
    return keys


def _likely_sensors(sensors: Sensors, inputs: int) -> Space[Any]:
    """Square images. The first sensor without tensors gets the inputs that the others leave."""
    found: dict[int, Space[Any]] = {}
    for number, layers in sensors.items():
        first, last = layers[0], layers[-1]
        convs = [layer for layer in layers if isinstance(layer, Conv)]
        if convs and isinstance(last, Dense):
            found[number] = spaces.Box(0, 1, square_image(convs, last.inputs))
        else:
            found[number] = spaces.Box(-np.inf, np.inf, first.tensors[0].shape[-1:])
        inputs -= len(last.tensors[0])
    free = [number for number in range(max(sensors)) if number not in sensors]
    for place, number in enumerate((free or [len(sensors)]) if inputs > 0 else []):
        found[number] = spaces.Box(-np.inf, np.inf, (1 if place else inputs - len(free[1:]),))
    named = {f"obs_{number}": space for number, space in found.items()}
    return spaces.Dict(named) if len(named) > 1 else found[0]


def _with_actions(body: list[SavedLayer], weights: LayerReader, answers: Answers) -> Network:
    """The sizes are those of the weights, since the file's constants may be another run's."""
    prefixes = takewhile(weights.has, (f"{_BRANCHES}.{number}" for number in count()))
    branches = [weights.dense(prefix) for prefix in prefixes]
    choices = [branch.outputs for branch in branches]
    if not weights.has(_GAUSSIAN):
        return Network([*body, stacked(*branches)], answers.discrete(*choices))
    mean, std, limit = weights.dense(f"{_GAUSSIAN}.mu"), None, 1.0
    last = [*branches, mean]
    options: dict[str, Any]
    if weights.has(f"{_GAUSSIAN}.log_sigma.weight"):
        last.append(weights.dense(f"{_GAUSSIAN}.log_sigma"))
        about = (
            "whether its SAC acts by the tanh of its mean, as in training, or by the bare mean, as "
            "the deterministic output of its ONNX file does"
        )
        key, known = "head.mean_activation", ("tanh", "none")
        activation = choose(key, str(answers.setting(key, about, *known)), known)
        squashes = activation == "tanh" and not branches
        options = {"head.kind": "squashed"} if squashes else {key: activation}
        options |= log_std_limits(-20.0, 2.0) | {"critic.kind": "value"}
        limit = 1.0 if activation == "tanh" else np.inf
    else:
        std = weights.tensor(f"{_GAUSSIAN}.log_sigma") - math.log(_CLIP)
        options = {"head.mean_scale": 1 / _CLIP}
    high = np.full(mean.outputs, limit)
    space = _mixed(high, choices, answers) if branches else answers.saved_box(-high, high)
    return Network([*body, stacked(*last)], space, std=std, options=options)


def _mixed(high: np.ndarray[Any, Any], choices: list[int], answers: Answers) -> Space[Any]:
    """As for its ONNX file. The user's space may name and order the two parts otherwise."""
    box = spaces.Box(-high.astype(np.float32), high.astype(np.float32))
    discrete = Answers(answers.path).discrete(*choices)
    own = spaces.Dict({"continuous": box, "discrete": discrete})
    if answers.act is None:
        return own
    layout = ActionLayout(answers.act)
    sizes = [group.choices for group in layout.groups for _ in range(group.count)]
    if sizes == choices and [bounds.leaf.space for bounds in layout.boxes] == [box]:
        return answers.act
    if forms_of(answers.act) != forms_of(own):
        raise answers.misfit("act", own)
    return own


def _critic(contents: Contents, keys: list[str]) -> list[SavedLayer]:
    places = ("Optimizer:critic", "Optimizer:value_network", "Policy.critic", "Policy")
    place = next((name for name in places if contents.has(f"{name}.value_heads")), None)
    if place is None:
        raise RebuildError("the file has none")
    weights = LayerReader(contents.under(place))
    if weights.has("network_body.self_attn"):
        raise RebuildError("it attends over a team")
    sensors, body = _body(weights)
    heads = weights.layers("value_heads")
    if len(heads) > 1:
        raise RebuildError("it has a value for each of several rewards")
    return [*_joined(sensors, keys), *body, *heads]


FRAMEWORK = state_dict_framework(
    "ML-Agents", lambda contents: contents.has("Policy.network_body"), _network, count=_count
)
