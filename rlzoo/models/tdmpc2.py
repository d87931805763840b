"""TD-MPC2: a world model without a decoder, with the policy and critics that a planner uses."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import TDMPC2Options
from rlzoo.catalog.options.heads import ActionValueOptions, SquashedOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, Role, output, with_role
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.heads.critics import ActionValueHead, ValueHead, over_symlog_bins
from rlzoo.nn.heads.gaussian import SquashedHead
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, join

_NORM_EPS = 1e-5
_BLOCK = {"norm": True, "norm_eps": _NORM_EPS, "activation": "mish"}
_BLOCK |= dict.fromkeys(("init", "output_init"), "normal(std=0.02)")
_BLOCK |= dict.fromkeys(("bias_init", "output_bias_init"), "zeros")
_LOG_STD = {"log_std_bound": "tanh", "log_std_min": -10.0, "log_std_max": 2.0}


class TDMPC2(Model):
    """Scalable, robust world models for continuous control (Hansen et al., 2024), for one task.

    With `action`, a call also gives `next_latent`, `reward` and each critic's `q`.
    """

    reads: tuple[Role, ...] = ("action",)
    optional_reads = ("action",)
    reads_mask_leaves = False

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.layout.require("bounded", context.name)
        self.require_fitting_masks()
        options = settings.group("", TDMPC2Options)
        size = self.latent_size = options.latent_size
        dense = OutputOptions.model_validate({"hiddens": [options.width] * options.depth, **_BLOCK})
        self.action = ActionFeatures(self.layout, "action")
        self.leaf_inputs = [leaf.key("obs") for leaf in context.read]

        self.encoder = build_part(settings.groups["encoder"], context)
        bare = dense.model_copy(update={"hiddens": []})
        self.to_latent = _ending_in_latent(self.encoder.width, bare, options)
        squashed = SquashedOptions.model_validate(dict(dense) | _LOG_STD)
        self.policy = SquashedHead(size, squashed, context)
        self.layout = self.policy.layout
        self.dynamics: Any = None
        self.reward: Any = None
        self.critic: Any = None
        if context.inference_only:
            self.reads = ()
        else:
            estimate = over_symlog_bins(dense, options.bins, options.bin_range)
            self.dynamics = _ending_in_latent(size + self.action.width, dense, options)
            self.reward = ValueHead(size + self.action.width, estimate, context, "reward")
            critics = ActionValueOptions(**dict(estimate), count=options.critics)
            self.critic = ActionValueHead(size, critics, context)
            for critic in self.critic.critics:
                critic.insert(1, nn.Dropout(options.dropout))
            #: What makes the targets of the reward and of the critics.
            self.bins = self.critic.bins
        context.note(
            "It acts by its policy head. The authors plan with MPPI over imagined steps, which is "
            "an algorithm and not part of the network."
        )
        if any(found.looks_like_image for found in context.inputs):
            context.note("The encoder is not the authors' for images; the other parts are theirs.")

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        judges = self.imagines and self.action.given(inputs)
        only = ["mean", "next_latent", "reward", "q"] if judges else ["mean"]
        return self.compute_only(only, inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        latent = self.to_latent(self.encoder(inputs))
        return {"latent": latent} | self._from_latent(only, latent, inputs), {}

    def _from_latent(self, only: Collection[str], latent: Tensor, inputs: Inputs) -> Tensors:
        def wanted(head: Any) -> bool:
            return head is not None and any(port.name in only for port in head.outputs)

        outputs: Tensors = self.policy(latent, None, inputs) if wanted(self.policy) else {}
        if "next_latent" in only or wanted(self.reward):
            x = join([latent, self.action(inputs, latent.dtype)])
            outputs |= {"next_latent": self.dynamics(x)} if "next_latent" in only else {}
            outputs |= self.reward(x, inputs) if wanted(self.reward) else {}
        return outputs | (self.critic(latent, inputs) if wanted(self.critic) else {})

    @property
    def imagines(self) -> bool:
        return self.dynamics is not None

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """A planner's step from a `latent`: the action's reward, and the next latent."""
        if not self.imagines:
            return super().imagine(state, action)
        outputs = self._at(("next_latent", "reward"), state, action)
        return outputs, {"latent": outputs["next_latent"]}

    def policy_at(self, state: Inputs) -> Tensors:
        """`mean` and `log_std` at a `latent`, be it real or imagined."""
        return self._from_latent(["mean"], checked_entry(state, "latent", (self.latent_size,)), {})

    def q_at(self, state: Inputs, action: Any) -> Tensors:
        """Each critic's estimate for an action at a `latent`, be it real or imagined."""
        if self.critic is None:
            raise RlzooError(f"{self.name} was built for inference only, and has no critics.")
        return self._at(["q"], state, action)

    def _at(self, only: Collection[str], state: Inputs, action: Any) -> Tensors:
        latent = checked_entry(state, "latent", (self.latent_size,))
        taken = checked_action(self.layout, action, latent.shape[:-1], latent.device)
        return self._from_latent(only, latent, taken)

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        judged = set(only) - {"latent", "mean", "log_std"}
        actions = with_role(self.input_ports, "action") if judged else []
        return [*self.leaf_inputs, *(port.name for port in actions)]

    def declare_outputs(self) -> list[Port]:
        ports = [output("latent", self.latent_size, acting=False), *self.policy.outputs]
        if self.imagines:
            ports.append(output("next_latent", self.latent_size, acting=False))
            ports += [*self.reward.outputs, *self.critic.outputs]
        return ports

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "world", "policy": "actor", "critic": "critic"}

    def for_inference(self) -> Self:
        lean = self._without("dynamics")._without("reward")._without("critic")
        lean.reads = ()
        return lean


class SimNorm(nn.Module):
    """A softmax within each run of `size` features."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.size)).softmax(-1).flatten(-2)


def _ending_in_latent(features: int, dense: OutputOptions, options: TDMPC2Options) -> nn.Module:
    size, simplex = options.latent_size, options.simplex_size
    if size % simplex:
        raise OptionError(
            f"latent_size ({size}) must be a multiple of simplex_size ({simplex}).", "latent_size"
        )
    last = (nn.LayerNorm(size, _NORM_EPS), SimNorm(simplex))
    return nn.Sequential(*mlp(features, size, dense), *last)
