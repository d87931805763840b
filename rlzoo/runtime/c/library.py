"""A Step as a library for this CPU.

The Step is compiled for a block of rows, small enough for its activations to stay in the cache. The
library runs a batch block by block, on one thread or several.

Its two functions take one table: the batch size and the number of threads, and then the addresses
of the inputs, the weights as torch keeps them, the outputs and the work arrays. `rlzoo_derive`
packs the weights. `rlzoo_step` gives 1 and advances the state if the checks hold, and else gives 0.
"""

from rlzoo.compiler.c_text import c_type, function, kernel
from rlzoo.compiler.pipeline import Code, compile_graph
from rlzoo.runtime.c import cache
from rlzoo.runtime.c.toolchain import flags_for_this_cpu, this_cpu
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import WEIGHT_PREFIX, to_onnx
from rlzoo.toolchain import build_library
from rlzoo.torch_tools.tensors import Inputs


def compile_step(step: Step, feeds: Inputs, dtype: str) -> Code:
    """For blocks of as many rows as `feeds` has."""
    weights = [WEIGHT_PREFIX + name for name in named_weights(step)]
    # No name from a user's code reaches the C.
    pointers = {name: f"in{number}" for number, name in enumerate([*feeds, *weights])}
    graph = to_onnx(step, feeds, portable=False, scans=True)
    return compile_graph(
        graph, this_cpu(), pointers.__getitem__, weights=set(weights), live=step.live, dtype=dtype
    )


def build(step: Step, feeds: Inputs, code: Code) -> cache.Built:
    block = len(next(iter(feeds.values())))
    weights = [name for name in code.pointers if name not in feeds]
    outputs = [name for name in code.outputs if name not in step.checks]
    derived = {f"derived_{dtype.name}": (dtype, n) for dtype, n in code.derive.work.items()}
    work = {f"work_{dtype.name}": (dtype, n) for dtype, n in code.step.work.items()}
    slots = {name: 2 + n for n, name in enumerate([*feeds, *weights, *outputs, *derived, *work])}

    def declared(pointer: str, dtype: object, name: str, offset: str = "0") -> str:
        kind = c_type(dtype)  # type: ignore[arg-type]
        return f"{kind} *const {pointer} = ({kind} *)table[{slots[name]}] + {offset};"

    shared = [declared(*code.pointers[name], name) for name in weights]
    shared += [declared(name, dtype, name) for name, (dtype, _) in derived.items()]
    own = [declared(name, dtype, name, f"thread * {n}") for name, (dtype, n) in work.items()]
    inputs = {name: (f"row{n}", x.numpy().dtype) for n, (name, x) in enumerate(feeds.items())}
    inputs |= {name: code.pointers[name] for name in feeds if name in code.pointers}
    own += [declared(*inputs[name], name, f"row * {x[0].numel()}") for name, x in feeds.items()]
    results = []
    for name in outputs:
        view = code.outputs[name]
        row_bytes = view.size // block * view.dtype.itemsize
        target = f"(char *)table[{slots[name]}] + row * {row_bytes}"
        results.append(f"memcpy({target}, {view.pointer}, {block * row_bytes});")
    checks = [f"int sound = {code.in_range};"]
    for name in step.float_observations():
        checks += _for_each(inputs[name][0], feeds[name].numel(), "{0} == {0}")
    for view in (code.outputs[name] for name in step.checks if name in code.outputs):
        checks += _for_each(f"({view.pointer})", view.size, "fabsf({}) < INFINITY")
    advance = [
        f"memcpy(table[{slots[pair.before]}], table[{slots[pair.after]}], "
        f"batch * {feeds[pair.before][0].nbytes});"
        for pair in step.state
    ]
    parts = [
        code.definitions,
        function("void rlzoo_derive(void *const *table)", [*shared, *code.derive.statements]),
        function(
            "static int run_block(void *const *table, ptrdiff_t row, ptrdiff_t thread)",
            [*shared, *own, *code.step.statements, *results, *checks, "return sound;"],
        ),
        function("static void advance_state(void *const *table, ptrdiff_t batch)", advance),
        f"enum {{ BLOCK = {block} }};",
        kernel("blocks.h"),
    ]
    return cache.Built(
        build_library("\n\n".join(parts) + "\n", [*flags_for_this_cpu(), "-pthread"]),
        arrays=len(slots),
        weights=[name.removeprefix(WEIGHT_PREFIX) for name in weights],
        outputs=outputs,
        derived=[(dtype.name, length) for dtype, length in derived.values()],
        work=[(dtype.name, length) for dtype, length in work.values()],
        checks={
            name: view.buffer.start + view.offset
            for name, view in code.outputs.items()
            if name in step.checks
        },
    )


def _for_each(array: str, size: int, condition: str) -> list[str]:
    test = condition.format(f"{array}[i]")
    return [
        "#pragma omp simd reduction(&:sound)",
        f"for (int i = 0; i < {size}; ++i) sound &= {test};",
    ]
