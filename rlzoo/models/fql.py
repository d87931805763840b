"""Flow Q-learning: a flow that imitates, and a one-step policy that is distilled from it."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

from rlzoo.catalog.options.families import FlowOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, Role, output, with_role
from rlzoo.models.imitation import training_noise, uniform
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.loops import loop
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, cast, join

START, SOURCE, TIME = "noise.start", "noise.source", "noise.time"
_MATCHING, _DISTILLING = {"velocity", "flow_loss"}, {"flow_action", "distill_loss"}


class FQL(Model):
    """Flow Q-learning (Park et al., 2025). Its outputs hold each entry of an action in -1..1."""

    reads: tuple[Role, ...] = ("action",)
    optional_reads = ("action",)
    reads_mask_leaves = False
    implicit = True
    acting_noise = (START,)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.layout = ActionLayout(context.act_space, "rescaled")
        self.layout.require("bounded", context.name)
        self.leaf_inputs = [leaf.key("obs") for leaf in context.read]
        self.action = ActionFeatures(self.layout, "action")
        self.encoder = build_part(settings.groups["encoder"], context)
        features, entries = self.encoder.width, self.layout.means
        self.actor = mlp(features + entries, entries, settings.group("actor", OutputOptions))

        options = settings.group("flow", FlowOptions)
        self.times = Constant(np.arange(options.steps) / options.steps)
        self.flow: Any = None
        self.critic: Any = None
        if context.inference_only:
            self.reads = ()
        else:
            self.flow = mlp(features + entries + 1, entries, options)
            self.critic = build_part(settings.groups["critic"], context, features)
            self.bins, self.quantiles = self.critic.bins, self.critic.quantiles

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        learns = self.flow is not None and self.action.given(inputs)
        only = ["mean", *["q", *_MATCHING, *_DISTILLING] * learns]
        return self.compute_only(only, inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        x, outputs = self.encoder(inputs), {}
        zeros = x.new_zeros(*x.shape[:-1], self.layout.means)
        start, quick = cast(inputs.get(START, zeros), x.dtype), None
        if "mean" in only:
            quick = self._one_step(x, start)
            outputs["mean"] = quick.clamp(-1, 1)
        if _MATCHING.intersection(only):
            action = self.action(inputs, x.dtype)
            source = training_noise(self, inputs, SOURCE, action)
            time = uniform(training_noise(self, inputs, TIME, action[..., 0])).unsqueeze(-1)
            velocity = at_least_float32(self.flow(join([x, source.lerp(action, time), time])))
            outputs["velocity"] = velocity
            outputs["flow_loss"] = (velocity - (action - source)).square().mean(-1)
        if _DISTILLING.intersection(only):
            if quick is None or (self.training and START not in inputs):
                start = training_noise(self, inputs, START, zeros)
                quick = self._one_step(x, start)
            outputs["flow_action"] = slow = self._integrated(x, start)
            outputs["distill_loss"] = (quick - slow).square().mean(-1)
        if self._asks_for_critics(only):
            outputs |= self.critic(x, inputs)
        return outputs, {}

    def _one_step(self, x: Tensor, start: Tensor) -> Tensor:
        return at_least_float32(self.actor(join([x, start])))

    def _integrated(self, x: Tensor, start: Tensor) -> Tensor:
        """Where the flow carries the noise. As a target, it passes no gradient."""
        times = cast(self.times.on(x), x.dtype)

        def euler(action: Tensor, time: Tensor) -> Tensor:
            velocity: Tensor = self.flow(join([x, action, time.expand(*x.shape[:-1], 1)]))
            return (action + velocity / times.shape[0]).detach()

        return at_least_float32(loop(euler, start, times)).clamp(-1, 1)

    def _asks_for_critics(self, only: Collection[str]) -> bool:
        return not set(only) <= {"mean", *_MATCHING, *_DISTILLING}

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        judged = _MATCHING.intersection(only) or self._asks_for_critics(only)
        actions = with_role(self.input_ports, "action") if judged else []
        return [*self.leaf_inputs, *(port.name for port in actions)]

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        shape = (self.layout.means,)
        return {START: shape} if self.flow is None else {START: shape, SOURCE: shape, TIME: ()}

    def declare_outputs(self) -> list[Port]:
        entries = self.layout.means
        if self.flow is None:
            return [output("mean", entries)]
        return [
            output("mean", entries),
            output("velocity", entries, acting=False),
            output("flow_loss", acting=False),
            output("flow_action", entries, acting=False),
            output("distill_loss", acting=False),
            *self.critic.outputs,
        ]

    def declare_groups(self) -> Mapping[str, str]:
        return {"encoder": "shared", "actor": "actor", "flow": "flow", "critic": "critic"}

    def for_inference(self) -> Self:
        lean = self._without("flow")._without("critic")
        lean.reads = ()
        return lean
