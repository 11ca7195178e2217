"""How library code reports progress to whoever calls it."""

from collections.abc import Callable

# Called with what is being done, and the fraction of it that is finished.
Progress = Callable[[str, float], None]


def silent(activity: str, fraction: float) -> None:
    """Report nothing."""
