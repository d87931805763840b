"""An skrl agent's network. Its action is the mean or the output itself, and is not rescaled."""

from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.frameworks.skrl import roles
from rlzoo.checkpoints.frameworks.skrl.definitions import ModelDefinition
from rlzoo.checkpoints.frameworks.skrl.roles import SCALERS, Scalers
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Normaliser, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import (
    BY_CONFIG,
    RAW_MEAN,
    Network,
    SavedTower,
    log_std_limits,
)
from rlzoo.checkpoints.policy.observations import image_layout
from rlzoo.checkpoints.policy.placement import optional_critic
from rlzoo.checkpoints.statistics import WHOLE, MeanVar, Statistics
from rlzoo.errors import RebuildError, shorten
from rlzoo.questions import Question
from rlzoo.vocabulary import LOG_STD, says

_CONFIGS = ("../params/agent.yaml", "params/agent.yaml", "*.y*ml")


def observation_scaler(contents: Contents, key: str) -> Statistics | None:
    """The scaler before an agent's policy, also where only the user's class can run that.

    Of several agents, it is that of the one whose policy `key` names.
    """
    agent = key.partition(".")[0]
    if f"{agent}." in roles.agents(contents):
        contents = contents.part(agent)
    if roles.agents(contents) != [""]:
        return None
    answers = Answers(contents.path)
    config = find_config(contents.path, _CONFIGS, lambda found: found.get("agent"), answers)
    if (scaler := Scalers(contents, config, 0, answers).of_observation()) is None:
        return None
    moments = {WHOLE: MeanVar(scaler.mean.double().numpy(), scaler.var.double().numpy())}
    return Statistics(contents.path.name, moments, scaler.eps, "std", scaler.clip)


