"""Capturing operators as a CUDA graph, and replaying them."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

_capturing = []
_launched = []


class Graph:
    """Kernels with the very tensors that they read and wrote. No Python runs in a replay."""

    def __init__(self):
        self.kernels = []
        #: Each tensor that the capture wrote to, with the values that it had.
        self.overwritten = []

    def replay(self):
        """Nothing runs until the device is awaited or used, so a missing wait reads old values."""
        _launched.append(self)


@contextmanager
def capture(graph, stream=None, capture_error_mode=None):
    _capturing.append(graph)
    try:
        yield
    finally:
        _capturing.pop()
        # A real capture runs nothing.
        with _disable_current_modes(), torch.no_grad():
            while graph.overwritten:
                tensor, values = graph.overwritten.pop()
                tensor.data.copy_(values)


def being_captured():
    return _capturing[-1] if _capturing else None


def finish_replays():
    if not _launched:
        return
    with _disable_current_modes(), torch.inference_mode():
        while _launched:
            for kernel, args, kwargs, results in _launched.pop(0).kernels:
                fresh = tree_leaves(kernel(*args, **kwargs))
                for result, values in zip(tree_leaves(results), fresh, strict=True):
                    if isinstance(result, torch.Tensor) and result is not values:
                        result.copy_(values)


def wait(cause):
    """The host waits for the device, which a capture forbids."""
    if _capturing:
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing ({cause})"
        )
    finish_replays()
