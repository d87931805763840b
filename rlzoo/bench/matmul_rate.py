"""The arithmetic rate that a device can reach."""

import time

import torch

from rlzoo.runtime.devices import synchronize


def matmul_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a square matrix product, grown until one takes ten milliseconds."""
    best = 0.0
    for size in (2**power for power in range(7, 14)):
        matrix = torch.rand(size, size, device=device, dtype=dtype)
        result = torch.empty_like(matrix)
        fastest = float("inf")
        for _ in range(5):
            synchronize(device)
            start = time.perf_counter()
            torch.mm(matrix, matrix, out=result)
            synchronize(device)
            fastest = min(fastest, time.perf_counter() - start)
        best = max(best, 2 * size**3 / fastest / 1e9)
        if fastest > 0.01:
            break
    return best
