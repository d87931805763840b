"""What all of the policies share: the zoo model, its inputs, and what follows an update."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from gymnasium import Space
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from rlzoo.checkpoints.frameworks.sb3.zoo_policies import SavedHeader
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.errors import RlzooError
from rlzoo.interop.sb3_policies.network import NetworkRecipe, build_network
from rlzoo.nn.layers.statistics import keeps_statistics
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Tensors


def observation_inputs(model: Model, obs: PyTorchObs, sequences: int | None = None) -> Tensors:
    """SB3's flat batch as [B, T, ...] inputs: `sequences` of equal length, or single steps."""
    leading = (-1, 1) if sequences is None else (sequences, -1)
    return {
        port.name: _unrounded(port.leaf, obs).reshape(*leading, *port.shape).to(port.dtype)
        for port in with_role(model.input_ports, "obs")
        if port.leaf
    }


def _unrounded(leaf: Leaf, obs: PyTorchObs) -> Tensor:
    """One observation key. Raises for fractions, if its dtype or SB3's buffer would drop them."""
    x: Tensor = leaf.pick(obs)
    is_whole = leaf.is_mask or leaf.dtype.kind != "f"
    if is_whole and x.is_floating_point() and x.frac().any():
        raise RlzooError(
            f"{leaf.key('obs')} should hold whole numbers, but has fractions, as it does under "
            "VecNormalize. Leave it out of norm_obs_keys or, unless it is a mask, give it a space "
            "of floats, as gymnasium.wrappers.DtypeObservation does."
        )
    return x


class ModelPolicy(BasePolicy):
    """An SB3 policy that consists of one zoo model, `model`."""

    # `ZooPolicy` sets these three on the class that it makes for an algorithm.
    network: NetworkRecipe
    algorithm: str
    rollout_steps: int

    #: Whether SB3 passes actions in -1..1 units, as its off-policy algorithms do.
    scales_actions: ClassVar[bool] = False

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        lr_schedule: Schedule,
        *,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        use_sde: bool = False,
        n_critics: int | None = None,
        network: NetworkRecipe | None = None,
        algorithm: str | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise RlzooError(
                f"policy_kwargs has {', '.join(others)}, which a zoo network would ignore. Change "
                'it by its options, as in policy("mlp", {"encoder.hiddens": [64, 64]}).'
            )
        if use_sde:
            raise RlzooError("a zoo network holds no gSDE noise over steps. Leave use_sde out.")
        # The constructors of SB3's own policies would build their networks too.
        BasePolicy.__init__(
            self,
            observation_space,
            action_space,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=self.scales_actions,
        )
        self.network = (network or self.network).copy()
        if n_critics is not None and self.network["factory"] == "policy":
            self.network["options"] = {"critic.count": n_critics} | self.network["options"]
        self.model = build_network(self.network, observation_space, action_space, self.algorithm)
        self.rlzoo = SavedHeader(self.model)
        self.has_statistics = keeps_statistics(self.model)
        self._build(lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        """Make the optimisers, and any target network."""
        raise NotImplementedError

    def unseen_inputs(self) -> Tensors | None:
        """The inputs that the running statistics should take in next, each returned once."""
        raise NotImplementedError

    def make_optimizer(
        self, parameters: Iterable[nn.Parameter], lr_schedule: Schedule, *, settles: bool = True
    ) -> torch.optim.Optimizer:
        """With `settles`, each step is followed by `after_update` and by the statistics' update."""
        settings: dict[str, Any] = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        optimizer = self.optimizer_class(parameters, **settings)
        if settles:
            optimizer.register_step_post_hook(self._settle)
        return optimizer

    def _settle(self, *_: Any) -> None:
        self.model.after_update()
        if (inputs := self.unseen_inputs()) and self.has_statistics:
            self.model.update_statistics(inputs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "optimizer_class": self.optimizer_class,
            "optimizer_kwargs": self.optimizer_kwargs,
            "network": self.network,
            "algorithm": self.algorithm,
        }
