"""The machine's C compiler, and loading what it builds."""

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlzoo.errors import RlzooError, shorten

NO_COMPILER = "there is no C compiler (cc, gcc or clang on the PATH, or the one that CC names)"
# With any of these, GCC links code that makes the whole process flush small numbers to zero.
_FAST_MATH = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations", "-mdaz-ftz")
_CAUSE = re.compile("error|undefined reference")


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


def build_library(source: str, flags: Sequence[str], headers: Mapping[str, str] = {}) -> bytes:
    """The content of a shared library."""
    return compiled(source, [*flags, "-shared", "-fPIC", "-lm"], headers)


def compiled(source: str, flags: Sequence[str], headers: Mapping[str, str] = {}) -> bytes:
    """What the compiler writes for these flags."""
    if (compiler := find_compiler()) is None:
        raise RlzooError(f"{NO_COMPILER}.")
    command = [*compiler, "-std=c99", "step.c", "-o", "result", *flags]
    try:
        with folder_with({**headers, "step.c": source}) as folder:
            run_tool(command, folder)
            return (folder / "result").read_bytes()
    except OSError as error:
        raise RlzooError(f"{compiler[0]} built nothing: {error.strerror}.") from error


@contextmanager
def folder_with(files: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder with these texts, by name."""
    with tempfile.TemporaryDirectory(prefix="rlzoo-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8")
        yield Path(folder)


def run_tool(command: list[str], folder: Path | None = None) -> str:
    """What the command prints."""
    try:
        ran = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise RlzooError(f"{command[0]} cannot be started: {error.strerror}.") from error
    if ran.returncode:
        lines = ran.stderr.decode(errors="replace").splitlines() or [f"status {ran.returncode}"]
        cause = next((line for line in lines if _CAUSE.search(line)), lines[-1])
        raise RlzooError(f"{command[0]} failed: {shorten(cause, 240)}")
    return ran.stdout.decode(errors="replace")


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
