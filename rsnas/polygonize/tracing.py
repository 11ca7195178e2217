"""From a batch of connected components to the contours of the buildings in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.card import Thresholds
from rsnas.polygonize.components import Component
from rsnas.polygonize.contours import BuildingContours, build_polygons, find_corners, link_rings
from rsnas.polygonize.edits import pixels_inside
from rsnas.polygonize.instances import separate_instances
from rsnas.polygonize.labeling import (
    OUTSIDE,
    areas_and_sums,
    fill_enclosed_gaps,
    label_instances,
    labelled_pixels,
)
from rsnas.polygonize.packing import PackedImage, pack_components, split_among_images
from rsnas.polygonize.ragged import Bools, Floats, Ints


class TracedBatch(NamedTuple):
    """The buildings of some components, and how they differ from the mask.

    Attributes:
        contours: The buildings that are kept.
        ids: The instance ID of each, or 0.
        filled: The x and y of the pixels of the filled holes, (N, 2).
        dropped: The same for the dropped buildings.
        dropped_areas: Their areas in pixels, under "min_area" and "min_confidence".
    """

    contours: BuildingContours
    ids: NDArray[np.uint32]
    filled: Ints
    dropped: Ints
    dropped_areas: dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class BuildingTracer:
    """Separates, filters and traces buildings. Several threads may use it at once.

    Attributes:
        thresholds: How probabilities become buildings.
        pixel_area: The area of a pixel in square metres.
        min_pixels: Smaller buildings are dropped, and smaller holes are filled.
        has_ids: Whether the components hold instance IDs in place of an outline.
        fills_gaps: Whether small gaps between buildings are filled too.
    """

    thresholds: Thresholds
    pixel_area: float
    min_pixels: float
    has_ids: bool
    fills_gaps: bool

    def trace(self, components: Sequence[Component]) -> TracedBatch:
        """Trace the buildings of one or more complete components."""
        groups = map(self._trace_group, split_among_images(components))
        contours, ids, filled, dropped, areas = zip(*groups, strict=True)
        return TracedBatch(
            BuildingContours.concat(contours),
            ids=np.concatenate(ids),
            filled=np.concatenate(filled),
            dropped=np.concatenate(dropped),
            dropped_areas={key: np.concatenate([each[key] for each in areas]) for key in areas[0]},
        )

    def _trace_group(self, components: Sequence[Component]) -> TracedBatch:
        packed = pack_components(components)
        labels = self._separate(packed)
        areas, prob_sums = areas_and_sums(labels, packed.building)
        areas[0] = 0
        is_large = areas >= max(self.min_pixels, 1)
        is_kept = is_large & (prob_sums >= self.thresholds.confidence * 255 * areas)
        is_dropped = (areas > 0) & ~is_kept
        dropped = packed.to_scene(labelled_pixels(labels, is_dropped))
        dropped_areas = {
            "min_area": areas[is_dropped & ~is_large],
            "min_confidence": areas[is_dropped & is_large],
        }
        ids = np.zeros(len(is_kept), np.uint32)
        if self.has_ids and packed.outline is not None:
            ids[labels] = packed.outline
        confidence = prob_sums[is_kept] / areas[is_kept] / 255
        contours, filled = self._contours(
            components, packed, labels, is_kept=is_kept, confidence=confidence
        )
        return TracedBatch(
            contours, ids[is_kept], filled, dropped=dropped, dropped_areas=dropped_areas
        )

    def _separate(self, packed: PackedImage) -> NDArray[np.int32]:
        if self.has_ids and packed.outline is not None:
            labels = label_instances(packed.outline, packed.building > 0)
        else:
            labels = separate_instances(
                packed.building, packed.outline, self.thresholds, pixel_area=self.pixel_area
            )
        return np.ascontiguousarray(labels)

    def _contours(
        self,
        components: Sequence[Component],
        packed: PackedImage,
        labels: NDArray[np.int32],
        *,
        is_kept: Bools,
        confidence: Floats,
    ) -> tuple[BuildingContours, Ints]:
        """Return the kept buildings' contours, and the x and y of their filled holes."""
        # The kept buildings are numbered from 1. The last entry is the one that OUTSIDE reads.
        new_label = np.append(np.cumsum(is_kept) * is_kept, OUTSIDE).astype(np.int32)

        for component, shift in zip(components, packed.shifts, strict=True):
            if component.outside_pixels:
                x, y = (np.concatenate(component.outside_pixels) - shift).T
                labels[y, x] = OUTSIDE
        filled = []
        if self.fills_gaps:
            # Each gap between buildings would notch a wall.
            gaps = fill_enclosed_gaps(labels, self.min_pixels)
            filled.append(packed.to_scene(gaps[new_label[labels.ravel()[gaps]] > 0]))
        rings = link_rings(find_corners(labels, new_label))

        # The point (0, 0) of `find_corners` is the top left of the packed image's pixel (1, 1).
        ring_component = packed.component_at(rings.first_points + 1)
        to_scene = np.repeat(packed.shifts[ring_component] + 1, rings.lengths, axis=0)
        building_component = np.zeros(is_kept.sum(), np.intp)
        building_component[rings.label - 1] = ring_component
        is_small_hole = np.abs(rings.areas) < self.min_pixels
        rings = replace(rings, points=rings.points + to_scene)
        holes = rings.select(is_small_hole)
        hole_polygons = build_polygons(holes.points, holes.lengths, np.arange(len(holes.lengths)))
        filled.append(pixels_inside(hole_polygons))

        rings = rings.select(~is_small_hole)
        cut = np.zeros(len(building_component), bool)
        cut[rings.label[rings.ring[rings.other == OUTSIDE]] - 1] = True
        contours = BuildingContours(
            rings=rings, component=building_component, confidence=confidence, cut=cut
        )
        return contours, np.concatenate(filled)
