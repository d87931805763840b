"""The first layers for each observation key, and notes on what they do to it."""

from collections.abc import Callable

import torch

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.declaration import ObservationKey
from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.inputs import Colours, Embed, Flat, OneHot, Pixels, Values
from rlzoo.nn.encoders.sets import DeepSet, SetStream, SetTransformer
from rlzoo.nn.encoders.streams import Codes, TextStream
from rlzoo.nn.layers.dense import FeatureModule
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.spaces.images import ImageLayout, Order, layout_of
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.spaces.ragged import PaddedText


class InputLayers:
    """Builds the first layer of each observation key's stream."""

    def __init__(self, options: InputOptions, context: BuildContext) -> None:
        self.options, self.context = options, context
        inputs, leaf_of = context.inputs, {key: leaf for leaf, key in context.leaves.items()}
        self.images = {leaf_of[key] for key in options.images_among(inputs)}
        self.scaled = {leaf_of[key] for key in options.scaled_among(inputs)}
        self.standardised = {leaf_of[key] for key in options.standardised_among(inputs)}

    def flat(self, leaf: Leaf) -> Flat | OneHot | Embed:
        name, note = leaf.key("obs"), self.context.note
        if not leaf.categorical:
            flat = Flat(leaf, *self._scaling(leaf), self._standardize(leaf))
            if len(leaf.shape) > 1:
                note(f"{name} {leaf.shape} is flattened to {leaf.size:,} values.")
                self.context.read_with(leaf, shape=leaf.shape)
            return flat
        if (size := self.options.embedding) is not None:
            note(f"{name} is embedded, {size} wide for each entry.")
            return Embed(leaf, size)
        flags = OneHot(leaf)
        note(f"{name} becomes {flags.width:,} one-hot inputs.")
        return flags

    def values(self, leaf: Leaf) -> Values:
        return Values(leaf, *self._scaling(leaf), self._standardize(leaf))

    def pixels(self, leaf: Leaf, layout: ImageLayout) -> Pixels:
        return Pixels(leaf, layout, *self._scaling(leaf), self._standardize(leaf))

    def colours(self, leaf: Leaf, layout: ImageLayout) -> Colours:
        standardize = self._standardize(leaf, (layout.channels,))
        # Pixels lie near 0, where float64 would only cost time.
        return Colours(leaf, layout, *self._scaling(leaf), standardize and standardize.float())

    def _standardize(self, leaf: Leaf, shape: tuple[int, ...] = ()) -> Standardize | None:
        if leaf not in self.standardised:
            return None
        self.context.note(
            f"{leaf.key('obs')} is standardised by running statistics, which change only "
            "through model.update_statistics."
        )
        return build_standardize(shape or leaf.shape, self.options)

    def _scaling(self, leaf: Leaf) -> tuple[float | None, float, float]:
        options, context, key = self.options, self.context, self.context.leaves[leaf]
        scale, offset = 1.0, 0.0
        if leaf in self.scaled:
            usual = 1 / 255 if key.pixels else 1.0
            scale, offset = usual if options.scale is None else options.scale, options.offset
            context.decide("encoder.scale", scale)
            if note := _scaling_note(leaf, key, scale, offset):
                context.note(f"{leaf.key('obs')} {note}.")
        context.read_with(leaf, scale=scale, offset=offset)
        return options.clip if key.box else None, scale, offset


def _scaling_note(leaf: Leaf, key: ObservationKey, scale: float, offset: float) -> str | None:
    if scale != 1 or offset:
        factor = "/ 255" if scale == 1 / 255 else f"* {scale:g}"
        sign = "-" if offset < 0 else "+"
        shift = f" {sign} {abs(offset):g}" if offset else ""
        held = f"holds {leaf.dtype} pixels in 0..255, and " if key.pixels else ""
        return f"{held}is scaled in the network: x {factor}{shift} (encoder.scale)"
    if key.looks_like_image:
        reason = "encoder.scale is 1" if key.pixels else "its bounds are not 0..255"
        return f"is not scaled, since {reason}"
    if leaf.dtype == "uint8" and leaf.bounds[1].max() == 255:
        return "holds bytes but is not an image, so it is not scaled (encoder.scale)"
    return None


