"""Stream the predictions for a scene into a mask, probabilities, polygons, zones and a preview."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from affine import Affine

from rsnas.card import IGNORE_INDEX, output_names
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Grid
from rsnas.inference.mask import MaskWindow
from rsnas.inference.model import OutputSpec, predict_classes
from rsnas.inference.polygons import PolygonOutput
from rsnas.inference.preview import Preview
from rsnas.inference.sliding_window import Region, WindowPrediction
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.records import Notes
from rsnas.vector.zonal_statistics import BuildingTally, CoverTally
from rsnas.vector.zones import PlaceZones

# The tag in which a building model's probabilities keep its thresholds, for `rsnas polygonize`.
THRESHOLDS_TAG = "RSNAS_THRESHOLDS"
_BYTE_VALUES = 256

_log = logging.getLogger(__name__)


def crs_notes(grid: Grid) -> Notes:
    """Return a warning about the outputs' coordinates if a grid has no CRS, and else no notes."""
    notes = Notes()
    if grid.crs is None:
        units = "pixels" if grid.transform.is_identity else "its world file's units"
        notes.warn(f"the image has no CRS, so coordinates are in {units}")
    return notes


class OutputWriter:
    """Writes each window's prediction to every output. Call `finish` after the last.

    Rasters lie on the native grid. Polygons are made on the model grid, where the detail is. What
    they drop or fill is dropped or filled in the mask too, and so in the areas and the preview.

    Args:
        paths: The file for any of "mask", "probabilities", "vectors", "zones" and "preview".
        region: The part of the scene that is predicted.
        spec: What the predictions stand for.
        options: How the mask is polygonized.
        open_files: Closes the files, which are then complete.
        resolution: The native pixel size in metres, for a scene that has none of its own.
        place_zones: Returns the zones on a grid, if there is a file for them.
        preview: The preview to draw, if there is a file for it.
        threads: The number of threads that make buildings and compress the rasters.
    """

    def __init__(
        self,
        paths: Mapping[str, Path],
        region: Region,
        spec: OutputSpec,
        *,
        options: PolygonOptions,
        open_files: ExitStack,
        resolution: float | None,
        place_zones: PlaceZones | None,
        preview: Preview | None = None,
        threads: int = 1,
    ) -> None:
        self._paths = paths
        self._spec = spec
        self._region = region
        self._grid = region.native_grid
        self._model_grid = region.model_grid
        self._preview = preview
        self._histogram = np.zeros(_BYTE_VALUES, np.int64)

        measured_grid = _with_resolution(self._model_grid, self._grid, resolution)
        self._building_tally = None
        self._cover_tally = None
        if place_zones and spec.kind == "buildings":
            self._building_tally = BuildingTally(place_zones(measured_grid))
        elif place_zones:
            zones = place_zones(_with_resolution(self._grid, self._grid, resolution))
            self._cover_tally = CoverTally(zones, [label.name for label in spec.classes])
        self._tally = self._building_tally or self._cover_tally

        is_sparse = region.raster_grid != region.native_grid
        self._write_mask = None
        if "mask" in paths:
            mask_writer = cog_writer(
                paths["mask"],
                region.raster_grid,
                [None],
                dtype=np.uint8,
                nodata=IGNORE_INDEX,
                classes=spec.classes,
                is_sparse=is_sparse,
                threads=threads,
            )
            self._write_mask = open_files.enter_context(mask_writer)

        self._write_probs = None
        if "probabilities" in paths:
            thresholds = spec.thresholds.model_dump_json(exclude={"confidence"})
            probs_writer = cog_writer(
                paths["probabilities"],
                region.raster_grid,
                output_names(spec.kind, spec.classes),
                dtype=np.float32,
                nodata=np.nan,
                is_sparse=is_sparse,
                threads=threads,
                tags={THRESHOLDS_TAG: thresholds} if spec.kind == "buildings" else None,
            )
            self._write_probs = open_files.enter_context(probs_writer)

        self._polygons = None
        if "vectors" in paths:
            self._polygons = PolygonOutput(
                paths["vectors"],
                region,
                measured_grid,
                spec=spec,
                options=options,
                tally=self._building_tally,
                preview=preview,
                open_files=open_files,
                threads=threads,
            )

    @property
    def notes(self) -> Notes:
        """The warnings about the coordinates and the zones."""
        notes = crs_notes(self._grid)
        return notes.merge(self._tally.zones.notes) if self._tally else notes

    def add(self, prediction: WindowPrediction) -> None:
        """Write one window. The windows must come row by row."""
        if self._write_probs:
            probs = prediction.native_probs / np.float32(255)
            probs = np.where(prediction.mask == IGNORE_INDEX, np.float32("nan"), probs)
            self._write_probs(self._region.in_rasters(prediction.native), probs)
        if self._preview:
            self._preview.add_imagery(prediction)
        classes = prediction.mask
        if self._model_grid != self._grid and (self._polygons or self._preview):
            classes = predict_classes(self._spec, prediction.probs)
            if not prediction.patch.valid.all():
                classes[~prediction.patch.valid] = IGNORE_INDEX
        window = MaskWindow(prediction.native, prediction.mask, prediction.core, classes)
        self._add_to_mask(self._polygons.add(prediction, window) if self._polygons else [window])

    def finish(self) -> None:
        """Write what remains after the last window, the zones and the preview."""
        if self._polygons:
            self._add_to_mask(self._polygons.finish())
            _log.info("%s: %d polygons", self._paths["vectors"].name, self._polygons.layer.count)
        if self._tally:
            self._tally.write(self._paths["zones"])
        if self._preview:
            self._preview.save(self._paths["preview"])

    def totals(self, below_threshold: int | None = None) -> dict[str, Any]:
        """Return the counts and areas of a `LayerResult`, by the names of its fields.

        Args:
            below_threshold: The number of pixels that `--threshold` dropped, if it was given.
        """
        unit = "m2" if self._grid.pixel_area else "px"
        counts = zip(self._spec.classes, self._histogram.tolist(), strict=False)
        rasters = self._region.raster_grid
        valid_pixels = int(self._histogram.sum() - self._histogram[IGNORE_INDEX])
        all_pixels = rasters.width * rasters.height
        totals: dict[str, Any] = {
            f"area_{unit}": {label.name: self._area_of(count) for label, count in counts},
            "nodata_share": (all_pixels - valid_pixels) / all_pixels,
        }
        dropped = {}
        if self._polygons:
            polygonizer = self._polygons.polygonizer
            totals["polygons"] = self._polygons.layer.count
            if isinstance(polygonizer, BuildingPolygonizer):
                totals["dropped_buildings"] = dict(polygonizer.dropped)
            scale = abs(self._model_grid.transform.determinant / self._grid.transform.determinant)
            for option, pixels in polygonizer.dropped_pixels.items():
                dropped[option] = self._area_of(pixels * scale)
        if below_threshold is not None:
            dropped["threshold"] = self._area_of(below_threshold)
        if self._building_tally:
            totals["outside_zones"] = self._building_tally.outside
        return totals | {f"dropped_{unit}": dropped or None}

    def _area_of(self, pixels: float) -> float:
        """Convert a number of the mask's pixels to square metres, if their size is known."""
        return round(pixels * (self._grid.pixel_area or 1), 1)

    def _add_to_mask(self, windows: Iterable[MaskWindow]) -> None:
        for native, mask, core, classes in windows:
            if self._write_mask:
                self._write_mask(self._region.in_rasters(native), mask)
            counts = cv2.calcHist(
                [mask], channels=[0], mask=None, histSize=[_BYTE_VALUES], ranges=[0, _BYTE_VALUES]
            )
            self._histogram += counts.ravel().astype(np.int64)
            if self._cover_tally:
                self._cover_tally.add(native, mask)
            if self._preview:
                self._preview.add_classes(core, classes)


@dataclass(frozen=True, kw_only=True)
class _DeclaredGrid(Grid):
    """A grid without a CRS, whose pixel width and height in metres the user has declared."""

    declared_size: tuple[float, float]

    @cached_property
    def to_meters(self) -> Affine:
        return Affine.scale(*self.declared_size)


def _with_resolution(grid: Grid, native: Grid, resolution: float | None) -> Grid:
    """Return a grid that measures in metres, if the `native` grid's `resolution` is given."""
    if resolution is None:
        return grid
    to_native = ~native.transform @ grid.transform
    size = to_native.a * resolution, to_native.e * resolution
    return _DeclaredGrid(grid.width, grid.height, grid.transform, declared_size=size)
