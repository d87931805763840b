"""A Step as a library for this CPU.

Its two functions take one table of addresses: the inputs, the weights as torch keeps them, and the
work arrays. `derive` computes what follows from the weights alone. `step` gives 1 and advances the
state if the checks hold, and gives 0 otherwise.
"""

import math
import platform
from importlib import resources

from rlzoo.errors import RlzooError
from rlzoo.runtime.c import cache
from rlzoo.runtime.c.compiler import build_library, why_nothing_compiles
from rlzoo.runtime.c.graph import Graph
from rlzoo.runtime.c.kernels import Kernels
from rlzoo.runtime.c.routine import Routine, c_type, function, step_graph
from rlzoo.runtime.c.tiles import tile_products
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.tensors import Inputs

_ALIGNMENT = 64
_HEADERS = ("vector_math.h", "tiles.h")
# Sums may be reordered, so that they vectorise. Unlike -ffast-math, these keep NaN and infinities.
_FLAGS = (
    *("-O3", "-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"),
    *("-ffp-contract=fast", "-fno-strict-aliasing", "-fwrapv"),
    # To vectorise a sum in straight-line code, GCC 12 drops a permutation of its terms, but then
    # gives their other users the lanes of the permuted order. That scrambles a layer norm which is
    # as wide as one vector. Loops are still vectorised.
    "-fno-tree-slp-vectorize",
)
_X86 = ("-march=native", "-mprefer-vector-width=512")
_THIS_CPU = {
    "x86_64": _X86,
    "amd64": _X86,
    "arm64": ("-mcpu=native",),
    "aarch64": ("-mcpu=native",),
}


def flags() -> list[str]:
    return [*_FLAGS, *_THIS_CPU.get(platform.machine().lower(), ())]


def build(step: Step, feeds: Inputs) -> cache.Built:
    # Before the export, which takes seconds.
    if reason := why_nothing_compiles(cache.folder()):
        raise RlzooError(f"{reason}.")
    graph = step_graph(step, feeds)
    # Live weights would have to be transposed at every step.
    kernels = Kernels(inline=True, bodies={} if step.live else tile_products(graph))
    models = graph.split([*graph.outputs.values(), *graph.guards])
    once, each = (Routine(graph, model, kernels, _ALIGNMENT) for model in models)
    read = {*once.inputs, *each.inputs}
    weights = {name: value for name, value in graph.weights.items() if value in read}
    types = {v: graph.values[v].dtype for v in (*graph.inputs.values(), *weights.values())}
    work = {
        f"{prefix}{dtype.name}": (dtype, count)
        for prefix, routine in (("derived_", once), ("work_", each))
        for dtype, count in routine.work.items()
    }
    types |= {name: dtype for name, (dtype, _) in work.items()}
    derived = {name: f"({once.address(name, 'derived_')})" for name in once.outputs}
    bodies = {
        "derive": [*once.statements({}, "derived_"), "return 1;"],
        "step": [*each.statements(derived, "work_"), *_conclusion(step, graph, each)],
    }
    # Only as parameters do pointers tell a compiler that they do not overlap.
    parameters = ", ".join(f"{c_type(dtype)} *restrict {name}" for name, dtype in types.items())
    arguments = ", ".join(f"table[{number}]" for number in range(len(types)))
    code = []
    for name, body in bodies.items():
        code.append(function(f"static int run_{name}({parameters})", body))
        entry = f"int rlzoo_{name}(void *const *table)"
        code.append(function(entry, [f"return run_{name}({arguments});"]))
    headers = [resources.files(__package__).joinpath(name).read_text("utf-8") for name in _HEADERS]
    source = "\n\n".join([kernels.includes(), *headers, *kernels.used_by(code).values(), *code])
    places = {name: each.place(value) for name, value in graph.outputs.items()}
    return cache.Built(
        build_library(source + "\n", flags()),
        inputs=list(graph.inputs),
        weights=list(weights),
        work={name: (dtype.name, count) for name, (dtype, count) in work.items()},
        outputs={name: (f"work_{p.dtype.name}", p.start) for name, p in places.items()},
        derives=bool(once.outputs),
    )


def _conclusion(step: Step, graph: Graph, routine: Routine) -> list[str]:
    def each_of(value: str, statement: str) -> str:
        given = value in graph.inputs.values()
        element = f"{value}[i]" if given else f"({routine.address(value, 'work_')})[i]"
        size = math.prod(graph.shape(value))
        return f"for (int i = 0; i < {size}; ++i) {statement.format(element)};"

    checks = [graph.outputs[name] for name in step.checks if name in graph.outputs]
    observed = [graph.inputs[name] for name in step.float_observations() if name in graph.inputs]
    return [
        "int sound = 1;",
        *(each_of(value, "sound &= {0} == {0}") for value in observed),
        *(each_of(value, "sound &= fabsf({}) < INFINITY") for value in checks),
        *(each_of(value, "sound &= {}") for value in graph.guards),
        "if (!sound) return 0;",
        *(
            each_of(graph.outputs[pair.after], f"{graph.inputs[pair.before]}[i] = {{}}")
            for pair in step.state
        ),
        "return 1;",
    ]
