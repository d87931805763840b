"""MuZero's three functions, and its networks for board games."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.families import MuZeroOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port, output
from rlzoo.contract.returns import Bins
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.models.search import SearchModel, unflattened, with_planes
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.layers.residual import conv3x3, normed, residual_blocks
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32

_LEAST_RANGE = 1e-5


class LatentSearchModel(SearchModel):
    """The three functions of MuZero and its successors (Schrittwieser et al., 2020).

        s = representation(obs)   policy, value = predict(s)   reward, s' = next(s, a)

    A call is the root of a search, and `imagine` each node below it. With `action`, a call also
    takes one step of `next`. A subclass builds the layers, and writes `next`.
    """

    #: The channels, height and width of the latent.
    latent_shape: tuple[int, int, int]
    #: The name of the reward that `next` predicts, and the submodules that it needs.
    reward_name: str
    dynamics_parts: tuple[str, ...]
    representation: nn.Sequential
    prediction: nn.Sequential
    policy: nn.Sequential
    bins: Bins

    def __init__(self, settings: Settings, context: BuildContext, support: int) -> None:
        layout = ActionLayout(context.act_space)
        if layout.boxes or [(x.count, x.choices) for x in layout.groups] != [(1, layout.logits)]:
            raise UnfitSpaceError(
                f"{context.name} needs one Discrete action, whose index its dynamics reads, but "
                f"the action is {shorten(describe(context.act_space))}."
            )
        super().__init__(settings, context)
        (group,) = self.layout.groups
        self.first_action, self.action_input = group.start, group.leaf.key("action")
        self.bins = Bins(2 * support + 1, -support, support, "sqrt")
        self.bin_mean = None if context.inference_only else BinMean(self.bins)
        self.value: nn.Sequential | None = None

    def predict(self, latent: Tensor, stages: Collection[str] = ("policy", "value")) -> Tensors:
        """The prediction function, on [N, *latent]."""
        x, outputs = self.prediction(latent), {}
        if "policy" in stages:
            outputs["logits"] = self.policy(x)
        if "value" in stages and self.value is not None:
            outputs |= self.binned("value", self.value(x))
        return outputs

    def next(self, latent: Tensor, action: Tensor, state: Inputs) -> tuple[Tensors, Tensors]:
        """The dynamics function, on [N, ...]: the reward, and a state with the next `latent`."""
        raise NotImplementedError

    def evaluate(self, stages: Collection[str], planes: Tensor, inputs: Inputs) -> Tensors:
        latent = self.representation(planes)
        outputs = {"latent": latent}
        if "policy" in stages or "value" in stages:
            outputs |= self.predict(latent, stages)
        if "next" in stages:
            reward, state = self.next(latent, inputs[self.action_input], {})
            outputs |= reward | {"next_latent": state["latent"]}
        return outputs

    def declare_stages(self) -> dict[str, Stage]:
        def binned(name: str) -> list[Port]:
            logits = output(f"{name}_logits", self.bins.count, acting=False)
            return [output(name, acting=False), logits]

        latent, next_latent = (
            output(name, *self.latent_shape, acting=False) for name in ("latent", "next_latent")
        )
        after, step = ["represent"], [*binned(self.reward_name), next_latent]
        return {
            "represent": Stage([latent], reads=self.observation),
            "policy": Stage([output("logits", self.layout.logits)], after),
            "value": TrainingStage(binned("value"), after, parts=["value", "bin_mean"]),
            "next": TrainingStage(step, after, [self.action_input], parts=self.dynamics_parts),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {**super().declare_groups(), **dict.fromkeys(self.dynamics_parts, "world")}

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """From the `latent` of a call or of an earlier step: a reward, `logits` and `value`."""
        if not self.imagines:
            return super().imagine(state, action)
        latent = checked_entry(state, "latent", self.latent_shape)
        leading = latent.shape[:-3]
        taken = checked_action(self.layout, action, leading, latent.device)[self.action_input]
        hidden = self.checked_hidden_state(state, leading)
        outputs, after = self.next(latent.reshape(-1, *self.latent_shape), taken, hidden)
        outputs |= self.predict(after["latent"])
        return unflattened(outputs, leading), unflattened(after, leading)

    def checked_hidden_state(self, state: Inputs, leading: tuple[int, ...]) -> Tensors:
        """What imagined steps carry besides the latent, as [N, ...]."""
        return {}

    def with_action(self, latent: Tensor, action: Tensor) -> Tensor:
        """The latent and one more plane, which holds the action's index over their number."""
        index = action.long().reshape(-1, 1) - self.first_action
        return with_planes(latent, (index.float() / self.layout.logits).to(latent.dtype))

    def binned(self, name: str, logits: Tensor) -> Tensors:
        logits = at_least_float32(logits)
        return {name: self.present(self.bin_mean, name)(logits), f"{name}_logits": logits}

    def _pass_for_batch_norms(self, inputs: Inputs) -> None:
        """The prediction function sees imagined latents too."""
        outputs, _ = self(inputs)
        if "next_latent" in outputs:
            self.predict(outputs["next_latent"].flatten(0, 1))


class MuZero(LatentSearchModel):
    """A model that predicts only policy, value and reward (Schrittwieser et al., 2020).

    Training unrolls `imagine` on the actions taken, and fits each step's `logits`, `value_logits`
    and `reward_logits`; `bins` gives the loss of the last two.
    """

    reward_name = "reward"
    dynamics_parts = ("dynamics", "rescale", "reward")
    linear_parts = ("policy.0", "value.0", "reward.0")

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        options = settings.group("", MuZeroOptions)
        super().__init__(settings, context, options.support)
        channels = options.channels
        self.latent_shape = (channels, *self.encoder.size)

        def tower(in_channels: int) -> list[nn.Module]:
            return [
                *normed(conv3x3(in_channels, channels)),
                *residual_blocks(channels, options.blocks),
            ]

        def head(planes: int, width: int) -> nn.Sequential:
            return nn.Sequential(
                nn.Conv2d(channels, planes, 1),
                nn.Flatten(),
                nn.Linear(planes * math.prod(self.encoder.size), options.hidden),
                nn.ELU(),
                nn.Linear(options.hidden, width),
            )

        self.representation = nn.Sequential(*tower(self.encoder.channels), PlaneMinMax())
        self.prediction = nn.Sequential(*residual_blocks(channels, options.blocks))
        self.policy = head(options.policy_channels, self.layout.logits)
        self.dynamics: nn.Sequential | None = None
        if not context.inference_only:
            self.value = head(options.head_channels, self.bins.count)
            self.dynamics = nn.Sequential(*tower(channels + 1))
            self.rescale = PlaneMinMax()
            self.reward = head(options.head_channels, self.bins.count)

    def next(self, latent: Tensor, action: Tensor, state: Inputs) -> tuple[Tensors, Tensors]:
        x = self.present(self.dynamics, "dynamics")(self.with_action(latent, action))
        return self.binned("reward", self.reward(x)), {"latent": self.rescale(x)}


class PlaneMinMax(nn.Module):
    """Scales each channel of [N, channels, height, width] to 0..1 over the board."""

    def forward(self, x: Tensor) -> Tensor:
        low = x.amin((2, 3), keepdim=True)
        spread = x.amax((2, 3), keepdim=True) - low
        return (x - low) / torch.where(spread < _LEAST_RANGE, spread + _LEAST_RANGE, spread)


class BinMean(nn.Module):
    """[..., bins] logits -> [...], the return that they expect."""

    def __init__(self, bins: Bins) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, logits: Tensor) -> Tensor:
        return self.bins.mean(logits.softmax(-1))
