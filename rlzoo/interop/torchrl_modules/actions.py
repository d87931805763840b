"""Actions and discrete observations as TorchRL's Gymnasium wrapper encodes them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl
from torchrl import data as specs

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import ActionLayout, discrete_spans, one_hot
from rlzoo.errors import RlzooError
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import torch_dtype


def decoded(leaf: Leaf, value: Tensor, batch_shape: tuple[int, ...]) -> Tensor:
    """An entry of a TensorDict as a model takes it. Discrete values may be one-hot."""
    shape, dtype = value.shape[len(batch_shape) :], torch_dtype(leaf.dtype)
    if leaf.categorical and shape.numel() == leaf.size:
        return value.reshape((*batch_shape, *leaf.shape)).to(dtype)
    if leaf.categorical and shape.numel() == sum(sizes := _choices(leaf).ravel().tolist()):
        groups = value.reshape(*batch_shape, -1).long().split(sizes, -1)
        indices = torch.stack([group.argmax(-1) for group in groups], -1)
        return indices.reshape((*batch_shape, *leaf.shape)).to(dtype)
    # Integers that ToTensorImage or ObservationNorm has scaled would be rounded, mostly to 0.
    is_integer_box = leaf.continuous and not leaf.is_mask and not dtype.is_floating_point
    if shape != leaf.shape or (is_integer_box and value.is_floating_point()):
        raise RlzooError(
            f"the model takes {leaf.space}, but gets {tuple(shape)} of {value.dtype}. Build it for "
            "the values that the environment gives after its transforms."
        )
    return value.to(dtype)


def action_spec(leaf: Leaf, categorical: bool) -> Any:
    """The spec that `GymEnv` gives this action space."""
    if leaf.continuous:
        low, high = map(torch.tensor, leaf.bounds)
        return specs.Bounded(low, high, leaf.shape, dtype=torch_dtype(leaf.dtype))
    if leaf.binary:
        return specs.Binary(shape=leaf.shape, dtype=torch_dtype(leaf.dtype))
    sizes = _choices(leaf).ravel().tolist()
    if len(set(sizes)) > 1:
        if categorical:
            return specs.MultiCategorical(sizes)
        return specs.MultiOneHot(sizes, dtype=torch.long)
    if categorical:
        return specs.Categorical(sizes[0], leaf.shape)
    return specs.OneHot(sizes[0], (*leaf.shape, sizes[0]), dtype=torch.long)


def _choices(leaf: Leaf) -> np.ndarray[Any, Any]:
    low, high = leaf.bounds
    return np.asarray(high - low + 1)


class PolicyDistribution(Distribution):
    """A model's own distribution, with samples in the form of `spec`.

    `on_policy` says that a loss will score the stored action again, as PPO's does.
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self,
        layout: ActionLayout,
        exploration: float,
        spec: Any,
        on_policy: bool,
        **outputs: Tensor,
    ):
        self.layout, self.exploration, self.spec, self.outputs = layout, exploration, spec, outputs
        self.leaf, self.on_policy = layout.leaves[0], on_policy
        self.has_rsample = self.leaf.continuous
        batch_shape = next(iter(outputs.values())).shape[:-1]
        super().__init__(batch_shape, spec.shape, validate_args=False)

    def own(self, sample_shape: Any = ()) -> ActionDistribution:
        outputs = {name: x.expand(*sample_shape, *x.shape) for name, x in self.outputs.items()}
        return ActionDistribution(self.layout, outputs, self.exploration)

    def encoded(self, action: Tensor) -> Tensor:
        if not isinstance(self.spec, specs.OneHot):
            return action.to(self.spec.dtype)
        axes = len(self.leaf.shape)
        flags = one_hot(action, axes, discrete_spans(self.leaf), self.spec.dtype)
        return torch.unflatten(flags, -1, self.spec.shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        own = self.own(sample_shape)
        # The noise around a deterministic action has no density that clipping could spoil.
        is_noise = self.leaf.continuous and "log_std" not in self.outputs
        return self.encoded(own.to_action(own.sample()) if is_noise else own.sample())

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        if self.on_policy:
            # The exact one would give another first ratio than 1 wherever a tanh saturates.
            action = self.rsample(sample_shape)
            return action, self.log_prob(action)
        action, log_prob = self.own(sample_shape).sample_with_log_prob()
        return self.encoded(action), log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        leading = value.shape[: value.dim() - len(self.event_shape)]
        samples = leading[: len(leading) - len(self.batch_shape)]
        return self.own(samples).log_prob(decoded(self.leaf, value, leading))

    def entropy(self) -> Tensor:
        return self.own().entropy()

    @property
    def mode(self) -> Tensor:
        own = self.own()
        return self.encoded(own.to_action(own.mode()))

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


@register_kl(PolicyDistribution, PolicyDistribution)  # type: ignore[untyped-decorator]
def _kl(first: PolicyDistribution, second: PolicyDistribution) -> Tensor:
    return first.own().kl(second.own())
