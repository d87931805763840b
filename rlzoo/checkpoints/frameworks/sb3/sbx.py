"""SBX, which pickles its whole policy into the `data` of an archive like SB3's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.named_tensors import arrays_as_tensors, named_tensors
from rlzoo.checkpoints.containers.pickled_values import (
    as_activation,
    as_setting,
    as_space,
    describe_class,
)
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject, as_dict
from rlzoo.checkpoints.frameworks.flax import modules
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import NATURE, Network, log_std_limits, with_strides
from rlzoo.checkpoints.policy.placement import optional_critic, translate
from rlzoo.checkpoints.policy.steps import Activation, LayerNorm, Step, as_layers, step_of
from rlzoo.checkpoints.translation import require_zero_based
from rlzoo.errors import RebuildError
from rlzoo.spaces.images import is_sb3_channels_first
from rlzoo.spaces.leaves import leaves_of
from rlzoo.torch_tools.tensors import Tensors

_CRITICS = ("vf_state", "qf_state", "qf1_state", "qf2_state")
_RENORM_EPS = 1e-3


def read_sbx(path: Path, policy: Any, pickled_spaces: list[Any], epsilon: Any) -> Checkpoint:
    """`epsilon` is the exploration rate of a DQN."""
    attributes = as_dict(policy)
    states = {key: attributes[key] for key in ("actor_state", *_CRITICS) if key in attributes}
    saved = named_tensors(arrays_as_tensors(states))
    tensors = {name: x for name, x in saved.items() if ".opt_state." not in name}
    count = modules.count_parameters(tensors, modules.parameters(tensors))
    obs_space, act_space = map(as_space, pickled_spaces)
    source = f"SBX's {describe_class(policy.maker).rpartition('.')[2]}"
    checkpoint = Checkpoint(path, source, tensors, *count, obs_space, act_space, library="sb3")
    answers = Answers(path, obs_space, act_space, notes=checkpoint.notes)
    try:
        network = _network(policy, tensors, answers, epsilon)
        checkpoint.translation = replace(translate(network, answers)[0], partial=True)
    except RebuildError as error:
        checkpoint.rebuild_error = str(error)
    return checkpoint


def _network(policy: PickledObject, tensors: Tensors, answers: Answers, epsilon: Any) -> Network:
    assert answers.obs is not None and answers.act is not None
    require_zero_based(answers.obs, answers.act, library="SBX")
    if any(leaf.categorical for leaf in leaves_of(answers.obs)):
        raise RebuildError("SBX reads a discrete observation as a number, and rlzoo as one-hot")
    attributes = as_dict(policy)
    module = attributes.get("actor") or attributes["qf"]
    settings = as_dict(module)
    for kind in (policy.maker, module.maker, settings.get("features_extractor") or module.maker):
        if not isinstance(kind, PickledName) or not kind.module.startswith("sbx."):
            raise RebuildError(f"it has the class {describe_class(kind)}, which is not SBX's")
    algorithm = policy.maker.module.split(".")[1]
    state = "qf_state" if algorithm == "dqn" else "actor_state"
    weights = LayerReader(_variables(tensors, state))
    network = Network([], answers.act, std=next(iter(weights.take("log_std")), None))
    is_squashed = algorithm in ("sac", "tqc", "crossq")
    network.actor = _layers(weights, settings, heads=2 if is_squashed else 1)
    if is_squashed:
        limits = (as_setting(settings[f"log_std_{end}"]) for end in ("min", "max"))
        network.options = {"head.kind": "squashed", "critic.kind": "q"} | log_std_limits(*limits)
    elif algorithm == "td3":
        network.options = {"head.kind": "deterministic", "critic.kind": "q"}
    elif algorithm == "dqn":
        network.options = {"head.kind": "q", "head.epsilon": epsilon}
    else:
        network.options = {"head.binary_pairs": True}
    default = "tanh" if algorithm == "ppo" else "relu"
    function = settings.get("activation_fn")
    network.activation = _activation(function) if function else default
    if algorithm != "dqn":
        with optional_critic(answers):
            critic = attributes.get("vf") or attributes["qf"]
            network.critics = [_layers(own, as_dict(critic)) for own in _critics(tensors)]
    if isinstance(network.actor[0], Conv):
        network.options |= {"encoder.scale": 1 / 255, "encoder.flatten": "hwc"}
    if isinstance(answers.obs, spaces.Dict):
        network.reads = list(answers.obs.spaces)
    leaf = leaves_of(answers.obs)[0]
    is_turnable = not leaf.path and is_sb3_channels_first(leaf)
    network.options["either_layout"] = ["obs"] if is_turnable else []
    return network


def _variables(tensors: Tensors, state: str) -> Tensors:
    """The parameters of a TrainState, with any running statistics beside them."""
    own = {
        n.removeprefix("params."): x for n, x in modules.inside(tensors, f"{state}.params").items()
    }
    for name, tensor in modules.inside(tensors, f"{state}.batch_stats").items():
        module, _, moment = name.rpartition(".")
        if moment in ("mean", "var"):
            own[f"{module}.running_{moment}"] = tensor
    return modules.as_torch(own)


def _critics(tensors: Tensors) -> list[LayerReader]:
    critics = []
    for own in filter(None, (_variables(tensors, state) for state in _CRITICS)):
        name, first = next(iter(own.items()))
        if name.startswith("Vmap"):
            together = modules.inside(own, name.partition(".")[0])
            critics += [{n: x[k] for n, x in together.items()} for k in range(len(first))]
        else:
            critics.append(own)
    return list(map(LayerReader, critics))


def _layers(weights: LayerReader, settings: dict[str, Any], heads: int = 1) -> list[SavedLayer]:
    """Any Nature network, then an MLP with DroQ's or CrossQ's norms, then `heads` last layers."""
    if weights.has("SimbaResidualBlock_0"):
        raise RebuildError("it has SimBa's residual blocks")
    convs = with_strides(weights.layers(*modules.numbered(weights, "NatureCNN_0.Conv")), NATURE)
    features = weights.layers("NatureCNN_0.Dense_0")
    dense = [weights.dense(name) for name in modules.numbered(weights, "Dense")]
    norms = [modules.layer_norm(weights, name) for name in modules.numbered(weights, "LayerNorm")]
    renorms = [
        step_of(name, weights.module(name), _RENORM_EPS)
        for name in modules.numbered(weights, "BatchRenorm")
    ]
    weights.require_empty()
    if not settings.get("use_batch_norm"):
        # Even then CrossQ makes one, and drops its output.
        renorms = []
    steps: list[Step] = renorms[:1]
    for place, layer in enumerate(dense[:-heads]):
        norm = [LayerNorm(*norms[place], modules.NORM_EPS)] if norms else []
        steps += [layer, *norm, Activation(), *renorms[place + 1 : place + 2]]
    last: Dense = stacked(*dense[-heads:])
    return [*convs, *features, *as_layers([*steps, last])]


def _activation(function: Any) -> str:
    """A function of JAX is pickled by its name, or as a wrapper around a copy of its code."""
    module = name = ""
    if isinstance(function, PickledName):
        module, name = function.module, function.name
    elif isinstance(function, PickledObject) and isinstance(state := function.state, dict):
        name, module = (
            state.get("function_name") or state.get("__name__", ""),
            state.get("__module__", ""),
        )
        if isinstance(code := state.get("fun"), PickledObject) and code.kind == "_make_function":
            module = code.args[1]["__name__"]
    if not module.startswith("jax."):
        raise RebuildError("its activation is code of the training script")
    return as_activation(modules.SPELLINGS.get(name, name))
