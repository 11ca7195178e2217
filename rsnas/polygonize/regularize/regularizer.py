"""Regularize building contours into valid polygons with straight walls and right angles.

1. The contours are split into arcs, so that a shared wall is fitted once for both its buildings.
2. Each building gets a main direction, and each arc is fitted with walls that prefer it.
3. The walls are extended until they meet, and are assembled into polygons.
4. A building that comes out invalid, distorted or over a neighbour moves to the next
   `FallbackLevel`, and its connected component is assembled again.

Tools that regularize each polygon alone pull shared walls apart. In `benchmarks/squaring.py`,
buildingregulariser opens 270 gaps where this opens 2, and takes 13 times as long.
"""

import logging
import math

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid
from rsnas.polygonize.contours import BuildingContours, build_polygons
from rsnas.polygonize.labeling import OUTSIDE
from rsnas.polygonize.ragged import Bools, Floats, Ints, Points, run_offsets, successors, sum_by
from rsnas.polygonize.regularize.arcs import split_into_arcs
from rsnas.polygonize.regularize.fallback import FallbackLevel, WallFitter
from rsnas.polygonize.regularize.junctions import (
    MAX_CORNER_SHIFT,
    find_junctions,
    lay_out_junctions,
    merge_collinear,
)
from rsnas.polygonize.regularize.moments import contour_length, residual
from rsnas.polygonize.regularize.outlines import assemble_rings

# The default tolerance is the greater of these two.
DEFAULT_TOLERANCE_M = 0.6
MIN_DEFAULT_TOLERANCE_PX = 1.5

# A building is distorted if its area changes by more than this fraction.
_MAX_AREA_CHANGE = 0.12
# It is also distorted if the area between its walls and its contour is more than this fraction.
_MAX_AREA_ERROR = 0.3
# A mean distance is about this fraction of the root mean square distance.
_MEAN_OVER_RMS = 0.8
# The repair of an invalid polygon has to keep this fraction of its area in one piece.
_MIN_REPAIRED_FRACTION = 0.99
_MAX_ROUNDS = 16
# The DE-9IM pattern of two geometries whose interiors intersect.
_INTERIORS_INTERSECT = "T********"

_log = logging.getLogger(__name__)


class Regularizer:
    """Regularizes the buildings of one grid, a batch at a time.

    Args:
        grid: The grid that the contours were traced on.
        options: The shape `square` makes walls orthogonal, and any other only straightens them.
    """

    def __init__(self, grid: Grid, options: PolygonOptions) -> None:
        self._frame = GroundFrame(grid)
        is_square = options.shape == "square"
        self._first_level = FallbackLevel.ORTHOGONAL if is_square else FallbackLevel.ANY_ANGLE
        unit = self._frame.meters_per_unit
        if options.tolerance is None:
            self._tolerance = max(DEFAULT_TOLERANCE_M / unit, MIN_DEFAULT_TOLERANCE_PX)
        else:
            self._tolerance = options.tolerance / unit
        _log.debug("tolerance: %.2f m, or %.1f pixels", self._tolerance * unit, self._tolerance)

    @property
    def max_shift_pixels(self) -> int:
        """How many pixels a polygon can extend beyond the bounding box of its contour."""
        return self._frame.pixels_spanned(MAX_CORNER_SHIFT * self._tolerance)

    def regularize(self, contours: BuildingContours) -> NDArray[np.object_]:
        """Return a valid polygon for each building, in map coordinates.

        Buildings that share a wall do not overlap. Others may, until `OverlapResolver` trims them.
        """
        batch = _Batch(contours, self._frame, tolerance=self._tolerance, level=self._first_level)
        return batch.regularize()


