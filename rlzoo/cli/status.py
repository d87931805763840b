"""Exit statuses, and the signals that end a command. Only the standard library is imported."""

import _thread
import threading
import time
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
