"""rsl_rl 1 to 6: a normaliser, an RNN and an MLP for each side. The action is the raw mean."""

from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.frameworks.rsl_rl.parts import (
    BOTH_SIDES,
    RANGE,
    SPELLINGS,
    flattening,
    with_head,
    with_images,
)
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Normaliser, PerKey, SavedLayer, activated
from rlzoo.checkpoints.policy.network import BY_CONFIG, Network, SavedTower
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.errors import RebuildError

_CONFIGS = ("params/agent.yaml", "agent.yaml", "../params/agent.yaml", "*.y*ml")
_CLASSES = (
    *("ActorCritic", "ActorCriticRecurrent", "ActorCriticCNN", "StudentTeacher"),
    *("StudentTeacherRecurrent", "MLPModel", "RNNModel", "CNNModel", "MLP"),
)
_AIDS = ("rnd_state_dict", "discriminator_state_dict", "log_alpha")


@dataclass(frozen=True)
class _Keys:
    """Where the parts of one side are. `own` is what the names of its other tensors start with."""

    role: str
    own: str
    mlp: str
    rnn: str
    normalisers: tuple[str, ...]

    @classmethod
    def of(cls, contents: Contents, role: str) -> "_Keys | None":
        if found := cls.inside(contents, role, f"{role}_state_dict."):
            return found
        # Up to version 3 one module holds both sides, and people save it alone too.
        own = BOTH_SIDES if contents.has(BOTH_SIDES[:-1]) else ""
        if f"{own}{role}.0.weight" not in contents.tensors:
            return None
        beside = ("critic_obs", "privileged_obs") if role == "critic" else ("obs",)
        normalisers = (f"{own}{role}_obs_normalizer", *(f"{b}_norm_state_dict" for b in beside))
        return cls(role, own, own + role, f"{own}memory_{role[0]}.rnn", normalisers)

    @classmethod
    def inside(cls, contents: Contents, role: str, own: str) -> "_Keys | None":
        keys = cls(role, own, f"{own}mlp", f"{own}rnn.rnn", (f"{own}obs_normalizer",))
        return keys if contents.has(keys.mlp) else None

    @property
    def apart(self) -> bool:
        """Whether it has a state dict to itself, as from version 4."""
        return self.own not in ("", BOTH_SIDES)


def _actor(contents: Contents) -> _Keys | None:
    return _Keys.of(contents, "actor") or _Keys.of(contents, "student")


def _recognises(contents: Contents) -> bool:
    if (actor := _actor(contents)) is None:
        return False
    # Many hand-written networks have an `actor` and a `critic` too.
    marks = [actor.own + "std", actor.rnn, *actor.normalisers]
    return actor.apart or _is_run(contents) or contents.has(*marks)


def _is_run(contents: Contents) -> bool:
    return isinstance(contents.tree, dict) and {"iter", "infos"} <= contents.tree.keys()


def _is_intact_version_3(contents: Contents) -> bool:
    """Whether it is a whole file of version 3. People take the std out before deploying one."""
    return (
        _is_run(contents)
        and contents.has(f"{BOTH_SIDES}critic")
        and not contents.has("obs_norm_state_dict")
    )


def _count(contents: Contents) -> ParameterCount:
    constants = [n for n in contents.tensors if n.endswith(RANGE) or not _is_in_network(n)]
    return count_saved(contents.tensors, buffers=constants, aids=_AIDS)


def _is_in_network(name: str) -> bool:
    return not name.startswith(("infos.", "max_abs_return", "return_normalizer_state_dict."))


def _network(contents: Contents, answers: Answers) -> Network:
    keys = _actor(contents)
    assert keys is not None
    own = {n: x for n, x in contents.tensors.items() if n.startswith((keys.own, *keys.normalisers))}
    weights = LayerReader(own)
    widths = [len(x) for n, x in own.items() if n.startswith(f"{keys.mlp}.") and x.dim() == 2][:-1]
    config = find_config(contents.path, _CONFIGS, lambda c: _describes(c, keys, widths), answers)
    settings = _settings(config, keys.role)
    if isinstance(settings.data, dict):
        answers.arguments |= settings.data | {"obs_groups": _runner(config).get("obs_groups")}
    actor, options = _side(weights, keys, config, answers, contents.keeps_order)
    if isinstance(actor[0], PerKey) and not options:
        options = {"encoder.flatten": flattening(SavedTower.of(actor), answers)}
    intact, clip = _is_intact_version_3(contents), config.limit("clip_actions")
    network = with_head(weights, keys.own, actor, settings, answers, intact=intact, clip=clip)
    network.options, network.reads = network.options | options, _groups(config, keys.role)
    network.activation, network.usual_activation = _activation(contents, settings, answers), "elu"
    network.normalised = BY_CONFIG if _normalises(config, keys.role) else ""
    if (last := _last_activation(settings)) != "none":
        if network.std is None and network.options.get("head.kind") != "deterministic":
            raise RebuildError(f"its doubled last layer passes through {last}")
        network.options["head.mean_activation"] = last
    # Whatever else the actor's module holds may take part in acting.
    for other in ("critic", "teacher"):
        parts = (other, f"memory_{other[0]}", f"{other}_obs_normalizer", f"{other}_cnns")
        weights.take(*(keys.own + part for part in parts))
    weights.require_empty()
    with optional_critic(answers):
        _add_critics(network, contents, config, answers)
    settings.require_known("class_name", _CLASSES, _own_class(keys, network))
    settings.require_known("network_cfg.class_name", _CLASSES, "MLP")
    _explain(contents, keys, answers)
    return network


