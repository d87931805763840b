"""What users' networks compute, as C under the sanitizers, against torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rlzoo.compiler import plain_c
from rlzoo.compiler.target import PORTABLE, Target
from rlzoo.errors import RlzooError
from rlzoo.runtime.c.toolchain import flags_for_this_cpu
from rlzoo.runtime.onnx_exporter import onnx_program
from rlzoo.runtime.tracing import quiet, simplify
from tests.compiler.functions import FUNCTIONS, layers
from tests.compiler.running import SANITIZERS, assert_same, compiled_outputs, runtime_outputs
from tests.onnx_model.graphs import normal, parsed
from tests.support import shaken


class Group(torch.nn.Module):
    def __init__(self, functions, parts=()):
        super().__init__()
        self.functions, self.parts = functions, torch.nn.ModuleList(parts)

    def forward(self, values):
        results = [function(values[0]) for function in self.functions]
        results[: len(self.parts)] = (part(x) for part, x in zip(self.parts, results, strict=False))
        return [(y[0] if isinstance(y, tuple) else y).float() for y in results]


@pytest.mark.parametrize("group", [*FUNCTIONS, "layers"])
def test_against_torch(tmp_path, group):
    parts, functions = zip(*layers(), strict=True) if group == "layers" else ((), FUNCTIONS[group])
    module, x = shaken(Group(functions, parts)).eval(), torch.randn(2, 4, 6, 6)
    with quiet():
        program = onnx_program(module, [x], False, 20, input_names=["x"], optimize=False)
        simplify(program.model, fold_weights=True)
    wanted = [y.detach().numpy() for y in module([x])]
    for target in (PORTABLE, Target(8)):
        flags = ("cc", "-O0", *SANITIZERS)
        got = compiled_outputs(
            tmp_path, program.model_proto, {"x": x.numpy()}, target, compiler=flags
        )
        assert_same(got, wanted)


def test_what_other_exporters_write(tmp_path):
    """An old opset, shapes computed in the graph, sequences, a loop and quantised weights."""
    text = """other (float[2,6] x) => (float[2,3,2] a, float[2,2,6] b, float[2,6] c, float[2,4] d) {
        rows = Gather(x_shape, zero)
        x_shape = Shape(x)
        shape = Concat<axis = 0>(rows, rest)
        folded = Reshape(x, shape)
        a = Softmax<axis = 1>(folded)
        parts = SplitToSequence<axis = 1>(x)
        last = SequenceAt(parts, minus_one)
        scaled = Mul(x, last)
        pair = SequenceConstruct(x, scaled)
        b = ConcatFromSequence<axis = 1, new_axis = 1>(pair)
        c = Scan<num_scan_inputs = 1, body = round (float[2,6] h, float[6] row) => (float[2,6] g) {
            sum = Add(h, row)
            g = Tanh(sum)
        }>(x, table)
        weight = DequantizeLinear(steps, scale)
        d = MatMul(x, weight)
    }"""
    constants = {"zero": [0], "rest": [3, 2], "minus_one": -1, "table": normal(5, 6)}
    constants |= {"steps": (30 * normal(6, 4)).astype(np.int8), "scale": np.float32(0.01)}
    model, feeds = parsed(text, 11, **constants), {"x": normal(2, 6)}
    nodes = list(model.graph.node)
    model.graph.ClearField("node")
    model.graph.node.extend([nodes[1], nodes[0], *nodes[2:]])
    got = compiled_outputs(tmp_path, model, feeds, PORTABLE, compiler=("cc", *SANITIZERS))
    assert_same(got, runtime_outputs(model, feeds))


@pytest.mark.parametrize(
    ("sizes", "mode", "padding", "corners"),
    [
        ((4, 5), "linear", "reflection", 1),
        ((4, 5), "cubic", "reflection", 0),
        ((3, 4, 5), "linear", "zeros", 0),
    ],
)
def test_grid_sample(tmp_path, sizes, mode, padding, corners):
    x, grid = normal(2, 3, *sizes), 2 * normal(2, *sizes, len(sizes))
    settings = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
    text = f"""g (float{list(x.shape)} x, float{list(grid.shape)} grid) => (float[] y) {{
        y = GridSample<{settings}>(x, grid)
    }}"""
    got = compiled_outputs(tmp_path, parsed(text, 20), {"x": x, "grid": grid}, PORTABLE)
    tensors = map(torch.from_numpy, (x, grid))
    assert_same(got, [F.grid_sample(*tensors, f"bi{mode}", padding, bool(corners)).numpy()])


def test_determinants_and_the_indices_of_a_max_pool(tmp_path):
    """After the ReLU some matrices are singular, some have a 0 on top, and some windows tie."""
    text = """g (float[4,5,3,3] x) => (float[] det, float[] most, int64[] places) {
        positive = Relu(x)
        det = Det(positive)
        most, places = MaxPool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(positive)
    }"""
    model, feeds = parsed(text, 20), {"x": normal(4, 5, 3, 3)}
    got = compiled_outputs(tmp_path, model, feeds, PORTABLE, compiler=("cc", "-O0", *SANITIZERS))
    assert_same(got, runtime_outputs(model, feeds))


def test_operators_that_torch_does_not_write(tmp_path):
    """RMSNormalization is defined with a Range. A region counts only for a Resize that crops."""
    text = """g (float[3,4] x) => (float[] a, float[] b, float[] c, bool[] mask, float[] d) {
        kept, mask = Dropout(x)
        a = RMSNormalization(kept, scale)
        b = Hardmax<axis = 0>(x)
        c = EyeLike<k = 1>(x)
        d = Resize(x, region, factors)
    }"""
    constants = {"region": np.float32([0, 0, 1, 1]), "factors": np.float32([1, 2])}
    model, x = parsed(text, 23, scale=normal(4), **constants), normal(3, 4)
    wanted = [
        x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * normal(4),
        np.float32(x == x.max(0)),
        np.eye(3, 4, 1, np.float32),
        np.ones((3, 4), bool),
        x.repeat(2, 1),
    ]
    assert_same(compiled_outputs(tmp_path, model, {"x": x}, PORTABLE), wanted)


def test_a_shift_by_the_width_or_more_leaves_no_bits(tmp_path):
    text = """g (uint32[4] x, uint32[4] n) => (uint32[4] left, uint32[4] right) {
        left = BitShift<direction = "LEFT">(x, n)
        right = BitShift<direction = "RIGHT">(x, n)
    }"""
    feeds = {"x": np.full(4, 2**31 + 1, np.uint32), "n": np.uint32([1, 31, 32, 65])}
    flags = ("cc", *SANITIZERS)
    left, right = compiled_outputs(tmp_path, parsed(text, 20), feeds, PORTABLE, compiler=flags)
    assert left.tolist() == [2, 2**31, 0, 0] and right.tolist() == [2**30, 1, 0, 0]


def test_wild_values_stay_in_memory_and_defined(tmp_path):
    text = """wild (float[6] x) => (float[6] picked, int64[6] ratio) {
        index = Cast<to = 7>(x)
        picked = Gather(table, index)
        ratio = Div(index, index)
    }"""
    x = np.float32([0, 2, -1, 1e30, np.nan, 77])
    model = parsed(text, 20, table=np.float32([10, 20, 30]))
    picked, ratio = compiled_outputs(
        tmp_path, model, {"x": x}, PORTABLE, compiler=("cc", *SANITIZERS)
    )
    assert picked[[0, 1, 2, 5]].tolist() == [10, 30, 30, 30] and ratio[:3].tolist() == [0, 1, 1]


@pytest.mark.parametrize("node", ["NonZero(x)", "RandomNormalLike(x)", "mine.Magic(x)"])
def test_an_operator_with_no_c_is_named(tmp_path, node):
    model = parsed(f"odd (float[2,2] x) => (float[] y) {{ y = {node} }}", 20)
    with pytest.raises(RlzooError, match=f"no C for the operation {node[:-3]}"):
        compiled_outputs(tmp_path, model, {"x": normal(2, 2)}, PORTABLE)


CONVS = """convs (uint8[2,4,20,20] pixels) => (float[2,37] y) {
    values = Cast<to = 1>(pixels)
    first = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(values, w1)
    features = Relu(first)
    flat = Flatten(features)
    y = MatMul(flat, w2)
}"""


@pytest.mark.parametrize(
    ("dtype", "target", "kernel"),
    [
        ("int8", Target(8), "INT8"),
        ("int8", Target(16, 32, dot_int8=True), "INT8"),
        ("bfloat16", Target(16, 32, dot_bfloat16=True), "BFLOAT16"),
    ],
)
def test_lower_precisions(tmp_path, dtype, target, kernel):
    model = parsed(CONVS, 20, w1=normal(40, 4, 3, 3) / 1000, w2=normal(4000, 37) / 60)
    feeds = {"pixels": np.random.default_rng(0).integers(0, 256, (2, 4, 20, 20), np.uint8)}
    settings = {"compiler": ("cc", "-O1", *SANITIZERS), "dtype": dtype, "as_weights": True}
    got = compiled_outputs(tmp_path, model, feeds, target, **settings)
    assert_same(got, runtime_outputs(model, feeds), 2e-2 if dtype == "int8" else 1e-2)
    assert (tmp_path / "main.c").read_text().count(f"&shape, {kernel},") == 2


#: The image's channels, height and width; the kernel; the strides; the pads.
MUCH_PADDING = [
    ((4, 11, 11), (11, 11), (1, 1), (5, 5, 5, 5)),
    ((3, 7, 10), (5, 8), (2, 3), (4, 7, 1, 3)),
    ((2, 9, 6), (1, 6), (1, 1), (0, 4, 0, 4)),
    ((1, 3, 4), (2, 4), (1, 2), (4, 9, 3, 6)),
]


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16"])
def test_a_conv_skips_its_padding(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("rlzoo.compiler.packing._LOW_PRECISION_WORK", 0)
    inputs, outputs, nodes, weights, feeds = [], [], [], {}, {}
    for n, (image, kernel, strides, pads) in enumerate(MUCH_PADDING):
        sides = zip(image[1:], kernel, strides, pads[:2], pads[2:], strict=True)
        positions = [(size + a + b - taps) // step + 1 for size, taps, step, a, b in sides]
        inputs.append(f"float{[3, *image]} x{n}")
        outputs.append(f"float{[3, 19, *positions]} y{n}")
        nodes.append(f"r{n} = Relu(x{n})")
        nodes.append(f"y{n} = Conv<strides = {list(strides)}, pads = {list(pads)}>(r{n}, w{n})")
        weights[f"w{n}"], feeds[f"x{n}"] = normal(19, image[0], *kernel), normal(3, *image)
    text = f"convs ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    model, target = parsed(text, 20, **weights), Target(8, dot_bfloat16=True)
    settings = {"compiler": ("cc", "-O1", *SANITIZERS), "dtype": dtype, "as_weights": True}
    got = compiled_outputs(tmp_path, model, feeds, target, **settings)
    assert_same(got, runtime_outputs(model, feeds), 1e-5 if dtype == "float32" else 2e-2)
    source = (tmp_path / "main.c").read_text()
    assert source.count(".lines = {") == len(MUCH_PADDING) and f"&shape, {dtype.upper()}," in source


def test_a_wide_layer_after_a_relu_skips_its_zeros(tmp_path):
    text = """wide (float[1,9] x) => (float[1,131] y) {
        first = MatMul(x, w1)
        features = Relu(first)
        y = Gemm(features, w2, w3)
    }"""
    model = parsed(text, 20, w1=normal(9, 301), w2=normal(301, 131), w3=normal(131))
    feeds, flags = {"x": normal(1, 9)}, ("cc", "-O1", *SANITIZERS)
    got = compiled_outputs(tmp_path, model, feeds, Target(8), compiler=flags, as_weights=True)
    assert_same(got, runtime_outputs(model, feeds))
    assert "dense_skipping_zeros(301, 131" in (tmp_path / "main.c").read_text()


@pytest.mark.parametrize("target", [PORTABLE, Target(8)])
def test_int8_keeps_inputs_of_very_different_size(tmp_path, target):
    sizes = np.float32([0.1, 0.1, 3000])
    model = parsed(
        "g (float[40,3] x) => (float[40,9] y) { y = MatMul(x, w) }",
        20,
        w=normal(3, 9) / sizes[:, None],
    )
    feeds = {"x": normal(40, 3) * sizes}
    got = compiled_outputs(
        tmp_path, model, feeds, target, dtype="int8", as_weights=not target.portable
    )
    assert_same(got, runtime_outputs(model, feeds), 1e-2)


@pytest.mark.parametrize(
    ("dtype", "depth", "kernel"),
    [
        ("float32", 70, "dense"),
        ("int8", 70, "dense_int8"),
        ("int8", 9000, "dense_small"),
        ("int8", 3, "dense_small"),
    ],
)
def test_each_plain_kernel_is_exact_on_whole_weights(tmp_path, dtype, depth, kernel):
    """Weights of ±127 and inputs of the same signs give the largest sum that there can be."""
    weight = 127 * np.sign(normal(depth, 13))
    x = np.stack([*weight.T[-2:], *normal(3, depth), *np.zeros((3, depth), np.float32)])
    x[-2:, 1] = np.nan, np.inf
    text = f"g (float[8,{depth}] x) => (float[8,13] y) {{ y = Gemm(x, w, bias) }}"
    bias = normal(13)
    model, flags = parsed(text, 20, w=weight, bias=bias), ("cc", *SANITIZERS)
    (got,) = compiled_outputs(tmp_path, model, {"x": x}, PORTABLE, compiler=flags, dtype=dtype)
    assert f"static void {kernel}(" in (tmp_path / "main.c").read_text()
    # A long float32 sum loses some of its last digit with each term.
    rounding = max(1e-5, 1e-8 * depth)
    for ours, row in zip(got[:-2], x[:-2], strict=True):
        assert_same([ours], [np.float32(row.astype(float) @ weight + bias)], rounding)
    assert not np.isfinite(got[-2:]).any()


@pytest.mark.parametrize("fused", [False, True])
def test_the_vector_tanh_and_exp_over_all_floats(tmp_path, fused):
    """Every 4,099th bit pattern, the ends of exp's range, and where tanh comes close to 1."""
    patterns = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    ends = [np.linspace(*span, 20001) for span in ((-88, -86), (88, 89), (7, 10))]
    x = np.concatenate([patterns, *ends, [np.inf, -np.inf, np.nan]], dtype=np.float32)
    text = f"g (float[{len(x)}] x) => (float[] y, float[] z) {{ y = Tanh(x) z = Exp(x) }}"
    compiler = ("cc", *flags_for_this_cpu()) if fused else ("cc",)
    tanh, exp = compiled_outputs(tmp_path, parsed(text, 20), {"x": x}, Target(8), compiler=compiler)
    with np.errstate(all="ignore"):
        exact = x.astype(float)
        np.testing.assert_allclose(tanh, np.tanh(exact), rtol=5e-7)
        wanted = np.float32(np.exp(exact))
    np.testing.assert_allclose(exp, wanted, rtol=5e-7, atol=2e-38)
    assert np.nanmax(np.abs(tanh)) == 1


