"""Rewrites that make a frozen Step faster. They change no result beyond rounding."""

import copy
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.nn.encoders.images import ImageStream
from rlzoo.nn.encoders.inputs import Pixels
from rlzoo.nn.layers.conv import CoveringConv2d
from rlzoo.runtime.step import Step

M = TypeVar("M", bound=nn.Module)
# Left, right, top and bottom.
Pads = tuple[int, int, int, int]

# Up to this many outputs times kernel entries, copying out the patches beats oneDNN's fixed cost.
_FEW_PATCHES = 200_000
_MANY_WEIGHTS = 500_000


class _Derived(nn.Module):
    """Holds a rearranged copy of a conv's weight, which `refresh` brings up to date."""

    weight: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.register_buffer("weight", self.derive().clone(memory_format=torch.contiguous_format))

    def derive(self) -> Tensor:
        raise NotImplementedError


class _PatchProduct(_Derived):
    """A conv as one matrix product over its patches, for inputs of one shape.

    All its memory and views are made once. It returns the same tensor every time, which is
    sound within a Step, whose results are all computed from it. Given `pixels`, it takes the
    raw image: one copy casts and pads, and the scale goes into the weight.
    """

    def __init__(
        self, conv: nn.Conv2d, pads: Pads, shape: torch.Size, pixels: Pixels | None
    ) -> None:
        self.scale = pixels.scale if pixels else 1.0
        super().__init__(conv)
        self.pixels = pixels
        batch, channels, height, width = shape
        left, right, top, bottom = pads
        padded = torch.zeros(batch, top + height + bottom, left + width + right, channels)
        inside = padded[:, top : top + height, left : left + width]
        self.inside = inside if pixels else inside.permute(0, 3, 1, 2)
        windows = padded.unfold(1, conv.kernel_size[0], conv.stride[0])
        self.patches = windows.unfold(2, conv.kernel_size[1], conv.stride[1]).movedim(3, -1)
        self.copied = torch.empty(self.patches.shape)
        self.rows = self.copied.flatten(0, 2).flatten(1)
        self.columns = self.weight.T
        self.bias = torch.zeros(()) if conv.bias is None else conv.bias.data
        self.product = torch.empty(len(self.rows), conv.out_channels)
        self.result = self.product.view(*self.patches.shape[:3], -1).permute(0, 3, 1, 2)

    def derive(self) -> Tensor:
        return self.conv.weight.permute(0, 2, 3, 1).flatten(1) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        self.inside.copy_(x if self.pixels is None else self.pixels.channels_last(x))
        self.copied.copy_(self.patches)
        torch.addmm(self.bias, self.rows, self.columns, out=self.product)
        return self.result


class _RowStem(_Derived):
    """Pixels and the first conv, reading each row of a channels-last image as one long channel.

    ONNX Runtime wants channels first, and this needs no transpose. The pixels' scale goes into
    the weight.
    """

    def __init__(self, pixels: Pixels, conv: nn.Conv2d, pads: Pads) -> None:
        self.scale = pixels.scale
        super().__init__(conv)
        layout, channels = pixels.layout, conv.in_channels
        self.size = (layout.height, layout.width * channels)
        self.pads = (pads[0] * channels, pads[1] * channels, *pads[2:])
        self.stride = (conv.stride[0], conv.stride[1] * channels)

    def derive(self) -> Tensor:
        return self.conv.weight.permute(0, 2, 3, 1).flatten(2).unsqueeze(1) * self.scale

    def forward(self, image: Tensor) -> Tensor:
        x = image.reshape(-1, 1, *self.size).float()
        x = functional.pad(x, self.pads) if any(self.pads) else x
        return functional.conv2d(x, self.weight, self.conv.bias, self.stride)


