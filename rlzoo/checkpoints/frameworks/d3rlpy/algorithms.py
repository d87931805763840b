"""A .d3 file, or the state dicts of `save_model` with the params.json beside them."""

import json
from itertools import count, takewhile
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.answers import Answers, has_other_bounds
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.counting import ParameterCount, count_saved
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.d3rlpy.encoders import averaged, normaliser, through_encoder
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, by_quantile, stacked
from rlzoo.checkpoints.policy.network import Network, log_std_limits
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.errors import RebuildError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.leaves import size_of

#: Those whose `predict` is one pass through one network, or the mean of their Q-networks.
_READ = (
    *("awac", "bc", "cal_ql", "cql", "ddpg", "iql", "prdc", "rebrac", "sac", "td3", "td3_plus_bc"),
    *("dqn", "double_dqn", "nfq", "discrete_bc", "discrete_cql", "discrete_sac"),
)
_AIDS = ("log_temp", "log_alpha")
#: A Gaussian around the tanh of its mean, where that of SAC comes before the tanh.
_TANH_MEAN = {"head.mean_activation": "tanh", "head.rescale": True}


def _modules(contents: Contents) -> Contents:
    return contents.part("torch") if _is_d3(contents) else contents


def _is_d3(contents: Contents) -> bool:
    is_whole = isinstance(contents.tree, dict) and "torch" in contents.dicts
    return is_whole and isinstance(contents.tree.get("config"), str) and "version" in contents.tree


def _recognises(contents: Contents) -> bool:
    marks = ("q_funcs.0._encoder", "imitator._encoder", "policy._encoder._layers")
    return _is_d3(contents) or contents.has(*marks)


def _count(contents: Contents) -> ParameterCount:
    modules = _modules(contents)
    targets = [key for key in modules.dicts if key.startswith("targ_")]
    masks = [name for name in modules.tensors if name.endswith("._mask")]
    return count_saved(modules.tensors, targets=targets, buffers=masks, aids=_AIDS)


