"""Reading an ONNX file, and the weights beside it, within rlzoo's limits."""

import math
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx
import onnx.inliner

from rlzoo import limits, memory
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import read_bytes, require_file
from rlzoo.hub import place_of

# The parsed file, its weights as tensors, and what a session is given and keeps.
_COPIES = 8
_OPERATIONS = "its number of operations"


def read_model(path: Path) -> onnx.ModelProto:
    """The file with its functions written out and its external data inside."""
    _require_room(path.stat().st_size, path)
    model = onnx.ModelProto.FromString(read_bytes(path, limits.ONNX_BYTES))
    # The graph comes before the operator sets, so a file that is cut between the two still parses.
    if not model.graph.output or not model.opset_import:
        raise RlzooError("it is cut short, or is no ONNX model: it lacks outputs or operator sets.")
    limits.within(_operations(model), limits.ONNX_OPERATIONS, _OPERATIONS)
    tensors = list(_tensors(model))
    limits.within(len(tensors), limits.ONNX_OPERATIONS, "its number of tensors")
    outside = [
        (tensor, *_place(tensor, path.parent))
        for tensor in tensors
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    ]
    size = path.stat().st_size + sum(length for *_, length in outside)
    limits.within(size, limits.ONNX_BYTES, "its size in bytes, with its external data,")
    _require_room(size, path)
    for tensor, file, offset, length in outside:
        with file.open("rb") as data:
            data.seek(offset)
            tensor.raw_data = data.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    for tensor in tensors:
        # The narrowest types pack four values into a byte.
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > 4 * tensor.ByteSize():
            raise RlzooError(f"the tensor {shorten(tensor.name)} claims more values than it holds.")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches of an If, or the body of a Loop or Scan."""
    single = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return single + [graph for attribute in node.attribute for graph in attribute.graphs]


def _require_room(size: int, path: Path) -> None:
    memory.require(_COPIES * size, f"opening {path}", "Free some memory.")


def _every_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Protobuf's parser bounds the depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _every_node(graph.node)


def _operations(model: onnx.ModelProto) -> int:
    """How many there will be once functions are written out, which can double with each level."""
    bodies: dict[Any, Any] = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    bodies[None] = model.graph.node
    limits.within(sum(map(len, bodies.values())), limits.ONNX_OPERATIONS, _OPERATIONS)
    calls = {
        name: [(node.domain, node.op_type, node.overload) for node in _every_node(body)]
        for name, body in bodies.items()
    }
    sizes: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    try:
        for name in TopologicalSorter(calls).static_order():
            called = calls.get(name, ())
            sizes[name] = sum(sizes[other] for other in called) or 1
            depths[name] = max((depths[other] + 1 for other in called), default=0)
            limits.within(depths[name], limits.CHECKPOINT_DEPTH, "the nesting of its functions")
    except CycleError:
        raise RlzooError("one of its functions calls itself.") from None
    return sizes[None]


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """From every field that can hold one, so that ONNX Runtime is left no file to open."""
    for field in message.DESCRIPTOR.fields:
        kind = field.message_type and field.message_type.name
        if kind is None or kind in ("ValueInfoProto", "TypeProto", "StringStringEntryProto"):
            continue
        held = getattr(message, field.name)
        if hasattr(held, "DESCRIPTOR"):
            held = [held] if message.HasField(field.name) else []
        for part in held:
            yield from [part] if kind == "TensorProto" else _tensors(part)


def _place(tensor: onnx.TensorProto, folder: Path) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    name = entries.get("location", "")
    # It takes either slash, and knows drives.
    written = PureWindowsPath(name)
    file = folder.joinpath(*written.parts)
    if written.anchor or ".." in written.parts or folder.resolve() not in place_of(file).parents:
        raise RlzooError(
            f"its external data {shorten(name)!r} lies outside its folder, or is a link that "
            "leads out, and rlzoo reads nothing there. Save it again with its data beside it."
        )
    if not file.exists():
        raise RlzooError(f"its weights are in {shorten(name)}, which is missing from its folder.")
    require_file(file, limits.CHECKPOINT_BYTES)
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if offset < 0 or length < 0 or offset + length > size:
        raise RlzooError(f"{shorten(name)}, which holds its weights, is cut short.")
    return file, offset, length
