"""Exported C on a Cortex-M: its size, its emulated run and its self-test."""

import shutil

import pytest

from rlzoo import RlzooError
from rlzoo.runtime.export.cortex_m.building import GCC, QEMU, flash_bytes

needs_tools = pytest.mark.skipif(
    not (shutil.which(GCC) and shutil.which(QEMU)), reason="there are no tools for a Cortex-M"
)


@needs_tools
def test_flash_counts_constants_and_code_but_not_libm_or_variables():
    table = '#include "size.h"\nconst char table[SIZE] = {1}; char variable[999];'
    assert flash_bytes(table, {"size.h": "#define SIZE 1000"}) == 1000
    # One branch instruction.
    assert flash_bytes("#include <math.h>\nfloat f(float x) { return tanhf(x); }") == 4
    with pytest.raises(RlzooError, match=r"policy\.c:1.*error"):
        flash_bytes("no C")
