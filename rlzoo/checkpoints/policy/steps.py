"""Layers, norms and activations one after another, as a Sequential lists them, joined to layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.pickled_modules import PickledModule
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense
from rlzoo.errors import RebuildError, shorten
from rlzoo.torch_tools.tensors import Tensors

#: Modules that change no value once training is over.
_IDLE = ("Identity", "Flatten", "Dropout", "Dropout1d", "Dropout2d", "AlphaDropout")
_WITH_TENSORS = ("Linear", "Conv2d", "LayerNorm", "BatchNorm1d", "BatchNorm2d")
_RUNNING = {"running_mean", "running_var"}
_MOST_MODULES = 10 * limits.LAYERS


@dataclass(frozen=True)
class Activation:
    #: None: that of the whole network.
    name: str | None = None


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float = 1e-5

    @property
    def width(self) -> int:
        return len(self.weight)


@dataclass(frozen=True, eq=False)
class FoldableNorm:
    """With its running statistics it is x * scale + shift, which a layer beside it can take in."""

    scale: Tensor
    shift: Tensor
    params: int

    @property
    def width(self) -> int:
        return len(self.scale)


@dataclass(frozen=True)
class MaxPool:
    kernel: int
    stride: int
    padding: int = 0


Step = Dense | Conv | Activation | LayerNorm | FoldableNorm | MaxPool


def step_of(name: str, own: Tensors, eps: float = 1e-5) -> Step:
    """The layer or norm that a module with these tensors is."""
    learned = {key: own[key] for key in ("weight", "bias") if key in own}
    others = own.keys() - learned.keys() - {"num_batches_tracked"}
    if others == _RUNNING and own["running_var"].dim() == 1:
        scale = learned.get("weight", 1) / (own["running_var"].double() + eps).sqrt()
        shift = learned.get("bias", 0) - own["running_mean"] * scale
        return FoldableNorm(scale, shift, sum(x.numel() for x in learned.values()))
    axes = own["weight"].dim() if "weight" in own and own["weight"].is_floating_point() else 0
    if not others and axes in (2, 4):
        return (Dense if axes == 2 else Conv)(own["weight"], own.get("bias"))
    if not others and axes in (1, 3) and "bias" in own:
        return LayerNorm(own["weight"], own["bias"], eps)
    raise RebuildError(f"its {shorten(name)} is no dense layer, conv or norm")


def pickled_steps(module: PickledModule, name: str, weights: LayerReader) -> list[Step]:
    """What one of torch's layers, or an nn.Sequential of them, computes. `name` is its path."""
    steps: list[Step] = []
    for path, layer in _in_sequence(module, name, count()):
        if layer.is_from("torch.nn.") and layer.kind in _WITH_TENSORS:
            step = step_of(path, weights.module(path), layer.get("eps"))
            steps.append(_with_geometry(step, layer) if isinstance(step, Conv) else step)
        elif layer.is_from("torch.nn.") and layer.kind == "MaxPool2d":
            steps.append(_max_pool(layer))
        elif not (layer.is_from("torch.nn.") and layer.kind in _IDLE):
            steps.append(Activation(layer.as_activation()))
    return steps


def _in_sequence(
    module: PickledModule, name: str, visits: Iterator[int]
) -> Iterator[tuple[str, PickledModule]]:
    # A pickle can name one module any number of times.
    if next(visits) > _MOST_MODULES:
        raise RebuildError(f"it has more than {_MOST_MODULES:,} modules")
    if module.attribute("_forward_hooks") or module.attribute("_forward_pre_hooks"):
        raise RebuildError(f"its {module.kind} has a hook, whose code is not in the file")
    if not is_sequential(module):
        yield name, module
        return
    for key, child in module.children.items():
        yield from _in_sequence(child, f"{name}.{key}" if name else key, visits)


def is_sequential(module: PickledModule) -> bool:
    return module.kind == "Sequential" and module.is_from("torch.nn.")


def _with_geometry(conv: Conv, module: PickledModule) -> Conv:
    padding = module.get("padding")
    is_plain = module.get("dilation") == [1, 1] and module.get("groups") == 1
    is_even = isinstance(padding, str) or padding[0] == padding[1]
    if not (is_plain and is_even) or module.get("padding_mode") not in (None, "zeros"):
        raise RebuildError("one of its convs has a dilation, groups or a padding that rlzoo lacks")
    padding = padding if isinstance(padding, str) else padding[0]
    if padding == "same" and not all(side % 2 for side in conv.weight.shape[2:]):
        raise RebuildError("one of its convs has an even kernel and same padding")
    return replace(conv, stride=module.get("stride"), padding=padding)


