"""Flow Q-learning: a flow that imitates, and a one-step policy that is distilled from it."""

from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.builders.heads import build_action_value_head
from rlzoo.builders.layers import mlp
from rlzoo.catalog.options.families import FlowOptions
from rlzoo.catalog.options.heads import ActionValueOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.distributions import normal_cdf
from rlzoo.contract.ports import Port, output
from rlzoo.models.imitation import training_noise
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel, outputs_of
from rlzoo.nn.heads.critics import ActionValueHead
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.loops import loop
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, cast, join

START, SOURCE, TIME = "noise.start", "noise.source", "noise.time"


class FQL(ZooModel):
    """Flow Q-learning (Park et al., 2025), on the encoded observation x and actions in -1..1.

    a = one_step_action(x, noise)   acts, and is distilled from flow_action(x, noise)
    velocity(x, a, t)               is matched to the straight path from noise to the data
    """

    implicit = True
    acting_noise = (START,)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        self.layout = ActionLayout(context.act_space, "rescaled")
        self.layout.require("bounded", context.name)
        self.action = ActionFeatures(self.layout, "action")
        flow = settings.group("flow", FlowOptions)
        self.times = Constant(np.arange(flow.steps) / flow.steps)

        self.encoder = build_encoder(settings.groups["encoder"], context)
        features, entries = self.encoder.width, self.layout.means
        self.actor = mlp(features + entries, entries, settings.group("actor", OutputOptions))
        self.flow: Stack | None = None
        self.critic: ActionValueHead | None = None
        if not context.inference_only:
            self.flow = mlp(features + entries + 1, entries, flow)
            critic = settings.group("critic", ActionValueOptions)
            self.critic = build_action_value_head(features, self.action, critic)
            self.use_critic(self.critic)

    def one_step_action(self, x: Tensor, noise: Tensor) -> Tensor:
        return at_least_float32(self.actor(join([x, noise])))

    def velocity(self, x: Tensor, action: Tensor, time: Tensor) -> Tensor:
        return self.present(self.flow, "flow")(join([x, action, time]))

    def flow_action(self, x: Tensor, noise: Tensor) -> Tensor:
        """Where Euler steps along the flow carry the noise. As a target, it passes no gradient."""
        times = cast(self.times.on(x), x.dtype)

        def euler(action: Tensor, time: Tensor) -> Tensor:
            velocity = self.velocity(x, action, time.expand(*x.shape[:-1], 1))
            return (action + velocity / times.shape[0]).detach()

        return at_least_float32(loop(euler, noise, times)).clamp(-1, 1)

    def flow_matching(self, x: Tensor, inputs: Inputs) -> Tensors:
        action = self.action(inputs, x.dtype)
        source = training_noise(self, inputs, SOURCE, action)
        time = normal_cdf(training_noise(self, inputs, TIME, action[..., 0])).unsqueeze(-1)
        velocity = at_least_float32(self.velocity(x, source.lerp(action, time), time))
        return {"velocity": velocity, "flow_loss": (velocity - (action - source)).square().mean(-1)}

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        x, outputs = self.encoder(inputs), {}
        zeros = x.new_zeros(*x.shape[:-1], self.layout.means)
        noise, action = cast(inputs.get(START, zeros), x.dtype), None
        if "act" in stages:
            action = self.one_step_action(x, noise)
            outputs["mean"] = action.clamp(-1, 1)
        if "flow_matching" in stages:
            outputs |= self.flow_matching(x, inputs)
        if "distill" in stages:
            if action is None or (self.training and START not in inputs):
                noise = training_noise(self, inputs, START, zeros)
                action = self.one_step_action(x, noise)
            outputs["flow_action"] = target = self.flow_action(x, noise)
            outputs["distill_loss"] = (action - target).square().mean(-1)
        if "q" in stages and self.critic is not None:
            outputs |= self.critic(x, self.action(inputs, x.dtype))
        return outputs, {}

    def declare_stages(self) -> dict[str, Stage]:
        shape, action, after = (self.layout.means,), self.action.inputs, ["encode"]

        def with_loss(name: str, loss: str) -> list[Port]:
            return [output(name, *shape, acting=False), output(loss, acting=False)]

        matching, distilled = (
            with_loss("velocity", "flow_loss"),
            with_loss("flow_action", "distill_loss"),
        )
        return {
            "encode": Stage(reads=self.observation),
            "act": Stage([output("mean", *shape)], after, noise={START: shape}),
            "flow_matching": TrainingStage(
                matching, after, action, noise={SOURCE: shape, TIME: ()}, parts=["flow"]
            ),
            "distill": TrainingStage(distilled, after, only_with=action),
            "q": TrainingStage(outputs_of(self.critic), after, action, parts=["critic"]),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"encoder": "shared", "actor": "actor", "flow": "flow", "critic": "critic"}
