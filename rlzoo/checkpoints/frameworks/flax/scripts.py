"""Flax's parameters as training scripts lay them out, in whatever container. None has a config."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount
from rlzoo.checkpoints.frameworks import cleanrl
from rlzoo.checkpoints.frameworks.bare.chains import chain_network
from rlzoo.checkpoints.frameworks.flax import modules
from rlzoo.checkpoints.frameworks.flax.numbered import GRU, Sides, sides_of, with_nature_strides
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Recurrent, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import Network, SavedTower, atari_frames
from rlzoo.checkpoints.policy.observations import image_layout, is_given_pixels, pixel_scale
from rlzoo.checkpoints.policy.outputs import with_unknown_outputs
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import ACTOR, CRITIC, says

_NUMBERED = re.compile(rf"(?:(.*?)\.)??((?:Dense|Conv|LayerNorm)_\d+\.\w+|{GRU}\..*|log_std)")
_CLEANRL_PPO = ["1.0.params", "1.1.params", "1.2.params"]
#: A module's scope -> its tensors.
Scopes = dict[str, Tensors]


def _recognises(contents: Contents) -> bool:
    own = {name.rpartition(".")[2] for name in modules.dotted(contents.tensors)}
    return "kernel" in own and "weight" not in own and contents.container != "torch.save"


def _count(contents: Contents) -> ParameterCount:
    return modules.count_parameters(contents.tensors, modules.parameters(contents.tensors))


def _network(contents: Contents, answers: Answers) -> Network:
    modules.respell_activation(answers, "gelu", modules.SPELLINGS["gelu"])
    tensors = modules.as_torch(_of_one_seed(modules.parameters(contents.tensors)))
    if head := next((name for name in tensors if name.endswith("critic_fc_v.weight")), None):
        scope = head.removesuffix("critic_fc_v.weight").removesuffix(".")
        return _gymnax_blines(LayerReader(modules.inside(tensors, scope)), answers)
    found = {name: _NUMBERED.fullmatch(name) for name in tensors}
    if not all(found.values()):
        return _named_layers(tensors, contents, answers)
    scopes: Scopes = {}
    for name, match in found.items():
        assert match
        scopes.setdefault(match[1] or "", {})[match[2]] = tensors[name]
    network = _numbered_layers(scopes, contents, answers)
    if isinstance(network.actor[0], Conv):
        _read_images(network, answers)
    elif is_given_pixels(answers):
        network.options["encoder.scale"] = pixel_scale(answers)
    answers.notes.append(
        "Its layers are taken to run in the order of their numbers, as in CleanRL, purejaxrl and "
        "JaxMARL."
    )
    return network


def _of_one_seed(tensors: Tensors) -> Tensors:
    """Training under jax.vmap gives each tensor a first axis of seeds."""
    kernels = [x for name, x in tensors.items() if name.endswith(".kernel")]
    if not kernels or not all(kernel.dim() in (3, 5) for kernel in kernels):
        return tensors
    if (seeds := len(kernels[0])) > 1:
        raise RebuildError(
            f"it holds {seeds:,} networks on a first axis. Save one of them, such as "
            "jax.tree.map(lambda x: x[0], params)"
        )
    return {name: tensor[0] for name, tensor in tensors.items()}


def _named_layers(tensors: Tensors, contents: Contents, answers: Answers) -> Network:
    """Dense layers with names of their own are read as those of torch are."""
    if other := next((n for n, x in tensors.items() if _is_no_dense(n, x.dim())), None):
        raise RebuildError(f"rlzoo has no place for its tensor {shorten(other)}")
    named = {re.sub(r"(^|\.)params(?=\.)", "", n).lstrip("."): x for n, x in tensors.items()}
    network = chain_network(replace(contents, tree=named, flat=True, sorts_names=True), answers)
    if "hidden_0.weight" in named:
        network.normalised = "its layers are named as Brax's, which saves some beside them"
    return network


def _is_no_dense(name: str, axes: int) -> bool:
    return axes > 2 or (axes < 2 and name.endswith(".weight")) or "Cell_" in name


def _numbered_layers(scopes: Scopes, contents: Contents, answers: Answers) -> Network:
    def sides(scope: str) -> Sides:
        return sides_of(LayerReader(scopes[scope]), answers)

    names = sorted(scopes)
    if names == _CLEANRL_PPO:
        return _cleanrl_ppo([LayerReader(scopes[name]) for name in names], answers)
    if names == ["model_weights.params"] and (atoms := _c51_options(contents)):
        actor = sides(names[0]).actor
        space = answers.discrete(SavedTower.of(actor).last.outputs // atoms["head.atoms"])
        return Network(actor, space, options=atoms)
    if names in (["0.params", "1.params"], ["0.params", "1.params", "2.params"]):
        actor, *critics = (sides(name).actor for name in names)
        with_action = _inputs(actor) + SavedTower.of(actor).last.outputs
        if all(_inputs(critic) == with_action for critic in critics):
            return _cleanrl_td3(actor, critics, answers)
    # JaxMARL's QMIX has a mixer beside its agent, which only serves training.
    own = [name for name in names if not name.startswith("mixer.") and not says(name, CRITIC)]
    if len(own) != 1 or (len(names) > 1 and not (says(own[0], ACTOR) or "agent." in own[0])):
        problem = f"it does not show how its modules are joined: {shorten(', '.join(names), 120)}"
        if len(dicts := [key for key in contents.dicts if contents.has(key)]) > 1:
            problem += f". Name the policy with --module: {shorten(', '.join(dicts), 120)}"
        raise RebuildError(problem)
    found = sides(own[0])
    if names == ["params"] and _is_cleanrl_dqn(found, contents, answers):
        space = answers.discrete(SavedTower.of(found.actor).last.outputs)
        return Network(found.actor, space, options={"head.kind": "q"})
    network = _with_head(found, answers)
    for name in (name for name in names if says(name, CRITIC)):
        with optional_critic(answers):
            _add_critic(network, sides(name).actor)
    return network


def _is_cleanrl_dqn(sides: Sides, contents: Contents, answers: Answers) -> bool:
    """Any chain has the same names, so it takes the script's widths or its suffix to tell."""
    if sides.critic or sides.doubled or sides.log_std is not None:
        return False
    widths = [layer.outputs for layer in SavedTower.of(sides.actor).hidden]
    is_named = contents.path.suffix == cleanrl.SUFFIX
    return (is_named or widths == cleanrl.DQN_WIDTHS) and not isinstance(answers.act, spaces.Box)