class _Agent:
    def __init__(self, contents: Contents, answers: Answers) -> None:
        self.answers = answers
        #: Whether the file is one model, with no scaler beside it.
        self.is_alone = False
        self.contents = self._with_roles(contents)
        self.role = next(filter(self.contents.has, roles.ACTORS))
        weights = LayerReader(self.contents.under(self.role))
        self.log_std = next(iter(weights.take(*filter(self._is_log_std, weights.left))), None)
        self.modules = roles.modules_of(weights, contents.keeps_order)
        self.value: list[SavedLayer] = []
        value = self.contents.under("value")
        if not value or roles.is_shared(value, self.contents.under(self.role)):
            self.modules, self.value = roles.split_shared(self.modules)
            if value and not self.value:
                raise RebuildError(
                    "its shared model has no layer whose name says that it is the value"
                )
        stds = [name for name in self.modules if roles.part_of(name) == "std"]
        self.std_layers = [self.modules.pop(name) for name in stds]
        self.layers = [layer for layers in self.modules.values() for layer in layers]
        self.config = find_config(contents.path, _CONFIGS, self._describes, answers)
        self.definition = self._definition(self.config, self.role)
        self.scalers = Scalers(
            self.contents, self.config, SavedTower.of(self.layers).last.outputs, answers
        )

    def network(self) -> Network:
        layers = self.definition.applied(self.layers) if self.definition else self.layers
        network = self._acting(layers)
        network.actor = self.scalers.of_policy(self.definition, layers) + list(network.actor)
        if self.scalers.is_missing(self.definition):
            network.normalised = BY_CONFIG
        elif self.is_alone and not self.config.get("agent"):
            network.normalised = "it is one model of an agent, whose scaler is saved apart"
        network.flattens = True
        is_on_policy = self.contents.has("value") or self.value
        network.usual_activation = "elu" if is_on_policy else "relu"
        network.options |= self._reading(network)
        with optional_critic(self.answers):
            self._add_critics(network, layers)
        if not self.definition and len(self.modules.keys() - {"policy_layer"}) > 1:
            self.answers.notes.append(f"Its layers are taken to run as: {', '.join(self.modules)}.")
        if self.contents.has("value_preprocessor"):
            self.answers.notes.append(
                "Its value is in the normalised units that it was trained in."
            )
        return network

    def _with_roles(self, contents: Contents) -> Contents:
        """A single model gets the scalers that were saved beside it, under the same tag."""
        if (agents := roles.agents(contents)) == [""]:
            return contents
        if agents:
            names = shorten(", ".join(agent[:-1] for agent in agents), 200)
            raise RebuildError(f"it holds the agents {names}. Choose one with --module")
        name = contents.path.name
        role = next((role for role in roles.ACTORS if role in name), None)
        if role is None and name.startswith(("value_", "critic_", "best_value", "best_critic")):
            raise RebuildError("it is a critic, and not a policy")
        tensors = {f"{role or 'policy'}.{key}": x for key, x in contents.tensors.items()}
        for scaler in SCALERS if role else ():
            if (beside := contents.path.with_name(name.replace(str(role), scaler, 1))).is_file():
                found = open_contents(beside)
                if found is None:
                    raise RebuildError(f"its scaler's file, {beside.name}, cannot be read")
                tensors |= {f"{scaler}.{key}": x for key, x in found.tensors.items()}
                self.answers.notes.append(f"The statistics of {beside.name} are folded in.")
        self.is_alone = len(tensors) == len(contents.tensors)
        return replace(contents, tree=tensors, flat=True, sorts_names=not contents.keeps_order)

    @staticmethod
    def _is_log_std(name: str) -> bool:
        return "." not in name and says(name, LOG_STD)

    def _definition(self, config: RunConfig, role: str) -> ModelDefinition:
        is_old = not any(map(roles.is_container, self.modules))
        return ModelDefinition(config.part(f"models.{role}"), has_defaults=is_old)

    def _describes(self, config: RunConfig) -> bool:
        definition = self._definition(config, self.role)
        return bool(definition) and definition.fits(self.layers)

    def _reading(self, network: Network) -> dict[str, Any]:
        options = self.definition.reading() if self.definition else {}
        side, answers = SavedTower.of(network.actor), self.answers
        if layout := image_layout(side, answers, options.get("encoder.layout", "chw")):
            options["encoder.layout"] = layout
            if not self.definition and (answers.obs is None or answers.obs.dtype == "uint8"):
                about = "the factor on its pixels"
                options["encoder.scale"] = answers.setting("encoder.scale", about, 1 / 255, 1.0)
        if options.get("encoder.scale", 1) != 1 and isinstance(network.actor[0], Normaliser):
            raise RebuildError("it scales its input after its scaler")
        return options

    def _acting(self, layers: list[SavedLayer]) -> Network:
        answers, settings, last = self.answers, self.definition.config, SavedTower.of(layers).last
        kind = str(settings.get("class", "")).lower()
        if self.role == "q_network":
            if self.definition and self.definition.output(last) != ("none", 1):
                answers.notes.append(
                    "Its Q-values are shown before its output activation and factor."
                )
            return Network(layers, self._discrete(last.outputs, kind), options={"head.kind": "q"})
        is_gaussian = self.log_std is not None or bool(self.std_layers)
        has_q = any(map(self.contents.has, roles.Q_CRITICS))
        if is_gaussian or has_q or "deterministic" in kind:
            clips = settings.get("clip_mean_actions" if is_gaussian else "clip_actions", False)
            space = answers.box(last.outputs, needs_bounds=bool(clips))
        elif "categorical" in kind:
            space = self._discrete(last.outputs, kind)
        else:
            space = answers.discrete_or_box(last.outputs, last.outputs)
        if not isinstance(space, spaces.Box):
            return Network(layers, self._checked_logits(space, layers))
        options = self._mean(layers, has_q)
        if not is_gaussian:
            return Network(layers, space, options=RAW_MEAN | options)
        if settings.get("clip_log_std", True):
            limits = settings.get("min_log_std", -20), settings.get("max_log_std", 2)
            options |= log_std_limits(*map(float, limits))
        if self.std_layers:
            [[std]] = self.std_layers
            return Network([*layers[:-1], stacked(last, std)], space, options=options)
        assert self.log_std is not None
        return Network(layers, space, std=self.log_std, options=options)

    def _discrete(self, outputs: int, kind: str) -> Any:
        if "multicategorical" in kind and self.answers.act is None:
            example = f"MultiDiscrete([{outputs // 2},{outputs - outputs // 2}])"
            about = f"how its {outputs} logits divide into discrete actions, for example"
            self.answers.ask(Question(about, "act", (example,)))
        return self.answers.discrete(outputs)

    def _checked_logits(self, space: Any, layers: list[SavedLayer]) -> Any:
        if self.definition:
            activation, scale = self.definition.output(SavedTower.of(layers).last, logits=True)
            gives_logits = self.definition.config.get("unnormalized_log_prob", True)
            if (activation, scale) != ("none" if gives_logits else "softmax", 1):
                raise RebuildError(f"its logits pass through {activation} * {scale:g}")
        return space

    def _mean(self, layers: list[SavedLayer], has_q: bool) -> dict[str, Any]:
        key = "head.mean_activation"
        if self.definition:
            activation, scale = self.definition.output(SavedTower.of(layers).last)
            return {key: activation, "head.mean_scale": scale}
        # skrl's own examples of SAC, TD3 and DDPG mostly end in a tanh, as its older shared
        # models do by default. Its other examples of PPO mostly do not.
        usual = ("tanh", "none") if has_q or "mean_net" in self.modules else ("none", "tanh")
        about = "the activation of its output (a factor on that is head.mean_scale)"
        return {key: self.answers.setting(key, about, *usual)}

    def _add_critics(self, network: Network, acting: list[SavedLayer]) -> None:
        if self.value:
            _require_plain(self._definition(self.config, "value"), self.value)
            # The trunk's layers, with what the YAML says of them.
            known = dict(zip(self.layers, acting, strict=True))
            start = [layer for layer in network.actor[:1] if isinstance(layer, Normaliser)]
            network.critics = [[*start, *(known.get(layer, layer) for layer in self.value)]]
            return
        critics = []
        for role in filter(self.contents.has, ("value", *roles.Q_CRITICS)):
            modules = roles.modules_of(
                LayerReader(self.contents.under(role)), self.contents.keeps_order
            )
            layers = [layer for own in modules.values() for layer in own]
            definition = self._definition(self.config, role)
            if definition and definition.fits(layers):
                if (
                    definition.reading(role != "value") != self.definition.reading()
                    and role == "value"
                ):
                    raise RebuildError("it scales or turns its input unlike the policy")
                layers = definition.applied(layers)
                _require_plain(definition, layers)
            elif self.definition:
                raise RebuildError("the YAML does not describe it")
            critics.append(self.scalers.of_critic(definition, layers) + layers)
        network.critics, network.raw_actions = critics, True
        if critics and not self.contents.has("value"):
            network.options["critic.kind"] = "q"


def _require_plain(critic: ModelDefinition, layers: list[SavedLayer]) -> None:
    if critic and critic.output(SavedTower.of(layers).last) != ("none", 1):
        raise RebuildError("its output passes through an activation or a factor")


FRAMEWORK = state_dict_framework(
    "skrl",
    roles.recognises,
    lambda contents, answers: _Agent(contents, answers).network(),
    count=roles.count,
    hint="The agent's YAML is read if it lies beside it, or as ../params/agent.yaml.",
)