def _max_pool(module: PickledModule) -> MaxPool:
    sizes = [set(np.ravel(module.get(name))) for name in ("kernel_size", "stride", "padding")]
    is_plain = module.get("dilation") in (1, [1, 1]) and not module.get("ceil_mode")
    if not is_plain or any(len(own) > 1 for own in sizes):
        raise RebuildError("its max pooling is uneven, dilated or rounded up")
    return MaxPool(*(int(own.pop()) for own in sizes))


def as_layers(steps: Sequence[Step]) -> list[Dense | Conv]:
    """Each layer with the norm and the activation that follow it. Batch norms are folded in.

    The last layer keeps any activation too, for the caller to give to the head.
    """
    layers: list[Dense | Conv] = []
    waiting: FoldableNorm | None = None
    for step in steps:
        last = layers[-1] if layers and waiting is None else None
        is_bare = last is not None and last.activation == "none"
        is_pooled = isinstance(last, Conv) and bool(last.pool)
        match step:
            case Dense() | Conv():
                layer = replace(step, activation="none")
                is_map = bool(layers) and isinstance(layers[-1], Conv)
                layers.append(_after_batch_norm(layer, waiting, is_map) if waiting else layer)
                waiting = None
            case Activation(name) if last and is_bare and (not is_pooled or _rises(name)):
                layers[-1] = replace(last, activation=name)
            case FoldableNorm() if last and is_bare and not (last.norm or is_pooled):
                layers[-1] = _before_batch_norm(last, step)
            case FoldableNorm() if waiting is None:
                waiting = step
            case MaxPool(kernel, stride, padding) if isinstance(last, Conv) and not is_pooled:
                layers[-1] = replace(last, pool=(kernel, stride, padding))
            case LayerNorm(weight) if isinstance(last, Conv) and weight.dim() == 1:
                raise RebuildError(
                    "it does not show which kind of norm follows its conv, such as a GroupNorm"
                )
            case LayerNorm(eps=1e-5) if isinstance(last, Conv) and is_bare and not is_pooled:
                layers[-1] = replace(last, norm=(step.weight, step.bias))
            case LayerNorm() if isinstance(last, Dense) and not last.norm:
                norm = (step.weight, step.bias)
                layers[-1] = replace(last, norm=norm, norm_after=not is_bare, norm_eps=step.eps)
            case _:
                raise RebuildError(f"one of its {type(step).__name__}s stands in an unusual place")
    if waiting or not layers:
        raise RebuildError("it does not end in a dense layer")
    return layers


def _rises(activation: str | None) -> bool:
    """Whether it gives the same after a max pooling as before it."""
    return activation in ("relu", "tanh", "sigmoid", "selu") or str(activation).startswith(
        ("elu(", "leakyrelu(negative_slope=0.")
    )


def _before_batch_norm(layer: Dense | Conv, norm: FoldableNorm) -> Dense | Conv:
    if norm.width != len(layer.weight):
        raise RebuildError("one of its batch norms is not as wide as the layer before it")
    weight = layer.weight * norm.scale.reshape(-1, *[1] * (layer.weight.dim() - 1))
    bias = norm.shift if layer.bias is None else norm.shift + layer.bias * norm.scale
    return _folded(layer, weight, bias, norm)


def _after_batch_norm(layer: Dense | Conv, norm: FoldableNorm, is_map: bool) -> Dense | Conv:
    """`is_map` says that the norm's entries are channels, each of which has many inputs."""
    inputs = layer.weight.shape[1]
    fits = inputs % norm.width == 0 if is_map else inputs == norm.width
    # Padding would get the shift too.
    if not fits or (isinstance(layer, Conv) and (layer.padding or not layer.stride)):
        raise RebuildError("one of its batch norms stands beside no layer that can take it in")
    weight = layer.weight.reshape(len(layer.weight), norm.width, -1)
    shift = (weight * norm.shift[:, None]).sum((1, 2))
    bias = shift if layer.bias is None else shift + layer.bias
    return _folded(layer, (weight * norm.scale[:, None]).reshape(layer.weight.shape), bias, norm)


def _folded(layer: Dense | Conv, weight: Tensor, bias: Tensor, norm: FoldableNorm) -> Dense | Conv:
    gained = len(bias) if layer.bias is None else 0
    folded = layer.folded + norm.params - gained
    return replace(layer, weight=weight.to(torch.float32), bias=bias.float(), folded=folded)
