"""Finding the actor and the critics in a policy's or an algorithm's tensors."""

import re
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.containers.pickled_values import as_array, as_setting
from rlzoo.checkpoints.containers.pickles import as_dict
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.frameworks.tianshou.actions import ContinuousHead
from rlzoo.checkpoints.frameworks.tianshou.nets import (
    NetReader,
    NoisyDense,
    require_standard,
)
from rlzoo.checkpoints.policy.draft import take_activation
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import (
    Conv,
    Dense,
    Normaliser,
    SavedLayer,
    are_equal,
    by_quantile,
    stacked,
)
from rlzoo.checkpoints.policy.network import Network, SavedTower, atari_frames
from rlzoo.errors import RebuildError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.leaves import size_of
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import COPY, CRITIC, says

_ACTOR = re.compile(
    r"(?P<prefix>(policy\.)?(actor|model)\.)"
    r"(model\.model\.0\.|nn\.weight_ih_l0|net\.0\.0\.weight|[QV]\.(model\.)?0\.)"
    r"|(?P<above>(policy\.)?((actor|model)\.)?)preprocess\.(model\.model|module|net|nn)\."
)
_CRITICS = ("critic.", "critic1.", "critic2.", "critics.")
_CONSTANTS = ("support", "tau_hat", "eps_p", "eps_q")
_AIDS = re.compile(r".*(disc_net|log_alpha)")
_MANY_ACTIONS = 50
_STATISTICS = "env_obs_rms.pkl"


@dataclass(frozen=True)
class _PolicyTensors:
    #: Without what DataParallelNet adds to their names.
    tensors: Tensors
    actor: str
    whole: PickledModule


def _policy(contents: Contents) -> _PolicyTensors | None:
    """Find the policy. Tianshou's examples save it alone, or in a dict with other things."""
    parts = [contents.part(key) for key in contents.dicts[:8]]
    # In a flat file the first name may be that of a dict, or of the policy's own `model`.
    for part in [contents, *parts] if contents.flat else [*parts, contents]:
        own = part.tensors
        tensors = {re.sub(r"\bnet\.module\.", "", n): x for n, x in own.items()}
        if found := next(filter(None, map(_ACTOR.match, tensors)), None):
            return _PolicyTensors(
                tensors, found["prefix"] or found["above"], PickledModule(part.tree)
            )
    return None


def _count(contents: Contents) -> ParameterCount:
    tensors = contents.tensors
    copies = [name for name in tensors if "_actor_critic." in name]
    # A shared trunk does not share storage if the tensors were copied one by one.
    trunks: dict[str, list[str]] = {}
    for name in (name for name in tensors if ".preprocess." in name and name not in copies):
        trunks.setdefault(name.partition(".preprocess.")[0], []).append(name)
    online = [names for owner, names in trunks.items() if not says(owner, COPY)]
    for first, second in combinations(online[:8], 2):
        is_actors = not (says(first[0], CRITIC) and says(second[0], CRITIC))
        if is_actors and are_equal(*([tensors[n] for n in names] for names in (first, second))):
            copies += second
    return count_saved(
        tensors,
        targets=list(dict.fromkeys(filter(None, map(_target_of, tensors)))),
        buffers=[name for name in tensors if name.endswith(_CONSTANTS)],
        copies=copies,
        aids=list(dict.fromkeys(found[0] for found in map(_AIDS.match, tensors) if found)),
    )


def _target_of(name: str) -> str | None:
    """The target network that a tensor is in. It need not lie beside its original."""
    modules = name.split(".")[:-1]
    ends = (end for end, module in enumerate(modules, 1) if says(module, COPY))
    return next((".".join(modules[:end]) for end in ends), None)


def _network(contents: Contents, answers: Answers) -> Network:
    policy = _policy(contents)
    assert policy is not None
    weights, prefix = LayerReader(policy.tensors), policy.actor
    require_standard(policy.whole.at(prefix))
    nets = NetReader(weights, policy.whole, take_activation(answers))
    critics = _critics(nets, answers)
    if any(weights.has(prefix + part) for part in ("last", "mu")):
        network = _actor(nets, policy, critics, answers)
    else:
        network = replace(_net(nets, policy, answers), critics=critics)
    if left := [name for name in weights.left if name.startswith(prefix)]:
        raise RebuildError(f"rlzoo has no place for its tensor {shorten(left[0])}")
    if weights.has("vae") or weights.has("imitator"):
        raise RebuildError("its actions also depend on a model of its training data")
    network.activation = nets.activation
    _observe(network, contents, policy, answers)
    return network