def test_the_rational_tanh_is_as_close_as_it_says(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_c, "_SMALL_NETWORK", -1)
    x = np.float32([*np.geomspace(1e-30, 1, 500), *np.linspace(-12, 12, 5001), np.inf, np.nan])
    model = parsed(f"g (float[{len(x)}] x) => (float[{len(x)}] y) {{ y = Tanh(x) }}", 20)
    (got,) = compiled_outputs(tmp_path, model, {"x": x}, PORTABLE)
    assert "tanhf" not in (tmp_path / "main.c").read_text()
    np.testing.assert_allclose(got, np.tanh(x.astype(float)), rtol=5e-7)
    assert np.nanmax(np.abs(got)) == got[-2] == 1


def test_whole_numbers_are_exact_without_double(tmp_path):
    text = """g (float[9] x, int64[9] base, int64[9] n) => (int64[9] whole, int64[9] power) {
        whole = Cast<to = 7>(x)
        power = Pow(base, n)
    }"""
    x = np.float32([0.9, -0.9, -7.5, 2**31, -(2**32), 2**32 - 256, 2**40 + 2**20, -9e18, 123456.7])
    pairs = [(3, 39), (-3, 5), (2, 62), (0, 0), (0, 64), (-1, 1001), (1, -4), (-1, -3), (2, -1)]
    feeds = dict(zip(("base", "n"), np.int64(pairs).T.copy(), strict=True))
    whole, power = compiled_outputs(
        tmp_path, parsed(text, 20), {"x": x} | feeds, PORTABLE, compiler=("cc", *SANITIZERS)
    )
    assert whole.tolist() == [int(value) for value in x]
    assert power.tolist() == [int(base**n) for base, n in pairs]
    assert "double" not in (tmp_path / "main.c").read_text()
