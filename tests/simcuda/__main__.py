"""Python with the simulated device: python -m tests.simcuda (-m MODULE | FILE) [ARGUMENT...]"""

import ctypes
import runpy
import sys

from tests.simcuda import guard

if sys.argv[1:] in ([], ["-m"]):
    sys.exit(__doc__)
if reason := guard.obstacle():
    sys.exit(f"error: {reason}.")
# torch looks for CUDA's hooks once, as it is imported.
ctypes.CDLL(guard.library())

from tests.simcuda.runtime import install  # noqa: E402

install()
print("note: cuda:0 is simulated on the CPU. Its times and memory mean nothing.", file=sys.stderr)
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
