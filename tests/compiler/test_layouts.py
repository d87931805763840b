"""A transpose before a dense layer moves into its weights, where that gives the same result."""

import pytest

from rlzoo.compiler.layouts import with_transposes_cancelled
from rlzoo.compiler.lowering.table import lowered
from rlzoo.compiler.target import PORTABLE, Target
from tests.compiler.running import assert_same, compiled_outputs, program, runtime_outputs
from tests.onnx_model.graphs import normal, parsed

CONV = "image = Conv(x, w_conv) turned = Relu(image)"
PRODUCT, WITH_BIAS = "MatMul(flat, w)", "Gemm<transB = 1>(flat, w_rows, w_bias)"


def graph(before, flat, layer):
    """`before` makes `turned` from x, which is reshaped to `flat`. The last axis holds 60."""
    text = f"""g (float[2,3,4,5] x) => (float[] y) {{
        {before}
        flat = Reshape(turned, shape)
        y = {layer}
    }}"""
    weights = {"w_conv": normal(5, 3, 2, 2), "w": normal(60, 7), "w_rows": normal(7, 60)}
    weights |= {"w_bias": normal(7), "w_each": normal(2, 60, 7), "w_all": normal(120, 7)}
    return parsed(text, 20, shape=flat, **weights)


def transposes_the_input(model):
    """Whether the last layer still reads a transposed value."""
    layers = [n for n in with_transposes_cancelled(lowered(model, ())[0]) if n.op_type == "Dense"]
    node = layers[-1].inputs[0].producer()
    while node and node.op_type == "Reshape":
        node = node.inputs[0].producer()
    return bool(node) and node.op_type == "Transpose"


@pytest.mark.parametrize(
    ("before", "flat", "layer", "moves"),
    [
        (CONV, [2, 60], PRODUCT, True),
        (CONV, [2, 60], WITH_BIAS, True),
        ("turned = Transpose<perm = [0, 2, 3, 1]>(x)", [1, 2, 60], PRODUCT, True),
        ("turned = Transpose<perm = [0, 3, 2, 1]>(x)", [2, 60], WITH_BIAS, True),
        ("turned = Transpose<perm = [1, 0, 3, 2]>(x)", [2, 60], PRODUCT, False),
        (CONV, [1, 120], "MatMul(flat, w_all)", False),
        (CONV, [2, 1, 60], "MatMul(flat, w_each)", False),
    ],
)
def test_a_transpose_before_a_dense_layer(tmp_path, before, flat, layer, moves):
    model, feeds = graph(before, flat, layer), {"x": normal(2, 3, 4, 5)}
    assert transposes_the_input(model) != moves
    got = compiled_outputs(tmp_path, model, feeds, PORTABLE)
    assert_same(got, runtime_outputs(model, feeds))


@pytest.mark.parametrize("live", [False, True])
def test_weights_are_reordered_when_loaded_and_never_at_each_step(tmp_path, live):
    model, feeds = graph(CONV, [2, 60], WITH_BIAS), {"x": normal(2, 3, 4, 5)}
    settings = {"as_weights": True, "live": live}
    got = compiled_outputs(tmp_path, model, feeds, Target(8), compiler=("cc", "-O0"), **settings)
    assert_same(got, runtime_outputs(model, feeds))
    code = program(model, feeds, Target(8), **settings)[2]
    assert bool(code.derive.statements) != live
    # Only a live weight is read by the step itself.
    pointer = code.pointers["w_rows"][0]
    assert any(f"{pointer}," in line for line in code.step.statements) == live