class _Algorithm:
    def __init__(self, contents: Contents, answers: Answers) -> None:
        self.modules, self.answers = _modules(contents), answers
        self.weights = LayerReader(self.modules.tensors)
        self.acting = next(filter(self.modules.has, ("policy", "imitator")), "q_funcs")
        if _is_d3(contents):
            self.config = RunConfig(contents.path, json.loads(contents.tree["config"]))
        else:
            self.config = find_config(contents.path, ["params.json"], self._describes, answers)
        self.params = self.config.part("config.params")

    def network(self) -> Network:
        self._require_one_pass()
        network = self._by_q_values() if self.acting == "q_funcs" else self._by_policy()
        if left := [name for name in self.weights.left if name.startswith(f"{self.acting}.")]:
            raise RebuildError(f"rlzoo has no place for its tensor {shorten(left[0])}")
        if isinstance(network.act_space, spaces.Box) and self.modules.has("q_funcs"):
            with optional_critic(self.answers):
                network.critics = self._q_networks("critic_encoder_factory")
                network.options["critic.kind"] = "q"
        self._observe(network)
        return network

    def _describes(self, config: RunConfig) -> bool:
        own = self.modules.under(self.acting)
        first = next(tensor for tensor in own.values() if tensor.dim() > 1 and len(tensor) > 1)
        return (
            bool(config.get("config.type")) and config.get("observation_shape")[0] == first.shape[1]
        )

    def _require_one_pass(self) -> None:
        has = self.modules.has
        # BCQ, BEAR and PLAS have a model of the data, and CRR chooses among sampled actions.
        is_more = has("vae_decoder", "targ_policy._mu") or (has("imitator") and has("q_funcs"))
        kind = self.config.get("config.type")
        if is_more or (self.config and kind not in _READ):
            name = f"algorithm, {shorten(kind)}," if kind else "algorithm"
            raise RebuildError(f"its {name} does not act by one pass through a policy or Q-network")

    def _q_networks(self, factory: str) -> list[list[Dense | Conv]]:
        weights, networks = self.weights, []
        for prefix in takewhile(weights.has, (f"q_funcs.{number}" for number in count())):
            last = weights.dense(f"{prefix}._fc")
            networks.append(through_encoder(weights, prefix, last, self.params.part(factory)))
            if weights.has(prefix):
                raise RebuildError("its Q-function is neither a mean nor fixed quantiles")
        return networks

    def _by_q_values(self) -> Network:
        answers, networks = self.answers, self._q_networks("encoder_factory")
        *hidden, last = averaged(networks)
        if len(networks) > 1:
            answers.notes.append(f"Its {len(networks)} Q-networks run as one, for their mean.")
        outputs, given = len(last.weight), answers.act
        if not self.config and given is None:
            about = f"its actions, as its {outputs} outputs may be several quantiles for each"
            answers.ask(Question(about, "act", (f"discrete:{outputs}",)))
        divides = isinstance(given, spaces.Discrete) and outputs % size_of(given) == 0
        actions = self.config.get("action_size", size_of(given) if given and divides else outputs)
        options: dict[str, Any] = {"head.kind": "q"}
        if (quantiles := outputs // actions) > 1:
            options = {"head.kind": "quantile", "head.quantiles": quantiles}
        layers = [*hidden, by_quantile(last, quantiles)]
        return Network(layers, answers.discrete(actions), options=options)

    def _by_policy(self) -> Network:
        weights, own, std = self.weights, self.acting, None
        is_gaussian = weights.has(f"{own}._mu")
        last = weights.dense(f"{own}._mu" if is_gaussian else f"{own}._fc")
        space = self._actions(last.outputs, is_gaussian or self.modules.has("targ_policy"))
        options: dict[str, Any] = {}
        if weights.has(f"{own}._logstd.weight"):
            last = stacked(last, weights.dense(f"{own}._logstd"))
            is_sac = own == "policy"
            options = log_std_limits(*((-20.0, 2.0) if is_sac else (-4.0, 15.0)))
            options |= {"head.kind": "squashed"} if is_sac else _TANH_MEAN
        elif is_gaussian:
            # A sigmoid keeps it within its limits, which is a tanh of half the value.
            std = weights.tensor(f"{own}._logstd") / 2
            limits = (-5.0, 2.0) if self.modules.has("value_func") else (-6.0, 0.0)
            options = log_std_limits(*limits) | _TANH_MEAN
            options |= {"head.log_std_bound": "tanh", "head.log_std_init": -1.0}
        elif isinstance(space, spaces.Box):
            options = {"head.kind": "deterministic"}
        factory = self.params.part(
            "actor_encoder_factory" if own == "policy" else "encoder_factory"
        )
        return Network(
            through_encoder(weights, own, last, factory), space, std=std, options=options
        )

    def _actions(self, size: int, is_continuous: bool) -> Space[Any]:
        answers, kind = self.answers, self.config.get("config.type")
        if not self.config:
            # Only an action scaler maps the tanh onto other bounds, and the config has that.
            if is_continuous:
                return answers.box(size, needs_bounds=True)
            if self.acting == "imitator":
                return answers.discrete_or_box(size, size, needs_bounds=True)
        if not self.config or kind.startswith("discrete_"):
            return answers.discrete(size)
        scaler = self.params.part("action_scaler")
        if scaler.get("type", "none") not in ("none", "min_max"):
            raise RebuildError(f"its action scaler is {shorten(scaler.get('type'))}")
        low, high = scaler.get("params.minimum", -1), scaler.get("params.maximum", 1)
        return answers.saved_box(*(np.broadcast_to(np.ravel(x), size) for x in (low, high)))

    def _observe(self, network: Network) -> None:
        answers, is_image = self.answers, isinstance(network.actor[0], Conv)
        if not self.config:
            if is_image:
                about = "the factor on its pixels, which is 1/255 with a pixel scaler"
                network.options["encoder.scale"] = answers.setting(
                    "encoder.scale", about, 1 / 255, 1
                )
            else:
                network.normalised = "any observation scaler is in the params.json of its run"
            if isinstance(network.act_space, spaces.Box) and has_other_bounds(network.act_space):
                about = "whether an action scaler maps the -1..1 of its tanh onto these bounds"
                if not answers.setting("head.rescale", about, True, False):
                    network.act_space = spaces.Box(-1, 1, network.act_space.shape)
            return
        shape, scaler = self.config.get("observation_shape"), self.params.part("observation_scaler")
        if scaler.get("type") == "pixel":
            network.obs_space = spaces.Box(0, 255, shape, np.uint8)
            network.options["encoder.scale"] = 1 / 255
        else:
            network.obs_space = spaces.Box(-np.inf, np.inf, shape)
        first = normaliser(scaler, shape)
        network.actor = [*first, *network.actor]
        network.critics = [[*first, *critic] for critic in network.critics]


FRAMEWORK = state_dict_framework(
    "d3rlpy",
    _recognises,
    lambda contents, answers: _Algorithm(contents, answers).network(),
    count=_count,
    hint="The params.json of its run has the answers: --set config=FILE.",
)
