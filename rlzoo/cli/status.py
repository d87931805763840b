"""Exit statuses, and the signals that end a command. Only the standard library is imported."""

import _thread
import signal
import threading
import time
from types import FrameType

FAILED, WRONG_REQUEST, CLOSED_PIPE = 1, 2, 141
_LONGEST_WAIT = 5.0


class _Interrupts:
    """Turns Ctrl-C, SIGTERM and SIGHUP into KeyboardInterrupt, and remembers which came first.

    It holds one back while a module is being imported: torch swallows an interrupt that lands in
    its import of NumPy, and then fails obscurely. Native code, such as pydantic's, turns one into
    an error of its own.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._signals = [signal.SIGINT]
        self._held_since: float | None = None
        self._raised_at = -_LONGEST_WAIT

    @property
    def status(self) -> int:
        """As a shell reports a process that the signal ended: 130, 143 or 129."""
        return 128 + (self.received or signal.SIGINT)

    def catch(self) -> None:
        others = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        # One that the parent has turned off, as nohup does, stays off.
        self._signals += [number for number in others if signal.getsignal(number) != signal.SIG_IGN]
        for number in self._signals:
            signal.signal(number, self._handle)

    def ignore(self) -> None:
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self.received = self.received or number
        # Sent to a process and then to its group, it comes twice, and would cut the clean-up short.
        if number != signal.SIGINT and now - self._raised_at < _LONGEST_WAIT:
            return
        self._held_since = self._held_since or now
        while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is None or now - self._held_since > _LONGEST_WAIT:
            self._held_since, self._raised_at = None, now
            raise KeyboardInterrupt
        again = threading.Timer(0.02, _thread.interrupt_main, [number])
        again.daemon = True
        again.start()


interrupts = _Interrupts()
