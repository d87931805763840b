"""The options and weights of a translation, while its layers are being given their places."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import Tensor

from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import resolve
from rlzoo.checkpoints.frameworks.layers import Conv, Dense, Recurrent, tensors_of
from rlzoo.checkpoints.frameworks.network import Network
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle
from rlzoo.torch_tools.tensors import Tensors

Hidden = Sequence[Dense | Recurrent]

ACTIVATION = "encoder.activation"


def take_activation(told: Told) -> str | None:
    """The user's, which stands for all hidden layers and not only for the encoder's."""
    if ACTIVATION not in told.options:
        return None
    given = {ACTIVATION: told.options.pop(ACTIVATION)}
    return str(resolve(FACTORIES["policy"], [], given).values()[ACTIVATION])


@dataclass
class Draft:
    network: Network
    told: Told
    #: The activation that the user gave.
    chosen: str | None
    options: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    named: Tensors = field(default_factory=dict)

    def stack(self, group: str, layers: Hidden, widths: str, part: str | None) -> None:
        """Dense layers that differ only in width, as one group of options describes them."""
        self.set(widths, [layer.outputs for layer in layers])
        for layer in layers:
            for name, value in self.style(layer).items():
                apart = (group, name) == (
                    "encoder",
                    "activation",
                ) and "encoder.kind" in self.options
                self.set(f"{group}.{'dense_' * apart}{name}", value)
        if part and layers:
            self.parts.setdefault(part, []).extend(tensors_of(layers))

    def last(self, group: str, layer: Dense | Recurrent, part: str) -> None:
        assert isinstance(layer, Dense)
        self.set(f"{group}.output_bias", layer.bias is not None)
        self.parts.setdefault(part, []).extend(layer.tensors)

    def set(self, key: str, value: Any) -> None:
        if self.options.get(key, value) != value:
            raise Obstacle(f"its layers would need two values of {key}")
        self.options[key] = value

    def alike(self, layers: Hidden) -> list[Dense | Recurrent]:
        dense = list(takewhile(lambda layer: isinstance(layer, Dense), layers))
        return list(takewhile(lambda layer: self.style(layer) == self.style(dense[0]), dense))

    def style(self, layer: Dense | Recurrent) -> dict[str, Any]:
        if isinstance(layer, Recurrent):
            raise Obstacle("its memory stands in an unusual place")
        style = {"activation": self.activation(layer), "bias": layer.bias is not None}
        norm = {"norm_eps": 1e-5, "norm_after": layer.norm_after} if layer.norm else {}
        return style | {"norm": bool(layer.norm)} | norm

    def activation(self, layer: Dense | Conv) -> str:
        if layer.activation == "none":
            return "none"
        if known := self.chosen or layer.activation or self.network.activation:
            return str(known)
        about = "the activation of its hidden layers"
        self.told.setting(ACTIVATION, about, self.network.usual_activation)
        # Only `inspect` goes on from here, and it should show no activation that may be wrong.
        return "none"
