"""What every built-in encoder is: a stream for each observation key, joined, then dense layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from rlzoo.nn.encoders.inputs import update_statistics
from rlzoo.nn.layers.dense import FeatureModule
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, join


class ObservationEncoder(nn.Module):
    """A model's inputs, [..., *shape] for each observation key -> [..., width]."""

    width: int

    if TYPE_CHECKING:

        def __call__(self, inputs: Inputs) -> Tensor: ...


class Encoder(ObservationEncoder):
    """A vector's stream only casts it to floats. `dense` is the MLP of `encoder.hiddens`."""

    #: Whether the joined streams follow the `width` features, for a core that reads them too.
    appends_joined = False
    linear_parts: Sequence[str] = ()

    def __init__(self, streams: Mapping[Leaf, FeatureModule], dense: FeatureModule | None) -> None:
        super().__init__()
        self.leaves = list(streams)
        #: The inputs of each stream. Only a set's stream has more than one.
        self.keys: list[Sequence[str]] = [
            getattr(stream, "inputs", [leaf.key("obs")]) for leaf, stream in streams.items()
        ]
        self.streams = nn.ModuleList(streams.values())
        self.dense = dense
        self.joined_width = sum(stream.width for stream in streams.values())
        self.width = self.joined_width if dense is None else dense.width

    def forward(self, inputs: Inputs) -> Tensor:
        pairs = zip(self.streams, self.keys, strict=True)
        joined = join([stream(*[inputs[key] for key in keys]) for stream, keys in pairs])
        features = joined if self.dense is None else self.dense(joined)
        return join([features, joined]) if self.appends_joined else features

    def observe_inputs(self, inputs: Inputs) -> None:
        for stream, keys in zip(self.streams, self.keys, strict=True):
            update_statistics(stream, [inputs[key] for key in keys])
