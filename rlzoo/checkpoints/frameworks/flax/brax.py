"""Brax and MuJoCo Playground, which save a tuple: the normaliser, the policy, and PPO's value."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.flax import modules
from rlzoo.checkpoints.frameworks.framework import Framework, rebuilt_from
from rlzoo.checkpoints.policy.draft import ACTIVATION
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Dense, Normaliser, stacked
from rlzoo.checkpoints.policy.network import Network
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.errors import RebuildError, choose
from rlzoo.questions import Question, SamplingNote
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import ACTOR, CRITIC, says

_CONFIGS = ("*_network_config.json", "config.json")
_FACTORY = "network_factory_kwargs"
_NORMALIZE = "encoder.normalize"
_TANH_NORMAL = {"head.kind": "squashed", "head.std_form": "softplus", "head.std_floor": 0.001}


def _normaliser_scope(contents: Contents) -> str | None:
    found = (re.match(r"(.+?)\.summed_variance(\.|$)", name) for name in contents.tensors)
    return next((match[1] for match in found if match), None)


def _parameters(contents: Contents) -> Tensors:
    statistics = f"{_normaliser_scope(contents)}."
    return modules.parameters(
        {name: x for name, x in contents.tensors.items() if not name.startswith(statistics)}
    )


def _recognises(contents: Contents) -> bool:
    has_layers = any(name.endswith("hidden_0.kernel") for name in contents.tensors)
    return has_layers and _normaliser_scope(contents) is not None


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    count = modules.count_parameters(contents.tensors, _parameters(contents))
    checkpoint = Checkpoint(contents.path, "Brax", contents.tensors, *count)
    checkpoint.hint = "The call of its `train` function, and its network_factory, have the answers."
    return rebuilt_from(checkpoint, partial(_network, contents))


def _policy_and_value(contents: Contents) -> tuple[LayerReader, LayerReader]:
    """They are the second and third of the tuple, or go by name in a record or a dict."""
    tensors = modules.as_torch(_parameters(contents))
    scopes = dict.fromkeys(name.rpartition(".params.")[0] for name in tensors)
    sides = []
    for place, role in (("1", ACTOR), ("2", CRITIC)):
        own = [s for s in scopes if (last := s.rpartition(".")[2]) == place or says(last, role)]
        found = modules.inside(tensors, f"{own[0]}.params") if len(own) == 1 else {}
        sides.append(LayerReader(found))
    if not sides[0].left:
        raise RebuildError("it does not hold one policy beside its normaliser")
    return sides[0], sides[1]


def _mlp(weights: LayerReader, scope: str = "") -> list[Dense]:
    layers = [weights.dense(name) for name in modules.numbered(weights, f"{scope}hidden")]
    for place, name in enumerate(modules.numbered(weights, f"{scope}LayerNorm")):
        norm = modules.layer_norm(weights, name)
        layers[place] = replace(
            layers[place], norm=norm, norm_after=True, norm_eps=modules.NORM_EPS
        )
    return layers


def _network(contents: Contents, answers: Answers) -> Network:
    policy, value = _policy_and_value(contents)
    is_normal = policy.has("MLP_0")
    layers = _mlp(policy, "MLP_0." if is_normal else "")
    heads = [policy.dense(name) for name in modules.numbered(policy, "Dense")]
    stds = {name: policy.take(name) for name in ("std_param", "std_logparam")}
    policy.require_empty()
    size = heads[0].outputs if is_normal else layers[-1].outputs // 2
    config = _config(contents, layers if is_normal else layers[:-1], size, answers)
    if is_normal:
        network = Network([*layers, stacked(*heads)], answers.box(size))
        network.std = next((std for own in stds.values() for std in own), None)
        network.options = _normal_options(network, bool(stds["std_logparam"]), config, answers)
    elif config.path and config.path.name.startswith("bc_"):
        raise RebuildError("it is from behaviour cloning, whose caller chooses whether to squash")
    else:
        ones = np.ones(size)
        network = Network(layers, answers.saved_box(-ones, ones), options=dict(_TANH_NORMAL))
    network.activation = _activation(config, bool(value.left), answers)
    _add_observation(network, layers[0].inputs, value, contents, config, answers)
    return network


def _config(contents: Contents, hidden: list[Dense], actions: int, answers: Answers) -> RunConfig:
    def fits(config: RunConfig) -> bool:
        widths = config.get(f"{_FACTORY}.policy_hidden_layer_sizes")
        widths = config.get(f"{_FACTORY}.hidden_layer_sizes", widths)
        return bool(widths == [x.outputs for x in hidden] and config.get("action_size") == actions)

    # An Orbax folder has its config inside it.
    file = contents.path / "_METADATA" if contents.path.is_dir() else contents.path
    return find_config(file, _CONFIGS, fits, answers)


def _activation(config: RunConfig, is_ppo: bool, answers: Answers) -> str | None:
    modules.respell_activation(answers, "gelu", modules.SPELLINGS["gelu"])
    if config:
        # Until Brax saved this name, it refused to save any network without its default.
        default = "relu" if config.get(f"{_FACTORY}.hidden_layer_sizes") is not None else "swish"
        return config.activation(config.get(f"{_FACTORY}.activation", default), modules.SPELLINGS)
    if ACTIVATION not in answers.options:
        about = "the activation of its hidden layers"
        if is_ppo:
            answers.ask(Question(about, ACTIVATION, ("swish",)))
        else:
            about += " (by default swish for PPO, and relu for SAC)"
            answers.ask(Question(about, ACTIVATION, ("swish", "relu")))
    return None


def _normal_options(
    network: Network, has_log_std: bool, config: RunConfig, answers: Answers
) -> dict[str, Any]:
    """The head whose mean is the action."""
    is_log = has_log_std or config.get(f"{_FACTORY}.noise_std_type") == "log"
    options: dict[str, Any] = {"head.std_form": "log" if is_log else "plain"}
    if scale := config.get(f"{_FACTORY}.mean_clip_scale"):
        options |= {"head.mean_activation": "softsign", "head.mean_scale": scale}
    if not config:
        answers.assume(
            "head.mean_activation",
            "It is taken to have no mean_clip_scale, as by default. For one of S, give "
            "--set head.mean_activation=softsign --set head.mean_scale=S.",
        )
    if not config and network.std is None:
        answers.assume(
            "head.std_form",
            SamplingNote(
                "Only to sample, its noise_std_type is taken to be scalar, as by default; "
                "--set head.std_form=log overrides."
            ),
        )
    return options


def _add_observation(
    network: Network,
    inputs: int,
    value: LayerReader,
    contents: Contents,
    config: RunConfig,
    answers: Answers,
) -> None:
    """Give the network its keys, its normalisers, and the critic that reads one of those keys."""
    normalisers = _normalisers(contents.under(_normaliser_scope(contents) or ""))
    sizes = {key: normaliser.mean.numel() for key, normaliser in normalisers.items()}
    key = _actors_key(sizes, inputs, config, answers)
    is_used = _normalises(normalisers[key], config, answers)
    first = {key: [normaliser] if is_used else [] for key, normaliser in normalisers.items()}
    network.actor, keys = [*first[key], *network.actor], [key]
    if value.left:
        with optional_critic(answers):
            critic = _mlp(value)
            if value.left:
                raise RebuildError("it is not a plain MLP")
            keys.append(_critics_key(sizes, critic[0].inputs, key, config))
            network.critics = [[*first[keys[1]], *critic]]
    network.options["critic.kind"] = "value"
    if key:
        network.reads = [key]
        network.obs_space = spaces.Dict({k: spaces.Box(-np.inf, np.inf, (sizes[k],)) for k in keys})


def _normalisers(saved: Tensors) -> dict[str, Normaliser]:
    """For each key of the observation. A plain one has the key ""."""
    high, low = saved.get("count.hi", 0), saved.get("count.lo", saved.get("count", 0))
    count = torch.tensor(float(high) * 2**32 + float(low), dtype=torch.float64)
    keys = [name.partition(".")[2] for name in saved if name.partition(".")[0] == "mean"]
    moments = ([saved[f"{x}.{key}" if key else x].float() for x in ("mean", "std")] for key in keys)
    return {
        key: Normaliser(mean, std.square(), LEAST_POSITIVE, "std", count=count)
        for key, (mean, std) in zip(keys, moments, strict=True)
    }


def _normalises(normaliser: Normaliser, config: RunConfig, answers: Answers) -> bool:
    is_idle = not normaliser.mean.any() and bool((normaliser.var == 1).all())
    found = config.get("normalize_observations", False if is_idle else None)
    about = "whether it had normalize_observations, since Brax keeps statistics either way"
    given = answers.setting(_NORMALIZE, about, True, False, found=found)
    return choose(_NORMALIZE, str(given), ("true", "false")) == "true"


def _actors_key(sizes: dict[str, int], inputs: int, config: RunConfig, answers: Answers) -> str:
    fitting = [key for key, size in sizes.items() if size == inputs]
    if not fitting:
        raise RebuildError("its normaliser has no key of the size that its policy reads")
    if fitting == [""]:
        return ""
    found = fitting[0] if len(fitting) == 1 else config.get(f"{_FACTORY}.policy_obs_key")
    given = answers.setting("actor_reads", "its policy_obs_key", *fitting, found=found)
    return choose("key for actor_reads", str(np.squeeze(given)), fitting)


def _critics_key(sizes: dict[str, int], inputs: int, actors: str, config: RunConfig) -> str:
    fitting = [key for key, size in sizes.items() if size == inputs]
    key = fitting[0] if len(fitting) == 1 else config.get(f"{_FACTORY}.value_obs_key")
    if key not in fitting:
        raise RebuildError("the file does not show which key it reads")
    if key != actors and inputs == sizes[actors]:
        raise RebuildError("it reads another key of the same size as the actor's")
    return str(key)


FRAMEWORK = Framework("Brax", _recognises, _read)
