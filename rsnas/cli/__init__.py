"""The command line: a thin file per command."""

import sys
from types import TracebackType


def _show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, error, trace)


# Here, so that Ctrl-C is quiet even while the commands are still being imported.
sys.excepthook = _show
