"""The machine's C compiler, and loading what it builds."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlzoo.compiler.target import Target
from rlzoo.errors import RlzooError, shorten
from rlzoo.runtime.tracing import ONNX_MODULES

C_MODULES = (*ONNX_MODULES, "platformdirs")
NO_COMPILER = "there is no C compiler (cc, gcc or clang on the PATH, or the one that CC names)"
# With any of these, GCC links code that makes the whole process flush small numbers to zero.
_FAST_MATH = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations", "-mdaz-ftz")
#: For code with vectors. Unlike -ffast-math, these keep NaN and infinities, and reorder only the
#: sums that the code marks. GCC 12 scrambles a layer norm if it may reorder all.
VECTOR_FLAGS = (
    *("-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno"),
    "-fwrapv",
)


def find_compiler() -> list[str] | None:
    """The command that CC holds or, if it is not set, the first of the usual ones."""
    try:
        named = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    except ValueError:
        return None
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(command[0]):
            return [str(Path(program).absolute()), *(w for w in command[1:] if w not in _FAST_MATH)]
    return None


def flags_for_this_cpu() -> list[str]:
    """RLZOO_MARCH, such as haswell, names another CPU whose instructions this one has."""
    cpu, machine = os.environ.get("RLZOO_MARCH") or "native", platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return [*VECTOR_FLAGS, f"-march={cpu}", "-mprefer-vector-width=512"]
    return [*VECTOR_FLAGS, f"-mcpu={cpu}"] if machine in ("arm64", "aarch64") else [*VECTOR_FLAGS]


def this_cpu() -> Target:
    """What the compiler may use with `flags_for_this_cpu`."""
    lines = _compiled("", [*flags_for_this_cpu(), "-dM", "-E"]).decode().splitlines()
    return Target.from_macros({line.split()[1] for line in lines})


def build_library(source: str, flags: Sequence[str], headers: Mapping[str, str] = {}) -> bytes:
    """The content of a shared library."""
    return _compiled(source, [*flags, "-shared", "-fPIC", "-lm"], headers)


def _compiled(source: str, flags: Sequence[str], headers: Mapping[str, str] = {}) -> bytes:
    if (compiler := find_compiler()) is None:
        raise RlzooError(f"{NO_COMPILER}.")
    command = [*compiler, "-std=c99", "step.c", "-o", "result", *flags]
    try:
        with tempfile.TemporaryDirectory(prefix="rlzoo-") as folder:
            for name, text in {**headers, "step.c": source}.items():
                Path(folder, name).write_text(text, "utf-8")
            ran = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
            if not ran.returncode:
                return Path(folder, "result").read_bytes()
    except OSError as error:
        raise RlzooError(f"{compiler[0]} built nothing: {error.strerror}.") from error
    lines = ran.stderr.decode(errors="replace").splitlines() or [f"status {ran.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[-1])
    raise RlzooError(f"{compiler[0]} failed: {shorten(cause, 240)}")


@functools.cache
def load_library(content: bytes, spare_folder: Path | None = None) -> ctypes.CDLL:
    """From a private copy: a write to a file that is loaded would crash the process.

    Equal ones are loaded once, since none is unloaded and a process has only so many mappings.
    `spare_folder` serves where nothing in the temporary folder may be executed.
    """
    for parent in dict.fromkeys([None, spare_folder]):
        try:
            with tempfile.TemporaryDirectory("", "rlzoo-", parent, True) as folder:
                Path(folder, "step.so").write_bytes(content)
                return ctypes.CDLL(str(Path(folder, "step.so")))
        except OSError as error:
            failure = error
    raise RlzooError(f"the compiled code cannot be loaded: {shorten(failure, 200)}") from failure


def why_nothing_compiles(spare_folder: Path | None = None) -> str | None:
    """None if this process can run what the compiler builds, unlike a cross-compiler's work."""
    try:
        library = build_library("#include <math.h>\nint answer(void) { return 1; }\n", ())
        load_library(library, spare_folder)
    except RlzooError as error:
        return str(error).rstrip(".")
    return None
