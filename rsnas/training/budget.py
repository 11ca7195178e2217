"""How long to train: by the clock, or by a reproducible number of epochs."""

import time
from dataclasses import dataclass, field, replace

DEFAULT_SECONDS = 600.0


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    epochs: float | None = None
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def since(cls, started: float, seconds: float | None, epochs: float | None) -> "Budget":
        return cls(None if epochs else seconds or DEFAULT_SECONDS, epochs, started)

    def after(self, seconds: float) -> "Budget":
        """The same budget, of which an earlier process has used some."""
        return replace(self, started=self.started - seconds)

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def share_of_rest(self, share: float, spent: float = 0) -> "Budget":
        """A budget that starts now, for a share of what is left.

        The clock knows what is left. For epochs, `spent` gives the fraction already handed out.
        """
        if self.epochs is not None:
            return Budget(epochs=self.epochs * (1 - spent) * share)
        return Budget(seconds=max((self.seconds or 0) - self.elapsed(), 0) * share)

    def with_half_left(self) -> "Budget":
        """The same budget, extended if need be, so that slow loading cannot starve the training."""
        if self.seconds is None:
            return self
        return replace(self, seconds=max(self.seconds, self.elapsed() + self.seconds / 2))

    def less(self, seconds: float) -> "Budget":
        """The same budget with some time kept back, but never more than a fifth of the rest."""
        if self.seconds is None:
            return self
        rest = max(self.seconds - self.elapsed(), 0)
        return replace(self, seconds=self.seconds - min(seconds, rest / 5))