def _inputs(layers: Sequence[SavedLayer]) -> int:
    return SavedTower.of(layers).inputs


def _with_head(sides: Sides, answers: Answers) -> Network:
    outputs = SavedTower.of(sides.actor).last.outputs
    if sides.critic and sides.log_std is not None:
        network = Network(sides.actor, answers.box(outputs), std=sides.log_std, flattens=True)
        network.normalised = "purejaxrl's continuous PPO keeps some in the environment's state"
    elif sides.critic and outputs > 1 and not isinstance(answers.act, spaces.Box):
        network = Network(sides.actor, answers.discrete(outputs))
    else:
        network = with_unknown_outputs(
            sides.actor, answers, std=sides.log_std, doubled=sides.doubled
        )
    if sides.critic:
        network.critics, network.options["critic.kind"] = [sides.critic], "value"
        is_plain = not any(isinstance(layer, Recurrent | Conv) for layer in sides.actor)
        network.usual_activation = "tanh" if is_plain else "relu"
    return network


def _add_critic(network: Network, critic: list[SavedLayer]) -> None:
    if network.options.get("head.kind") == "q":
        network.options["head.kind"] = "stochastic"
    if _inputs(critic) != _inputs(network.actor):
        raise RebuildError("it reads other values than the actor")
    network.critics, network.options["critic.kind"] = [*network.critics, critic], "value"


def _cleanrl_ppo(parts: list[LayerReader], answers: Answers) -> Network:
    body, policy, value = (
        part.layers(*modules.numbered(part, "Conv"), *modules.numbered(part, "Dense"))
        for part in parts
    )
    for part in parts:
        part.require_empty()
    actor, critic = (with_nature_strides(body + head) for head in (policy, value))
    return Network(actor, answers.discrete(SavedTower.of(actor).last.outputs), critics=[critic])


def _c51_options(contents: Contents) -> dict[str, Any]:
    args = contents.tree.get("args")
    if not isinstance(args, dict) or "n_atoms" not in args:
        return {}
    support = {f"head.{end}": float(args[end]) for end in ("v_min", "v_max")}
    return {"head.kind": "c51", "head.atoms": int(args["n_atoms"])} | support


def _cleanrl_td3(
    actor: list[SavedLayer], critics: list[list[SavedLayer]], answers: Answers
) -> Network:
    """DDPG too. The tanh is mapped onto bounds that, unlike in torch's scripts, are not saved."""
    space = answers.box(SavedTower.of(actor).last.outputs, needs_bounds=True)
    options = {"head.kind": "deterministic", "critic.kind": "q"}
    return Network(actor, space, critics, raw_actions=True, options=options)


def _gymnax_blines(weights: LayerReader, answers: Answers) -> Network:
    critic = weights.layers(*modules.numbered(weights, "critic_fc"), "critic_fc_v")
    actor = weights.layers(*modules.numbered(weights, "Dense"))
    if actor:
        network = Network(actor, answers.discrete(SavedTower.of(actor).last.outputs))
    else:
        mean, std = weights.dense("actor_fc_mu"), weights.dense("actor_fc_scale")
        actor = [*weights.layers(*modules.numbered(weights, "actor_fc")), stacked(mean, std)]
        options = {"head.std_form": "softplus", "head.std_floor": 0.001}
        network = Network(actor, answers.box(mean.outputs), options=options)
    weights.require_empty()
    network.critics = [critic]
    answers.notes.append("Its layers are named and run as in the PPO of gymnax-blines.")
    return network


def _read_images(network: Network, answers: Answers) -> None:
    """CleanRL takes Atari's frames channels first. Flax's own convs take them last."""
    network.obs_space = frames = atari_frames(network.actor)
    layout = image_layout(SavedTower.of(network.actor), answers, "chw" if frames else "hwc")
    scale = pixel_scale(answers, 1 / 255 if frames else None)
    network.options |= {"encoder.layout": layout, "encoder.flatten": "hwc", "encoder.scale": scale}


FRAMEWORK = state_dict_framework(
    "Flax",
    _recognises,
    _network,
    count=_count,
    hint="The training script has the answers.",
    presses_fire=True,
)