def build_standardize(shape: tuple[int, ...], options: InputOptions) -> Standardize:
    return Standardize(
        shape,
        clip=options.normalize_clip,
        eps=options.normalize_eps,
        eps_on_std=options.normalize_eps_on == "std",
        dtype=torch.float64 if options.normalize_double else None,
    )


def noted_layout(leaf: Leaf, given: Order | None, context: BuildContext) -> ImageLayout:
    name = f"{leaf.key('obs')} {leaf.shape}"
    if len(leaf.shape) == 2:
        context.note(f"{name} is read as an image with one channel.")
        return layout_of(leaf.shape)
    layout = layout_of(leaf.shape, given)
    context.decide("encoder.layout", layout.order)
    context.read_with(leaf, layout=layout.order)
    order, other = ("last", "chw") if layout.order == "hwc" else ("first", "hwc")
    channels = "1 channel" if layout.channels == 1 else f"{layout.channels} channels"
    frames = f", folded from {layout.frames} frames" if len(leaf.shape) == 4 else ""
    context.note(
        f"{name} is read as channels {order} ({layout.order}): {layout.height}x{layout.width} "
        f"with {channels}{frames}." + ("" if given else f" encoder.layout={other} overrides.")
    )
    return layout


def build_streams(
    options: EncoderOptions, inputs: InputLayers, usual: Callable[[Leaf], FeatureModule]
) -> dict[Leaf, FeatureModule]:
    """Each stream, by the first key that it reads. All but sets, texts and codes get `usual`."""
    context = inputs.context
    streams: dict[Leaf, FeatureModule] = {}
    sets_built = set()
    for leaf in context.read:
        key = context.leaves[leaf]
        if key.set_name:
            if key.set_name not in sets_built:
                sets_built.add(key.set_name)
                streams[leaf] = _set_stream(key.set_name, options, inputs)
        elif isinstance(leaf, PaddedLeaf) and isinstance(text := leaf.source, PaddedText):
            streams[leaf] = TextStream(text, options.text_width)
            how = f"at most {text.limit:,} {options.text} (encoder.max_tokens)"
            if isinstance(text.vocabulary, int):
                how += f", hashed to {text.count:,} rows (encoder.vocabulary)"
            context.note(f"{leaf.key('obs')} is embedded as {how}.")
        elif key.codes and leaf not in inputs.images:
            layout = layout_of(leaf.shape) if key.axes > 2 else None
            streams[leaf] = Codes(leaf, layout, options.code_width)
            context.note(f"{leaf.key('obs')} holds codes, each embedded {options.code_width} wide.")
        else:
            streams[leaf] = usual(leaf)
    return streams


def _set_stream(name: str, options: EncoderOptions, inputs: InputLayers) -> SetStream:
    context = inputs.context
    own = [leaf for leaf in context.read if context.leaves[leaf].set_name == name]
    masks = [leaf for leaf in own if context.leaves[leaf].marks]
    parts = [leaf for leaf in own if leaf not in masks]
    if len(own) < len(whole := context.sets[name]):
        raise RlzooError(
            f"the set {name} is read as a whole, so actor_reads and critic_reads must name all or "
            f"none of {', '.join(whole)}."
        )
    marks = context.leaves[masks[0]].marks if masks else ""
    count = context.leaves[parts[0]].elements
    if masks and isinstance(masks[0], PaddedLeaf):
        how = f"at most {count:,} elements (encoder.max_elements)"
    elif masks:
        how = f"{count:,} rows, where {masks[0].key('obs')} marks the {marks} (encoder.set_masks)"
    else:
        how = f"{count:,} elements, with no mask (encoder.set_masks)"
    context.note(f"{name if name == 'obs' else f'obs.{name}'} is read as a set of {how}.")
    keys = [leaf.key("obs") for leaf in (*parts, *masks)]
    flats = [inputs.flat(leaf) for leaf in parts]
    return SetStream(keys, marks, flats, _set_network(sum(x.width for x in flats), options))


def _set_network(features: int, options: EncoderOptions) -> DeepSet | SetTransformer:
    if options.set_pooling != "attention":
        return DeepSet(features, options.set_hiddens, options.set_pooling)
    width, heads = options.set_width, options.set_heads
    if width % heads:
        raise RlzooError(
            f"encoder.set_width ({width}) must be a multiple of encoder.set_heads ({heads})."
        )
    return SetTransformer(features, width, heads, options.set_layers, options.set_points)
