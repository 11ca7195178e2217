"""Score a candidate: a building, or a part of one, that was found on only one of two dates.

Most candidates are no change. The net missed the building on the other date, or saw one where
there is none. So the other date must show that the building is absent: by a low probability, and by
edges that do not match those of the building. A logistic model weighs these features.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.change.edges import Edges, correlate_masked, edge_strength, reduce
from rsnas.imagery.grid import Window
from rsnas.utils.morphology import dilate

# Evidence is held at this fraction of the grid's resolution, at which two sensors are more alike.
_REDUCTION = 2
# What describes a neighbourhood is held as means over cells of this many of those pixels.
_CELL_SIZE = 8
# How far relief and an imperfect co-registration may move a roof, in metres.
_MAX_DISPLACEMENT = 2.5
# Some displacement matches by chance, so each metre of it costs this much correlation.
_DISPLACEMENT_PENALTY = 0.06
# The edges within this many metres of a candidate count as its own.
_EDGE_MARGIN = 1.5
# Changes come in estates, so the ground within this many metres counts too. Its buildings count
# half when they cover the prior's area, in square metres.
_NEIGHBORHOOD = 45
_NEIGHBOR_PRIOR = 100
# A candidate is judged if both dates show this share of it.
_MIN_VALID_SHARE = 0.8
# Cloud is this bright, this smooth, and this much brighter than the other date, in grey levels.
_MIN_CLOUD_LEVEL = 190
_MAX_CLOUD_GRADIENT = 1.8
_MIN_CLOUD_CONTRAST = 40
# Probabilities are clipped this far from 0 and 1, beyond which models differ only by calibration.
_PROBABILITY_FLOOR = 0.01
_MAX_AREA = 400  # in square metres; a larger candidate is no more certain
_HALF = 127


class Features(NamedTuple):
    """What is known of a candidate.

    Attributes:
        bias: Always 1.
        present: The logit of its median probability, on the date that has it.
        absent: The same on the other date, at the displacement where it is highest.
        similarity: The best correlation of the two dates' edges, times `size`, since a large
            candidate correlates less by chance.
        contrast: The logarithm of how much stronger its edges are than the other date's.
        nearby_contrast: The `contrast` of its neighbourhood, which shows haze and blur.
        nearby_growth: How much more of that is built up than on the other date, from -1 to 1.
        size: The natural logarithm of its area in square metres.
        is_part: 1 for a part of a building that both dates have, and 0 for a whole building.
    """

    bias: float
    present: float
    absent: float
    similarity: float
    contrast: float
    nearby_contrast: float
    nearby_growth: float
    size: float
    is_part: float


# The weights, by whether the date that has the candidate is imagery, and whether the other is.
# `benchmarks/change_pairs.py` fits those that are not 0.
WEIGHTS = {
    (True, True): Features(-3.27, 0.33, -0.28, -2.5, 1.02, -0.67, 1.06, 0.36, -0.71),
    (True, False): Features(-2.1, 0.96, -0.2, -1.39, 0.0, 0.0, 0.75, 0.13, -1.1),
    (False, True): Features(-5.07, 0.0, -0.2, -3.34, 0.99, -0.04, -0.13, 0.77, -0.37),
}


class Summary(NamedTuple):
    """What `Evidence` holds of a window.

    Attributes:
        planes: The brightness and the probability times 255 of each date, as uint8 of shape
            (date, 2, h, w). A brightness of 0 is nodata on either date.
        cells: The mean probability times 255 and strength of the edges in each cell, as float32
            of shape (date, 2, rows, columns).
    """

    planes: NDArray[np.uint8]
    cells: NDArray[np.float32]

    @classmethod
    def of(
        cls, dates: Sequence[tuple[NDArray[np.uint8], NDArray[np.uint8]]], valid: NDArray[np.bool_]
    ) -> "Summary":
        """Reduce each date's brightness and probability where both are `valid`, all (H, W)."""
        planes = np.array([[reduce(plane, _REDUCTION) for plane in date] for date in dates])
        np.maximum(planes[:, 0], 1, out=planes[:, 0])
        if not valid.all():
            planes *= reduce(valid * np.uint8(255), _REDUCTION) == 255
        cells = [
            (reduce(probs, _CELL_SIZE), reduce(edge_strength(gray), _CELL_SIZE))
            for gray, probs in planes
        ]
        return cls(planes, np.array(cells, np.float32))


