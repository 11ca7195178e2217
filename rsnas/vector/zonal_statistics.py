"""Zonal statistics: the buildings, or the area of each class, in each zone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX
from rsnas.imagery.grid import Window
from rsnas.imagery.views import area_mask, window_around
from rsnas.vector.style import Interval, graduated_style
from rsnas.vector.zones import Zones, area_share

_NO_ZONE = -1
# Shares of a building that agree to this many decimals are a tie.
_SHARE_DECIMALS = 4
_BUILT_UP_INTERVALS = (
    Interval(0, 0.02, "under 2% built up", (255, 255, 178)),
    Interval(0.02, 0.1, "2 to 10%", (254, 204, 92)),
    Interval(0.1, 0.2, "10 to 20%", (253, 141, 60)),
    Interval(0.2, 0.4, "20 to 40%", (240, 59, 32)),
    Interval(0.4, 1, "over 40%", (189, 0, 38)),
)


class BuildingTally:
    """Gives each building to one zone, and adds up the buildings of each zone.

    A building belongs to the zone that holds most of it, or to none if more of it lies outside
    them all. Of overlapping zones that hold as much of it, it belongs to the smallest.

    Args:
        zones: The zones.
        kinds: The kinds of building that also get a count and an area of their own.
        absent_kinds: Those of them that are left out of the totals, such as removed buildings.
        area: The ground that is counted, in the grid's pixels, if buildings may reach beyond it.

    Attributes:
        zones: The zones.
        outside: The number of buildings that belong to no zone.
    """

    def __init__(
        self,
        zones: Zones,
        kinds: Sequence[str] = (),
        absent_kinds: Sequence[str] = (),
        *,
        area: shapely.Geometry | None = None,
    ) -> None:
        self.zones = zones
        self.outside = 0
        self._absent_kinds = list(absent_kinds)
        self._area = area
        self._covered = np.zeros(len(zones))
        self._built_up = np.zeros(len(zones))
        # The number of buildings and their area in pixels, each of shape (2, zones).
        self._totals = np.zeros((2, len(zones)))
        self._totals_by_kind = {kind: self._totals.copy() for kind in kinds}

    def add_whole_area(self) -> None:
        """Count all of the tally's `area` as covered."""
        self._covered += shapely.area(shapely.intersection(self.zones.geometry, self._area))

    def add_ground(self, window: Window, valid: NDArray[np.bool_]) -> None:
        """Count a window of the grid as covered where `valid` is true."""
        is_whole = valid.all()
        for index, part in self.zones.clipped(window):
            if is_whole:
                self._covered[index] += part.area
            else:
                self._covered[index] += np.count_nonzero(_pixels_in(part, window, valid))

    def add_buildings(
        self, polygons: NDArray[np.object_], kinds: NDArray[Any] | None = None
    ) -> NDArray[np.object_]:
        """Count buildings, and return the name of the zone of each; None for one that has none.

        Args:
            polygons: Valid polygons in the grid's map coordinates.
            kinds: The kind of each, if the tally has kinds.
        """
        polygons = self.zones.grid.to_pixels(polygons)
        areas = shapely.area(polygons)
        if kinds is None:
            kinds = np.full(len(polygons), None)
        is_present = ~np.isin(kinds, self._absent_kinds)
        building, zone, overlap = self._overlaps(polygons, areas)
        is_inside = np.ones(len(polygons), bool)
        if self._area is not None:
            is_inside = shapely.covers(self._area, polygons)
            self._add_built_up(shapely.intersection(polygons[is_present & ~is_inside], self._area))
        np.add.at(self._built_up, zone, overlap * (is_present & is_inside)[building])

        owner = self._owners(building, zone, overlap / areas[building], count=len(polygons))
        has_zone = owner != _NO_ZONE
        self.outside += int(np.count_nonzero(~has_zone))
        groups = [(totals, kinds == kind) for kind, totals in self._totals_by_kind.items()]
        for (counts, pixels), is_member in [(self._totals, is_present), *groups]:
            np.add.at(counts, owner[has_zone & is_member], 1)
            np.add.at(pixels, owner[has_zone & is_member], areas[has_zone & is_member])
        names = np.full(len(polygons), None)
        names[has_zone] = self.zones.file.names[self.zones.rows[owner[has_zone]]]
        return names

    def write(self, path: Path) -> None:
        """Write the zones with their statistics, to a new file in any vector format."""
        counts, pixels = self._totals
        statistics: dict[str, NDArray[Any]] = {"buildings": counts.astype(np.int64)}
        statistics |= self.zones.area_column("buildings", pixels)
        statistics["built_up_share"] = area_share(self._built_up, self._covered)
        for kind, (counts, pixels) in self._totals_by_kind.items():
            statistics[kind] = counts.astype(np.int64)
            statistics |= self.zones.area_column(kind, pixels)
        style = graduated_style("built_up_share", _BUILT_UP_INTERVALS, filled=True)
        self.zones.write(path, self._covered, statistics, style)

    def _add_built_up(self, polygons: NDArray[np.object_]) -> None:
        _, zone, overlap = self._overlaps(polygons, shapely.area(polygons))
        np.add.at(self._built_up, zone, overlap)

    def _overlaps(
        self, polygons: NDArray[np.object_], areas: NDArray[np.float64]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]:
        """Return each pair of a building and a zone that meet, and the area that they share."""
        building, zone = self.zones.tree.query(polygons)
        meets = shapely.intersects(self.zones.geometry[zone], polygons[building])
        building, zone = building[meets], zone[meets]
        overlap = areas[building]
        straddles = ~shapely.contains_properly(self.zones.geometry[zone], polygons[building])
        overlap[straddles] = shapely.area(
            shapely.intersection(
                self.zones.geometry[zone[straddles]], polygons[building[straddles]]
            )
        )
        return building, zone, overlap

    def _owners(
        self,
        building: NDArray[np.intp],
        zone: NDArray[np.intp],
        share: NDArray[np.float64],
        *,
        count: int,
    ) -> NDArray[np.intp]:
        """Return the zone of each of `count` buildings, from the share of it in each zone."""
        share = share.round(_SHARE_DECIMALS)
        share_outside = (1 - np.bincount(building, share, count)).round(_SHARE_DECIMALS)
        if (share_outside < -0.5).any():
            self.zones.notes.warn("some zones overlap, and a building counts in only one of them")
        order = np.lexsort((zone, self.zones.pixel_counts[zone].round(), -share, building))
        best = order[np.unique(building[order], return_index=True)[1]]
        best = best[share[best] >= share_outside[building[best]]]
        owner = np.full(count, _NO_ZONE)
        owner[building[best]] = zone[best]
        return owner


