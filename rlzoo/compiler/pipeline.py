"""The passes in their order, and the C that results."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from rlzoo.compiler import c_text
from rlzoo.compiler.fusion import with_epilogues
from rlzoo.compiler.graph import Array, consumers, dtype_of, unsupported
from rlzoo.compiler.layouts import with_transposes_cancelled
from rlzoo.compiler.lowering.table import lowered
from rlzoo.compiler.packing import with_packed_weights
from rlzoo.compiler.planning import Call, plan_buffers
from rlzoo.compiler.scheduling import Schedule
from rlzoo.compiler.target import Target
from rlzoo.compiler.views import View

_INCLUDES = ("math", "stdbool", "stddef", "stdint", "string")
# A compiler takes minutes and gigabytes for more bytes of constants, unless they are strings.
_MOST_AS_NUMBERS = 2**26
_CACHE_LINE = 64


@dataclass(frozen=True)
class Routine:
    """Statements for the body of a function, and the length of each work array that they use."""

    statements: list[str]
    work: dict[np.dtype[Any], int]


@dataclass(frozen=True)
class Code:
    """The parts of a C file. Its caller writes the entry points around the routines."""

    #: Includes, kernels, constants and functions.
    definitions: str
    #: The pointer and the dtype of each input and weight that is read, by its name in the model.
    pointers: dict[str, tuple[str, np.dtype[Any]]]
    #: What must run when the weights change. Its work arrays hold the results, for `step` to read.
    derive: Routine
    step: Routine
    #: Where `step` leaves each of the model's outputs, row-major.
    outputs: dict[str, View]
    #: C that is true after a step unless an index was out of range, and was moved inside.
    in_range: str
    #: By their names in the C.
    constants: dict[str, Array]


def compile_graph(
    model: onnx.ModelProto,
    target: Target,
    address: Callable[[str], str],
    *,
    weights: Collection[str] = (),
    live: bool = False,
    dtype: str = "float32",
    work_prefix: str = "work_",
) -> Code:
    """C for a model whose inputs have fixed shapes.

    `address` gives the C for the pointer to an input, from its name. The initialisers in `weights`
    are read through such pointers too; all others become constants. `live` weights may change
    between any two steps. `dtype` is that of the products: float32, int8 or bfloat16. Work arrays
    are called `work_prefix` or `derived_`, and then their dtype.
    """
    graph, names = lowered(model, weights)
    for value in graph.inputs if live else ():
        value.meta.pop("weight", None)
    checks_indices = graph.outputs[-1].const_value is None and not target.portable
    if not checks_indices:
        graph.outputs.pop()
    graph = with_transposes_cancelled(graph)
    graph = with_epilogues(graph, residuals=not target.portable)
    graph = with_packed_weights(graph, target, dtype)
    if target.portable and any(dtype_of(x) == np.float16 for x in consumers(graph)):
        raise unsupported("on float16, which C99 lacks")
    schedule = Schedule(graph, list(map(address, names)), target, derives=not target.portable)

    alignment = 1 if target.portable else _CACHE_LINE
    derive, step = schedule.calls["derive"], schedule.calls["step"]
    stepped = {view.buffer for call in step for view in call.views}
    derived = plan_buffers(derive, stepped, "derived_", alignment)
    work = plan_buffers(step, {view.buffer for view in schedule.outputs}, work_prefix, alignment)
    used = {view.buffer.address for call in (*derive, *step) for view in call.views}
    constants = {name: entry for name, entry in schedule.constants.items() if name in used}
    constant_bytes = sum(array.nbytes for array, _ in constants.values())
    definitions = ["\n".join(f"#include <{name}.h>" for name in _INCLUDES)]
    if not target.portable:
        definitions += [f"#define LANES {target.lanes}", c_text.kernel("vector_math.h")]
    definitions += [c_text.kernel(name).replace("ELEMENT", kind) for name, kind in schedule.needs]
    as_strings = constant_bytes > _MOST_AS_NUMBERS
    if as_strings:
        definitions.append(c_text.LITTLE_ENDIAN)
    for name, (array, label) in constants.items():
        comment = f"/* from {c_text.quoted(label)} */\n" if label else ""
        text = c_text.as_string(name, array) if as_strings else c_text.as_numbers(name, array)
        definitions.append(comment + text)
    pointers = {n: (address(n), dtype_of(x)) for n, x in zip(names, graph.inputs, strict=True)}
    return Code(
        "\n\n".join([*definitions, *schedule.functions]),
        {name: pointer for name, pointer in pointers.items() if pointer[0] in used},
        Routine(_statements(derive), derived),
        Routine(_statements(step), work),
        {port.name: view for port, view in zip(model.graph.output, schedule.outputs, strict=False)},
        f"*({schedule.outputs[-1].pointer})" if checks_indices else "true",
        {name: array for name, (array, _) in constants.items()},
    )


def _statements(calls: Sequence[Call]) -> list[str]:
    lines, depth = [], 0
    for call in calls:
        depth += min(call.nesting, 0)
        lines.append("    " * depth + call.text.format(*(view.pointer for view in call.views)))
        depth += max(call.nesting, 0)
    return lines
