"""CleanRL's scripts, known by what they call their layers. None of them writes a config."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import (
    NATURE,
    Network,
    SavedTower,
    atari_frames,
    with_strides,
)
from rlzoo.checkpoints.policy.outputs import with_unknown_outputs
from rlzoo.errors import RebuildError
from rlzoo.torch_tools.tensors import Tensors

_BUFFERS = ("atoms", "action_scale", "action_bias")
_CRITIC = ("fc1", "fc2", "fc3")
SUFFIX, DQN_WIDTHS = ".cleanrl_model", [120, 84]


def _ppo(weights: LayerReader, answers: Answers) -> Network:
    # ppo.py makes its critic first. PPO-PyTorch does not, and has the same keys for continuous
    # actions. A file that keeps no order also starts with the actor, and may be either.
    is_doubtful = next(iter(weights.left)).startswith("actor.") and not weights.has("network")
    trunk = weights.layers("network", "lstm")
    actor, critic = trunk + weights.layers("actor"), trunk + weights.layers("critic")
    network = _discrete_or_not(actor, answers, "stochastic", is_doubtful)
    network.critics, network.usual_activation = [critic], "relu" if trunk else "tanh"
    return network


def _discrete_or_not(
    actor: list[SavedLayer], answers: Answers, kind: str, is_doubtful: bool
) -> Network:
    """Other code has the names of a script for discrete actions, and may act otherwise."""
    is_box = isinstance(answers.act, spaces.Box) or SavedTower.of(actor).last.outputs == 1
    if not (is_doubtful or is_box):
        return _discrete(actor, answers, {"head.kind": kind})
    asked = with_unknown_outputs(actor, answers, scores=kind)
    return _with_frames(actor, asked.act_space, asked.options)


def _continuous_ppo(weights: LayerReader, answers: Answers) -> Network:
    actor = weights.layers("actor_mean")
    return Network(
        actor,
        answers.box(SavedTower.of(actor).last.outputs),
        critics=[weights.layers("critic")],
        std=weights.tensor("actor_logstd"),
        usual_activation="tanh",
        flattens=True,
        normalised="CleanRL's continuous PPO trains with some, and does not save them",
    )


def _dqn(weights: LayerReader, answers: Answers) -> Network:
    layers = weights.layers("network", "lstm", "q_func", norms=True)
    return _discrete_or_not(layers, answers, "q", is_doubtful=False)


def _c51(weights: LayerReader, answers: Answers) -> Network:
    atoms = weights.tensor("atoms")
    options = {"head.kind": "c51", "head.atoms": len(atoms)}
    options |= {"head.v_min": float(atoms[0]), "head.v_max": float(atoms[-1])}
    return _discrete(weights.layers("network"), answers, options, len(atoms))


def _discrete_sac(weights: LayerReader, answers: Answers) -> Network:
    return _discrete(weights.layers("conv", "fc1", "fc_logits"), answers, {})


def _td3(weights: LayerReader, answers: Answers) -> Network:
    actor = weights.layers("fc1", "fc2", "fc_mu")
    return _bounded(
        actor, SavedTower.of(actor).last.outputs, weights, answers, {"head.kind": "deterministic"}
    )


def _sac(weights: LayerReader, answers: Answers) -> Network:
    mean, log_std = weights.dense("fc_mean"), weights.dense("fc_logstd")
    options = {"head.kind": "squashed", "head.log_std_bound": "tanh"}
    limits = {"head.log_std_min": -5.0, "head.log_std_max": 2.0}
    actor = [*weights.layers("fc1", "fc2"), stacked(mean, log_std)]
    return _bounded(actor, mean.outputs, weights, answers, options | limits)


def _bounded(
    actor: list[SavedLayer],
    size: int,
    weights: LayerReader,
    answers: Answers,
    options: dict[str, Any],
) -> Network:
    scale, bias = (weights.tensor(name).flatten().expand(size) for name in _BUFFERS[1:])
    space = answers.saved_box(bias - scale, bias + scale)
    return Network(actor, space, raw_actions=True, options=options | {"critic.kind": "q"})


def _discrete(
    actor: list[SavedLayer], answers: Answers, options: dict[str, Any], atoms: int = 1
) -> Network:
    if (actions := SavedTower.of(actor).last.outputs // atoms) < 2:
        raise RebuildError("it has the names of CleanRL's layers, but only one discrete action")
    return _with_frames(actor, answers.discrete(actions), options)


def _with_frames(actor: list[SavedLayer], actions: Space[Any], options: dict[str, Any]) -> Network:
    actor = with_strides(actor, NATURE)
    network = Network(actor, actions, options=options)
    if isinstance(actor[0], Conv):
        network.obs_space = atari_frames(actor)
        network.options = options | {"encoder.scale": 1 / 255}
    return network


class _TrainingScript(NamedTuple):
    name: str
    #: The attributes of its network that hold tensors.
    parts: str
    read: Callable[[LayerReader, Answers], Network]


_SCRIPTS = (
    _TrainingScript("ppo", "actor critic", _ppo),
    _TrainingScript("ppo_atari", "network actor critic", _ppo),
    _TrainingScript("ppo_atari_lstm", "network lstm actor critic", _ppo),
    _TrainingScript("ppo_continuous_action", "actor_mean actor_logstd critic", _continuous_ppo),
    _TrainingScript("dqn", "network", _dqn),
    _TrainingScript("pqn_atari_envpool_lstm", "network lstm q_func", _dqn),
    _TrainingScript("c51", "network atoms", _c51),
    _TrainingScript("td3_continuous_action", "fc1 fc2 fc_mu action_scale action_bias", _td3),
    _TrainingScript(
        "sac_continuous_action", "fc1 fc2 fc_mean fc_logstd action_scale action_bias", _sac
    ),
    _TrainingScript("sac_atari", "conv fc1 fc_logits", _discrete_sac),
)


def _state_dicts(contents: Contents) -> list[Tensors]:
    """The state dicts, the actor's first. C51 saves it with its arguments, and TD3 in a tuple."""
    found: dict[str, Tensors] = {}
    for name, tensor in contents.tensors.items():
        start = re.match(r"(model_weights\.|\d+\.)?", name)
        assert start
        found.setdefault(start[0], {})[name[start.end() :]] = tensor
    return list(found.values())