class CoverTally:
    """Adds up the area of each class in each zone, by the centres of a mask's pixels."""

    def __init__(self, zones: Zones, class_names: Sequence[str]) -> None:
        self.zones = zones
        self._class_names = class_names
        self._counts = np.zeros((IGNORE_INDEX + 1, len(zones)), np.int64)

    def add(self, window: Window, classes: NDArray[np.uint8]) -> None:
        """Count a window of class indices, of shape (H, W), with `IGNORE_INDEX` for nodata."""
        for index, part in self.zones.clipped(window):
            pixels = _pixels_in(part, window, classes)
            self._counts[:, index] += np.bincount(pixels, minlength=len(self._counts))

    def write(self, path: Path) -> None:
        """Write the zones with their statistics, to a new file in any vector format."""
        statistics: dict[str, NDArray[Any]] = {}
        for name, pixels in zip(self._class_names, self._counts, strict=False):
            statistics |= self.zones.area_column(name, pixels)
        self.zones.write(path, self._counts[:IGNORE_INDEX].sum(axis=0), statistics)


def _pixels_in(area: shapely.Geometry, window: Window, values: NDArray[Any]) -> NDArray[Any]:
    """Return those of a window's values whose pixels have their centres in an area."""
    around = window_around(area).intersection(window)
    if not min(around.shape):
        return values[:0, 0]
    return values[around.slices_in(window)][area_mask(area, around)]