class Evidence:
    """Holds the `Summary` of the windows in a band of rows, and scores candidates in it.

    Args:
        window_size: The side of the windows, in pixels of the grid.
        pixel_size: The side of a pixel of the grid, in metres.
        is_imagery: Whether each date is imagery, and not a layer that was drawn.

    Attributes:
        reach: How many pixels of the grid around a candidate are looked at.
    """

    def __init__(self, window_size: int, pixel_size: float, is_imagery: Sequence[bool]) -> None:
        self._pixel_size = pixel_size * _REDUCTION
        self._is_imagery = is_imagery
        self._radius = math.ceil(_MAX_DISPLACEMENT / self._pixel_size)
        self._margin = math.ceil(_EDGE_MARGIN / self._pixel_size)
        self._nearby_cells = round(_NEIGHBORHOOD / self._pixel_size / _CELL_SIZE)
        steps = np.arange(-self._radius, self._radius + 1) * self._pixel_size
        self._penalty = _DISPLACEMENT_PENALTY * np.hypot(steps[:, None], steps)
        self._planes = _Blocks(window_size, _REDUCTION)
        self._cells = _Blocks(window_size, _REDUCTION * _CELL_SIZE)
        self.reach = (self._nearby_cells + 2) * _CELL_SIZE * _REDUCTION

    def add(self, window: Window, summary: Summary) -> None:
        """Hold the summary of a window of the grid."""
        self._planes.add(window, summary.planes)
        self._cells.add(window, summary.cells)

    def forget(self, rows: float) -> None:
        """Drop what no candidate below the grid's first `rows` needs."""
        self._planes.forget(rows - self.reach)
        self._cells.forget(rows - self.reach)

    def score(
        self, candidates: NDArray[Any], date: int, is_part: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Return the evidence that each candidate is a change, from 0 to 1; NaN if it is hidden.

        Args:
            candidates: Polygons in the grid's pixels.
            date: The date that has them: 0 for before, and 1 for after.
            is_part: Whether each is a part of a building that both dates have.
        """
        weights = np.array(WEIGHTS[self._is_imagery[date], self._is_imagery[1 - date]])
        scores = np.full(len(candidates), np.nan)
        for index, candidate in enumerate(candidates):
            if features := self.measure(candidate, date, is_part=is_part[index]):
                scores[index] = 1 / (1 + math.exp(-weights @ features))
        return scores

    def measure(self, candidate: shapely.Polygon, date: int, *, is_part: bool) -> Features | None:
        """Return the features of a candidate; None if nodata or cloud hides it."""
        bounds = candidate.bounds
        inner = _window_over(bounds, _REDUCTION).pad(self._margin)
        outer = inner.pad(self._radius)
        core = inner.slices_in(outer)
        x = (np.arange(inner.left, inner.right) + 0.5) * _REDUCTION
        y = (np.arange(inner.top, inner.bottom) + 0.5) * _REDUCTION
        inside = shapely.contains_xy(candidate, x, y[:, None])
        planes = self._planes.read(outer)
        gray, probs = planes[date]
        other_gray, other_probs = planes[1 - date]
        own_gray = gray[core][inside]
        if np.count_nonzero(own_gray) <= _MIN_VALID_SHARE * len(own_gray):
            return None
        edges = Edges.of(gray)
        other_edges = Edges.of(other_gray)
        near = dilate(inside, self._margin)
        if self._is_imagery[1 - date] and other_gray.max() >= _MIN_CLOUD_LEVEL:
            # A white roof looks like cloud, so it is the ground beside the candidate that tells.
            beside = near & ~inside
            clear = gray[core][beside] if self._is_imagery[date] else None
            if _is_cloud(other_gray[core][beside], other_edges.strength[core][beside], clear):
                return None
        if is_part:
            # The rest of the building is alike on both dates, and says nothing of the part.
            apart = near & ~dilate((other_probs[core] > _HALF) & ~inside, 1)
            near = apart if apart.any() else near

        overlaps = cv2.matchTemplate(other_probs, inside.view(np.uint8), cv2.TM_CCORR)
        *_, (left, top) = cv2.minMaxLoc(overlaps)
        displaced = other_probs[top : top + inner.height, left : left + inner.width]
        correlations = correlate_masked(other_edges.orientation, edges.orientation[core], near)
        size = math.log(min(candidate.area * (self._pixel_size / _REDUCTION) ** 2, _MAX_AREA) + 1)

        nearby = _window_over(bounds, _REDUCTION * _CELL_SIZE).pad(self._nearby_cells)
        sums = self._cells.read(nearby).sum(axis=(2, 3)) * _CELL_SIZE**2
        built, strength = sums[date].tolist()
        other_built, other_strength = sums[1 - date].tolist()
        built -= int(probs[core][inside].sum())
        other_built -= int(other_probs[core][inside].sum())
        prior = 255 * _NEIGHBOR_PRIOR / self._pixel_size**2
        return Features(
            bias=1,
            present=_median_logit(probs[core][inside]),
            absent=_median_logit(displaced[inside]),
            similarity=max((correlations - self._penalty).max(), 0) * size,
            contrast=math.log(
                edges.strength[core][near].sum() / other_edges.strength[core][near].sum()
            ),
            nearby_contrast=math.log(strength / other_strength),
            nearby_growth=(built - other_built) / (max(built + other_built, 0) + prior),
            size=size,
            is_part=float(is_part),
        )


class _Blocks:
    """An array for each window of a grid, reduced by `factor` along its last two axes."""

    def __init__(self, window_size: int, factor: int) -> None:
        self._factor = factor
        self._size = window_size // factor
        self._blocks: dict[tuple[int, int], NDArray[Any]] = {}
        self._last: NDArray[Any] = np.empty(0)

    def add(self, window: Window, block: NDArray[Any]) -> None:
        self._blocks[window.left // self._factor, window.top // self._factor] = block
        self._last = block

    def forget(self, rows: float) -> None:
        """Drop the blocks that lie within the grid's first `rows`."""
        limit = rows / self._factor - self._size
        self._blocks = {at: block for at, block in self._blocks.items() if at[1] > limit}

    def read(self, window: Window) -> NDArray[Any]:
        """Return a window of the blocks' own pixels. What is not held is 0."""
        result = np.zeros((*self._last.shape[:-2], *window.shape), self._last.dtype)
        size = self._size
        for top in range(window.top - window.top % size, window.bottom, size):
            for left in range(window.left - window.left % size, window.right, size):
                if (block := self._blocks.get((left, top))) is not None:
                    held = Window(left, top, block.shape[-1], block.shape[-2])
                    part = held.intersection(window)
                    result[..., *part.slices_in(window)] = block[..., *part.slices_in(held)]
        return result


def _window_over(bounds: Sequence[float], factor: int) -> Window:
    """Return the window around some bounds, in pixels that are `factor` times as large."""
    left, top, right, bottom = (int(edge // factor) for edge in bounds)
    return Window.between(left, top, right + 1, bottom + 1)


def _is_cloud(
    gray: NDArray[np.uint8], strength: NDArray[np.float32], other: NDArray[np.uint8] | None
) -> bool:
    """Return whether some pixels are cloud or snow. Sand is as bright, but is so on both dates."""
    level = _median(gray)
    if level < _MIN_CLOUD_LEVEL or _median(strength) > _MAX_CLOUD_GRADIENT:
        return False
    return other is None or level - _median(other) > _MIN_CLOUD_CONTRAST


def _median(values: NDArray[Any]) -> float:
    """Return the upper median. On so few values, `np.median` has much more overhead."""
    return float(np.sort(values)[len(values) // 2])


def _median_logit(probs: NDArray[np.uint8]) -> float:
    clipped = min(max(_median(probs) / 255, _PROBABILITY_FLOOR), 1 - _PROBABILITY_FLOOR)
    return math.log(clipped / (1 - clipped))
