"""BBF's Q-network, with the transition model that trains its encoder."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.convs import impala_convs
from rlzoo.builders.encoders import image_encoder
from rlzoo.builders.heads import build_q_head
from rlzoo.catalog.options.encoders import LatentMapOptions
from rlzoo.catalog.options.families import BBFOptions
from rlzoo.catalog.options.heads import QOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import output
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.models.zoo_model import Stage, TrainingStage, ZooModel
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import ConvStack, MapShape
from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.dense import FeatureModule
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, join, split


class BBF(ZooModel):
    """Bigger, Better, Faster (Schwarzer et al., 2023).

        z = encoder(obs)   q = head(relu(projection(z)))   z' = next(z, a)

    Training pulls `predict(z')` towards the projection of the next observation's latent.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        options = settings.group("encoder", LatentMapOptions)
        size = settings.group("", BBFOptions).feature_size

        def linear(features: int) -> nn.Linear:
            return initialised(nn.Linear(features, size), options.init, options.bias_init)

        bare = options.model_copy(update={"hiddens": [], "image_hiddens": [], "output_size": None})
        self.encoder = image_encoder(partial(_latent_convs, options), bare, context)
        self.projection = linear(self.encoder.width)
        self.head = build_q_head(size, settings.group("head", QOptions), context)
        self.use_head(self.head)
        self.require_fitting_masks()
        self.action = ActionFeatures(ActionLayout(context.act_space), "action")
        self.transition: Transition | None = None
        self.predictor: nn.Linear | None = None
        if not context.inference_only:
            self.transition = Transition(self.encoder, self.action.width, options)
            self.predictor = linear(size)

    def next(self, z: Tensor, a: Tensor) -> Tensor:
        return self.present(self.transition, "transition model")(z, a)

    def predict(self, z: Tensor) -> Tensor:
        prediction: Tensor = self.present(self.predictor, "predictor")(self.projection(z))
        return prediction

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        z = self.encoder(inputs)
        outputs = {"latent": z}
        if "project" in stages:
            outputs["projection"] = self.projection(z)
            outputs["features"] = outputs["projection"].relu()
        if "q" in stages:
            outputs |= self.head(outputs["features"], self.action_mask(inputs), inputs)
        if "predict" in stages:
            outputs["prediction"] = self.predict(self.next(z, self.action(inputs, z.dtype)))
        return outputs, {}

    def declare_stages(self) -> dict[str, Stage]:
        latent = output("latent", self.encoder.width, acting=False)
        projection, features, prediction = (
            output(name, self.projection.out_features, acting=False)
            for name in ("projection", "features", "prediction")
        )
        return {
            "encode": Stage([latent], reads=self.observation),
            "project": Stage([projection, features], after=["encode"]),
            "q": Stage(self.head.outputs, after=["project"], noise=self.head.noise_shapes),
            "predict": TrainingStage(
                [prediction], ["encode"], self.action.inputs, parts=["transition", "predictor"]
            ),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "transition": "world", "predictor": "world"}

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """From the `latent` of a call's outputs, or of an earlier step: the next `prediction`."""
        if not self.imagines:
            return super().imagine(state, action)
        z = checked_entry(state, "latent", (self.encoder.width,))
        taken = checked_action(self.layout, action, z.shape[:-1], z.device)
        z = self.next(z, self.action(taken, z.dtype))
        return {"prediction": self.predict(z)}, {"latent": z}


class Transition(FeatureModule):
    """Two convs on each image's map and the action's planes. Other keys pass through unchanged.

    [..., latent], [..., action] -> [..., latent]
    """

    def __init__(self, encoder: Encoder, planes: int, options: LatentMapOptions) -> None:
        super().__init__()

        def conv(in_channels: int, channels: int) -> list[nn.Module]:
            layer = nn.Conv2d(in_channels, channels, 3, padding=1, bias=options.bias)
            return [
                initialised(layer, options.init, options.bias_init),
                *activation_layers(options.activation, 1),
            ]

        streams = [stream for stream in encoder.streams if isinstance(stream, FeatureModule)]
        self.widths = [stream.width for stream in streams]
        #: The height, width and channels of each image's map, by the place of its stream.
        self.maps: dict[int, tuple[int, int, int]] = {
            place: layer.shape
            for place, stream in enumerate(streams)
            for layer in stream.modules()
            if isinstance(layer, MinMax)
        }
        self.convs = nn.ModuleList(
            nn.Sequential(*conv(c + planes, c), *conv(c, c), MinMax((h, w, c)))
            for h, w, c in self.maps.values()
        )

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        parts = list(split(latent, self.widths))
        for (place, (height, width, channels)), convs in zip(
            self.maps.items(), self.convs, strict=True
        ):
            planes = action.reshape(-1, 1, 1, action.shape[-1]).expand(-1, height, width, -1)
            x = torch.cat([parts[place].reshape(-1, height, width, channels), planes], -1)
            parts[place] = convs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape_as(parts[place])
        return join(parts)


class MinMax(nn.Module):
    """Scales each whole map to 0..1. `shape` is its height, width and channels."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
        return (x - low) / (high - low + 1e-5)


def _latent_convs(options: LatentMapOptions, leaf: Leaf, image: MapShape) -> ConvStack:
    """IMPALA's stages, whose pools pad an even side only at its end, as Flax's do."""
    convs = impala_convs(options, leaf, image)
    _, height, width = image
    for place, layer in enumerate(convs):
        if isinstance(layer, nn.MaxPool2d):
            convs[place] = nn.MaxPool2d(3, 2, (height % 2, width % 2), ceil_mode=True)
            height, width = (height + 1) // 2, (width + 1) // 2
    return convs.append(MinMax((height, width, convs.shape[0])))
