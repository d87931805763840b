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

#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define LOAD(i) vector sum##i = x[i];
#define MULTIPLY(i) sum##i += sum##i * factor;
#define STORE(i) x[i] = sum##i;

void multiply(vector *x, long rounds) {
    const vector factor = x[12];
    EACH(LOAD)
    while (rounds--) { EACH(MULTIPLY) }
    EACH(STORE)
}

void scan(vector *x, long count) {
    vector sums[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) sums[i] = x[i];
    for (long at = 0; at + 8 <= count; at += 8) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) sums[i] += x[at + i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) x[i] = sums[i];
}
"""


@cache
def library():
    lanes = f"-DLANES={this_cpu().lanes}"
    return load_library(build_library(SOURCE, [*flags_for_this_cpu(), lanes]))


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
