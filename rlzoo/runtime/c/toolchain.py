"""The flags with which the C compiler builds for this CPU, and what it may use there."""

import os
import platform

from rlzoo.compiler.target import Target
from rlzoo.runtime.tracing import ONNX_MODULES
from rlzoo.toolchain import compiled

C_MODULES = (*ONNX_MODULES, "platformdirs")
#: For code with vectors. Unlike -ffast-math, these keep NaN and infinities, and reorder only the
#: sums that the code marks. GCC 12 scrambles a layer norm if it may reorder all.
VECTOR_FLAGS = (
    *("-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno"),
    "-fwrapv",
)


def flags_for_this_cpu() -> list[str]:
    """RLZOO_MARCH, such as haswell, names another CPU whose instructions this one has."""
    cpu, machine = os.environ.get("RLZOO_MARCH") or "native", platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        # Tuned for AMD's Zen, GCC loads a weight again for each product, and loses a quarter.
        return [*VECTOR_FLAGS, f"-march={cpu}", "-mtune=generic", "-mprefer-vector-width=512"]
    return [*VECTOR_FLAGS, f"-mcpu={cpu}"] if machine in ("arm64", "aarch64") else [*VECTOR_FLAGS]


def this_cpu() -> Target:
    """What the compiler may use with `flags_for_this_cpu`."""
    lines = compiled("", [*flags_for_this_cpu(), "-dM", "-E"]).decode().splitlines()
    return Target.from_macros({line.split()[1] for line in lines})
