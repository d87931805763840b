"""The three functions of MuZero and its successors, whatever their layers."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from torch import Tensor, nn

from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port, Role, output
from rlzoo.contract.returns import Bins
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.models.search import SearchModel, unflattened
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.planes import with_planes
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class LatentSearchModel(SearchModel):
    """Representation, prediction and dynamics. A subclass builds them, and writes `advance`.

    A call is the root of a search, and `imagine` each node below it. With `action`, a call also
    takes one step of the dynamics.
    """

    reads: tuple[Role, ...] = ("action",)
    optional_reads = ("action",)
    #: The channels, height and width of the latent.
    latent_shape: tuple[int, int, int]
    #: The parts that only a search or training needs, besides `value`.
    world_parts: tuple[str, ...] = ("dynamics",)
    representation: nn.Module
    prediction: nn.Module
    policy: nn.Module
    dynamics: Any

    def __init__(self, settings: Settings, context: BuildContext, support: int) -> None:
        layout = ActionLayout(context.act_space)
        if layout.boxes or [(x.count, x.choices) for x in layout.groups] != [(1, layout.logits)]:
            raise UnfitSpaceError(
                f"{context.name} needs one Discrete action, whose index its dynamics reads, but "
                f"the action is {shorten(describe(context.act_space))}."
            )
        super().__init__(settings, context)
        (group,) = self.layout.groups
        self.choice, self.action_input = group, group.leaf.key("action")
        self.bins = Bins(2 * support + 1, -support, support, "sqrt")
        self.bin_mean: Any = None if context.inference_only else BinMean(self.bins)
        for part in ("value", *self.world_parts):
            setattr(self, part, None)
        if context.inference_only:
            self.reads = ()

    def advance(self, latent: Tensor, inputs: Inputs, memory: Inputs) -> tuple[Tensors, Tensors]:
        """One step of the dynamics on [N, ...]: what it predicts, and the state with `latent`."""
        raise NotImplementedError

    def step_outputs(self) -> list[Port]:
        """The outputs of a call that need `action`."""
        return [output("next_latent", *self.latent_shape, acting=False)]

    def memory_from(self, state: Inputs, leading: tuple[int, ...]) -> Tensors:
        """What imagined steps carry besides the latent, as [N, ...]."""
        return {}

    def evaluate(self, planes: Tensor, only: Collection[str], inputs: Inputs) -> Tensors:
        latent = self.representation(planes)
        outputs = {"latent": latent} | self.predict(latent, only)
        if self._steps(only):
            predicted, after = self.advance(latent, inputs, {})
            outputs |= predicted | {"next_latent": after["latent"]}
        return outputs

    def predict(self, latent: Tensor, only: Collection[str] = ("logits", "value")) -> Tensors:
        acts, judges = "logits" in only, "value" in only or "value_logits" in only
        x = self.prediction(latent) if acts or judges else latent
        outputs = {"logits": self.policy(x)} if acts else {}
        return outputs | self.binned("value", self.value(x)) if judges else outputs

    @property
    def imagines(self) -> bool:
        return self.dynamics is not None

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """From the `latent` of a call or of an earlier step: a reward, `logits` and `value`."""
        if self.dynamics is None:
            return super().imagine(state, action)
        latent = checked_entry(state, "latent", self.latent_shape)
        leading = latent.shape[:-3]
        taken = checked_action(self.layout, action, leading, latent.device)
        memory = self.memory_from(state, leading)
        outputs, after = self.advance(latent.reshape(-1, *self.latent_shape), taken, memory)
        outputs |= self.predict(after["latent"])
        return unflattened(outputs, leading), unflattened(after, leading)

    def with_action(self, latent: Tensor, inputs: Inputs) -> Tensor:
        """The latent and one more plane, which holds the action's index over their number."""
        index = inputs[self.action_input].long().reshape(-1, 1) - self.choice.start
        return with_planes(latent, (index.float() / self.layout.logits).to(latent.dtype))

    def binned(self, name: str, logits: Tensor) -> Tensors:
        logits = at_least_float32(logits)
        return {name: self.bin_mean(logits), f"{name}_logits": logits}

    def binned_outputs(self, name: str) -> list[Port]:
        return [output(name, acting=False), output(f"{name}_logits", self.bins.count, acting=False)]

    def _steps(self, only: Collection[str]) -> bool:
        return self.dynamics is not None and any(p.name in only for p in self.step_outputs())

    def usual_outputs(self, inputs: Inputs) -> Collection[str]:
        if self.dynamics is not None and self.action_input in inputs:
            return [port.name for port in self.declare_outputs()]
        return super().usual_outputs(inputs)

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        return [*super().inputs_for(only), *[self.action_input] * self._steps(only)]

    def declare_outputs(self) -> list[Port]:
        ports = [output("latent", *self.latent_shape, acting=False)]
        ports.append(output("logits", self.layout.logits))
        return (
            [*ports, *self.binned_outputs("value"), *self.step_outputs()] if self.value else ports
        )

    def declare_groups(self) -> Mapping[str, str]:
        return {**super().declare_groups(), **dict.fromkeys(self.world_parts, "world")}

    def pass_for_statistics(self, inputs: Inputs) -> None:
        """The prediction function sees imagined latents too."""
        outputs, _ = self(inputs)
        if "next_latent" in outputs:
            self.predict(outputs["next_latent"].flatten(0, 1))

    def for_inference(self) -> Self:
        lean = self._without("value")._without("bin_mean")
        for part in self.world_parts:
            lean = lean._without(part)
        lean.reads = ()
        return lean


class BinMean(nn.Module):
    """[..., bins] logits -> [...], the return that they expect."""

    def __init__(self, bins: Bins) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, logits: Tensor) -> Tensor:
        return self.bins.mean(logits.softmax(-1))