def _critics(nets: NetReader, answers: Answers) -> list[list[SavedLayer]]:
    critics = []
    try:
        for prefix in (prefix for prefix in _CRITICS if nets.weights.has(prefix[:-1])):
            critics.append(nets.trunk(f"{prefix}preprocess.") + nets.head(f"{prefix}last"))
            SavedTower.of(critics[-1])
            if nets.weights.has(prefix[:-1]):
                raise RebuildError("it is not one of Tianshou's usual critics")
    except RebuildError as error:
        answers.notes.append(f"The critic is left out of the model, since {error}.")
        return []
    return critics


def _actor(
    nets: NetReader, policy: _PolicyTensors, critics: list[list[SavedLayer]], answers: Answers
) -> Network:
    weights, prefix = nets.weights, policy.actor
    is_gaussian = weights.has(f"{prefix}mu")
    trunk = nets.trunk(f"{prefix}preprocess.") or nets.trunk(prefix)
    head = nets.head(prefix + ("mu" if is_gaussian else "last"))
    size, actor = SavedTower.of(head).last.outputs, policy.whole.at(prefix)
    if not actor and _ends_bare(trunk, size, answers):
        critics = [_with_bare_layer(critic, trunk) for critic in critics]
        trunk = _with_bare_layer(trunk, trunk)
    owner = policy.whole.at("policy") or (policy.whole if prefix else PickledModule())
    continuous = ContinuousHead(owner, actor, answers, size)
    off_policy = any(re.match(r"critic\w*_old\.", name) for name in policy.tensors)
    std, options = None, {"critic.kind": "q"} if off_policy else {}
    if is_gaussian:
        has_critic = any(name.startswith(_CRITICS) for name in policy.tensors)
        space, formula = continuous.gaussian(off_policy if has_critic else None)
        if sigma := nets.head(f"{prefix}sigma"):
            if len(sigma) > 1:
                raise RebuildError("its means and its stds have hidden layers of their own")
            head = [stacked(*head, *sigma)]
            formula |= {"head.log_std_min": -20.0, "head.log_std_max": 2.0}
        else:
            std = weights.tensor(f"{prefix}sigma_param")
    elif _is_continuous(policy, SavedTower.of(trunk + head), critics, answers):
        space, formula = continuous.deterministic()
    else:
        space, formula, options = answers.discrete(size), {}, {}
    formula = {"critic.kind": "value"} | options | formula
    network = Network(trunk + head, space, critics, std=std, options=formula)
    network.raw_actions = formula.get("head.rescale") is False
    return network


def _ends_bare(trunk: list[SavedLayer], actions: int, answers: Answers) -> bool:
    """A Net that was given an action_shape has the same names, and no last activation."""
    dense = [layer for layer in trunk if isinstance(layer, Dense)]
    if len(dense) < max(len(trunk), 2):
        return False
    key, (before, last) = "config.action_shape", dense[-2:]
    if last.outputs == actions or (before.norm and not last.norm):
        about = "whether its preprocess Net had an action_shape, and so no last activation"
        return bool(answers.setting(key, about, last.outputs, 0))
    answers.assume(
        key,
        "Its preprocess Net is taken to have had no action_shape and no softmax, its defaults. "
        f"For an action_shape, --set {key}={last.outputs}.",
    )
    return bool(answers.options.pop(key, 0))


def _with_bare_layer(layers: list[SavedLayer], trunk: list[SavedLayer]) -> list[SavedLayer]:
    """With no activation where the actor's preprocess Net ends, if these start with its like."""
    *_, last = trunk
    end = len(trunk) - 1
    if len(layers) <= end or layers[end].tensors[0].shape != last.tensors[0].shape:
        return layers
    return [
        replace(layer, activation="none") if n == end and isinstance(layer, Dense) else layer
        for n, layer in enumerate(layers)
    ]


def _is_continuous(
    policy: _PolicyTensors, side: SavedTower, critics: list[list[SavedLayer]], answers: Answers
) -> bool:
    """Discrete and deterministic actors have the same keys."""
    if actor := policy.whole.at(policy.actor):
        return actor.get("softmax_output") is None
    size = side.last.outputs
    if critics and SavedTower.of(critics[0]).inputs == side.inputs + size:
        return True
    return isinstance(answers.discrete_or_box(size, size, needs_bounds=True), spaces.Box)


