"""How long to train: by the wall clock, or for a reproducible number of epochs."""

import time
from dataclasses import dataclass, field, replace
from typing import Self

DEFAULT_SECONDS = 600.0


@dataclass(frozen=True)
class Budget:
    """A number of seconds or of epochs.

    Attributes:
        seconds: The wall-clock time; None for a budget in epochs.
        epochs: The number of epochs; None for a budget in seconds.
        started: When the budget began, by `time.monotonic`.
    """

    seconds: float | None = None
    epochs: float | None = None
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def since(cls, started: float, seconds: float | None, epochs: float | None) -> Self:
        """Return a budget of `epochs`, or else of `seconds`, or else of the default time."""
        if epochs:
            return cls(epochs=epochs, started=started)
        return cls(seconds=seconds or DEFAULT_SECONDS, started=started)

    def elapsed(self) -> float:
        """Return the seconds since the budget began."""
        return time.monotonic() - self.started

    def after(self, seconds: float) -> Self:
        """Return this budget, of which an earlier process has already used `seconds`."""
        return replace(self, started=self.started - seconds)

    def fraction_of_remaining(self, fraction: float, spent: float = 0) -> "Budget":
        """Return a budget that starts now, for a fraction of what remains of this one.

        Args:
            fraction: The fraction of the remainder.
            spent: For a budget in epochs, the fraction of it that is already used. For one in
                seconds, the clock tells what remains.
        """
        if self.epochs is not None:
            return Budget(epochs=self.epochs * (1 - spent) * fraction)
        return Budget(seconds=self._remaining_seconds() * fraction)

    def with_half_left(self) -> Self:
        """Return this budget, extended if need be so that half of its seconds remain.

        Loading counts against the budget, but a slow disk must not leave no time to train.
        """
        if self.seconds is None:
            return self
        return replace(self, seconds=max(self.seconds, self.elapsed() + self.seconds / 2))

    def less(self, seconds: float) -> Self:
        """Return this budget with `seconds` reserved, but at most a fifth of what remains."""
        if self.seconds is None:
            return self
        reserved = min(seconds, self._remaining_seconds() / 5)
        return replace(self, seconds=self.seconds - reserved)

    def _remaining_seconds(self) -> float:
        return max((self.seconds or 0) - self.elapsed(), 0)
