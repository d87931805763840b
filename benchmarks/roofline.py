"""The least time that a network's products take in float32 on this core, computed directly.

It is the sum over the layers of the longer of their arithmetic and of reading their weights.
Winograd's convs and skipped zeros do less work than that, and so can exceed 100%.
"""

import ctypes
import timeit
from functools import cache, partial

import numpy as np

import rlzoo
from rlzoo.runtime.c.toolchain import flags_for_this_cpu, this_cpu
from rlzoo.toolchain import build_library, load_library

SUMS = 12
SOURCE = """
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

void multiply(vector *x, long rounds) {
    vector sums[SUMS], factor = x[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = x[i];
    while (rounds--)
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++) sums[i] += sums[i] * factor;
    for (int i = 0; i < SUMS; i++) x[i] = sums[i];
}

void scan(vector *x, long count) {
    vector sums[8] = {0};
    for (long at = 0; at + 8 <= count; at += 8)
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) sums[i] += x[at + i];
    for (int i = 0; i < 8; i++) x[i] = sums[i];
}
"""


@cache
def library():
    sizes = [f"-DLANES={this_cpu().lanes}", f"-DSUMS={SUMS}", "-ffp-contract=fast"]
    return load_library(build_library(SOURCE, [*flags_for_this_cpu(), *sizes]))


def best_time(function, floats, count):
    block = np.zeros(floats + 1024, np.float32)
    start = ctypes.c_void_p(-(-block.ctypes.data // 64) * 64)
    return min(timeit.repeat(partial(function, start, ctypes.c_long(count)), number=5)) / 5


@cache
def peak_macs():
    rounds = 1_000_000
    return rounds * SUMS * this_cpu().lanes / best_time(library().multiply, 0, rounds)


def bytes_per_second(size):
    """From whichever cache holds so many."""
    floats = max(size // 4, 2**16)
    return 4 * floats / best_time(library().scan, floats, floats // this_cpu().lanes)


def least_seconds(model, batch):
    layers = [x for x in rlzoo.summarize(model.for_inference()).layers if x.macs]
    reading = bytes_per_second(4 * sum(layer.params for layer in layers))
    return sum(max(batch * x.macs / peak_macs(), 4 * x.params / reading) for x in layers)
