"""The input pipeline: cache the decoded examples, sample from them, and augment each crop."""

from rsnas.training.data.cache import NO_IMAGERY, UNLABELLED

__all__ = ["NO_IMAGERY", "UNLABELLED"]
