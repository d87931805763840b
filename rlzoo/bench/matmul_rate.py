"""The arithmetic rate that a device can reach: that of the fastest matrix product at hand."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from rlzoo.errors import installed
from rlzoo.runtime.devices import synchronize

Matmul = Callable[[], object]

# The small ones stay in a core's cache. Many cores, and a GPU, need the large ones.
_SIZES = [2**power for power in range(7, 14)]
_LONG_CALL = {"cpu": 0.002}
_LONG_CALL_ON_A_GPU = 0.01


def matmul_gflops(device: torch.device, dtype: torch.dtype, seconds: float = 0.2) -> float:
    """The best single call among all libraries and sizes, on the current number of threads.

    They take turns for `seconds`. Other work only ever slows a call down, so the best of many short
    ones is the closest to the machine's own rate.
    """
    products: list[tuple[Matmul, int]] = []
    best = 0.0
    for size in _SIZES:
        matrix = torch.linspace(0, 1, size * size, device=device).view(size, size).to(dtype)
        added = [(product, 2 * size**3) for product in _products(matrix)]
        fastest = min(_shortest_call(product, device) for product, _ in added)
        products, best = products + added, max(best, 2 * size**3 / fastest)
        if fastest > _LONG_CALL.get(device.type, _LONG_CALL_ON_A_GPU):
            break
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        best = max(best, *(flops / _shortest_call(product, device) for product, flops in products))
    return best / 1e9


def _shortest_call(product: Matmul, device: torch.device) -> float:
    """The shortest of three calls, since the first has to fill the cache and wake the threads."""
    times = []
    for _ in range(3):
        synchronize(device)
        start = time.perf_counter()
        product()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _products(matrix: Tensor) -> Iterator[Matmul]:
    result = torch.empty_like(matrix)
    yield lambda: torch.mm(matrix, matrix, out=result)
    # A dense layer's layout, for which some dtypes have a much faster kernel.
    yield lambda: torch.mm(matrix, matrix.T, out=result)
    # In lower precisions torch.mm is oneDNN's product already, and ONNX Runtime gets no share.
    if matrix.device.type != "cpu" or matrix.dtype != torch.float32:
        return
    if torch.backends.mkldnn.is_available():
        opaque = matrix.to_mkldnn()
        yield lambda: functional.linear(opaque, opaque)
    if installed("onnx", "onnxruntime"):
        yield _onnx_product(matrix, result)


def _onnx_product(matrix: Tensor, result: Tensor) -> Matmul:
    """A product with a constant right side, which ONNX Runtime packs once as it does a weight."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, matrix.shape) for n in "xy")
    node = helper.make_node("MatMul", ["x", "weight"], ["y"])
    weight = numpy_helper.from_array(matrix.numpy(), "weight")
    graph = helper.make_graph([node], "product", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning while the next library has its turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", matrix.numpy())
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(result.numpy()))

    def product() -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return product
