"""The policy classes of Stable-Baselines3 and sb3-contrib."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.custom.calling.call import ModelSpaces
from rlzoo.custom.libraries.convention import (
    CRITIC,
    Constructor,
    Convention,
    Decision,
    Part,
    Step,
    derives_from,
    torch_parts,
)
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, leaves_of

_SB3 = "stable_baselines3"


def lr_schedule(progress_remaining: float) -> float:
    """A policy makes its optimiser as it is built."""
    return 3e-4


class Sb3Policy(Convention):
    library = "Stable-Baselines3"
    method = "_predict"

    def __init__(self, network: Any, spaces: ModelSpaces, options: Mapping[str, Any]) -> None:
        from stable_baselines3.common.preprocessing import is_image_space

        super().__init__(network, spaces, options)
        self.rescales = bool(network.squash_output)
        self.is_recurrent = derives_from(type(network), "sb3_contrib", "RecurrentActorCriticPolicy")
        self.judges_actions = not hasattr(network, "predict_values") and hasattr(network, "critic")
        is_dict = isinstance(network.observation_space, Mapping)
        own = {leaf.path: leaf for leaf in leaves_of(network.observation_space)}
        self.keys = list(network.observation_space) if is_dict else []
        #: The images whose channels go first, as `predict` would move them.
        self.turned = set()
        for leaf in spaces.leaves:
            shape = own[leaf.path].shape if leaf.path in own else None
            is_image = leaf.path in own and is_image_space(own[leaf.path].space)
            if is_image and leaf.shape != shape == (*leaf.shape[-1:], *leaf.shape[:-1]):
                self.turned.add(leaf.path)
            elif leaf.shape != shape or len(own) != len(spaces.leaves):
                space = shorten(describe(network.observation_space), 300)
                raise RlzooError(
                    f'the policy was made for other observations. Give --obs "{space}"'
                )

    @staticmethod
    def recognises(kind: type) -> bool:
        return derives_from(kind, _SB3, "BasePolicy")

    @staticmethod
    def constructors(
        kind: type, obs: Space[Any], act: Space[Any], given: Mapping[str, Any]
    ) -> list[Constructor]:
        given_spaces = {"observation_space": _as_algorithms_give_it(obs), "action_space": act}
        return [
            Constructor(given_spaces | {"lr_schedule": lr_schedule}),
            # Evolution strategies have no learning rate, and neither has a lone actor.
            Constructor(given_spaces),
        ]

    def initial_state(self, network: Any) -> dict[str, Tensor]:
        if not self.is_recurrent:
            return {}
        layers, _, width = network.lstm_hidden_state_shape
        names = (
            ["h", "c"] if network.lstm_critic is None else ["h", "c", CRITIC + "h", CRITIC + "c"]
        )
        return {name: torch.zeros(layers, width) for name in names}

    def act(self, network: Any, step: Step) -> Decision:
        obs, state = self._observation(step), {}
        if self.is_recurrent:
            action, (h, c) = network._predict(
                obs, lstm_states=_pair(step), episode_starts=_going_on(step), deterministic=True
            )
            state = {"h": h.transpose(0, 1), "c": c.transpose(0, 1)}
        else:
            action = network._predict(obs, deterministic=True)
        return Decision(
            action, _parts(getattr(network, "actor", network)) or _parts(network), state
        )

    def criticise(self, network: Any, step: Step) -> Decision:
        obs, size = self._observation(step), step.batch_size
        if self.is_recurrent:
            from sb3_contrib.common.recurrent.type_aliases import RNNStates

            own = network.lstm_critic is not None
            states = RNNStates(_pair(step), _pair(step, CRITIC if own else ""))
            _, value, _, after = network(obs, states, _going_on(step), deterministic=True)
            names = (CRITIC + "h", CRITIC + "c") if own else ()
            state = {n: x.transpose(0, 1) for n, x in zip(names, after.vf, strict=False)}
            return Decision(state=state, outputs={"value": value.reshape(size)})
        if hasattr(network, "predict_values"):
            return Decision(outputs={"value": network.predict_values(obs).reshape(size)})
        if not (self.judges_actions and "action" in step.inputs):
            return Decision()
        q = network.critic(obs, step.action().flatten(1))
        # TQC gives quantiles for each critic.
        return Decision(outputs={"q": q.mean(-1) if isinstance(q, Tensor) else torch.cat(q, -1)})

    def predicted(self, network: Any, step: Step) -> Tensor | None:
        if network.predict.__module__.startswith((f"{_SB3}.", "sb3_contrib.")):
            return None
        obs = step.nested(lambda leaf, x: x.cpu().numpy().astype(leaf.dtype))
        state = tuple(x.cpu().numpy() for x in _pair(step)) if self.is_recurrent else None
        return torch.as_tensor(network.predict(obs, state, deterministic=True)[0])

    def _observation(self, step: Step) -> Any:
        def turned(leaf: Leaf, x: Tensor) -> Tensor:
            return x.permute(0, 3, 1, 2) if leaf.path in self.turned else x

        obs = step.nested(turned)
        # A feature extractor may join the values in the order in which they come.
        return {key: obs[key] for key in self.keys if key in obs} if self.keys else obs


def _as_algorithms_give_it(space: Space[Any]) -> Space[Any]:
    """With the channels of images first."""
    from stable_baselines3.common import preprocessing
    from stable_baselines3.common.vec_env import VecTransposeImage

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_algorithms_give_it(x)) for key, x in space.spaces.items()])
    if not isinstance(space, spaces.Box) or not preprocessing.is_image_space(space):
        return space
    is_first = preprocessing.is_image_space_channels_first(space)
    return space if is_first else VecTransposeImage.transpose_space(space)


def _pair(step: Step, prefix: str = "") -> tuple[Tensor, Tensor]:
    h, c = (step.state[prefix + name].transpose(0, 1).contiguous() for name in "hc")
    return h, c


def _going_on(step: Step) -> Tensor:
    """No episode starts. The policy branches on this, and an export knows a list's values."""
    return torch.tensor([0.0] * step.batch_size, device=step.like.device)


def _parts(policy: Any) -> list[Part]:
    """The distribution that the last call left on the policy."""
    own = getattr(policy, "action_dist", None)
    squashed = getattr(own, "bijector", None) is not None
    squashed |= derives_from(type(own), _SB3, "SquashedDiagGaussianDistribution")
    inner = getattr(own, "distributions", None) or getattr(own, "distribution", None)
    return torch_parts(inner, squashed=squashed)
