"""Errors that the user can mend. Each message is one line: the file, the cause and the remedy."""


class RsnasError(Exception):
    """An input cannot be used, or an output cannot be written."""


class UsageError(RsnasError):
    """The options are wrong, whatever the inputs hold."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
