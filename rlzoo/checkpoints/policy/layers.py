"""The layers that state dicts hold. A reader lists them in the order in which they are applied."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from rlzoo.errors import RebuildError


@dataclass(frozen=True, eq=False)
class Normaliser:
    """(x - mean) / sqrt(var + eps), or with `eps_on` "std", (x - mean) / (sqrt(var) + eps)."""

    mean: Tensor
    var: Tensor
    eps: float
    eps_on: Literal["var", "std"] = "var"
    clip: float | None = None
    count: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.mean, self.var]


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Tensor
    bias: Tensor | None = None
    #: As `encoder.activation` takes it. None: that of the whole network.
    activation: str | None = None
    #: The weight and bias of a layer norm, which comes before the activation unless `norm_after`.
    norm: Sequence[Tensor] = ()
    norm_after: bool = False
    norm_eps: float = 1e-5
    #: How many parameters of the file it stands for besides its own, as a folded batch norm's.
    folded: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight, *([] if self.bias is None else [self.bias]), *self.norm]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.weight)


@dataclass(frozen=True, eq=False)
class Conv:
    weight: Tensor
    bias: Tensor | None = None
    activation: str | None = None
    #: None: the user is asked for it, and for the padding.
    stride: int | list[int] | None = None
    padding: int | str = 0
    #: The weight and bias of a layer norm over the whole map, before the activation.
    norm: Sequence[Tensor] = ()
    #: The kernel, stride and padding of a max pooling after the activation.
    pool: tuple[int, ...] = ()
    folded: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight, *([] if self.bias is None else [self.bias]), *self.norm]


@dataclass(frozen=True, eq=False)
class Recurrent:
    """An nn.LSTM or nn.GRU, with any number of layers."""

    #: For each layer: weight_ih, weight_hh, and any biases.
    cells: Sequence[Sequence[Tensor]]
    #: The weight and bias of a layer norm on its output.
    norm: Sequence[Tensor] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*(tensor for cell in self.cells for tensor in cell), *self.norm]

    @property
    def inputs(self) -> int:
        return self.cells[0][0].shape[1]

    @property
    def outputs(self) -> int:
        return self.cells[0][1].shape[1]

    @property
    def kind(self) -> str:
        gates = len(self.cells[0][1]) / self.outputs
        if gates not in (3, 4):
            raise RebuildError("its recurrent layer is neither an LSTM nor a GRU")
        return "lstm" if gates == 4 else "gru"


@dataclass(frozen=True, eq=False)
class PerKey:
    """Layers for each key of a Dict observation, whose results are joined in this order."""

    streams: dict[str, Sequence["SavedLayer"]] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for layers in self.streams.values() for tensor in tensors_of(layers)]


SavedLayer = Normaliser | Dense | Conv | Recurrent | PerKey


def tensors_of(layers: Sequence[SavedLayer]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in layer.tensors]


def folded_in(layers: Sequence[SavedLayer]) -> int:
    """How many parameters of the file are folded into these layers."""
    streams = [own for x in layers if isinstance(x, PerKey) for own in x.streams.values()]
    own = sum(layer.folded for layer in layers if isinstance(layer, Dense | Conv))
    return own + sum(map(folded_in, streams))


def activated(layers: Sequence[SavedLayer], activation: str | None) -> list[SavedLayer]:
    """The layers with this activation after each dense and conv layer that names none."""
    return [
        replace(layer, activation=layer.activation or activation)
        if isinstance(layer, Dense | Conv)
        else layer
        for layer in layers
    ]


def stacked(*layers: SavedLayer) -> Dense:
    """Dense layers on one input as a single layer, such as a mean's and a log-std's."""
    if not all(isinstance(layer, Dense) and not layer.norm for layer in layers):
        raise RebuildError("its outputs do not come from plain dense layers")
    weight, *bias = map(torch.cat, zip(*(layer.tensors for layer in layers), strict=True))
    return Dense(weight, bias[0] if bias else None, folded=folded_in(layers))


def by_quantile(layer: SavedLayer, quantiles: int) -> SavedLayer:
    """A last layer whose rows go action by action, as the zoo's: quantile by quantile."""
    assert isinstance(layer, Dense)
    weight, *bias = (
        x.unflatten(0, (-1, quantiles)).transpose(0, 1).flatten(0, 1) for x in layer.tensors
    )
    return replace(layer, weight=weight, bias=bias[0] if bias else None)


def are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether one is the other or a copy of it, also where training has left NaN."""
    return len(first) == len(second) and all(
        a.shape == b.shape and a.dtype == b.dtype and bool(a.isclose(b, 0, 0, True).all())
        for a, b in zip(first, second, strict=True)
    )
