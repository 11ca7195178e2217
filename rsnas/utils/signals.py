"""Ctrl-C and SIGTERM: as exceptions, so that drafts are removed, but never in mid-rename."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STOPS = (signal.SIGINT, signal.SIGTERM)
_received: list[int] = []


def install_signal_handlers() -> None:
    """For a program's main thread. A signal that its parent made it ignore stays ignored."""

    def stop(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        raise_if_interrupted()

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def signal_exit_code() -> int | None:
    """The shell's exit code for the signal that was caught, if one was."""
    return 128 + _received[0] if _received else None


def raise_if_interrupted() -> None:
    """Raise again, since libraries swallow an exception that meets a callback or an import."""
    if _received:
        raise KeyboardInterrupt if _received[0] == signal.SIGINT else SystemExit(signal_exit_code())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold both signals back until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python handles signals in the main thread only
        return
    held: list[int] = []
    handlers = {n: signal.getsignal(n) for n in _STOPS if signal.getsignal(n) is not None}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: held.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
