"""The process: its streams, its signals, and the exit status when either gets in the way.

It imports only the standard library, so that it is in charge from the first moment.
"""

import gc
import io
import os
import sys
from contextlib import suppress

from rlzoo.cli.status import CLOSED_PIPE, WRONG_REQUEST, interrupts


def main() -> None:
    interrupts.catch()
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
        interrupts.ignore()
    except KeyboardInterrupt:
        status = interrupts.status
    except BrokenPipeError:
        status = CLOSED_PIPE
    except OSError as error:
        status = WRONG_REQUEST
        with suppress(OSError):
            print(f"error: cannot write the output: {error.strerror}.", file=sys.stderr)
    except Exception:
        if not interrupts.received:
            raise
        status = interrupts.status
    _drop_failed_streams()
    if "ale_py" in sys.modules:
        # It reports each emulator that is still alive at exit as a leak.
        gc.collect()
    # Spares the interpreter a last search through all of torch's objects.
    gc.freeze()
    sys.exit(interrupts.status if interrupts.received else status)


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
