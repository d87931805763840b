"""Seeded random graphs with odd sizes against ONNX Runtime, under the sanitizers."""

import shutil

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, shape_inference

from rlzoo.compiler.target import PORTABLE, Target
from rlzoo.runtime.c.toolchain import flags_for_this_cpu, this_cpu
from tests.compiler.running import SANITIZERS, assert_same, compiled_outputs, runtime_outputs

UNARY = ("Relu", "Tanh", "Sigmoid", "Abs", "Neg", "Erf", "Elu", "Softplus", "LeakyRelu", "Mish")


class RandomGraph:
    """Each method adds a few nodes after `x`, which has this shape, and returns their result."""

    def __init__(self, seed):
        self.rng, self.nodes, self.initialisers = np.random.default_rng(seed), [], []
        batch = self.pick(1, 1, 2, 5)
        shape = self.pick(
            (batch, self.pick(1, 3, 17, 70, 260)),
            (batch, self.pick(2, 7), self.pick(5, 19)),
            (batch, self.pick(1, 3, 4), self.pick(5, 9, 14), self.pick(6, 11)),
            (batch, self.pick(16, 32), self.pick(7, 8, 13), self.pick(8, 10)),
        )
        self.feeds = {"x": self.rng.normal(size=shape).astype(np.float32)}
        x, self.earlier = "x", {"x": shape}
        for _ in range(self.pick(3, 5, 8)):
            steps = [self.dense, self.unary, self.binary, self.move, self.reduce, self.attend]
            steps += [self.conv] * 6 + [self.pool] if len(shape) in (3, 4) else [self.dense] * 2
            x = self.pick(*steps)(x, shape)
            self.model = self._model(x)
            sizes = self.model.graph.output[0].type.tensor_type.shape.dim
            shape = self.earlier[x] = tuple(size.dim_value for size in sizes)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def op(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def weight(self, *shape, fan_in=1):
        return (self.rng.normal(size=shape) / fan_in**0.5).astype(np.float32)

    def dense(self, x, shape):
        width = self.pick(1, 6, 8, 23, 50, 131, shape[-1])
        x = self.op("MatMul", x, self.weight(shape[-1], width, fan_in=shape[-1]))
        return self._epilogue(self.op("Add", x, self.weight(width)), (*shape[:-1], width))

    def conv(self, x, shape):
        axes, channels = len(shape) - 2, shape[1]
        if axes == 2 and channels in (16, 32) and self.pick(True, True, False):
            filters = self.pick(16, channels, 48)
            weight = self.weight(filters, channels, 3, 3, fan_in=9 * channels)
            x = self.op("Conv", x, weight, self.weight(filters), pads=[1] * 4)
            return self._epilogue(x, (shape[0], filters, *shape[2:]))
        group = self.pick(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
        kernel = [min(self.pick(1, 2, 3, 5), length) for length in shape[2:]]
        fan_in = channels // group * np.prod(kernel)
        weight = self.weight(group * self.pick(1, 5, 16), channels // group, *kernel, fan_in=fan_in)
        dilation = self.pick(1, 1, 2)
        pads = [self.pick(0, 1, 2) + (dilation - 1) * k // 2 for k in kernel * 2]
        strides = [self.pick(1, 2, 3) for _ in kernel]
        settings = {"pads": pads, "strides": strides, "dilations": [dilation] * axes}
        return self._epilogue(self.op("Conv", x, weight, group=group, **settings), None)

    def pool(self, x, shape):
        kernel = [min(self.pick(2, 3), length) for length in shape[2:]]
        settings = {"kernel_shape": kernel, "strides": [self.pick(1, 2) for _ in kernel]}
        settings["pads"] = [self.pick(0, k // 2) for k in kernel] * 2
        if self.pick(True, False):
            return self.op("MaxPool", x, **settings)
        return self.op("AveragePool", x, count_include_pad=self.pick(0, 1), **settings)

    def unary(self, x, shape):
        return self.op(self.pick(*UNARY), x)

    def binary(self, x, shape):
        alike = [name for name, other in self.earlier.items() if other == shape]
        sizes = [self.pick(1, length) for length in shape[self.rng.integers(len(shape)) :]]
        other = self.pick(self.pick(*alike), self.weight(*sizes))
        pair = self.pick((x, other), (other, x))
        return self.op(self.pick("Add", "Sub", "Mul", "Max", "Min"), *pair)

    def move(self, x, shape):
        axis = int(self.rng.integers(len(shape)))
        kind, length = self.pick(*range(6)), shape[axis]
        if kind == 0:
            return self.op("Transpose", x, perm=self.rng.permutation(len(shape)).tolist())
        if kind == 1:
            start, end, step = self.pick((length // 2, 99, 1), (0, 99, 2), (-1, -99, -1))
            return self.op("Slice", x, [start], [end], [axis], [step])
        if kind == 2:
            return self.op("Concat", self.unary(x, shape), x, self.op("Neg", x), axis=axis)
        if kind == 3:
            return self.op("Gather", x, self.rng.integers(-length, length, 3).tolist(), axis=axis)
        if kind == 4:
            mode = self.pick("constant", "edge")
            return self.op("Pad", x, [1, 2], "", [axis], mode=mode)
        return self.op("Flatten", x)

    def reduce(self, x, shape):
        axis = int(self.rng.integers(len(shape)))
        kind = self.pick("ReduceSum", "ReduceMax", "ReduceMean", "Softmax", "CumSum", "Norm")
        if kind == "Softmax":
            return self.op(self.pick("Softmax", "LogSoftmax"), x, axis=axis)
        if kind == "CumSum":
            return self.op(kind, x, np.array(axis), reverse=self.pick(0, 1))
        if kind == "Norm":
            return self.op("LayerNormalization", x, self.weight(shape[-1]), epsilon=0.1)
        return self.op("Add", x, self.op(kind, x, [axis]))

    def attend(self, x, shape):
        if np.prod(shape) * shape[-2] > 200_000:
            return self.unary(x, shape)
        turned = self.op(
            "Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        )
        scores = self.op("Div", self.op("MatMul", x, turned), np.float32(4 * shape[-1]))
        return self.op("MatMul", self.op("Tanh", scores), x)

    def _epilogue(self, x, shape):
        alike = [name for name, other in self.earlier.items() if other == shape]
        if alike and self.pick(True, False):
            x = self.op("Add", self.pick(*alike), x)
        return self.op("Relu", x) if self.pick(True, False) else x

    def _constant(self, value):
        array = np.asarray(value)
        name = f"{'w' if array.dtype.kind == 'f' else 'c'}{len(self.initialisers)}"
        self.initialisers.append(numpy_helper.from_array(array, name))
        return name

    def _model(self, output):
        given = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.feeds["x"].shape)
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "random", [given], [result], self.initialisers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        return shape_inference.infer_shapes(model, strict_mode=True)


def seeds(few, many):
    return [pytest.param(n, marks=pytest.mark.exhaustive if n >= few else ()) for n in range(many)]


def check(folder, seed, target, **settings):
    graph = RandomGraph(seed)
    got = compiled_outputs(folder, graph.model, graph.feeds, target, **settings)
    assert_same(got, runtime_outputs(graph.model, graph.feeds))


@pytest.mark.parametrize("seed", seeds(10, 150))
def test_plain_c(tmp_path, seed):
    check(tmp_path, seed, PORTABLE, compiler=("cc", *SANITIZERS))


@pytest.mark.parametrize("seed", seeds(9, 150))
def test_vectors_of_every_width(tmp_path, seed):
    """A compiler makes up vectors that the CPU lacks from narrower ones."""
    target = (Target(4, 32), Target(8, 16), Target(16, 32))[seed % 3]
    weights = {"as_weights": seed % 4 > 0, "live": seed % 4 == 1}
    check(tmp_path, 1000 + seed, target, compiler=("cc", "-O1", *SANITIZERS), **weights)


@pytest.mark.parametrize("seed", seeds(2, 40))
@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_optimised_for_this_cpu(tmp_path, compiler, seed):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    check(
        tmp_path,
        2000 + seed,
        this_cpu(),
        compiler=(compiler, *flags_for_this_cpu()),
        as_weights=True,
    )


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_neon_under_qemu(tmp_path, seed):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("it needs Debian's gcc-aarch64-linux-gnu and qemu-user")
    settings = {"compiler": (compiler, "-static"), "emulator": (emulator,), "as_weights": True}
    check(tmp_path, 3000 + seed, Target(4, 32), **settings)
