"""RLlib's RLModule."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.contract.ports import Role
from rlzoo.custom.calling.call import ModelSpaces, filled
from rlzoo.custom.libraries.convention import (
    Constructor,
    Convention,
    Decision,
    Part,
    Step,
    derives_from,
    torch_parts,
)
from rlzoo.errors import MissingError, RlzooError
from rlzoo.spaces.leaves import Leaf, total_size
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Tensors

# These modules cannot be built without what their algorithm adds to the model_config.
_ALGORITHMS = {"DefaultDQNRLModule": "DQN", "DefaultSACRLModule": "SAC"}


class RllibConvention(Convention):
    """What RLlib does around a module of either of its APIs."""

    library = "RLlib"

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        super().__init__(network, spaces, options)
        if any(box.whole for box in spaces.layout.boxes):
            raise RlzooError(
                "RLlib's actions in a Box of integers are not read. Use MultiDiscrete."
            )
        if any(box.finite for box in spaces.layout.boxes):
            self.rescales = self.switch("rescale", True)
            if "rescale" not in options:
                self.notes.append(
                    "Box actions are rescaled from -1..1 to their bounds, which is RLlib's default "
                    "(normalize_actions). --set call.rescale=false overrides."
                )


class RlModule(RllibConvention):
    method = "forward_inference"

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        super().__init__(network, spaces, options)
        #: The hidden state as the module nests it, with a name for each tensor.
        self.nesting = _named(network.get_initial_state() or {})
        self.judges_actions = _has_api(network, "QNetAPI") and bool(spaces.layout.means)
        #: RLlib hands pixels over as bytes, which some of its own modules cannot take. None until
        #: the first call has shown whether this one can.
        self.takes_bytes: bool | None = None
        own, given = network.observation_space, spaces.obs_space
        self.flattens = (
            _is_vector(own) and not _is_vector(given) and own.shape == _flat(given).shape
        )
        if self.flattens:
            self.notes.append("It gets its observation as RLlib's FlattenObservations gives it.")

    @staticmethod
    def recognises(kind: type) -> bool:
        return derives_from(kind, "ray", "TorchRLModule")

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

        config = {}
        for base, name in _ALGORITHMS.items():
            if derives_from(kind, "ray", base):
                algorithm = importlib.import_module(f"ray.rllib.algorithms.{name.lower()}")
                config = getattr(algorithm, f"{name}Config")().model_config
        config = config | dict(given.get("model_config", {}))
        bases = (base.__module__ for base in kind.__mro__)
        has_catalog = "catalog_class" in given or any(".rllib.algorithms." in x for x in bases)
        read = [field.name for field in dataclasses.fields(DefaultModelConfig) if has_catalog]
        return [
            Constructor(
                keywords={"observation_space": space, "action_space": act, "model_config": config},
                applied=("model_config",),
                settings={"model_config": read},
                build=_build,
            )
            for space in ([obs] if isinstance(obs, spaces.Box) else [obs, _flat(obs)])
        ]

    def initial_state(self, network: Any) -> Tensors:
        return dict(_entries(self.nesting, network.get_initial_state())) if self.nesting else {}

    def act(self, network: Any, step: Step) -> Decision:
        if self.takes_bytes is None:
            self.takes_bytes = True
            try:
                network.forward_inference(self._batch(step))
            except RuntimeError:
                self.takes_bytes = False
        result = network.forward_inference(self._batch(step))
        state = dict(_entries(self.nesting, result["state_out"])) if self.nesting else {}
        action, parts = result.get("actions"), []
        # The parts of an action that the module picks itself may depend on each other.
        is_read = action is None or len(step.spaces.layout.leaves) == 1
        if "action_dist_inputs" in result and is_read:
            kind = network.get_inference_action_dist_cls()
            distribution = kind.from_logits(result["action_dist_inputs"])
            action = distribution.to_deterministic().sample() if action is None else action
            parts = parts_of(distribution)
        outputs = _others(result, step) if action is None else {}
        return Decision(action, parts, state, outputs)

    def criticise(self, network: Any, step: Step) -> Decision:
        if network.inference_only and _has_api(network, "InferenceOnlyAPI"):
            return Decision()
        if hasattr(network, "compute_values"):
            value = network.compute_values(self._batch(step))
            return Decision(outputs={"value": value.reshape(step.batch_size)})
        if self.judges_actions and "action" in step.inputs:
            each = _q_values(network, self._batch(step) | {"actions": step.action()})
            q = torch.cat([x.reshape(step.batch_size, 1) for x in each], -1)
            return Decision(outputs={"q": q})
        return Decision()

    def other_calls(self, network: Any) -> list[tuple[tuple[Role, ...], str]]:
        return [(("action", "next_obs"), "_forward_train")]

    def run(self, network: Any, step: Step) -> Decision:
        """For a module that only trains, such as one for curiosity."""
        after = {
            leaf.key("obs"): step.inputs[leaf.key("next_obs")].to(step.leaves[leaf.key("obs")])
            for leaf in step.spaces.leaves
        }
        next_obs = self._observation(Step(step.spaces, after, {}, {}, step.like))
        # `forward_train` would leave the module in train mode.
        batch = self._batch(step) | {"actions": step.action(), "new_obs": next_obs}
        result = dict(network._forward_train(batch))
        if "action_dist_inputs" in result:
            raise RlzooError("a policy has to run through forward_inference.")
        if "intrinsic_rewards" in result:
            result["intrinsic_reward"] = result.pop("intrinsic_rewards")
        return Decision(outputs=_others(result, step))

    def _observation(self, step: Step) -> Any:
        if self.flattens:
            flat = step.flat(step.spaces.leaves)
            return flat.unsqueeze(1) if self.nesting else flat

        def convert(leaf: Leaf, x: Tensor) -> Tensor:
            if self.takes_bytes and step.inputs[leaf.key("obs")].dtype == torch.uint8:
                x = x.to(torch.uint8)
            # A module with a hidden state takes an axis of time.
            return x.unsqueeze(1) if self.nesting else x

        return step.nested(convert)

    def _batch(self, step: Step) -> dict[str, Any]:
        batch = {"obs": self._observation(step)}
        return batch | {"state_in": filled(self.nesting, step.state)} if self.nesting else batch


def parts_of(distribution: Any) -> list[Part]:
    """The torch distributions inside one of RLlib's, of either API. Empty if any is unknown."""
    own = vars(distribution)
    for name in ("_flat_child_distributions", "flat_child_distributions"):
        if name in own:
            children = list(map(parts_of, own[name]))
            return [part for child in children for part in child] if all(children) else []
    if "_cats" in own:
        return [part for child in own["_cats"] for part in parts_of(child)]
    inner = own.get("cats") or own.get("_dist") or own.get("dist")
    squashed = derives_from(type(distribution), "ray", "TorchSquashedGaussian")
    return torch_parts(inner, squashed=squashed, low=own.get("low", -1), high=own.get("high", 1))


