"""Scores of a classifier, pooled over any number of images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.scoring.pixels import ratio

_TOP = 5


class LabelScores:
    def __init__(self, classes: int) -> None:
        # A row per true class and a column per predicted class.
        self.matrix = np.zeros((classes, classes), np.int64)
        self._among_top = 0

    def add(self, truth: int, chances: NDArray[Any]) -> None:
        ranked = np.argsort(-chances, kind="stable")
        self.matrix[truth, ranked[0]] += 1
        self._among_top += truth in ranked[:_TOP]

    def scores(self, names: Sequence[str]) -> dict[str, Any]:
        """A figure with nothing to count is None. The mean F1 is over the truth's classes."""
        hits, counts, claimed = np.diag(self.matrix), self.matrix.sum(1), self.matrix.sum(0)
        classes = {
            name: {
                "precision": ratio(hit, claims),
                "recall": ratio(hit, count),
                "f1": ratio(2 * hit, count + claims),
                "count": int(count),
            }
            for name, hit, count, claims in zip(names, hits, counts, claimed, strict=True)
        }
        present = [figures["f1"] or 0 for figures in classes.values() if figures["count"]]
        return {
            "accuracy": ratio(hits.sum(), counts.sum()),
            "top5_accuracy": ratio(self._among_top, counts.sum()),
            "mean_f1": ratio(sum(present), len(present)),
            "classes": classes,
        }
