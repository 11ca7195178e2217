"""Pooled scores of a model's answers on labelled examples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import IGNORED, ModelCard
from rsnas.footprints.instances import split_buildings
from rsnas.footprints.style import FootprintStyle
from rsnas.imagery.grid import ASSUMED_PIXEL_SIZE
from rsnas.inference.model import choose_classes
from rsnas.scoring.objects import ObjectCounts, match_instances
from rsnas.scoring.pixels import Confusion


class Tally:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self.confusion = Confusion(len(card.classes))
        self.objects = ObjectCounts(0, 0, 0)
        sizes = card.imagery.pixel_size
        self._pixel_area = sizes[0] * sizes[1] if sizes else ASSUMED_PIXEL_SIZE**2
        self._min_pixels = max(1, round(FootprintStyle().min_area / self._pixel_area))

    def add(
        self, truth: NDArray[Any], labelled: NDArray[np.bool_], chances: NDArray[np.uint8]
    ) -> None:
        """`truth` holds classes or, for buildings, a number for each building."""
        if self._card.kind == "buildings":
            found = split_buildings(
                chances[0] * labelled, chances[1], self._card.thresholds, self._pixel_area
            )
            if least := self._card.thresholds.confidence * 255:
                is_sure = np.bincount(found.ravel(), chances[0].ravel() - least) >= 0
                found = found * is_sure[found]
            self.objects += match_instances(truth * labelled, found, self._min_pixels)
            truth = truth > 0
        classes = np.where(labelled, truth, np.uint8(IGNORED)).astype(np.uint8)
        self.confusion.add(classes, choose_classes(self._card, chances))

    def pixel_scores(self) -> dict[str, Any]:
        return self.confusion.scores([label.name for label in self._card.classes])

    def headline(self) -> dict[str, float]:
        scores = self.pixel_scores()
        if self._card.kind == "cover":
            return {"mean_iou": scores["mean_iou"] or 0}
        return {"building_iou": scores["iou"]["building"] or 0, "object_f1": self.objects.f1 or 0}
