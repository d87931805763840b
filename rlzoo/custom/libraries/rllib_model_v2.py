"""The ModelV2 of RLlib's old API stack."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rlzoo.contract.ports import Role
from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.libraries.convention import Constructor, Decision, Part, Step, derives_from
from rlzoo.custom.libraries.rllib import RllibConvention, missing_setting, parts_of
from rlzoo.errors import RlzooError
from rlzoo.questions import Question
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Tensors

_PREVIOUS: dict[str, Role] = {"prev_actions": "prev_action", "prev_rewards": "prev_reward"}
_LAST = "last_action"
_UNPROCESSED = "_disable_preprocessor_api"


class ModelV2(RllibConvention):
    method = "forward"

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        from ray.rllib.models import ModelCatalog

        super().__init__(network, spaces, options)
        self.reads = tuple(r for key, r in _PREVIOUS.items() if key in network.view_requirements)
        #: RLlib feeds back a Box action before its clip, which the Actor's previous action is not.
        self.carries_action = "prev_action" in self.reads and bool(spaces.layout.means)
        if self.carries_action:
            self.reads = self.reads[1:]
        self.action_shape = spaces.layout.space.shape
        for key, view in network.view_requirements.items():
            is_state = key.startswith("state_in_") and np.size(view.shift_arr) == 1
            if key not in ("obs", *_PREVIOUS) and not is_state and view.used_for_compute_actions:
                raise RlzooError(
                    f"its view requirement {key} reads other steps of the episode, which rlzoo "
                    "does not keep for it. Subclass rlzoo.Model to carry them as hidden state."
                )
        self.distribution, _ = ModelCatalog.get_action_dist(
            spaces.layout.space, network.model_config, framework="torch"
        )
        self.flattened = _flattened_leaves(network, spaces)
        self.gives_q = False
        if derives_from(type(network), "ray", "DQNTorchModel"):
            self.gives_q = self.switch("q_values", True)
            if "q_values" not in options:
                about = "whether DQN trained it, and not an algorithm that takes forward as logits"
                self.questions.append(Question(about, "call.q_values", (True, False)))
        if derives_from(type(network), "ray", "SACTorchModel"):
            raise RlzooError("a SACTorchModel is not read. Give its checkpoint as MODEL.")

    @staticmethod
    def recognises(kind: type) -> bool:
        return derives_from(kind, "ray", "TorchModelV2")

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog

        own = dict(given.get("model_config", {}))
        config = MODEL_DEFAULTS | own
        if not config[_UNPROCESSED]:
            obs = ModelCatalog.get_preprocessor_for_space(obs, config).observation_space
        _, width = ModelCatalog.get_action_dist(act, config, framework="torch")
        arguments = {"obs_space": obs, "action_space": act, "num_outputs": int(width)}
        arguments |= {"model_config": own, "name": "model"}
        settings = {"model_config": list(MODEL_DEFAULTS)}
        return [Constructor(arguments, applied=tuple(settings), settings=settings, build=_build)]

    def initial_state(self, network: Any) -> Tensors:
        state = {f"h{n}": torch.as_tensor(x) for n, x in enumerate(network.get_initial_state())}
        return (
            state | {_LAST: torch.zeros(self.action_shape or ())} if self.carries_action else state
        )

    def act(self, network: Any, step: Step) -> Decision:
        from ray.rllib.policy.sample_batch import SampleBatch

        obs = step.flat(self.flattened) if self.flattened else step.nested()
        given = {"obs": obs}
        if "prev_action" in self.reads:
            given["prev_actions"] = step.action("prev_action")
        if "prev_reward" in self.reads:
            given["prev_rewards"] = step.inputs["prev_reward"]
        if self.carries_action:
            given["prev_actions"] = step.state[_LAST]
        names = [name for name in step.state if name != _LAST]
        batch, state = SampleBatch(given), [step.state[name] for name in names]
        lengths = torch.ones(step.batch_size, dtype=torch.long, device=step.like.device)
        if self.gives_q:
            from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values

            policy = SimpleNamespace(config=vars(network))
            q, _, _, after = compute_q_values(policy, network, batch, state, lengths)
            return Decision(q.argmax(-1), state=dict(zip(names, after, strict=True)))
        inputs, after = network(batch, state, lengths if state else None)
        next_state = dict(zip(names, after, strict=True))
        layout = step.spaces.layout
        is_custom = bool(network.model_config.get("custom_action_dist"))
        if not is_custom and inputs.shape[1:] != (layout.logits + 2 * layout.means,):
            return Decision(state=next_state, outputs={"features": inputs})
        distribution = self.distribution(inputs, network)
        action = distribution.deterministic_sample()
        if self.carries_action:
            # A sample would have to be fed back in its place, so it gets no distribution.
            return Decision(action, [Part(None)], next_state | {_LAST: action})
        return Decision(action, parts_of(distribution), next_state)

    def criticise(self, network: Any, step: Step) -> Decision:
        if self.gives_q:
            return Decision()
        return Decision(outputs={"value": network.value_function().reshape(step.batch_size)})


def _build(
    kind: type, obs: Space[Any], act: Space[Any], width: int, own: Any, name: str, **keywords: Any
) -> Any:
    """As a policy builds it: with the defaults, and inside an LSTM if the config asks for one."""
    from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog

    config = copy.deepcopy(MODEL_DEFAULTS | own) | {"custom_model": kind}
    try:
        return ModelCatalog.get_model_v2(obs, act, width, config, "torch", name, **keywords)
    except KeyError as error:
        raise missing_setting(kind, error, "model_config.custom_model_config") from error


def _flattened_leaves(network: Any, given: ModelSpaces) -> list[Leaf]:
    """The leaves that RLlib's preprocessor joins into one vector. Empty if it has none."""
    from ray.rllib.models import preprocessors

    is_preprocessed = hasattr(network.obs_space, "original_space")
    if not is_preprocessed or network.model_config.get(_UNPROCESSED):
        return []
    shapes = {leaf.shape for leaf in given.leaves}
    if not shapes.isdisjoint((preprocessors.ATARI_OBS_SHAPE, preprocessors.ATARI_RAM_OBS_SHAPE)):
        raise RlzooError(
            "RLlib's preprocessor takes this observation for Atari's and changes it, which rlzoo "
            f"does not. If it was trained without, give --set model_config.{_UNPROCESSED}=true"
        )
    return list(given.leaves)
