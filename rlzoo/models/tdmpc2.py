"""TD-MPC2: a world model without a decoder, with the policy and critics that a planner uses."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.catalog.options.families import TDMPC2Options
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import output
from rlzoo.contract.returns import Bins
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel, outputs_of
from rlzoo.nn.heads.critics import ActionValueHead, ValueHead
from rlzoo.nn.heads.squashed import LogStd, SquashedHead
from rlzoo.nn.layers.by_name import initialised
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors, join


class TDMPC2(ZooModel):
    """Scalable, robust world models for continuous control (Hansen et al., 2024), for one task.

        z = encode(obs)   z' = next(z, a)   r = reward(z, a)   a ~ pi(z)   Q = q(z, a)

    `a` holds each entry of the action in -1..1. The reward and each Q are the means of
    distributions over bins on the symlog scale. `reward` is a submodule, called like the others.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        self.layout.require("bounded", context.name)
        self.require_fitting_masks()
        options = settings.group("", TDMPC2Options)
        size = self.latent_size = options.latent_size
        if size % options.simplex_size:
            message = f"must be a multiple of simplex_size ({options.simplex_size})"
            raise OptionError(f"latent_size ({size}) {message}.", "latent_size")
        self.layout = ActionLayout(context.act_space, "squashed")
        self.action = ActionFeatures(self.layout, "action")
        actions, width, depth = self.action.width, options.width, options.depth

        def to_latent(features: int) -> list[nn.Module]:
            return [_linear(features, size), nn.LayerNorm(size), SimNorm(options.simplex_size)]

        def to_bins() -> Stack:
            hidden = _normed_layers(size + actions, width, depth)
            return Stack([*hidden, _linear(width, options.bins, "zeros")], options.bins)

        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.to_latent = Stack(to_latent(self.encoder.width), size)
        hidden, out = _normed_layers(size, width, depth), _linear(width, 2 * actions)
        self.policy = SquashedHead(self.layout, hidden, out, LogStd(-10.0, 2.0, smooth=True))
        self.dynamics: Stack | None = None
        self.reward: ValueHead | None = None
        self.critic: ActionValueHead | None = None
        if not context.inference_only:
            self.bins = Bins(options.bins, -options.bin_range, options.bin_range, "symlog")
            hidden = _normed_layers(size + actions, width, depth)
            self.dynamics = Stack([*hidden, *to_latent(width)], size)
            self.reward = ValueHead(to_bins(), self.bins, "reward")
            critics = [to_bins() for _ in range(options.critics)]
            for critic in critics:
                critic.insert(1, nn.Dropout(options.dropout))
            self.critic = ActionValueHead(critics, self.bins)

    def encode(self, inputs: Inputs) -> Tensor:
        return self.to_latent(self.encoder(inputs))

    def next(self, z: Tensor, a: Tensor) -> Tensor:
        return self.present(self.dynamics, "dynamics")(join([z, a]))

    def pi(self, z: Tensor) -> Tensors:
        return self.policy(z)

    def q(self, z: Tensor, a: Tensor) -> Tensors:
        return self.present(self.critic, "critics")(z, a)

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        z = self.encode(inputs)
        outputs = {"latent": z}
        if "pi" in stages:
            outputs |= self.pi(z)
        if "action" in stages:
            a = self.action(inputs, z.dtype)
            if "next" in stages:
                outputs["next_latent"] = self.next(z, a)
            if "reward" in stages and self.reward is not None:
                outputs |= self.reward(z, a)
            if "q" in stages:
                outputs |= self.q(z, a)
        return outputs, {}

    def declare_stages(self) -> dict[str, Stage]:
        z, next_z = (output(n, self.latent_size, acting=False) for n in ("latent", "next_latent"))
        return {
            "encode": Stage([z], reads=self.observation),
            "pi": Stage(self.policy.outputs, after=["encode"]),
            "action": TrainingStage(after=["encode"], reads=self.action.inputs),
            "next": TrainingStage([next_z], after=["action"], parts=["dynamics"]),
            "reward": TrainingStage(outputs_of(self.reward), after=["action"], parts=["reward"]),
            "q": TrainingStage(outputs_of(self.critic), after=["action"], parts=["critic"]),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "world", "policy": "actor", "critic": "critic"}

    # For a planner: the same equations on checked arguments, with actions in their own units

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """One step from `state["latent"]`: the action's reward, and the next latent."""
        if self.reward is None:
            return super().imagine(state, action)
        z, a = self._checked(state, action)
        next_z = self.next(z, a)
        return {"next_latent": next_z} | self.reward(z, a), {"latent": next_z}

    def policy_at(self, state: Inputs) -> Tensors:
        return self.pi(checked_entry(state, "latent", (self.latent_size,)))

    def q_at(self, state: Inputs, action: Any) -> Tensors:
        return self.q(*self._checked(state, action))

    def _checked(self, state: Inputs, action: Any) -> tuple[Tensor, Tensor]:
        z = checked_entry(state, "latent", (self.latent_size,))
        return z, self.action(checked_action(self.layout, action, z.shape[:-1], z.device), z.dtype)


class SimNorm(nn.Module):
    """A softmax within each group of `size` features."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.size)).softmax(-1).flatten(-2)


def _normed_layers(features: int, width: int, depth: int) -> Stack:
    layers: list[nn.Module] = []
    for layer in range(depth):
        layers += [_linear(width if layer else features, width), nn.LayerNorm(width), nn.Mish()]
    return Stack(layers, width)


def _linear(features: int, width: int, init: str = "normal(std=0.02)") -> nn.Linear:
    return initialised(nn.Linear(features, width), init, "zeros")