def _own_class(keys: _Keys, network: Network) -> str:
    """rsl_rl's name for a model with these layers."""
    is_recurrent = SavedTower.of(network.actor).core is not None
    if keys.apart:
        return "RNNModel" if is_recurrent else "MLPModel"
    plain = "ActorCritic" if keys.role == "actor" else "StudentTeacher"
    return f"{plain}Recurrent" if is_recurrent else plain


def _explain(contents: Contents, keys: _Keys, answers: Answers) -> None:
    if keys.role == "student":
        answers.notes.append("The model is the student. The teacher is only counted.")
    if not (_is_run(contents) or keys.apart):
        answers.assume(
            "head.mean_activation",
            "It has rsl_rl's names, so its last layer is taken to give the action as it is. If a "
            "tanh follows, --set head.mean_activation=tanh.",
        )


def _side(
    weights: LayerReader, keys: _Keys, config: RunConfig, answers: Answers, keeps_order: bool
) -> tuple[list[SavedLayer], dict[str, Any]]:
    """Its layers, and the options that its convs need."""
    layers: list[SavedLayer] = []
    for prefix in filter(weights.has, keys.normalisers):
        mean, std = weights.tensor(f"{prefix}._mean"), weights.tensor(f"{prefix}._std")
        weights.take(f"{prefix}._var")
        seen = next(iter(weights.take(f"{prefix}.count")), None)
        layers.append(Normaliser(mean[0], std[0].square(), 0.01, "std", count=seen))
    prefix, options = "" if keys.apart else f"{keys.role}_", dict[str, Any]()
    if weights.has(cnns := f"{keys.own}{prefix}cnns"):
        own = _settings(config, keys.role).part(f"{prefix}cnn_cfg")
        groups = _groups(config, keys.role)
        keyed, options = with_images(weights, cnns, layers, groups, own, answers, keeps_order)
        layers = [keyed]
    return layers + weights.layers(keys.rnn, keys.mlp), options


def _add_critics(network: Network, contents: Contents, config: RunConfig, answers: Answers) -> None:
    weights, one = LayerReader(contents.tensors), _Keys.of(contents, "critic")
    # SAC has a list of them.
    listed = (_Keys.inside(contents, "critic", f"critic_state_dict.{n}.") for n in count())
    sides = [one] if one else list(takewhile(bool, listed))
    critics = [
        _side(weights, keys, config, answers, contents.keeps_order)[0] for keys in sides if keys
    ]
    if weights.has("critic_state_dict"):
        raise RebuildError("it has more than a normaliser, an RNN and dense layers")
    if contents.has("critic_state_dict"):
        settings = _settings(config, "critic")
        if (last := _last_activation(settings)) != "none":
            raise RebuildError(f"its output passes through {last}")
        own = settings.hidden_activation("activation", SPELLINGS)
        critics = [activated(critic, own) for critic in critics]
    network.critics, network.raw_actions = critics, True
    network.options = network.options | {"critic.kind": "value" if one else "q"}


def _runner(config: RunConfig) -> RunConfig:
    return config.part("runner") if config.get("runner.algorithm") else config


def _groups(config: RunConfig, role: str) -> list[str]:
    groups = _runner(config).part("obs_groups")
    return list(map(str, groups.get(role) or groups.get("policy", [])))


def _settings(config: RunConfig, role: str) -> RunConfig:
    """The config of the actor or the critic. From version 4 each has its own."""
    config = _runner(config)
    own = config.part(role if config.get(role) else "policy")
    if not (network := own.get("network_cfg")):
        return own
    # The model's own widths and activation are then ignored.
    stated = {key: network.get(key) for key in ("hidden_dims", "last_activation")}
    return replace(own, data=own.data | stated | {"activation": network.get("activation", "elu")})


def _last_activation(settings: RunConfig) -> str:
    return settings.activation(settings.get("last_activation"), SPELLINGS) or "none"


def _normalises(config: RunConfig, role: str) -> bool:
    """Whether the config normalises observations, by the newest such setting that it has."""
    settings, oldest = _settings(config, role), _runner(config).get("empirical_normalization")
    older = settings.get(f"{role}_obs_normalization", oldest)
    return settings.get("obs_normalization", older) is True


def _describes(config: RunConfig, keys: _Keys, widths: list[int]) -> bool:
    settings = _settings(config, keys.role)
    stated = settings.get("hidden_dims") or settings.get(f"{keys.role}_hidden_dims")
    if not isinstance(stated, list):
        return settings.get("activation") is not None
    # -1 stands for the width of the input.
    return len(stated) == len(widths) and all(
        a in (b, -1) for a, b in zip(stated, widths, strict=True)
    )


def _activation(contents: Contents, settings: RunConfig, answers: Answers) -> str | None:
    name = settings.hidden_activation("activation", SPELLINGS)
    signs = ("_state_dict.mlp.", "_normalizer.", "privileged_obs_norm", "log_std", "student.")
    is_crelu = name and str(settings.get("activation")).lower() == "crelu"
    if is_crelu and not any(sign in key for key in contents.tensors for sign in signs):
        if "encoder.activation" not in answers.options:
            about = "what its config's crelu is, which was ReLU in rsl_rl 1 and is CELU from 2.2"
            answers.setting("encoder.activation", about, "relu", "celu")
        return None
    return name


FRAMEWORK = state_dict_framework(
    "rsl_rl",
    _recognises,
    _network,
    count=_count,
    hint="Isaac Lab's params/agent.yaml is read if it lies in the checkpoint's folder.",
)
