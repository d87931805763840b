"""Calling torch's ONNX exporter."""

from typing import Any

import torch
from torch import Tensor, nn

#: The opset of torch's exporter, which ONNX Runtime runs from 1.17 on.
USUAL_OPSET = 20


def onnx_program(
    module: nn.Module, values: list[Tensor], free_batch: bool, opset: int, **settings: Any
) -> Any:
    """`module` takes `values` as one list. `settings` are keywords of `torch.onnx.export`."""
    from rlzoo.runtime.translations import TRANSLATIONS

    return torch.onnx.export(
        module,
        (values,),
        dynamic_shapes=([{0: "batch"} for _ in values],) if free_batch else None,
        opset_version=opset,
        custom_translation_table=TRANSLATIONS,
        dynamo=True,
        verbose=False,
        **settings,
    )
