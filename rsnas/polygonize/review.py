"""The `review` score, which ranks buildings by how much correcting each is likely to mend.

Confidence alone ranks specks first: they are often wrong, but removing one mends next to nothing.
Area alone ranks large halls first, which are mostly right. So the score multiplies three signs:
the net's doubt, the size, and how far the outline is from convex, as that of several merged houses
or of a part of one roof is. `benchmarks/review.py` measures it.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.imagery.grid import Grid
from rsnas.vector.features import Footprints, metric_areas
from rsnas.vector.style import Interval

# How the layer's style and the preview colour the score.
REVIEW_INTERVALS = (
    Interval(0, 0.25, "review up to 0.25", (0, 229, 255)),
    Interval(0.25, 0.5, "0.25 to 0.5", (255, 235, 0)),
    Interval(0.5, 1, "over 0.5: look here first", (255, 64, 220)),
)

# A building that is certain, or convex, keeps this much of that factor, so the others still count.
_MIN_DOUBT = 0.05
_MIN_CONCAVITY = 0.03
_DOUBT_EXPONENT = 1.5
_DECIMALS = 3


def review_scores(buildings: Footprints, grid: Grid) -> NDArray[np.float64]:
    """Return the score of each building, from 0 to 1. It does not depend on any other building."""
    polygons = buildings.geometry
    doubt = 1 - buildings.confidence + _MIN_DOUBT
    solidity = shapely.area(polygons) / shapely.area(shapely.convex_hull(polygons))
    concavity = 1 - solidity + _MIN_CONCAVITY
    product = doubt**_DOUBT_EXPONENT * np.sqrt(metric_areas(polygons, grid) * concavity)
    return (product / (product + 1)).round(_DECIMALS)
