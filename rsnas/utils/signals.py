"""Handle Ctrl-C and SIGTERM.

Both are raised as exceptions, so that staging directories are removed on the way out. Both are
deferred during an atomic commit.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A shell reports a process that a signal ended with this plus the signal's number.
_SIGNAL_EXIT_BASE = 128

_received: list[int] = []


def install_signal_handlers() -> None:
    """Make both signals raise an exception. Call this from a program's main thread.

    A signal that the parent process set to be ignored stays ignored.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        raise_if_interrupted()

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def signal_exit_code() -> int | None:
    """Return the shell's exit code for the first signal that was caught, if one was."""
    return _SIGNAL_EXIT_BASE + _received[0] if _received else None


def raise_if_interrupted() -> None:
    """Raise the exception of a signal that was caught, if one was.

    It may need raising again, since libraries swallow an exception in a callback or an import.
    """
    if not _received:
        return
    if _received[0] == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(signal_exit_code())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer both signals until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        # Python handles signals in the main thread only.
        yield
        return
    deferred: list[int] = []
    # A handler that was not installed from Python reads as None, and could not be restored.
    handlers = {
        number: handler
        for number in _STOP_SIGNALS
        if (handler := signal.getsignal(number)) is not None
    }
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: deferred.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if deferred:
            signal.raise_signal(deferred[0])
