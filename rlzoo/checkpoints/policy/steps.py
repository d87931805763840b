"""Layers, norms and activations one after another, as a Sequential lists them, joined to layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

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
class BatchNorm:
    """With its running statistics it is x * scale + shift, which a layer beside it can take in."""

    scale: Tensor
    shift: Tensor
    params: int

    @property
    def width(self) -> int:
        return len(self.scale)


Step = Dense | Conv | Activation | LayerNorm | BatchNorm


def step_of(name: str, own: Tensors, eps: float = 1e-5) -> Step:
    """The layer or norm that a module with these tensors is."""
    learned = {key: own[key] for key in ("weight", "bias") if key in own}
    others = own.keys() - learned.keys() - {"num_batches_tracked"}
    if others == _RUNNING and own["running_var"].dim() == 1:
        scale = learned.get("weight", 1) / (own["running_var"].double() + eps).sqrt()
        shift = learned.get("bias", 0) - own["running_mean"] * scale
        return BatchNorm(scale, shift, sum(x.numel() for x in learned.values()))
    axes = own["weight"].dim() if "weight" in own and own["weight"].is_floating_point() else 0
    if not others and axes in (2, 4):
        return (Dense if axes == 2 else Conv)(own["weight"], own.get("bias"))
    if not others and axes == 1 and "bias" in own:
        return LayerNorm(own["weight"], own["bias"], eps)
    raise RebuildError(f"its {shorten(name)} is no dense layer, conv or norm")


def pickled_steps(module: PickledModule, name: str, weights: LayerReader) -> list[Step]:
    """What one of torch's layers, or an nn.Sequential of them, computes. `name` is its path."""
    steps: list[Step] = []
    for path, layer in _in_sequence(module, name, count()):
        if layer.is_from("torch.nn.") and layer.kind in _WITH_TENSORS:
            step = step_of(path, weights.module(path), layer.get("eps"))
            steps.append(_with_geometry(step, layer) if isinstance(step, Conv) else step)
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


def as_layers(steps: Sequence[Step]) -> list[Dense | Conv]:
    """Each layer with the norm and the activation that follow it. Batch norms are folded in.

    The last layer keeps any activation too, for the caller to give to the head.
    """
    layers: list[Dense | Conv] = []
    waiting: BatchNorm | None = None
    for step in steps:
        last = layers[-1] if layers and waiting is None else None
        is_bare = last is not None and last.activation == "none"
        match step:
            case Dense() | Conv():
                layer = replace(step, activation="none")
                layers.append(_after_batch_norm(layer, waiting) if waiting else layer)
                waiting = None
            case Activation(name) if last and is_bare:
                layers[-1] = replace(last, activation=name)
            case BatchNorm() if last and is_bare and not last.norm:
                layers[-1] = _before_batch_norm(last, step)
            case BatchNorm() if waiting is None:
                waiting = step
            case LayerNorm() if isinstance(last, Dense) and not last.norm:
                norm = (step.weight, step.bias)
                layers[-1] = replace(last, norm=norm, norm_after=not is_bare, norm_eps=step.eps)
            case _:
                raise RebuildError(f"one of its {type(step).__name__}s stands in an unusual place")
    if waiting or not layers:
        raise RebuildError("it does not end in a dense layer")
    return layers


def _before_batch_norm(layer: Dense | Conv, norm: BatchNorm) -> Dense | Conv:
    if norm.width != len(layer.weight):
        raise RebuildError("one of its batch norms is not as wide as the layer before it")
    weight = layer.weight * norm.scale.reshape(-1, *[1] * (layer.weight.dim() - 1))
    bias = norm.shift if layer.bias is None else norm.shift + layer.bias * norm.scale
    return _folded(layer, weight, bias, norm)


def _after_batch_norm(layer: Dense | Conv, norm: BatchNorm) -> Dense | Conv:
    # A conv's padding would get the shift too.
    if isinstance(layer, Conv) or norm.width != layer.inputs:
        raise RebuildError("one of its batch norms stands beside no layer that can take it in")
    shift = layer.weight.double() @ norm.shift
    bias = shift if layer.bias is None else shift + layer.bias
    return _folded(layer, layer.weight * norm.scale, bias, norm)


def _folded(layer: Dense | Conv, weight: Tensor, bias: Tensor, norm: BatchNorm) -> Dense | Conv:
    gained = len(bias) if layer.bias is None else 0
    folded = layer.folded + norm.params - gained
    return replace(layer, weight=weight.to(torch.float32), bias=bias.float(), folded=folded)
