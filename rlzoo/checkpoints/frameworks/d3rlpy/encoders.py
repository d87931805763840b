"""d3rlpy's encoders, its observation scalers, and the mean of several Q-networks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, Normaliser, are_equal, tensors_of
from rlzoo.checkpoints.policy.steps import Activation, Step, as_layers, step_of
from rlzoo.errors import RebuildError, shorten
from rlzoo.vocabulary import last_part

Layers = list[Dense | Conv]

_NATURE_STRIDES = (4, 2, 1)


def through_encoder(weights: LayerReader, prefix: str, last: Dense, factory: RunConfig) -> Layers:
    """The layers of the encoder under `prefix`, and then `last`.

    Each layer runs its activation and then any norm. Without a `factory`, which is the encoder's
    config, activations and strides are left to be asked for.
    """
    if (kind := factory.get("type", "default")) not in ("default", "vector", "pixel"):
        raise RebuildError(f"its encoder is of the type {shorten(kind)}, which rlzoo lacks")
    own: list[Step] = []
    for part in ("_cnn_layers", "_last_layers", "_layers"):
        start = f"{prefix}._encoder.{part}."
        names = {name.rpartition(".")[0] for name in weights.left if name.startswith(start)}
        in_order = sorted(names, key=lambda name: int(last_part(name)))
        own += [step_of(name, weights.module(name)) for name in in_order]
    layers = [step for step in own if isinstance(step, Dense | Conv)]
    usual = factory.activation(factory.get("params.activation", "relu")) if factory else None
    final = factory.activation(factory.get("params.last_activation")) or usual
    final = "none" if factory.get("params.exclude_last_activation") else final
    strides = iter([row[2] for row in factory.get("params.filters", [])] or _NATURE_STRIDES)
    steps: list[Step] = []
    for step in own:
        if isinstance(step, Conv) and factory:
            steps.append(replace(step, stride=next(strides)))
        else:
            steps.append(step)
        if step in layers:
            steps.append(Activation(final if step is layers[-1] else usual))
    return as_layers([*steps, last])


def normaliser(scaler: RunConfig, shape: Sequence[int]) -> list[Normaliser]:
    """That of a standard or a min-max scaler. Any other has none, or is refused."""

    def stated(name: str) -> Tensor:
        return torch.tensor(scaler.get(f"params.{name}"), dtype=torch.float32).expand(*shape)

    match scaler.get("type", "none"):
        case "none" | "pixel":
            return []
        case "standard":
            eps = max(float(scaler.get("params.eps", 1e-3)), LEAST_POSITIVE)
            return [Normaliser(stated("mean"), stated("std").square(), eps, "std")]
        case "min_max":
            low, high = stated("minimum"), stated("maximum")
            return [
                Normaliser((low + high) / 2, ((high - low) / 2).square(), LEAST_POSITIVE, "std")
            ]
        case other:
            raise RebuildError(f"its observation scaler is {shorten(other)}, which rlzoo lacks")


def averaged(networks: list[Layers]) -> Layers:
    """One network that gives the mean of these: their layers side by side, and the last summed."""
    if len(networks) == 1:
        return networks[0]
    *hidden, lasts = zip(*networks, strict=True)
    if all(are_equal(tensors_of(x[:-1]), tensors_of(networks[0][:-1])) for x in networks):
        layers, weight = networks[0][:-1], torch.stack([x.weight for x in lasts]).sum(0)
    elif any(layer.norm for layer in networks[0]):
        raise RebuildError("it acts by the mean of several Q-networks with layer norms")
    elif len(networks) ** 2 * _size(networks[0]) > limits.SPACE_VALUES:
        raise RebuildError(f"it acts by the mean of {len(networks)} Q-networks, which are too many")
    else:
        layers = [_side_by_side(same, not number) for number, same in enumerate(hidden)]
        weight = torch.cat([layer.weight for layer in lasts], 1)
    bias = torch.stack([layer.tensors[1] for layer in lasts]).mean(0)
    layers = [replace(x, folded=0) for x in layers] + [Dense(weight / len(networks), bias)]
    distinct = {layer.weight.data_ptr(): layer for network in networks for layer in network}
    in_file = _size(list(distinct.values())) + sum(layer.folded for layer in distinct.values())
    return [*layers[:-1], replace(layers[-1], folded=in_file - _size(layers))]


def _side_by_side(layers: Sequence[Dense | Conv], is_first: bool) -> Dense | Conv:
    """First layers read the same input, and each later one only its own network's features."""
    weights = [layer.weight for layer in layers]
    if is_first:
        weight = torch.cat(weights)
    else:
        weight = torch.block_diag(*(x.flatten(1) for x in weights))
        weight = weight.reshape(len(weight), -1, *weights[0].shape[2:])
    return replace(layers[0], weight=weight, bias=torch.cat([x.tensors[1] for x in layers]))


def _size(layers: Layers) -> int:
    return sum(tensor.numel() for tensor in tensors_of(layers))