class GroundFrame:
    """The coordinates that walls are fitted in, with ground angles and pixels of area 1.

    So right angles are true with oblong pixels, on rotated grids and in geographic CRSs.

    Attributes:
        meters_per_unit: The ground length of one unit, which is the side of a square pixel.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        to_meters = grid.metric_transform
        self.meters_per_unit = math.sqrt(abs(to_meters.determinant))
        column_step = complex(to_meters.a, to_meters.d)
        row_step = complex(to_meters.b, to_meters.e)
        # Rows stay horizontal and nothing is mirrored, so rings keep their winding order.
        skew = row_step / column_step
        self._x_step = abs(column_step) / self.meters_per_unit
        self._y_step = complex(skew.real, abs(skew.imag)) * self._x_step
        self._to_pixels = ~Affine(self._x_step, self._y_step.real, 0, 0, self._y_step.imag, 0)

    def from_pixels(self, pixels: Ints, origins: Ints) -> Points:
        """Convert pixel coordinates, (N, 2), each relative to an origin of its own.

        An origin nearby keeps the sums of squares precise.
        """
        x, y = (pixels - origins).T
        return x * self._x_step + y * self._y_step

    def to_map(self, points: Points, origins: Ints) -> Floats:
        """Convert points to map coordinates, (N, 2), clipped to the scene."""
        x, y = self._to_pixels @ (points.real, points.imag)
        x = np.clip(x + origins[:, 0], 0, self._grid.width)
        y = np.clip(y + origins[:, 1], 0, self._grid.height)
        return np.column_stack(self._grid.transform @ (x, y))

    def pixels_spanned(self, distance: float) -> int:
        """Return the most rows or columns that a distance can span."""
        columns_per_unit = math.hypot(self._to_pixels.a, self._to_pixels.b)
        rows_per_unit = math.hypot(self._to_pixels.d, self._to_pixels.e)
        return math.ceil(distance * max(columns_per_unit, rows_per_unit))


class _Batch:
    """Buildings while they are regularized. Their arrays are by label, so row 0 is unused."""

    def __init__(
        self,
        contours: BuildingContours,
        frame: GroundFrame,
        *,
        tolerance: float,
        level: FallbackLevel,
    ) -> None:
        rings = contours.rings
        self._frame = frame
        self._tolerance = tolerance
        self._ring_label = rings.label
        self._neighbors = np.add(contours.neighbors, 1)
        self._component = np.append(-1, contours.component)
        self._label_count = len(self._component)
        self._areas = sum_by(rings.label, rings.areas, self._label_count)

        # The buildings of a component share an origin, so that they share their vertices exactly.
        origins = np.full((self._component.max() + 1, 2), rings.points.max())
        np.minimum.at(origins, self._component[rings.label], rings.first_points)
        self._origins = origins[self._component]

        arcs = split_into_arcs(rings)
        points = frame.from_pixels(arcs.points, self._origins[arcs.label[arcs.arc]])
        self._arcs = arcs
        self._fitter = WallFitter(arcs, points, self._areas, tolerance=tolerance, level=level)
        self._levels = np.full(self._label_count, level)
        self._polygons = np.full(self._label_count, None)
        self._checksums = np.full(self._label_count, np.nan, complex)

    def regularize(self) -> NDArray[np.object_]:
        """Build all polygons, and loosen the level of those that fail until none does."""
        is_selected = self._component >= 0
        for round_number in range(1, _MAX_ROUNDS + 1):
            has_failed = self._build(is_selected) & (self._levels < FallbackLevel.UNCHANGED)
            if not has_failed.any():
                break
            is_selected = np.isin(self._component, self._component[has_failed])
            self._levels[has_failed] += 1
            self._checksums[has_failed] = np.nan
            if round_number == _MAX_ROUNDS - 1:
                # The last round must not fail.
                self._levels[is_selected] = FallbackLevel.UNCHANGED
            self._fitter.set_levels(self._levels)
        level_counts = np.bincount(self._levels[1:], minlength=len(FallbackLevel))
        _log.debug("buildings at each fallback level, strictest first: %s", level_counts)
        return self._polygons[1:]

    def _build(self, is_selected: Bools) -> Bools:
        """Build the polygons of some whole components, and return which buildings failed."""
        vertices, ring, area_errors = self._assemble(is_selected)
        label = self._ring_label[ring]
        ring_lengths = np.bincount(ring, minlength=len(self._ring_label))
        is_collapsed = (ring_lengths < 3) & is_selected[self._ring_label]
        has_failed = np.zeros(self._label_count, bool)
        has_failed[self._ring_label[is_collapsed]] = True

        following = vertices[successors(run_offsets(ring))]
        areas = sum_by(label, (vertices.conj() * following).imag / 2, self._label_count)
        is_distorted = np.abs(areas - self._areas) > _MAX_AREA_CHANGE * self._areas
        is_distorted |= area_errors > _MAX_AREA_ERROR * self._areas
        has_failed |= is_selected & is_distorted & (self._levels < FallbackLevel.UNCHANGED)

        # Most of a component comes out as it did before, and need not be built and checked again.
        checksums = sum_by(label, vertices * (following + 1), self._label_count)
        is_new = is_selected & ~has_failed & (checksums != self._checksums)
        self._checksums[is_new] = checksums[is_new]
        is_new_vertex = is_new[label]
        is_new_ring = is_new[self._ring_label]
        self._polygons[is_new] = build_polygons(
            self._frame.to_map(vertices[is_new_vertex], self._origins[label[is_new_vertex]]),
            ring_lengths[is_new_ring],
            self._ring_label[is_new_ring],
        )

        for invalid in np.flatnonzero(is_new)[~shapely.is_valid(self._polygons[is_new])]:
            self._polygons[invalid] = _repair(self._polygons[invalid])
            has_failed[invalid] = self._polygons[invalid] is None
        has_failed[self._find_overlapping(is_new, has_failed)] = True
        return has_failed

    def _assemble(self, is_selected: Bools) -> tuple[Points, Ints, Floats]:
        """Join the walls of the selected buildings into rings.

        Returns:
            The vertices, the ring of each vertex, and each building's area error: an estimate of
            the area between its walls and its contour.
        """
        arcs = self._arcs
        walls = self._fitter.walls
        walls = walls[is_selected[arcs.label[walls.arc]]]
        other = arcs.other[walls.arc]
        is_pinned = self._fitter.is_pinned[walls.arc]

        junctions = find_junctions(arcs, walls.arc, self._component)
        lines = merge_collinear(
            walls,
            junctions,
            penalty=self._fitter.penalty[walls.arc],
            is_fixed=is_pinned | (other == OUTSIDE),
        )
        layout = lay_out_junctions(
            walls,
            junctions,
            lines,
            is_shared=other != 0,
            is_pinned=is_pinned,
            tolerance=self._tolerance,
        )
        vertices, ring = assemble_rings(arcs, walls.arc, layout)

        residuals = residual(walls.moments, lines.direction[lines.of_wall])
        wall_errors = _MEAN_OVER_RMS * np.sqrt(residuals * contour_length(walls.moments))
        both_sides = np.concatenate([arcs.label[walls.arc], np.maximum(other, 0)])
        return vertices, ring, sum_by(both_sides, np.tile(wall_errors, 2), self._label_count)

    def _find_overlapping(self, is_new: Bools, has_failed: Bools) -> Ints:
        """Return one of each two neighbours that overlap: the stricter, or else the smaller."""
        pairs = self._neighbors
        one, two = pairs[:, is_new[pairs].any(axis=0) & ~has_failed[pairs].any(axis=0)]
        polygons = self._polygons
        overlaps = shapely.relate_pattern(polygons[one], polygons[two], _INTERIORS_INTERSECT)
        one, two = one[overlaps], two[overlaps]
        level_then_area = self._levels * (self._areas.max() + 1) + self._areas
        return np.where(level_then_area[one] < level_then_area[two], one, two)


def _repair(polygon: shapely.Polygon) -> shapely.Polygon | None:
    """Remove the tiny loops where a polygon's walls cross. Return None if more is wrong."""
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    areas = shapely.area(parts)
    if not areas.any() or areas.max() < _MIN_REPAIRED_FRACTION * max(areas.sum(), polygon.area):
        return None
    return parts[areas.argmax()]
