"""The streams of `encoder.kind = "resnet"`, whose cameras may share one network."""

from torch import nn

from rlzoo.builders.convs import widened
from rlzoo.builders.inputs import InputLayers, noted_layout
from rlzoo.builders.layers import stack
from rlzoo.catalog.options.encoders import ResNetOptions
from rlzoo.catalog.options.settings import OptionError
from rlzoo.nn.encoders.images import ConvStack, ImageStream, MapShape
from rlzoo.nn.encoders.resnet import GROUP, CentreCrop, Resize, ResNet, SpatialSoftmax
from rlzoo.nn.layers.dense import Stack
from rlzoo.spaces.leaves import Leaf

#: By name, so that a resize or a crop changes no key of the state dict.
Layers = dict[str, nn.Module]


class Cameras:
    """Builds each image's stream: resize, crop, ResNet, keypoints and dense layers."""

    def __init__(self, options: ResNetOptions, inputs: InputLayers) -> None:
        self.options, self.inputs = options, inputs
        self.channels = [widened(stage, options) for stage in options.channels]
        if len(options.stage_blocks) != len(self.channels):
            raise OptionError(
                "encoder.stage_blocks needs one number for each of encoder.channels.",
                "encoder.stage_blocks",
            )
        if options.conv_norm == "group" and any(width % GROUP for width in self.channels):
            raise OptionError(
                f"with group norms, encoder.channels times encoder.width must be multiples of "
                f"{GROUP}, and not {self.channels}.",
                "encoder.channels",
            )
        #: The layers with weights, by the sizes that cameras must agree in to share them.
        self._shared: dict[tuple[int, int], tuple[Layers, Stack]] = {}

    def stream(self, leaf: Leaf) -> ImageStream:
        options = self.options
        layout = noted_layout(leaf, options.layout, self.inputs.context)
        framing, (rows, columns) = self._framing(leaf, (layout.height, layout.width))
        image = (layout.channels, rows, columns)
        shape, pooling = ResNet.map_shape(image, self.channels), {}
        if options.keypoints:
            pooling = {"softmax": SpatialSoftmax(*shape[1:])}
            shape = (2 * options.keypoints, 1, 1)
        convs, dense = self._network(leaf, image, shape)
        layers = ConvStack([], shape)
        for name, layer in (framing | convs | pooling).items():
            layers.add_module(name, layer)
        pixels = self.inputs.colours(leaf, layout)
        return ImageStream(pixels, len(leaf.shape), layers, options.flatten, dense)

    def _framing(self, leaf: Leaf, size: tuple[int, int]) -> tuple[Layers, tuple[int, int]]:
        """The layers that resize and crop the image, and its size after them."""
        layers: Layers = {}
        if resize := self.options.resize:
            size = (resize[0], resize[1])
            layers["resize"] = Resize(size)
        if crop := self.options.crop:
            if crop[0] > size[0] or crop[1] > size[1]:
                raise OptionError(
                    f"encoder.crop={crop} does not fit {leaf.key('obs')}, which is "
                    f"{size[0]}x{size[1]} there.",
                    "encoder.crop",
                )
            before, size = size, (crop[0], crop[1])
            layers["crop"] = CentreCrop(before, size)
        return layers, size

    def _network(self, leaf: Leaf, image: MapShape, shape: MapShape) -> tuple[Layers, Stack]:
        """The convs and the dense layers: an earlier camera's if they are shared, or new ones."""
        options = self.options
        features = shape[0] if options.flatten == "mean" else shape[0] * shape[1] * shape[2]
        sizes = (image[0], features if options.image_hiddens else 0)
        if self._shared and sizes not in self._shared:
            raise OptionError(
                f"{leaf.key('obs')} {leaf.shape} is too unlike the image before it to share its "
                "network. Set encoder.shared=false.",
                "encoder.shared",
            )
        if self._shared:
            convs, dense = self._shared[sizes]
            return convs, dense if len(dense) else Stack([], features)
        convs = {"resnet": ResNet(image, self.channels, options.stage_blocks, options.conv_norm)}
        if options.keypoints:
            convs["keypoints"] = nn.Conv2d(self.channels[-1], options.keypoints, 1)
        dense = stack(features, options.for_dense_layers(hiddens=options.image_hiddens))
        if options.shared:
            self._shared[sizes] = convs, dense
        return convs, dense
