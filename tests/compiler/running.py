"""Compiling an ONNX model into a program of its own, and running that on given inputs."""

import subprocess

import numpy as np
import onnxruntime
from onnx import numpy_helper

from rlzoo.compiler.c_text import c_type, function
from rlzoo.compiler.pipeline import compile_graph
from rlzoo.runtime.c.toolchain import VECTOR_FLAGS

SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


def program(model, feeds, target, *, as_weights=False, **settings):
    """C that reads its inputs from stdin and writes its outputs to stdout, and what to give it.

    Each array is allocated apart and no longer than it must be, for AddressSanitizer to guard.
    """
    initialisers = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    weights = {n: x for n, x in initialisers.items() if as_weights and n.startswith(("w", "step."))}
    arrays = feeds | weights
    names = {name: f"in{number}" for number, name in enumerate(arrays)}
    code = compile_graph(model, target, names.get, weights=weights, **settings)
    sizes = {names[n]: (dtype, arrays[n].size) for n, (_, dtype) in code.pointers.items()}
    reading = [
        f"if (fread({n}, sizeof *{n}, {size}, stdin) != {size}) return 1;"
        for n, (_, size) in sizes.items()
    ]
    for prefix, routine in (("derived_", code.derive), ("work_", code.step)):
        sizes |= {prefix + dtype.name: (dtype, size) for dtype, size in routine.work.items()}
    body = [f"{c_type(t)} *{n} = malloc(sizeof *{n} * {size});" for n, (t, size) in sizes.items()]
    # Whatever is read before it is written then shows as NaN.
    body += [
        f"memset({n}, {1 if t.kind == 'b' else 255}, sizeof *{n} * {size});"
        for n, (t, size) in sizes.items()
    ]
    body += [*reading, *code.derive.statements, *code.step.statements]
    body += [
        f"fwrite({v.pointer}, {v.dtype.itemsize}, {v.size}, stdout);"
        for v in code.outputs.values()
        if v.size
    ]
    body += [*(f"free({name});" for name in sizes), "return 0;"]
    source = "\n\n".join(
        [
            "#include <stdio.h>\n#include <stdlib.h>",
            code.definitions,
            function("int main(void)", body),
        ]
    )
    return source + "\n", b"".join(arrays[name].tobytes() for name in code.pointers), code


def compiled_outputs(folder, model, feeds, target, *, compiler=("cc",), emulator=(), **settings):
    source, given, code = program(model, feeds, target, **settings)
    (folder / "main.c").write_text(source)
    flags = ("-O1", "-pedantic") if target.portable else (*VECTOR_FLAGS, "-Wno-psabi")
    command = [
        compiler[0],
        "-std=c99",
        "-Wall",
        "-Werror",
        *flags,
        *compiler[1:],
        "main.c",
        "-o",
        "main",
        "-lm",
    ]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not built.returncode, built.stderr[:3000]
    ran = subprocess.run([*emulator, folder / "main"], input=given, capture_output=True)
    assert not ran.returncode, ran.stderr.decode()[:3000]
    outputs, start = [], 0
    for view in code.outputs.values():
        outputs.append(np.frombuffer(ran.stdout, view.dtype, view.size, start).reshape(view.shape))
        start += outputs[-1].nbytes
    return outputs


def runtime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(got, wanted, tolerance=1e-5):
    """Each output within this share of its largest value."""
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), number
        size = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=1e-3)
        allowed = tolerance * size if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            ours.astype(float), theirs.astype(float), 0, allowed, err_msg=f"output {number}"
        )
