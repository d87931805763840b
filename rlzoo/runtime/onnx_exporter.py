"""torch's ONNX exporter, without the half of its time that is the same in every call.

`torch.onnx.export` builds its table of operators anew each time, and parses the source of each to
do so. The function beneath it takes a table, but is private. So only the releases of torch that
are known to give the same graph that way use it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

#: That of torch's exporter, which ONNX Runtime runs from 1.17 on.
USUAL_OPSET = 20
_KNOWN_RELEASES = ("2.13.",)


def onnx_program(
    module: nn.Module, values: list[Tensor], free_batch: bool, opset: int, **settings: Any
) -> Any:
    """`module` takes `values` as one list. `settings` are keywords of `torch.onnx.export`."""
    shapes = ([{0: "batch"} for _ in values],) if free_batch else None
    settings |= {"opset_version": opset, "verbose": False}
    if not torch.__version__.startswith(_KNOWN_RELEASES):
        from rlzoo.runtime.translations import TRANSLATIONS

        settings |= {"custom_translation_table": TRANSLATIONS, "dynamo": True}
        return torch.onnx.export(module, (values,), dynamic_shapes=shapes, **settings)
    from torch.onnx._internal.exporter import _core, _dynamic_shapes

    axes, _ = _dynamic_shapes.convert_str_to_export_dim(shapes)
    table = _operators(opset)
    program = _core.export(module, (values,), registry=table, dynamic_shapes=axes, **settings)
    if shapes:
        program._rename_dynamic_axes(shapes)
    return program


@functools.cache
def _operators(opset: int) -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    from rlzoo.runtime.translations import TRANSLATIONS

    table = ONNXRegistry.from_torchlib(opset)
    for operator, translation in TRANSLATIONS.items():
        table.register_op(operator, translation)
    return table
