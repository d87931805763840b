"""The intrinsic curiosity module."""

from collections.abc import Collection
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.families import ICMOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import Port, Role, output, with_role
from rlzoo.models.curiosity import Curiosity
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32

#: The outputs that one observation gives, and the input that holds it.
_FEATURES: dict[str, Role] = {"phi": "obs", "next_phi": "next_obs"}
_LOSSES = ("forward_loss", "inverse_loss", "loss")


class ICM(Curiosity):
    """Rewards the error in predicting the next features (Pathak et al., 2017).

    The inverse net, which only shapes the features, is left out for inference.
    """

    reads = ("action", "next_obs")

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        options = settings.group("", ICMOptions)
        self.beta, self.eta, self.detach_target = options.beta, options.eta, options.detach_target
        self.action = ActionFeatures(self.layout, "action")
        size, actions = options.feature_size, self.action.width
        self.encoder = build_part(settings.groups["encoder"], context)
        self.phi = nn.Linear(self.encoder.width, size)
        # Registered in RLlib's order, but drawn last, so that leaving it out changes no weight.
        self.inverse_net: nn.Module | None
        self.register_module("inverse_net", None)
        self.forward_net = mlp(size + actions, size, settings.group("forward", OutputOptions))
        if not context.inference_only:
            self.inverse_net = mlp(2 * size, actions, settings.group("inverse", OutputOptions))

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self.compute_only(_LOSSES, inputs, state, reset)

    def inputs_for(self, only: Collection[str]) -> Collection[str] | None:
        if not _FEATURES.keys() >= set(only):
            return None
        return [
            port.name for port in with_role(self.input_ports, *map(_FEATURES.__getitem__, only))
        ]

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        if _FEATURES.keys() >= set(only):
            seen = {"phi": inputs, "next_phi": self.following(inputs)}
            return {name: self.phi(self.encoder(seen[name])) for name in only}, {}
        phi = self.phi(self.encoder(inputs))
        next_phi = self.phi(self.encoder(self.following(inputs)))
        action = self.action(inputs, phi.dtype)
        predicted = self.forward_net(torch.cat([phi, action], -1))
        target = next_phi.detach() if self.detach_target else next_phi
        error = 0.5 * at_least_float32(predicted - target).square().sum(-1)
        outputs = {"phi": phi, "next_phi": next_phi, "intrinsic_reward": self.eta * error}
        if self.inverse_net is not None and any(name in only for name in _LOSSES):
            guess = self.inverse_net(torch.cat([phi, next_phi], -1))
            inverse = self._inverse_loss(at_least_float32(guess), at_least_float32(action))
            loss = self.beta * error + (1 - self.beta) * inverse
            outputs |= {"forward_loss": error, "inverse_loss": inverse, "loss": loss}
        return outputs, {}

    def declare_outputs(self) -> list[Port]:
        features = [output(n, self.phi.out_features, acting=False) for n in _FEATURES]
        losses = _LOSSES if self.inverse_net else ()
        return [*features, output("intrinsic_reward"), *(output(n, acting=False) for n in losses)]

    def for_inference(self) -> Self:
        return self._without("inverse_net")

    def _inverse_loss(self, guess: Tensor, action: Tensor) -> Tensor:
        """Cross-entropy for discrete entries plus half the squared error for continuous ones."""
        layout = self.layout
        widths = [*layout.group_widths, layout.means]
        *discrete, (mean, taken) = zip(
            guess.split(widths, -1), action.split(widths, -1), strict=True
        )
        loss: Tensor = 0.5 * (mean - taken).square().sum(-1)
        for group, (logits, flags) in zip(layout.groups, discrete, strict=True):
            if group.choices is None:
                terms = functional.softplus(logits) - flags * logits
            else:
                terms = -flags * logits.unflatten(-1, (group.count, -1)).log_softmax(-1).flatten(-2)
            loss = loss + terms.sum(-1)
        return loss
