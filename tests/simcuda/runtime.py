"""What takes the place of torch.cuda and torch.accelerator."""

import itertools
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.simcuda import graphs
from tests.simcuda.tensors import DEVICE, Factories, pin_memory

NAME = "a simulated GPU whose times mean nothing"
#: As in torch, each priority has a pool of so many streams, which are handed out in turn.
POOL = 32

_OURS = (Path(find_spec("rlzoo").origin).resolve().parent, Path(__file__).resolve().parents[1])
_turns = defaultdict(itertools.count)


class Stream:
    device = DEVICE

    def __init__(self, priority=0):
        self.cuda_stream = priority, next(_turns[priority]) % POOL

    def wait_stream(self, other):
        """All work runs in order."""

    def synchronize(self):
        graphs.wait("synchronize")


class OnDevice(nullcontext):
    """A class, since torch tests for instances of torch.cuda.device."""


def is_available():
    """True for rlzoo and its tests. torch and other libraries would go on to call the driver."""
    return _is_ours(sys._getframe(1).f_code.co_filename)


@cache
def _is_ours(filename):
    return any(Path(filename).resolve().is_relative_to(folder) for folder in _OURS)


_CUDA = {
    "_lazy_init": lambda: None,
    "CUDAGraph": graphs.Graph,
    "Stream": Stream,
    "current_stream": lambda device=None: Stream(),
    "device": OnDevice,
    "device_count": lambda: 1,
    "get_device_name": lambda device=None: NAME,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "graph": graphs.capture,
    "is_available": is_available,
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "stream": nullcontext,
}
_ACCELERATOR = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: 0,
    "device_count": lambda: 1,
    "empty_cache": lambda: None,
    "get_memory_info": lambda device: (2**36, 2**36),
    "max_memory_allocated": lambda device: 0,
    "memory_allocated": lambda device: 0,
    "memory_reserved": lambda device: 0,
    "reset_peak_memory_stats": lambda device: None,
    "synchronize": lambda device=None: graphs.wait("synchronize"),
}


def install():
    """For the rest of the process."""
    vars(torch.cuda).update(_CUDA)
    vars(torch.accelerator).update(_ACCELERATOR)
    torch.backends.cuda.is_built = lambda: True
    torch.Tensor.pin_memory = pin_memory
    # Otherwise torch.tensor(data, device="cuda") would move its data where no mode can see it.
    torch._C._set_only_lift_cpu_tensors(True)
    # A plain parameter cannot become a DeviceTensor in place.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # Autograd would start a thread for the device.
    torch.autograd.set_multithreading_enabled(False)
    Factories().__enter__()
