"""The process in which a compiled .c file runs, so that its crash is not rlzoo's."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np

from rlzoo import limits
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import Array

_SERVE = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).rlzoo_serve(*map(int, sys.argv[2:]))"
_STDERR = 2


class StepProcess:
    """driver.h has what is sent. Threads take turns."""

    def __init__(self, name: str, library: bytes) -> None:
        self._name, self._owner, self._lock = name, os.getpid(), threading.Lock()
        (requests, ours_out), (ours_in, replies) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(ours_out, "wb"), os.fdopen(ours_in, "rb")
        with tempfile.TemporaryDirectory(prefix="rlzoo-") as folder:
            (path := Path(folder, "step.so")).write_bytes(library)
            arguments = map(str, (path, requests, replies, limits.C_STEP_SECONDS))
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _SERVE, *arguments],
                    stdin=subprocess.DEVNULL,
                    # What an edited file prints must not get into a command's JSON.
                    stdout=_STDERR,
                    pass_fds=(requests, replies),
                    start_new_session=True,
                )
            finally:
                os.close(requests)
                os.close(replies)
            pipes = self._requests, self._replies
            self._stop = weakref.finalize(self, _stop, self._process, pipes, self._owner)
            size = np.zeros(1, np.uint64)
            self._receive(size)
        self.state_bytes = int(size[0])

    @property
    def usable(self) -> bool:
        """False after a failure, and in a process that was forked from its owner."""
        return self._stop.alive and self._owner == os.getpid()

    def run(self, rows: Array, row_bytes: int) -> None:
        """Step these rows in place. They may be cut short of `row_bytes`, and so of their state."""
        sizes = np.array([len(rows), rows.itemsize, row_bytes], np.uint64)
        with self._lock:
            try:
                # If the process has ended, reading says why.
                with suppress(BrokenPipeError):
                    self._requests.write(sizes.data)
                    self._requests.write(rows.view(np.uint8).data)
                    self._requests.flush()
                self._receive(rows)
            except BaseException:
                # After Ctrl-C, the reply would be taken for that of the next request.
                self._stop()
                raise

    def _receive(self, array: Array) -> None:
        if self._replies.readinto(array.view(np.uint8).data) != array.nbytes:
            self._fail()

    def _fail(self) -> NoReturn:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            raise RlzooError(
                f"{self._name} hangs: a step took more than {limits.C_STEP_SECONDS} seconds."
            )
        how = signal.strsignal(-status) if status < 0 else f"it exited with status {status}"
        raise RlzooError(
            f"{self._name} crashed: {how}. Check any edits, and that the header is its own."
        )


def _stop(process: "subprocess.Popen[bytes]", pipes: tuple[BinaryIO, ...], owner: int) -> None:
    if owner != os.getpid():
        return
    process.kill()
    process.wait()
    for pipe in pipes:
        with suppress(OSError):
            pipe.close()
