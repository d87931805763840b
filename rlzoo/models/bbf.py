"""BBF's Q-network, with the transition model that trains its encoder."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import LatentMapOptions
from rlzoo.catalog.options.families import BBFOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, Role, output, with_role
from rlzoo.contract.validation import checked_action, checked_entry
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import Convs, image_encoder
from rlzoo.nn.encoders.impala import _stages
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.init import initialised
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, join, split


class BBF(Model):
    """Bigger, Better, Faster (Schwarzer et al., 2023).

    Training pulls `prediction`, made from this step's `latent` and action, towards the `projection`
    of the next observation. Leaves that are no images pass through the transition unchanged.
    """

    reads: tuple[Role, ...] = ("action",)
    optional_reads = ("action",)
    reads_mask_leaves = False

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        options = settings.group("encoder", LatentMapOptions)
        size = settings.group("", BBFOptions).feature_size

        def linear(features: int) -> nn.Linear:
            return initialised(nn.Linear(features, size), options.init, options.bias_init)

        self.encoder = build_part(options, context)
        self.leaf_inputs = [leaf.key("obs") for leaf in context.read]
        self.projection = linear(self.encoder.width)
        self.head = build_part(settings.groups["head"], context, size)
        self.layout, self.exploration = self.head.layout, self.head.exploration
        self.bins = self.head.bins
        self.require_fitting_masks()

        self.action = ActionFeatures(ActionLayout(context.act_space), "action")
        self.transition: Any = None
        self.predictor: Any = None
        if context.inference_only:
            self.reads = ()
        else:
            self.transition = Transition(self.encoder, self.action.width, options)
            self.predictor = linear(size)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        predicts = self.transition is not None and self.action.given(inputs)
        return self.compute_only(["q", "prediction"] if predicts else ["q"], inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        outputs = {"latent": self.encoder(inputs)}
        if set(only) - {"latent", "prediction"}:
            outputs["projection"] = self.projection(outputs["latent"])
            outputs["features"] = outputs["projection"].relu()
        if "q" in only or "q_atoms" in only:
            outputs |= self.head(outputs["features"], self.action_mask(inputs), inputs)
        if "prediction" in only:
            outputs["prediction"] = self._predicted(outputs["latent"], inputs)[0]
        return outputs, {}

    @property
    def imagines(self) -> bool:
        return self.transition is not None

    def imagine(self, state: Inputs, action: Any) -> tuple[Tensors, Tensors]:
        """From the `latent` of a call's outputs, or of an earlier step: the next `prediction`."""
        if self.transition is None:
            return super().imagine(state, action)
        latent = checked_entry(state, "latent", (self.encoder.width,))
        taken = checked_action(self.layout, action, latent.shape[:-1], latent.device)
        prediction, latent = self._predicted(latent, taken)
        return {"prediction": prediction}, {"latent": latent}

    def _predicted(self, latent: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        latent = self.transition(latent, self.action(inputs, latent.dtype))
        return self.predictor(self.projection(latent)), latent

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        actions = with_role(self.input_ports, "action") if "prediction" in only else []
        return [*self.leaf_inputs, *(port.name for port in actions)]

    def declare_outputs(self) -> list[Port]:
        size = self.projection.out_features
        widths = {"latent": self.encoder.width, "projection": size, "features": size}
        last = [output("prediction", size, acting=False)] if self.transition else []
        first = [output(name, width, acting=False) for name, width in widths.items()]
        return [*first, *self.head.outputs, *last]

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "transition": "world", "predictor": "world"}

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.head.noise_shapes()  # type: ignore[no-any-return]

    def for_inference(self) -> Self:
        lean = self._without("transition")._without("predictor")
        lean.reads = ()
        return lean


class Transition(nn.Module):
    """[..., latent], [..., action] -> [..., latent]: two convs on each map, with action planes."""

    def __init__(self, encoder: Encoder, planes: int, options: LatentMapOptions) -> None:
        super().__init__()

        def conv(given: int, channels: int) -> list[nn.Module]:
            layer = nn.Conv2d(given, channels, 3, padding=1, bias=options.bias)
            return [
                initialised(layer, options.init, options.bias_init),
                *activation(options.activation, 1),
            ]

        streams: list[Any] = list(encoder.streams)
        self.widths: list[int] = [stream.width for stream in streams]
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


def latent_encoder(options: LatentMapOptions, context: BuildContext) -> Encoder:
    bare: dict[str, Any] = {"hiddens": [], "image_hiddens": [], "output_size": None}
    return image_encoder(_latent_map, options.model_copy(update=bare), context)


def _latent_map(
    leaf: Leaf, layout: Layout, options: LatentMapOptions, context: BuildContext
) -> Convs:
    """IMPALA's stages, whose pools pad an even side only at its end, as Flax's do."""
    layers, channels, size = _stages(leaf, layout, options, context)
    height, width = layout.height, layout.width
    for place, layer in enumerate(layers):
        if isinstance(layer, nn.MaxPool2d):
            layers[place] = nn.MaxPool2d(3, 2, (height % 2, width % 2), ceil_mode=True)
            height, width = (height + 1) // 2, (width + 1) // 2
    return [*layers, MinMax((*size, channels))], channels, size