def _is_hand_written(contents: Contents, tensors: Tensors) -> bool:
    """Much other code has an `actor` and a `critic`: in two state dicts, or as a Q(s, a)."""
    entries = contents.tree if isinstance(contents.tree, dict) else {}
    if any(isinstance(entries.get(part), dict) for part in ("actor", "critic")):
        return True
    firsts = (tensors.get(f"{part}.0.weight") for part in ("actor", "critic"))
    return len({first.shape[1:] for first in firsts if first is not None}) > 1


def _is_other_chain(contents: Contents, tensors: Tensors) -> bool:
    """Whether dense layers have only the commonest names, and not the form of a script's."""
    parts = {name.partition(".")[0] for name in tensors}
    weights = {name: x for name, x in tensors.items() if name.endswith(".weight")}
    if parts not in ({"network"}, {"actor", "critic"}) or any(
        x.dim() > 2 for x in weights.values()
    ):
        return False
    if PickledModule(contents.tree):
        # Its Sequentials say their activations.
        return True
    if contents.path.suffix == SUFFIX:
        return False
    if "network" in parts:
        return [len(x) for x in weights.values() if x.dim() == 2][:-1] != DQN_WIDTHS
    own = {name for name in weights if name.startswith("actor.")}
    return own != {f"actor.{2 * place}.weight" for place in range(len(own))}


def _script(contents: Contents) -> _TrainingScript | None:
    actor, *critics = _state_dicts(contents)
    if _is_hand_written(contents, actor) or _is_other_chain(contents, actor):
        return None
    if not all(re.fullmatch(r"\w+(\.\d+)?(\.\w+)?", name) for name in actor):
        return None
    parts = [{name.partition(".")[0] for name in each} for each in (actor, *critics)]
    if critics and ("action_scale" not in actor or any(own != set(_CRITIC) for own in parts[1:])):
        return None
    return next((script for script in _SCRIPTS if set(script.parts.split()) == parts[0]), None)


def _count(contents: Contents) -> ParameterCount:
    return count_saved(
        contents.tensors, buffers=[n for n in contents.tensors if n.endswith(_BUFFERS)]
    )


def _network(contents: Contents, answers: Answers) -> Network:
    script, (actor, *critics) = _script(contents), map(LayerReader, _state_dicts(contents))
    assert script is not None
    network = script.read(actor, answers)
    actor.require_empty()
    if critics:
        network.critics = [critic.layers(*_CRITIC) for critic in critics]
    if any(SavedTower.of(critic).last.outputs != 1 for critic in network.critics):
        raise RebuildError(
            "it has the names of CleanRL's layers, but its critic gives several values"
        )
    answers.notes.append(f"Its layers are named and run as in CleanRL's {script.name}.py.")
    return network


FRAMEWORK = state_dict_framework(
    "CleanRL",
    lambda contents: _script(contents) is not None,
    _network,
    count=_count,
    hint="The training script has the answers, or give it as MODEL with --weights.",
    presses_fire=True,
    statistics_clip=10.0,
)