def missing_setting(kind: type, error: KeyError, prefix: str) -> Exception:
    """The error for a constructor that looked up a setting which was not given."""
    if len(error.args) != 1 or not str(error.args[0]).isidentifier():
        return error
    return MissingError(
        f"{kind.__name__} needs a value that the spaces do not tell. "
        f"Add: --set {prefix}.{error.args[0]}=VALUE"
    )


def _build(kind: type, **keywords: Any) -> Any:
    try:
        return kind(**keywords)
    except KeyError as error:
        raise missing_setting(kind, error, "model_config") from error


def _q_values(network: Any, batch: dict[str, Any]) -> list[Tensor]:
    """One for each critic. SAC's own method gives their minimum, which may hide one of the two."""
    is_sacs = network.compute_q_values.__qualname__.startswith("DefaultSACTorchRLModule.")
    if not (is_sacs and network.twin_q):
        return [network.compute_q_values(batch)]
    critics = (network.qf_encoder, network.qf), (network.qf_twin_encoder, network.qf_twin)
    return [network._qf_forward_train_helper(batch, *critic) for critic in critics]


def _has_api(network: Any, name: str) -> bool:
    return derives_from(type(network), "ray", name)


def _is_vector(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def _flat(space: Space[Any]) -> spaces.Box:
    size = total_size(space)
    return spaces.Box(float("-inf"), float("inf"), (size,))


def _named(state: Any, name: str = "") -> Any:
    if isinstance(state, dict):
        return {key: _named(x, f"{name}.{key}".lstrip(".")) for key, x in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_named(x, f"{name}.{number}") for number, x in enumerate(state))
    # RLlib runs a critic's own recurrent layer while it acts, so that state is not the critic's.
    return f"encoder.{name}" if name.startswith("critic.") else name


def _entries(nesting: Any, state: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(nesting, str):
        yield nesting, torch.as_tensor(state)
        return
    for key in nesting if isinstance(nesting, dict) else range(len(nesting)):
        yield from _entries(nesting[key], state[key])


def _others(result: Mapping[str, Any], step: Step) -> Tensors:
    """The results of a module that gives no action."""
    tensors = tensors_in({key: x for key, x in result.items() if key != "state_out"})
    return {name: x for name, x in tensors.items() if x.shape[:1] == (step.batch_size,)}
