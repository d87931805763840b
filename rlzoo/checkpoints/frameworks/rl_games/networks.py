"""rl_games' actor_critic and soft_actor_critic networks."""

import re
from dataclasses import replace
from itertools import product

from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.frameworks.rl_games.heads import last_layer, params_of, soft_actor_critic
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import (
    Conv,
    Dense,
    Normaliser,
    Recurrent,
    SavedLayer,
    activated,
)
from rlzoo.checkpoints.policy.network import BY_CONFIG, Network, SavedTower
from rlzoo.checkpoints.policy.observations import image_layout
from rlzoo.errors import RebuildError, shorten
from rlzoo.spaces.leaves import size_of

_A2C, _SAC = "a2c_network.", "actor.trunk.0.weight"
_CENTRAL = "assymetric_vf_nets."
_CONFIGS = ("../params/agent.yaml", "params/agent.yaml", "../config.yaml", "*.y*ml")
# The discriminator of Isaac Gym's AMP.
_AIDS = ("_disc_mlp", "_disc_logits")
_STATISTICS = "running_mean_std"
_CONV_NORM = re.compile(r"_cnn\.\d+\.(gamma|beta)$")
_NETWORKS = ("actor_critic", "soft_actor_critic", "amp")
_LAYOUTS = ("core.before_mlp", "core.concat_input", "core.concat_output")


def _root(contents: Contents) -> str | None:
    """What the names of the network's own tensors start with."""
    for name in contents.tensors:
        if _A2C in name and _CENTRAL not in name:
            return name[: name.index(_A2C) + len(_A2C)]
        if name.endswith(_SAC) and (name != _SAC or "critic.Q1.0.weight" in contents.tensors):
            root = name.removesuffix(_SAC)
            if root.endswith("sac_network.") or _has_run_keys(contents):
                return root
    return None


def _has_run_keys(contents: Contents) -> bool:
    """Other SAC code has the same names for its networks, and bounds its actions otherwise."""
    return "critic_target" in contents.dicts


def _count(contents: Contents) -> ParameterCount:
    root = _root(contents) or ""
    own = (root, _CENTRAL) if root else ("actor.", "critic")
    others = [name for name in contents.tensors if not name.startswith(own)]
    # The layer norm of its convs never trains.
    others += filter(_CONV_NORM.search, contents.tensors)
    return count_saved(contents.tensors, buffers=others, aids=[root + aid for aid in _AIDS])


def _network(contents: Contents, answers: Answers) -> Network:
    root = _root(contents) or ""
    weights = LayerReader(
        {n[len(root) :]: x for n, x in contents.tensors.items() if n.startswith(root)}
    )
    is_sac = not root.endswith(_A2C)
    hidden = [x for n, x in weights.left.items() if n.startswith(("actor_mlp.", "actor.trunk."))]
    units = [len(x) for x in hidden if x.dim() == 2][: -1 if is_sac else None]
    whole = find_config(contents.path, _CONFIGS, lambda c: _describes(c, weights, units), answers)
    params = params_of(whole)
    start = _normaliser(contents, root)
    if is_sac:
        network = soft_actor_critic(
            weights, start, whole, answers, is_recent=contents.has("log_alpha")
        )
    else:
        network = _actor_critic(weights, start, whole, answers)
        weights.take(*_AIDS)
        weights.require_empty()
    network.activation = params.hidden_activation("network.mlp.activation")
    network.usual_activation = "elu" if contents.has(f"{root}mu") else "relu"
    params.require_known(
        "network.name", _NETWORKS, "soft_actor_critic" if is_sac else "actor_critic"
    )
    network.normalised = BY_CONFIG if params.get("config.normalize_input") is True else ""
    _read_observations(network, whole, answers)
    if any("value_mean_std." in key or "reward_mean_std." in key for key in contents.tensors):
        answers.notes.append("Its value is in the normalised units that it was trained in.")
    return network


def _describes(config: RunConfig, weights: LayerReader, units: list[int]) -> bool:
    network = params_of(config).part("network")
    contradicts = weights.has("logits") and network.get("space.continuous")
    contradicts = contradicts or (weights.has("mu") and not network.get("space.continuous"))
    return network.get("mlp.units") == units and not contradicts


def _normaliser(contents: Contents, root: str) -> list[SavedLayer]:
    model = root.removesuffix(_A2C).removesuffix("sac_network.")
    # A player loads the statistics that lie beside the model last.
    for prefix in (model.removesuffix("model.") + _STATISTICS, model + _STATISTICS):
        if contents.has(prefix):
            own = LayerReader(contents.tensors)
            mean, var = (own.tensor(f"{prefix}.running_{name}") for name in ("mean", "var"))
            return [Normaliser(mean, var, 1e-5, clip=5.0, count=own.left.get(f"{prefix}.count"))]
    return []


def _read_observations(network: Network, config: RunConfig, answers: Answers) -> None:
    if answers.obs is not None and answers.obs.dtype == "uint8":
        network.options["encoder.scale"] = 1 / 255
    in_isaac_lab = params_of(config).limit("env.clip_observations")
    if limit := in_isaac_lab or config.limit("task.env.clipObservations"):
        network.options["encoder.clip"] = limit
        answers.notes.append(f"Observations are clipped to {limit:g}, as its config says.")
    permutes = params_of(config).get("network.cnn.permute_input", True)
    if layout := image_layout(SavedTower.of(network.actor), answers, "hwc" if permutes else "chw"):
        network.options["encoder.layout"] = layout


