"""Building guard.cpp against the installed torch, without importing it."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("guard.cpp")
TORCH = Path(find_spec("torch").origin).parent
BUILD = SOURCE.parents[2] / "build"


def obstacle():
    """Why the device cannot be simulated here, or None if it can."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated device needs Linux and g++"
    if any((TORCH / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return "the simulated device needs a CPU build of torch"
    return None


def library():
    """The path of the compiled guard, which is kept for this source and this torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {version('torch')}".encode())
    path = BUILD / f"simcuda-{key.hexdigest()[:16]}.so"
    if not path.exists():
        BUILD.mkdir(exist_ok=True)
        # Two test workers may build it at once.
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, f"-I{TORCH}/include"]
        command += [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, "-o", unfinished], check=True)
        unfinished.replace(path)
    return path
