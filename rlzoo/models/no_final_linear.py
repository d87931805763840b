"""RLlib's `no_final_linear`: the encoder's last layer is resized to be the head's output."""

from dataclasses import replace

from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.options.encoders import ConvOptions, EncoderOptions
from rlzoo.catalog.options.heads import StochasticOptions
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.conv import filters_for
from rlzoo.nn.heads.gaussian import output_widths, stochastic_layout
from rlzoo.spaces.images import layout_of


def ending_in_outputs(encoder: Options, head: StochasticOptions, context: BuildContext) -> Options:
    """The encoder's options with that layer resized. Without one, the head names the mismatch."""
    if not isinstance(encoder, EncoderOptions):
        return encoder
    width = sum(output_widths(stochastic_layout(head, context), head))
    if encoder.output_size is not None:
        return encoder.model_copy(update={"output_size": width})
    if encoder.hiddens:
        return encoder.model_copy(update={"hiddens": [*encoder.hiddens[:-1], width]})
    leaf, *others = context.read
    one_image = not others and context.leaves[leaf] in encoder.images_among(context.inputs)
    if type(encoder) is not ConvOptions or encoder.image_hiddens or not one_image:
        return encoder
    *first, last = filters_for(leaf, layout_of(leaf.shape, encoder.layout), encoder, context)
    rows = [conv.row() for conv in (*first, replace(last, channels=width))]
    return encoder.model_copy(update={"filters": rows, "width": 1.0})