def _actor_critic(
    weights: LayerReader, start: list[SavedLayer], config: RunConfig, answers: Answers
) -> Network:
    params = params_of(config)
    if weights.has("actor_mlp.linears"):
        raise RebuildError("its dense layers each read the observation again (d2rl)")
    separate = any(map(weights.has, ("critic_mlp", "critic_cnn", "c_rnn")))
    network = last_layer(weights, config, answers)
    last = SavedTower.of(network.actor).last
    sides = [("actor", "a_" if weights.has("a_rnn") else "")]
    if separate:
        sides.append(("critic", "c_"))
    convs = [_convs(weights.layers(f"{side}_cnn"), params) for side, _ in sides]
    mlps = [weights.layers(f"{side}_mlp", norms=True) for side, _ in sides]
    cores = [_core(weights, letter) for _, letter in sides]
    before = False
    if cores[0]:
        width = None if convs[0] else _observed(start, answers)
        before, *concat = _rnn_layout(mlps[0], cores[0][0], last, width, params, answers)
        network.options |= dict(zip(_LAYOUTS[1:], concat, strict=True))
    bodies = [
        [*start, *conv, *(core + mlp if before else mlp + core)]
        for conv, mlp, core in zip(convs, mlps, cores, strict=True)
    ]
    network.actor = [*bodies[0], last]
    value = weights.layers("value")
    if params.activation(params.get("network.value_activation", "none")) == "none":
        network.critics = [bodies[-1] + value]
    return network


def _convs(layers: list[SavedLayer], params: RunConfig) -> list[SavedLayer]:
    if not layers or not params.get("network.cnn"):
        return layers
    kind, rows = params.get("network.cnn.type"), params.get("network.cnn.convs", [])
    if kind not in ("conv2d", "conv2d_flatten"):
        raise RebuildError(f"its convs are of the type {shorten(kind)}, which rlzoo lacks")
    known = [
        replace(conv, stride=row["strides"], padding=row["padding"])
        for conv, row in zip(layers, rows, strict=True)
        if isinstance(conv, Conv)
    ]
    name = params.get("network.cnn.activation", unless="encoder.activation")
    return activated(known, params.activation(name))


def _core(weights: LayerReader, letter: str) -> list[Recurrent]:
    cores = [layer for layer in weights.layers(f"{letter}rnn") if isinstance(layer, Recurrent)]
    return [replace(core, norm=weights.take(f"{letter}layer_norm")) for core in cores]


def _observed(start: list[SavedLayer], answers: Answers) -> int | None:
    if start:
        return start[0].tensors[0].numel()
    return size_of(answers.obs) if isinstance(answers.obs, spaces.Box) else None


def _rnn_layout(
    mlp: list[SavedLayer],
    core: Recurrent,
    last: Dense,
    width: int | None,
    params: RunConfig,
    answers: Answers,
) -> tuple[bool, ...]:
    """Whether the RNN is before the MLP, and whether the input joins its input and its output."""
    dense = [layer for layer in mlp if isinstance(layer, Dense)]

    def fits(before: bool, into: bool, around: bool) -> bool:
        if before:
            ends = (core.outputs + (core.inputs if around else 0), last.inputs)
            return bool(dense) and not into and ends == (dense[0].inputs, dense[-1].outputs)
        seen = dense[0].inputs if dense else core.inputs // (2 if into else 1)
        given = (dense[-1].outputs if dense else seen) + (seen if into else 0)
        return (given, core.outputs + (seen if around else 0)) == (core.inputs, last.inputs)

    def reads(before: bool, into: bool, around: bool) -> int:
        return dense[0].inputs if dense and not before else core.inputs // (2 if into else 1)

    layouts = [layout for layout in product((False, True), repeat=3) if fits(*layout)]
    layouts = [layout for layout in layouts if reads(*layout) == width] or layouts
    if not layouts:
        raise RebuildError(
            "the sizes of its recurrent layer and its dense layers do not fit one another"
        )
    for number, key in enumerate(_LAYOUTS):
        found = params.get(f"network.rnn.{key.removeprefix('core.')}", False) if params else None
        # Without dense layers, concat_input would only give the RNN everything twice.
        if len({layout[number] for layout in layouts}) == 1 or (not dense and found is None):
            found = layouts[0][number]
        about = f"its setting rnn.{key.removeprefix('core.')}"
        value = answers.setting(key, about, False, True, found=found, shapes=True)
        if not (layouts := [layout for layout in layouts if layout[number] is value]):
            raise RebuildError(f"the sizes of its layers rule out {key}={str(value).lower()}")
    return layouts[0]


FRAMEWORK = state_dict_framework(
    "rl_games",
    lambda contents: _root(contents) is not None,
    _network,
    count=_count,
    hint="Its YAML is read if it lies beside it, or as ../params/agent.yaml or ../config.yaml.",
)
