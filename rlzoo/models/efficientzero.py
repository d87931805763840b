"""EfficientZero's networks for Atari."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.families import EfficientZeroOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import output
from rlzoo.contract.validation import checked_entry
from rlzoo.models.muzero import LatentSearchModel
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.layers.by_name import initialised
from rlzoo.nn.layers.residual import ResidualBlock, conv3x3, normed, residual_blocks
from rlzoo.nn.layers.statistics import BatchNorm
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared

_SHRINKAGE = 16


class EfficientZero(LatentSearchModel):
    """MuZero with a value prefix for its rewards, and a consistency loss (Ye et al., 2021).

    The value prefix is the sum of the rewards since the LSTM was last cleared, which `imagine`
    does after every `horizon` steps.
    """

    reward_name = "value_prefix"
    dynamics_parts = ("dynamics", "value_prefix")
    linear_parts = ("projection.6",)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        options = settings.group("", EfficientZeroOptions)
        super().__init__(settings, context, options.support)
        channels, half = options.channels, (options.channels + 1) // 2
        height, width = (math.ceil(side / _SHRINKAGE) for side in self.encoder.size)
        self.latent_shape, self.horizon = (channels, height, width), options.horizon
        features = options.head_channels * height * width

        def blocks(channels: int) -> list[nn.Module]:
            return residual_blocks(channels, options.blocks)

        self.representation = nn.Sequential(
            *normed(conv3x3(self.encoder.channels, half, 2)),
            *blocks(half),
            ResidualBlock(half, widens_to=channels),
            *blocks(channels),
            nn.AvgPool2d(3, 2, 1),
            *blocks(channels),
            nn.AvgPool2d(3, 2, 1),
            *blocks(channels),
        )
        self.prediction = nn.Sequential(*blocks(channels))
        self.policy = nn.Sequential(*_reduce(options), *_end(features, self.layout.logits, options))
        self.projected = size = options.projection
        self.dynamics: Dynamics | None = None
        self.projection: nn.Sequential | None = None
        if context.inference_only:
            return
        self.value = nn.Sequential(*_reduce(options), *_end(features, self.bins.count, options))
        self.dynamics = Dynamics(channels, options.blocks)
        self.value_prefix = ValuePrefix(features, self.bins.count, options)
        self.projection = nn.Sequential(
            *normed(nn.Linear(math.prod(self.latent_shape), size)),
            *normed(nn.Linear(size, size)),
            nn.Linear(size, size),
            BatchNorm(size),
        )
        self.predictor = nn.Sequential(
            *normed(nn.Linear(size, options.predictor)), nn.Linear(options.predictor, size)
        )

    def evaluate(self, stages: Collection[str], planes: Tensor, inputs: Inputs) -> Tensors:
        outputs = super().evaluate(stages, planes, inputs)
        if "projection" in stages:
            outputs["projection"] = self.project(outputs["latent"])
        if "prediction" in stages:
            outputs["prediction"] = self.project(outputs["next_latent"], predict=True)
        return outputs

    def declare_stages(self) -> dict[str, Stage]:
        prediction, projection = (
            output(name, self.projected, acting=False) for name in ("prediction", "projection")
        )
        return super().declare_stages() | {
            "prediction": TrainingStage([prediction], ["next"], parts=["predictor"]),
            "projection": TrainingStage(
                [projection], ["represent"], parts=["projection"], only_with=[self.action_input]
            ),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {**super().declare_groups(), "projection": "world", "predictor": "world"}

    def next(self, latent: Tensor, action: Tensor, state: Inputs) -> tuple[Tensors, Tensors]:
        latent = self.present(self.dynamics, "dynamics")(latent, self.with_action(latent, action))
        logits, h, c = self.value_prefix(latent, (state["h"], state["c"]) if state else None)
        steps = state["steps"] if state else latent.new_zeros(latent.shape[0], dtype=torch.long)
        steps = (steps + 1) % self.horizon
        after = {"h": cleared(h, steps == 0), "c": cleared(c, steps == 0), "steps": steps}
        return self.binned("value_prefix", logits), {"latent": latent, **after}

    def project(self, latent: Tensor, *, predict: bool = False) -> Tensor:
        """[..., *latent] -> [..., projection]

        Training pulls `project(imagined, predict=True)` towards `project(observed)`.
        """
        projection = self.present(self.projection, "projection")
        x: Tensor = projection(latent.reshape(-1, math.prod(self.latent_shape)))
        x = self.predictor(x) if predict else x
        return x.reshape(*latent.shape[:-3], -1)

    def checked_hidden_state(self, state: Inputs, leading: tuple[int, ...]) -> Tensors:
        """It is empty at the root of a search, where the LSTM starts from zero."""
        size = self.value_prefix.lstm.hidden_size
        shapes = {"h": (size,), "c": (size,), "steps": ()}
        if shapes.keys().isdisjoint(state):
            return {}
        return {
            name: checked_entry(state, name, (*leading, *shape)).reshape((-1, *shape))
            for name, shape in shapes.items()
        }


class Dynamics(nn.Module):
    """The latent, and the latent with the action's plane -> the next latent."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        self.change = nn.Sequential(conv3x3(channels + 1, channels), BatchNorm(channels))
        self.blocks = nn.Sequential(*residual_blocks(channels, blocks))

    def forward(self, latent: Tensor, with_action: Tensor) -> Tensor:
        return self.blocks((latent + self.change(with_action)).relu())  # type: ignore[no-any-return]


class ValuePrefix(nn.Module):
    """[N, *latent] and the LSTM's state -> logits [N, bins], and the state after."""

    #: A call takes one step, from a zero state. Only `imagine` goes on from there.
    inert_parts = ("lstm.weight_hh",)

    def __init__(self, features: int, bins: int, options: EfficientZeroOptions) -> None:
        super().__init__()
        size = options.lstm_size
        self.reduce = nn.Sequential(*_reduce(options))
        self.lstm = nn.LSTMCell(features, size)
        self.head = nn.Sequential(BatchNorm(size), nn.ReLU(), *_end(size, bins, options))

    def forward(
        self, latent: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        h, c = self.lstm(self.reduce(latent), state)
        return self.head(h), h, c


def _reduce(options: EfficientZeroOptions) -> list[nn.Module]:
    return [*normed(nn.Conv2d(options.channels, options.head_channels, 1)), nn.Flatten()]


def _end(features: int, width: int, options: EfficientZeroOptions) -> list[nn.Module]:
    last = initialised(nn.Linear(options.hidden, width), "zeros", "zeros")
    return [*normed(nn.Linear(features, options.hidden)), last]
