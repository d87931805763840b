"""Any of timm's image networks as an encoder."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.encoders import TimmOptions
from rlzoo.errors import RlzooError, first_line, nearest, require_extra, shorten
from rlzoo.files import require_file
from rlzoo.hub import local_file
from rlzoo.nn.encoders.images import ConvStack, MapShape
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Constant, cast


class Backbone(nn.Module):
    """[N, channels, height, width] in 0..1 -> [N, features, rows, columns], or pooled to 1x1.

    It stays in eval mode: batch statistics would let one environment change another's action.
    """

    def __init__(self, network: Any, channels: int, pooled: bool) -> None:
        super().__init__()
        self.network, self.pooled = network.eval(), pooled
        config = network.pretrained_cfg
        self.mean, self.std = (_per_channel(config[key], channels) for key in ("mean", "std"))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()
        return self

    def forward(self, image: Tensor) -> Tensor:
        standard = (image - self.mean.on(image)) / self.std.on(image)
        read = self.network if self.pooled else self.network.forward_features
        x: Tensor = read(cast(standard, image.dtype).contiguous())
        if x.dim() == 2:
            return x[:, :, None, None]
        if x.dim() == 3:
            return x.transpose(1, 2).unsqueeze(-1)
        return x.permute(0, 3, 1, 2) if getattr(self.network, "output_fmt", "") == "NHWC" else x


def build_backbone(
    options: TimmOptions, context: BuildContext, leaf: Leaf, image: MapShape
) -> ConvStack:
    channels, size = image[0], image[1:]
    network = _network(options, channels, size)
    backbone = Backbone(network, channels, options.flatten == "mean")
    try:
        with torch.no_grad():
            _, features, rows, columns = backbone(torch.zeros(1, channels, *size)).shape
    except (RuntimeError, AssertionError, ValueError) as error:
        raise RlzooError(
            f"{options.name} cannot take {leaf.key('obs')} {leaf.shape}: {first_line(error)}"
        ) from error
    context.note(
        f"{options.name} standardises {leaf.key('obs')} as in its own training, and always runs "
        "in eval mode, so its batch norms keep their statistics."
    )
    return ConvStack([backbone.requires_grad_(not options.frozen)], (features, rows, columns))


def _network(options: TimmOptions, channels: int, size: tuple[int, int]) -> Any:
    timm = import_timm()
    name = options.name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if not timm.is_model(name):
        raise RlzooError(
            f"timm has no model called {shorten(name)!r} (encoder.name)."
            f"{nearest(name, timm.list_models())}"
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        network, _, tag = name.partition(".")
        tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{network}.*")]
        raise RlzooError(
            f"timm has no weights called {shorten(tag)!r} for {network} (encoder.name). "
            f"It has {', '.join(tags) or 'none'}."
        ) from None
    fetches = bool(options.pretrained) and torch.get_default_device().type != "meta"
    given: dict[str, Any] = {"in_chans": channels, "num_classes": 0, "pretrained": fetches}
    if fetches and isinstance(options.pretrained, str):
        path = local_file(options.pretrained, (".safetensors",))
        path = path / "model.safetensors" if path.is_dir() else path
        require_file(path, 2**63)
        if path.suffix != ".safetensors":
            raise RlzooError("encoder.pretrained takes true, false or a .safetensors file.")
        given["pretrained_cfg_overlay"] = {"file": str(path), "custom_load": False}
    if getattr(config, "fixed_input_size", False):
        given["img_size"] = size
    try:
        return timm.create_model(name, **given)
    except RlzooError:
        raise
    except Exception as error:
        text = f"timm cannot {'load' if fetches else 'build'} {name}: {first_line(error)}"
        if options.pretrained is True:
            text += (
                "\nWithout a network, give encoder.pretrained the path of its .safetensors file."
            )
        raise RlzooError(text) from error


def import_timm() -> Any:
    require_extra("timm", "encoder.kind=timm", "timm", "torchvision")
    try:
        with torch.device("cpu"):
            _declare_missing_operators()
            return importlib.import_module("timm")
    except (ImportError, RuntimeError) as error:
        raise RlzooError(
            f"cannot import timm: {first_line(error)}\n"
            f"Install the torchvision that was built for torch {torch.__version__}."
        ) from error


def _declare_missing_operators() -> None:
    """PyPI's torchvision is compiled for CUDA, and beside a CPU build of torch its import fails.

    It asks for two operators of the library that did not load. timm calls neither.
    """
    spec = find_spec("torchvision")
    if hasattr(torch.ops.torchvision, "nms") or spec is None or spec.origin is None:
        return
    for library in Path(spec.origin).parent.glob("_C.so"):
        try:
            torch.ops.load_library(str(library))
        except OSError:
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", schema)


def _per_channel(values: tuple[float, ...], channels: int) -> Constant:
    """The colours' own values, for each frame; their mean where the channels are no colours."""
    each = values if channels % len(values) == 0 else (sum(values) / len(values),)
    return Constant([[[value]] for value in each] * (channels // len(each)))
