"""Models of intrinsic reward: ICM and RND. They keep the contract, but choose no action."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.builders.layers import mlp
from rlzoo.catalog.options.families import ICMOptions, RNDOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import output
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class Curiosity(ZooModel):
    acts = False

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.obs_leaves = [leaf for leaf in self.obs_leaves if not leaf.is_mask]
        self.next_observation = [f"next_{name}" for name in self.observation]

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "curiosity", "target": "target"}

    def following(self, inputs: Inputs) -> Inputs:
        """`next_obs` under the names that an encoder reads."""
        names = zip(self.observation, self.next_observation, strict=True)
        return {name: inputs[next_name] for name, next_name in names if next_name in inputs}


class ICM(Curiosity):
    """The intrinsic curiosity module (Pathak et al., 2017).

        phi = encode(obs)   intrinsic_reward = eta * forward_loss(phi, a, next_phi)

    The inverse model only shapes phi, and is left out for inference.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        options = settings.group("", ICMOptions)
        self.beta, self.eta, self.detach_target = options.beta, options.eta, options.detach_target
        self.action = ActionFeatures(self.layout, "action")
        size, actions = options.feature_size, self.action.width
        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.phi = nn.Linear(self.encoder.width, size)
        # Registered in RLlib's order, but built last, so that leaving it out changes no weight.
        self.inverse_net: Stack | None
        self.register_module("inverse_net", None)
        self.forward_net = mlp(size + actions, size, settings.group("forward", OutputOptions))
        if not context.inference_only:
            self.inverse_net = mlp(2 * size, actions, settings.group("inverse", OutputOptions))

    def encode(self, inputs: Inputs) -> Tensor:
        phi: Tensor = self.phi(self.encoder(inputs))
        return phi

    def forward_loss(self, phi: Tensor, action: Tensor, next_phi: Tensor) -> Tensor:
        """Half the squared error of the forward model, which predicts the next features."""
        predicted = self.forward_net(torch.cat([phi, action], -1))
        target = next_phi.detach() if self.detach_target else next_phi
        return 0.5 * at_least_float32(predicted - target).square().sum(-1)

    def inverse_loss(self, phi: Tensor, action: Tensor, next_phi: Tensor) -> Tensor:
        """The error in guessing the action: cross-entropy if discrete, else half the square."""
        inverse_net = self.present(self.inverse_net, "inverse model")
        guess = at_least_float32(inverse_net(torch.cat([phi, next_phi], -1)))
        widths = [*self.layout.group_widths, self.layout.means]
        *discrete, (mean, taken) = zip(
            guess.split(widths, -1), at_least_float32(action).split(widths, -1), strict=True
        )
        loss: Tensor = 0.5 * (mean - taken).square().sum(-1)
        for group, (logits, flags) in zip(self.layout.groups, discrete, strict=True):
            if group.choices is None:
                terms = functional.softplus(logits) - flags * logits
            else:
                terms = -flags * logits.unflatten(-1, (group.count, -1)).log_softmax(-1).flatten(-2)
            loss = loss + terms.sum(-1)
        return loss

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        outputs = {}
        if "phi" in stages:
            outputs["phi"] = self.encode(inputs)
        if "next_phi" in stages:
            outputs["next_phi"] = self.encode(self.following(inputs))
        if "reward" in stages:
            phi, next_phi = outputs["phi"], outputs["next_phi"]
            action = self.action(inputs, phi.dtype)
            forward = self.forward_loss(phi, action, next_phi)
            outputs["intrinsic_reward"] = self.eta * forward
            if "loss" in stages:
                inverse = self.inverse_loss(phi, action, next_phi)
                loss = self.beta * forward + (1 - self.beta) * inverse
                outputs |= {"forward_loss": forward, "inverse_loss": inverse, "loss": loss}
        return outputs, {}

    def declare_stages(self) -> dict[str, Stage]:
        phi, next_phi = (
            output(n, self.phi.out_features, acting=False) for n in ("phi", "next_phi")
        )
        losses = [output(name, acting=False) for name in ("forward_loss", "inverse_loss", "loss")]
        return {
            "phi": Stage([phi], reads=self.observation),
            "action": Stage(reads=self.action.inputs),
            "next_phi": Stage([next_phi], reads=self.next_observation),
            "reward": Stage([output("intrinsic_reward")], after=["phi", "action", "next_phi"]),
            "loss": TrainingStage(losses, after=["reward"], parts=["inverse_net"]),
        }


class RND(Curiosity):
    """Random network distillation (Burda et al., 2019).

        intrinsic_reward = |predictor(obs) - target(obs)|^2 / 2, with a frozen, random target

    It reads `next_obs`, the observation that the action led to; without it, `obs`.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        size = settings.group("", RNDOptions).feature_size

        def network(name: str) -> nn.Module:
            encoder = build_encoder(settings.groups["encoder"], context)
            return nn.Sequential(
                encoder, mlp(encoder.width, size, settings.group(name, OutputOptions))
            )

        self.predictor = network("predictor")
        self.target = network("target").requires_grad_(False)

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        observed = self.following(inputs) or inputs
        errors = at_least_float32(self.predictor(observed) - self.target(observed)).square()
        return {"intrinsic_reward": 0.5 * errors.sum(-1), "loss": errors.mean(-1)}, {}

    def declare_stages(self) -> dict[str, Stage]:
        outputs = [output("intrinsic_reward"), output("loss", acting=False)]
        return {"error": Stage(outputs, may_read=[*self.observation, *self.next_observation])}

    def update_statistics(self, inputs: Inputs) -> None:
        super().update_statistics(self.following(validation.require_dict(inputs)) or inputs)