class _Pointwise(nn.Linear):
    """A dense layer that runs a single row as a 1x1 conv."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() != self.in_features:
            return super().forward(input)
        y = functional.conv2d(input.reshape(1, -1, 1, 1), self.weight[..., None, None], self.bias)
        return y.reshape(*input.shape[:-1], -1)


def for_onnx(step: Step, batch: int, int8: bool) -> Step:
    step = _twin(step)
    for stream in _image_streams(step):
        _use_row_stem(stream)
    # For one observation a large layer costs its weights' trip from memory, and ONNX Runtime's
    # conv kernel streams them a quarter faster than its matrix product. Only products become int8.
    for module in _twins(step) if batch == 1 and not int8 else ():
        if type(module) is CoveringConv2d:
            module.__class__ = nn.Conv2d  # type: ignore[assignment]
        elif type(module) is nn.Linear and module.weight.numel() >= _MANY_WEIGHTS:
            module.__class__ = _Pointwise
    return step


def for_eager(step: Step, batch: int, on_cpu: bool) -> Step:
    step = _twin(step)
    for stream in _image_streams(step) if on_cpu else ():
        _use_patch_products(stream, batch)
    for module in list(_twins(step)):
        # nn.Module finds its children and tensors only after a failed lookup, and checks for hooks
        # on every call. Together that is a third of a small model's step.
        vars(module).update(module._modules | module._parameters | module._buffers)
        module._compiled_call_impl = module.forward
    return step


def refresh(step: Step) -> None:
    for module in step.modules():
        if isinstance(module, _Derived):
            module.weight.copy_(module.derive())


def _is_ours(module: nn.Module) -> bool:
    """Whether its forward is known to set no attribute, and nothing is hooked into it."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not hooked and type(module).__module__.startswith(("rlzoo.", "torch.nn.modules."))


def _twin(module: M) -> M:
    """New module objects on the same tensors. A user's own modules stay as they are."""
    if not _is_ours(module):
        return module
    twin = copy.copy(module)
    twin._modules = {n: None if m is None else _twin(m) for n, m in module._modules.items()}
    return twin


def _twins(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that `_twin` made, which are therefore free to change."""
    if _is_ours(module):
        yield module
        for child in module.children():
            yield from _twins(child)


def _image_streams(step: Step) -> list[ImageStream]:
    streams = (module for module in _twins(step) if isinstance(module, ImageStream))
    return [s for s in streams if step.compute == torch.float32 and all(map(_is_ours, s.modules()))]


def _conv_at(layers: list[nn.Module]) -> tuple[nn.Conv2d, Pads, int] | None:
    """The conv that these layers start with, all its padding, and how many layers that is."""
    first, *rest = layers
    if isinstance(first, nn.ZeroPad2d) and isinstance(rest[0], nn.Conv2d):
        return rest[0], first.padding, 2
    if not isinstance(first, nn.Conv2d):
        return None
    top, left = map(int, first.padding)
    return first, (left, left, top, top), 1


def _only_scales(pixels: Pixels) -> bool:
    """Whether it can be folded into a conv's weight."""
    return not pixels.offset and pixels.standardize is None


def _use_row_stem(stream: ImageStream) -> None:
    pixels, layers = stream.pixels, list(stream.convs)
    in_rows = pixels.layout.order == "hwc" and pixels.layout.frames == 1
    if (found := _conv_at(layers)) and _only_scales(pixels) and in_rows:
        conv, pads, count = found
        if type(conv) is nn.Conv2d and conv.in_channels < 8:
            stream.add_module("pixels", _RowStem(pixels, conv, pads))
            stream.convs = nn.Sequential(*layers[count:])


def _use_patch_products(stream: ImageStream, batch: int) -> None:
    pixels, waiting, layers = stream.pixels, list(stream.convs), list[nn.Module]()
    x = torch.zeros(1, pixels.layout.channels, pixels.layout.height, pixels.layout.width)
    while waiting:
        found = _conv_at(waiting)
        count = found[2] if found else 1
        group, waiting = waiting[:count], waiting[count:]
        shape = torch.Size([batch, *x.shape[1:]])
        for layer in group:
            x = layer(x)
        if found and batch * x[0, 0].numel() * found[0].weight[0].numel() <= _FEW_PATCHES:
            if not layers and stream.pixels is pixels and _only_scales(pixels):
                stream.add_module("pixels", _PatchProduct(*found[:2], shape, pixels))
            else:
                layers.append(_PatchProduct(*found[:2], shape, None))
        else:
            layers += group
    stream.convs = nn.Sequential(*layers)
