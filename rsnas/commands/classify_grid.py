"""`rsnas classify --grid`: large scenes cell by cell, into a class raster and polygons."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.batch.cache import OutputCache
from rsnas.batch.runner import SceneJob, run_scenes
from rsnas.card import IGNORE_INDEX
from rsnas.commands.classify_model import is_bundled, match_scene, open_classifier, with_model_file
from rsnas.config.commands.classify import GridConfig
from rsnas.config.groups import PolygonOptions
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError
from rsnas.imagery.chips import match_colors, match_white_level
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.open import CLASSES_ENDING, iter_scenes, open_scene
from rsnas.imagery.preprocess import declared_pixel_size, match_value_range, require_fine_enough
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.classifier import Classifier
from rsnas.inference.grid import BLOCK_PIXELS, CellGrid, classify_block
from rsnas.inference.outputs import crs_notes
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.records import Failure, Progress
from rsnas.results.classify import GridResult
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores, map_ahead
from rsnas.vector.features import Footprints, measure_footprints
from rsnas.vector.writer import layer_writer

_MAX_CACHED_ROWS = 4096
# Imagery that is this many times finer than a model's comes from another kind of sensor.
_MAX_DOWNSAMPLING = 16
# A model of unknown pixel size is taken to suit the scene, unless a cell would hardly hold a house.
_MIN_ASSUMED_CELL_METERS = 25


def classify_grid(
    inputs: Iterable[Source], config: GridConfig, progress: Progress
) -> Iterator[GridResult | Failure]:
    """Classify the cells of each scene, and yield its record as its files appear."""
    config = with_model_file(config)
    sources = list(iter_scenes(inputs, config.output))
    job = ClassifyGridJob(config, OutputCache.for_config(config, sources))
    job.classifier  # noqa: B018 (a bad model ends the command before any scene is read)
    return run_scenes(job, sources, progress)


@dataclass
class ClassifyGridJob(SceneJob[GridConfig, GridResult]):
    """Divides a scene into square cells, and gives each a class."""

    RESULT = GridResult

    @cached_property
    def classifier(self) -> Classifier:
        """The classifier, which is loaded once for all scenes."""
        return open_classifier(self.config, self.local_device(self.config.device))

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the names of the class raster and its polygons."""
        raster = Path(scene_stem + CLASSES_ENDING)
        vectors = raster.with_suffix(VECTOR_FORMAT_SUFFIXES[self.config.format])
        return {"raster": raster.name, "vectors": vectors.name}

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> GridResult:
        """Classify a scene's cells, and write them."""
        card = self.classifier.card
        with open_scene(source, scratch=files["raster"].parent) as original:
            cells, cell_meters = self._cell_grid(original)
            cached_rows = min(int(2 * max(BLOCK_PIXELS, *cells.cell_size)), _MAX_CACHED_ROWS)
            with limit_gdal_cache(original, cached_rows):
                scene = match_colors(original, card.imagery.bands, self.config.bands)
                if self.config.white_level:
                    scene = match_white_level(scene, card.imagery.values, self.config.white_level)
                else:
                    scene = match_value_range(scene, card.imagery.values)
                scene = match_scene(
                    scene,
                    self.classifier,
                    self.config,
                    cell_size=cells.cell_size,
                    pixel_size=declared_pixel_size(original, self.config.resolution),
                )
                polygons, counts, pixels = self._classify_cells(scene, cells, files, progress)

        pixel_area = scene.grid.pixel_area
        areas = dict(
            zip(card.outputs, (pixels * (pixel_area or 1)).round(1).tolist(), strict=False)
        )
        return GridResult(
            input=str(source),
            raster=files["raster"].name,
            vectors=files["vectors"].name,
            columns=cells.grid.width,
            rows=cells.grid.height,
            cell_px=list(cells.cell_size),
            cell_m=cell_meters,
            polygons=polygons,
            cells=dict(zip(card.outputs, counts.tolist(), strict=False)),
            nodata_cells=int(counts[IGNORE_INDEX]),
            area_m2=areas if pixel_area else None,
            area_px=None if pixel_area else areas,
            notes=crs_notes(scene.grid).merge(scene.notes, original.notes, self.classifier.notes),
        )

    def _cell_grid(self, scene: Scene) -> tuple[CellGrid, float | None]:
        """Return a scene's cells, and their side in metres if its pixel size is known."""
        image_size = self.classifier.image_size
        trained = self.classifier.card.imagery.pixel_size
        pixel_size = declared_pixel_size(scene, self.config.resolution)
        meters = self.config.cell
        if pixel_size is None:
            if meters:
                raise RsnasError(
                    f"{scene.path}: its pixel size is unknown, but --cell is in metres; give "
                    "--resolution"
                )
            return CellGrid(scene.grid, image_size, image_size), None
        if trained:
            require_fine_enough(scene, pixel_size, trained)
        if meters is None and trained is None:
            meters = image_size * float(np.mean(pixel_size))
            if meters < _MIN_ASSUMED_CELL_METERS:
                raise RsnasError(
                    f"{scene.path}: a cell of {image_size} pixels would be only {meters:.3g} m "
                    "wide, and the model's pixel size is unknown; give the width of its training "
                    "images on the ground as --cell"
                )
            return CellGrid(scene.grid, image_size, image_size), meters
        if meters is None:
            assert trained
            meters = image_size * float(np.clip(np.mean(pixel_size), *trained))
            # `match_scene` refuses such imagery for the bundled model, with another remedy.
            if max(pixel_size) * _MAX_DOWNSAMPLING < trained[0] and not is_bundled(self.config):
                raise RsnasError(
                    f"{scene.path}: its pixels of {max(pixel_size):.3g} m are far too fine for a "
                    f"model of {trained[0]:.3g} m; train on imagery like it, or give --cell "
                    f"{meters:.4g} to reduce it all the same"
                )
        width, height = (round(meters / side, 6) for side in pixel_size)
        if min(width, height) < 1:
            raise RsnasError(
                f"{scene.path}: a cell is smaller than one of its pixels; raise --cell"
            )
        self.classifier.require_extent(scene.path, meters, remedy="change or drop --cell")
        return CellGrid(scene.grid, width, height), meters

    def _classify_cells(
        self, scene: Scene, cells: CellGrid, files: dict[str, Path], progress: Progress
    ) -> tuple[int, NDArray[np.int64], NDArray[np.float64]]:
        """Return the number of polygons, and the cells and the scene's pixels of each class."""
        card = self.classifier.card
        threads = self.config.threads or available_cores()
        polygonizer = LandCoverPolygonizer(cells.grid, PolygonOptions(shape="raw", min_area=0))
        counts = np.zeros(256, np.int64)
        pixels = np.zeros(256)
        windows = cells.blocks()
        blocks = map_ahead(partial(classify_block, self.classifier, scene, cells), windows, threads)
        with (
            cog_writer(
                files["raster"], cells.grid, [None], np.uint8, IGNORE_INDEX, card.classes
            ) as write,
            layer_writer(files["vectors"], cells.grid, card.outputs) as layer,
            closing(blocks),
        ):
            for done, block in enumerate(blocks):
                progress(f"classifying {scene.path.name}", done / len(windows))
                write(block.cells, block.classes)
                regions = polygonizer.add(block.cells, block.classes, block.confidence)
                layer.write(_clip_to_scene(regions, cells))
                classes = block.classes.ravel()
                counts += np.bincount(classes, minlength=256)
                pixels += np.bincount(classes, block.pixel_counts.ravel(), minlength=256)
        return layer.count, counts, pixels


def _clip_to_scene(regions: Footprints, cells: CellGrid) -> Footprints:
    """The last cells of each row and column overhang the scene, but its polygons should not."""
    if not len(regions):
        return regions
    grid = cells.grid
    in_cells = grid.to_pixels(regions.geometry)
    clipped = shapely.transform(
        in_cells, lambda points: np.minimum(points.round(), cells.scene_size)
    )
    return measure_footprints(
        grid,
        grid.to_map(clipped),
        class_index=regions.class_index,
        confidence=regions.confidence,
        cut=regions.cut,
    )
