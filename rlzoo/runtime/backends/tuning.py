"""Swapping layers of a frozen Step for faster ones. No result changes beyond rounding."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import nn

from rlzoo.nn.encoders.conv import CoveringConv2d
from rlzoo.nn.encoders.images import ImageStream
from rlzoo.nn.encoders.inputs import Pixels
from rlzoo.nn.layers.dense import Residual
from rlzoo.runtime.backends.tuned_layers import (
    Derived,
    LayerChain,
    MishByExp,
    Pads,
    PatchProduct,
    Pointwise,
    RowStem,
    ShortConv,
    plain_conv,
)
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.private import has_hooks

#: The module to use in place of this one, which may be itself. It changes none that it is given.
Swap = Callable[[nn.Module], nn.Module]

# Up to this many outputs times kernel entries, copying out the patches beats oneDNN's fixed cost.
_FEW_PATCHES = 200_000
_MANY_WEIGHTS = 500_000


def for_onnx(step: Step, batch: int, int8: bool) -> Step:
    # Convs in int8 want their channels last, as images have them.
    in_rows = step.compute == torch.float32 and not (int8 and step.observed)
    tuned = _swapped(step, _with_row_stem) if in_rows else step
    if step.compute == torch.float32:
        tuned = _swapped(tuned, lambda layer: MishByExp() if type(layer) is nn.Mish else layer)
    # For one observation a large layer costs its weights' trip from memory, and ONNX Runtime's
    # conv kernel streams them a quarter faster than its matrix product.
    return cast(Step, _swapped(tuned, _as_conv) if batch == 1 and not int8 else tuned)


def for_eager(step: Step, batch: int, on_cpu: bool) -> Step:
    # A patch product works on a copy of its weight.
    patches = on_cpu and step.compute == torch.float32 and not step.live
    tuned = _swapped(step, partial(_with_patch_products, batch=batch)) if patches else step
    tuned = _swapped(tuned, _as_short_conv) if patches else tuned
    return cast(Step, _swapped(tuned, _as_chain))


def refresh(step: Step) -> None:
    for module in step.modules():
        if isinstance(module, Derived):
            module.weight.copy_(module.derive())


def _is_known(module: nn.Module) -> bool:
    """Whether a call of it is the `forward` that rlzoo or torch wrote, and nothing more.

    A user's subclass, hook or replaced `forward` may rely on any part of the module.
    """
    ours = type(module).__module__.startswith(("rlzoo.", "torch.nn.modules."))
    return ours and not has_hooks(module) and "forward" not in vars(module)


def _swapped(module: nn.Module, swap: Swap) -> nn.Module:
    """A twin of `module` on the same tensors, with `swap` applied from the inside out."""
    if not _is_known(module):
        return module
    children = module.named_children()
    changed = {name: new for name, old in children if (new := _swapped(old, swap)) is not old}
    return swap(_with_children(module, changed) if changed else module)


def _with_children(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module:
    twin = shallow_copy(module)
    for name, child in children.items():
        twin.add_module(name, child)
    return twin


def _as_conv(module: nn.Module) -> nn.Module:
    if type(module) is CoveringConv2d:
        return plain_conv(module)
    if type(module) is nn.Linear and module.weight.numel() >= _MANY_WEIGHTS:
        return Pointwise(module)
    return module


def _as_short_conv(conv: nn.Module) -> nn.Module:
    if type(conv) is not nn.Conv1d or conv.weight.numel() < _MANY_WEIGHTS:
        return conv
    plain = (conv.dilation, conv.groups, conv.padding_mode) == ((1,), 1, "zeros")
    return ShortConv(conv) if plain and not isinstance(conv.padding, str) else conv


def _as_chain(module: nn.Module) -> nn.Module:
    in_a_row = type(module).forward in (nn.Sequential.forward, Residual.forward)
    if in_a_row and all(map(_is_known, module.children())):
        return LayerChain(list(cast(nn.Sequential, module)), residual=isinstance(module, Residual))
    return module


def _with_row_stem(stream: nn.Module) -> nn.Module:
    if not isinstance(stream, ImageStream) or (pixels := _known_pixels(stream)) is None:
        return stream
    layers = list(stream.convs)
    in_rows = pixels.layout.order == "hwc" and pixels.layout.frames == 1
    if (found := _conv_at(layers)) and _only_scales(pixels) and in_rows:
        conv, pads, count = found
        if type(conv) is nn.Conv2d and conv.in_channels < 8:
            stem, rest = RowStem(pixels, conv, pads), nn.Sequential(*layers[count:])
            return _with_children(stream, {"pixels": stem, "convs": rest})
    return stream


def _with_patch_products(stream: nn.Module, batch: int) -> nn.Module:
    if not isinstance(stream, ImageStream) or (pixels := _known_pixels(stream)) is None:
        return stream
    waiting = list(stream.convs)
    layers: list[nn.Module] = [pixels]
    x = torch.zeros(1, pixels.layout.channels, pixels.layout.height, pixels.layout.width)
    while waiting:
        found = _conv_at(waiting)
        count = found[2] if found else 1
        group, waiting = waiting[:count], waiting[count:]
        shape = torch.Size([batch, *x.shape[1:]])
        for layer in group:
            x = layer(x)
        if not found or batch * x[0, 0].numel() * found[0].weight[0].numel() > _FEW_PATCHES:
            layers += group
        elif layers == [pixels] and _only_scales(pixels):
            layers = [PatchProduct(*found[:2], shape, pixels)]
        else:
            layers.append(PatchProduct(*found[:2], shape, None))
    return _with_children(stream, {"pixels": layers[0], "convs": nn.Sequential(*layers[1:])})


def _known_pixels(stream: ImageStream) -> Pixels | None:
    """The stream's first layer, unless that looks codes up or a user has changed any layer."""
    is_known = all(map(_is_known, stream.modules()))
    return stream.pixels if is_known and isinstance(stream.pixels, Pixels) else None


def _conv_at(layers: list[nn.Module]) -> tuple[nn.Conv2d, Pads, int] | None:
    """The plain conv that these layers start with, all its padding, and how many layers that is."""
    first = layers[0]
    count, extra = (2, first.padding) if isinstance(first, nn.ZeroPad2d) else (1, (0, 0, 0, 0))
    conv = layers[:count][-1]
    if not isinstance(conv, nn.Conv2d) or isinstance(conv.padding, str):
        return None
    if (conv.dilation, conv.groups, conv.padding_mode) != ((1, 1), 1, "zeros"):
        return None
    top, left = conv.padding
    return conv, (extra[0] + left, extra[1] + left, extra[2] + top, extra[3] + top), count


def _only_scales(pixels: Pixels) -> bool:
    """Whether it can be folded into a conv's weight."""
    return not (pixels.offset or pixels.clip) and pixels.standardize is None
