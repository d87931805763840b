"""The text of an exported C file."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from rlzoo.onnx_model.sessions import session
from rlzoo.runtime.buffers import Array, Arrays
from rlzoo.runtime.c.graph import Graph, unsupported
from rlzoo.runtime.c.kernels import Kernels
from rlzoo.runtime.c.routine import Routine, c_type, function, step_graph
from rlzoo.runtime.export.c_ports import RUNNING, WORK, Interface, quoted
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import RESET, Step
from rlzoo.torch_tools.tensors import Inputs

# Enough digits to give each value back exactly.
_LITERALS = {"float32": "%.8ef", "float64": "%.16e", "uint64": "%du"}
_SPELLINGS = {r"\binff?": "INFINITY", r"\bnanf?": "NAN", "-9223372036854775808": "INT64_MIN"}
_PER_LINE, _BYTES_PER_LINE = 6, 32
# A compiler takes minutes and gigabytes for more bytes of weights, unless they are strings.
_MOST_AS_NUMBERS = 2**26
_LITTLE_ENDIAN = """#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights in this file are little-endian."
#endif"""


@dataclass(frozen=True)
class Source:
    text: str
    state: np.dtype[Any]
    constant_bytes: int


def source(step: Step, feeds: Inputs, interface: Interface, header: str) -> Source:
    """`feeds` is a batch of one."""
    # Inlined, arrays of several shapes in one place draw false warnings of bounds from GCC.
    graph, kernels = step_graph(step, feeds), Kernels(inline=False)
    once, each = graph.split(list(graph.outputs.values()))
    if any(value.dtype == np.float16 for value in graph.values.values()):
        raise unsupported("on float16, which C99 lacks")
    routine = Routine(graph, each, kernels)
    code = [
        function(interface.reset_signature, ["memset(state, 0, sizeof *state);"]),
        function(interface.step_signature, _step(step, graph, routine, interface)),
    ]
    weights = _weights(step, graph, once)
    words = set(re.findall(r"\w+", code[1]))
    weights = {name: array for name, array in weights.items() if name in words}
    labels = {value: name.removeprefix("model.") for name, value in graph.weights.items()}
    large = sum(x.nbytes for x in weights.values()) > _MOST_AS_NUMBERS
    arrays = [_LITTLE_ENDIAN] * large + [
        f"/* {quoted(labels.get(name, 'computed from weights'))}, {list(x.shape)} */\n"
        + (_as_string if large and x.size else _as_numbers)(name, x)
        for name, x in weights.items()
    ]
    definitions = kernels.used_by(code)
    constants = [graph.constants.get(name.rpartition("_")[2]) for name in definitions]
    parts = [
        f'/* Written by rlzoo, with functions from emx-onnx-cgen. */\n#include "{header}"',
        kernels.includes(),
        *(*arrays, *definitions.values(), *code),
    ]
    size = sum(x.nbytes for x in (*weights.values(), *constants) if x is not None)
    return Source("\n\n".join(parts) + "\n", interface.state(routine.work), size)


def _step(step: Step, graph: Graph, routine: Routine, interface: Interface) -> list[str]:
    work = f"state->{WORK}"
    given = {graph.inputs[port.name]: port.identifier for port in interface.inputs}
    given |= {graph.inputs[port.name]: f"state->{port.identifier}" for port in interface.memory}
    lines = [
        f"(void){p.identifier};"
        for p in interface.inputs
        if graph.inputs[p.name] not in routine.inputs
    ]
    if interface.resets and graph.inputs[RESET] in routine.inputs:
        lines.append(f"const bool starts[1] = {{!state->{RUNNING}}};")
        given[graph.inputs[RESET]] = "starts"
    lines += routine.statements(given, work)
    # Results are written last, so one array may serve as the previous action and as the action.
    targets = {port.name: port.identifier for port in interface.outputs}
    targets |= {pair.after: given[graph.inputs[pair.before]] for pair in step.state}
    for name, target in targets.items():
        value = graph.outputs[name]
        size = f"{math.prod(graph.shape(value))} * sizeof *{target}"
        lines.append(f"memcpy({target}, {routine.address(value, work)}, {size});")
    return [*lines, f"state->{RUNNING} = true;"]


def _weights(step: Step, graph: Graph, once: onnx.ModelProto) -> Arrays:
    """The Step's tensors, and what `once` computes from them."""
    tensors = named_weights(step)
    arrays = {value: tensors[name].contiguous().numpy() for name, value in graph.weights.items()}
    if derived := [value.name for value in once.graph.output]:
        feeds = {value.name: arrays[value.name] for value in once.graph.input}
        arrays |= zip(derived, session(once.SerializeToString()).run(derived, feeds), strict=True)
    return arrays


def _as_numbers(name: str, array: Array) -> str:
    literal, values = _LITERALS.get(array.dtype.name, "%d"), array.ravel().tolist() or [0]
    rows = (tuple(values[start : start + _PER_LINE]) for start in range(0, len(values), _PER_LINE))
    text = "".join(f"   {f' {literal},' * len(row) % row}\n" for row in rows)
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        for pattern, spelling in _SPELLINGS.items():
            text = re.sub(pattern, spelling, text)
    return f"static const {c_type(array.dtype)} {name}[{len(values)}] = {{\n{text}}};"


def _as_string(name: str, array: Array) -> str:
    plain = {*range(32, 127)} - {*b'"?\\'}
    spellings = np.array([chr(n) if n in plain else f"\\{n:03o}" for n in range(256)], "S4")
    content = array.astype(array.dtype.newbyteorder("<")).tobytes()
    content += bytes(-len(content) % _BYTES_PER_LINE)
    rows = spellings[np.frombuffer(content, np.uint8)].reshape(-1, _BYTES_PER_LINE)
    # NumPy pads the shorter spellings with zeros.
    text = b'"\n    "'.join(map(bytes, rows)).replace(b"\0", b"").decode()
    members = f"char bytes[{len(content) + 1}]; {c_type(array.dtype)} values[{array.size}];"
    return (
        f'static const union {{ {members} }} {name}_bytes = {{\n    "{text}"\n}};\n'
        f"#define {name} {name}_bytes.values"
    )
