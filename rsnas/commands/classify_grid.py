"""Classify large scenes cell by cell, into a class raster and polygons."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import shapely
from pydantic import PositiveFloat

from rsnas.batch.fingerprint import content_digest
from rsnas.batch.runner import Batching, SceneJob, result_folder, run_scenes
from rsnas.card import IGNORE_INDEX
from rsnas.config import FORMATS, OrthoOptions, PolygonOptions, VectorFormat
from rsnas.errors import RsnasError
from rsnas.imagery.chips import match_colors
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.open import CLASSES_ENDING, find_scenes, open_input
from rsnas.imagery.preprocess import MAX_ENLARGEMENT, match_value_range
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.classifier import Classifier, ClassifyOptions
from rsnas.inference.grid import BLOCK_PIXELS, CellGrid, classify_block
from rsnas.inference.model import Model
from rsnas.inference.outputs import crs_warning
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.records import Progress, Record, silent
from rsnas.utils.paths import stem
from rsnas.utils.threads import available_cores, map_ahead
from rsnas.vector.features import Footprints, measure_footprints
from rsnas.vector.writer import layer_files, layer_writer


@dataclass(frozen=True)
class Cells:
    meters: PositiveFloat | None = None  # None: the ground that a training image covered
    resolution: PositiveFloat | None = None  # of images without georeferencing
    vector_format: VectorFormat = "gpkg"


def classify_grid(
    inputs: Iterable[Path],
    model: Path,
    output: Path,
    cells: Cells = Cells(),
    options: ClassifyOptions = ClassifyOptions(),
    overwrite: bool = False,
    progress: Progress = silent,
    batching: Batching = Batching(),
) -> Iterator[Record]:
    """Yield a record as each scene's `<stem>.classes.tif` and polygons appear in `output`."""
    loaded = Classifier(Model(model, "cpu" if batching.scheduler else options.device))
    paths = list(find_scenes(inputs, output))
    settings = ("classify", model, cells, options.bands)
    job = _Gridding(
        result_folder(output, paths, settings, overwrite, batching), model, cells, options
    )
    job.loaded = loaded
    return run_scenes(job, paths, batching, progress)


@dataclass
class _Gridding(SceneJob):
    model: Path
    cells: Cells
    options: ClassifyOptions

    @cached_property
    def loaded(self) -> Classifier:
        return Classifier(Model(self.model, self.options.device))

    def __call__(self, path: Path, progress: Progress) -> Record:
        started, spec = time.monotonic(), self.loaded.card.imagery
        raster = self.results.path / f"{stem(path)}{CLASSES_ENDING}"
        vectors = raster.with_suffix(FORMATS[self.cells.vector_format])

        def make(draft: Path) -> Record:
            with open_input(path, OrthoOptions(scratch=draft)) as source:
                grid, record = self._cell_grid(source)
                with limit_gdal_cache(source, min(int(2 * max(BLOCK_PIXELS, *grid.sides)), 4096)):
                    scene = match_colors(source, spec.bands, self.options.bands)
                    scene = match_value_range(scene, spec.values)
                    files = draft / raster.name, draft / vectors.name
                    record |= self._write(scene, grid, *files, progress)
            return record | scene.notes | source.notes | self.loaded.notes

        names = [file.name for file in (raster, *layer_files(vectors))]
        record = self.results.produce(path, content_digest([path]), names, make)
        seconds = round(time.monotonic() - started, 2)
        return {"raster": str(raster), "vectors": str(vectors)} | record | {"seconds": seconds}

    def _cell_grid(self, scene: Scene) -> tuple[CellGrid, Record]:
        declared, side = self.cells.resolution, self.loaded.image_size
        own = scene.grid.pixel_size or ((declared, declared) if declared else None)
        trained, meters = self.loaded.card.imagery.pixel_size, self.cells.meters
        if meters and not own:
            raise RsnasError(
                f"{scene.path}: its pixel size is unknown, but --cell is in metres; give "
                "--resolution"
            )
        if own and trained and not meters:
            if min(own) > MAX_ENLARGEMENT * trained[1]:
                raise RsnasError(
                    f"{scene.path}: its pixels of {min(own):.3g} m are far too coarse for a model "
                    f"of {trained[1]:.3g} m; use finer imagery, or give --cell"
                )
            meters = side * float(np.clip(np.mean(own), *trained))
        sides = [round(meters / size, 6) for size in own] if own and meters else [side, side]
        if min(sides) < 1:
            raise RsnasError(
                f"{scene.path}: a cell is smaller than one of its pixels; raise --cell"
            )
        grid = CellGrid(scene.grid, *sides)
        record: Record = {"columns": grid.grid.width, "rows": grid.grid.height, "cell_px": sides}
        if own:
            record["cell_m"] = meters or side * float(np.mean(own))
        return grid, record | crs_warning(scene.grid)

    def _write(
        self, scene: Scene, cells: CellGrid, raster: Path, vectors: Path, progress: Progress
    ) -> Record:
        card, grid, blocks = self.loaded.card, cells.grid, cells.blocks()
        threads = self.options.threads or available_cores()
        polygonizer = LandCoverPolygonizer(grid, PolygonOptions("raw", min_area=0))
        counts, pixels = np.zeros(256, np.int64), np.zeros(256)
        with ExitStack() as stack:
            write = stack.enter_context(
                cog_writer(raster, grid, [None], np.uint8, IGNORE_INDEX, card.classes)
            )
            layer = stack.enter_context(layer_writer(vectors, grid, card.outputs))
            work = partial(classify_block, self.loaded, scene, cells)
            for done, block in enumerate(
                stack.enter_context(closing(map_ahead(work, blocks, threads)))
            ):
                progress(f"classifying {scene.path.name}", done / len(blocks))
                write(block.cells, block.classes)
                layer.write(
                    _clipped(polygonizer.add(block.cells, block.classes, block.confidence), cells)
                )
                counts += np.bincount(block.classes.ravel(), minlength=256)
                pixels += np.bincount(block.classes.ravel(), block.pixels.ravel(), 256)
        area = scene.grid.pixel_area
        return {
            "polygons": layer.count,
            "cells": dict(zip(card.outputs, counts.tolist(), strict=False)),
            "nodata_cells": int(counts[IGNORE_INDEX]),
            "area_m2" if area else "area_px": dict(
                zip(card.outputs, (pixels * (area or 1)).round(1).tolist(), strict=False)
            ),
        }


def _clipped(regions: Footprints, cells: CellGrid) -> Footprints:
    """The last cells overhang the scene, but its polygons should not."""
    if not len(regions):
        return regions
    grid = cells.grid
    corners = grid.to_pixels(regions.geometry)
    polygons = shapely.transform(corners, lambda points: np.minimum(points.round(), cells.extent))
    return measure_footprints(
        grid, grid.to_map(polygons), regions.class_index, regions.confidence, regions.cut
    )
