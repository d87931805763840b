"""The process: its streams, Ctrl-C, and the exit status when either gets in the way.

It imports only the standard library, so that it is in charge from the first moment.
"""

import _thread
import gc
import io
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType

FAILED, WRONG_REQUEST, INTERRUPTED, CLOSED_PIPE = 1, 2, 130, 141
_LONGEST_WAIT = 5.0


class _Interrupts:
    """Holds Ctrl-C back while a module is being imported, and remembers that it was pressed.

    torch swallows an interrupt that lands in its import of NumPy, and then fails obscurely. Native
    code, such as pydantic's, turns one into an error of its own.
    """

    def __init__(self) -> None:
        self.pressed = False
        self.since: float | None = None

    def __call__(self, _: int, frame: FrameType | None) -> None:
        self.pressed = True
        self.since = self.since or time.monotonic()
        while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is None or time.monotonic() - self.since > _LONGEST_WAIT:
            self.since = None
            raise KeyboardInterrupt
        again = threading.Timer(0.02, _thread.interrupt_main)
        again.daemon = True
        again.start()


interrupts = _Interrupts()


def main() -> None:
    signal.signal(signal.SIGINT, interrupts)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            # A console that cannot show µ or an accent should show a stand-in, not fail.
            stream.reconfigure(errors="replace")
    # Importing torch makes many objects and no garbage, so collecting often only costs time.
    gc.set_threshold(100_000)
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        status = CLOSED_PIPE
    except OSError as error:
        status = WRONG_REQUEST
        with suppress(OSError):
            print(f"error: cannot write the output: {error.strerror}.", file=sys.stderr)
    except Exception:
        if not interrupts.pressed:
            raise
        status = INTERRUPTED
    _drop_failed_streams()
    # Spares the interpreter a last search through all of torch's objects.
    gc.freeze()
    sys.exit(INTERRUPTED if interrupts.pressed else status)


def _run(arguments: list[str]) -> int:
    from rlzoo.cli.app import app

    if arguments[:1] == ["--debug"] and len(arguments) > 1:
        arguments = [*arguments[1:], "--debug"]
    try:
        app(arguments, prog_name="rlzoo")
    except SystemExit as end:
        # Typer ends with 1 when its own help meets a closed pipe.
        return CLOSED_PIPE if isinstance(end.__context__, BrokenPipeError) else int(end.code or 0)
    return 0


def _drop_failed_streams() -> None:
    """Python flushes them once more at exit, and would report the same failure again."""
    for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