def _net(nets: NetReader, policy: _PolicyTensors, answers: Answers) -> Network:
    """A network that gives Q-values, or for a plain policy gradient, the actions' scores."""
    prefix, tensors = policy.actor, policy.tensors
    trunk = nets.trunk(prefix)
    activation = _dueling_activation(nets, prefix, answers)
    actor, value = (trunk + nets.mlp(prefix + stream, activation) for stream in "QV")
    dueling = value if len(value) > len(trunk) else []
    options: dict[str, Any] = {"head.kind": "q" if prefix.endswith("model.") else "stochastic"}
    outputs, points = SavedTower.of(actor).last.outputs, 1
    if (support := tensors.get("support", tensors.get("policy.support"))) is not None:
        points, limits = len(support), {"head.v_min": support[0], "head.v_max": support[-1]}
        options = {"head.kind": "c51", "head.atoms": points}
        options |= {key: float(limit) for key, limit in limits.items()}
    elif options["head.kind"] == "q" and (points := _quantiles(policy, outputs, answers)) > 1:
        options = {"head.kind": "quantile", "head.quantiles": points}
        actor[-1] = by_quantile(actor[-1], points)
    if any(isinstance(layer, NoisyDense) for layer in actor):
        options["head.noisy"] = True
    return Network(actor, answers.discrete(outputs // points), dueling=dueling, options=options)


def _dueling_activation(nets: NetReader, prefix: str, answers: Answers) -> str:
    """The streams have their own, which is ReLU unless dueling_param says otherwise."""
    has_hidden = nets.weights.has(f"{prefix}Q.model.2")
    if has_hidden and not nets.whole and nets.activation not in (None, "relu"):
        about = "the activation of its dueling streams"
        return str(answers.setting("head.activation", about, "relu", nets.activation))
    return "relu"


def _quantiles(policy: _PolicyTensors, outputs: int, answers: Answers) -> int:
    if "tau_hat" in policy.tensors:
        return policy.tensors["tau_hat"].numel()
    # From version 2, QR-DQN's policy alone looks like DQN's with very many actions.
    space = answers.act or policy.whole.space("action_space")
    if space is None and outputs > _MANY_ACTIONS:
        about = f"its actions, as its {outputs} outputs may be several quantiles for each"
        answers.ask(Question(about, "act", (f"discrete:{outputs}",)))
    is_divided = isinstance(space, spaces.Discrete) and outputs % size_of(space) == 0
    return outputs // size_of(space) if space and is_divided and outputs > _MANY_ACTIONS else 1


def _observe(
    network: Network, contents: Contents, policy: _PolicyTensors, answers: Answers
) -> None:
    if isinstance(network.actor[0], Conv):
        wrapper = policy.whole.at(f"{policy.actor}preprocess") or policy.whole.at(policy.actor)
        scaled = any(
            ".module.net." in f".{n}" for n in policy.tensors if n.startswith(policy.actor)
        )
        found = 1 / (wrapper.get("denom") or 255) if scaled else None
        about = "the factor on its pixels, in the network or by scale_obs"
        network.options["encoder.scale"] = answers.setting(
            "encoder.scale", about, 1, 1 / 255, found=found
        )
        network.obs_space = atari_frames(network.actor)
    else:
        owner = policy.whole.at("policy") or policy.whole
        if isinstance(own := owner.space("observation_space"), spaces.Box):
            network.obs_space = own
    if isinstance(contents.tree, dict) and contents.tree.get("obs_rms") is not None:
        normaliser = _normaliser(as_dict(contents.tree["obs_rms"]))
        network.actor = [normaliser, *network.actor]
        network.critics = [[normaliser, *critic] for critic in network.critics]
        network.dueling = network.dueling and [normaliser, *network.dueling]
    elif not (isinstance(network.actor[0], Conv) or contents.path.with_name(_STATISTICS).exists()):
        answers.notes.append(
            "It holds no observation statistics, and Tianshou uses none by default. If it was "
            "trained under VectorEnvNormObs, give its obs_rms with --normalize."
        )


def _normaliser(statistics: dict[Any, Any]) -> Normaliser:
    mean, var, count = (torch.tensor(as_array(statistics[n])) for n in ("mean", "var", "count"))
    eps, clip = (as_setting(statistics.get(name)) for name in ("eps", "clip_max"))
    return Normaliser(mean, var, eps, clip=clip or None, count=count)


FRAMEWORK = state_dict_framework(
    "Tianshou",
    lambda contents: _policy(contents) is not None,
    _network,
    count=_count,
    hint="The training script has the answers, and so has a policy that was saved whole.",
    statistics_file=_STATISTICS,
)
