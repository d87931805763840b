"""The options of BBF's network."""

from typing import Literal

from rlzoo.catalog.options.declaration import Need, option
from rlzoo.catalog.options.encoders import ImpalaOptions
from rlzoo.catalog.options.types import Maybe, Width, Widths, Word

_NO_MAP = Need("a model that does not keep the last map as its latent", lambda o, s: False)


class LatentMapOptions(ImpalaOptions):
    """IMPALA's residual convs for each image, whose last map is the latent."""

    builder = "rlzoo.models.bbf:latent_encoder"

    hiddens: Widths = option([], "Dense layers after the maps.", needs=_NO_MAP)
    image_hiddens: Widths = option([], "Dense layers in each image's stream.", needs=_NO_MAP)
    output_size: Maybe[Width] = option(None, "One more dense layer.", needs=_NO_MAP)
    flatten: Word[Literal["hwc"]] = option("hwc", "Order in which the last map is flattened.")
