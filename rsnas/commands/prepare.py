"""`rsnas tile --whole`: each scene as one analysis-ready Cloud Optimized GeoTIFF."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rsnas.batch.cache import OutputCache
from rsnas.batch.runner import SceneJob, run_scenes
from rsnas.commands.aoi import AoiMixin
from rsnas.config.commands.tile import PrepareConfig
from rsnas.imagery.geotiff import COPY_WINDOW_SIZE, write_scene
from rsnas.imagery.open import iter_scenes, open_scene
from rsnas.imagery.preprocess import prepare_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.records import Failure, Progress
from rsnas.results.tile import PrepareResult
from rsnas.utils.paths import Source


def prepare(
    inputs: Iterable[Source], config: PrepareConfig, progress: Progress
) -> Iterator[PrepareResult | Failure]:
    """Write `<stem>.tif` for each scene, and yield its record as the file appears."""
    sources = list(iter_scenes(inputs, config.output))
    job = PrepareJob(config, OutputCache.for_config(config, sources))
    return run_scenes(job, sources, progress)


@dataclass
class PrepareJob(SceneJob[PrepareConfig, PrepareResult], AoiMixin):
    """Orthorectifies, crops, resamples and stretches a scene, as far as the options ask."""

    RESULT = PrepareResult

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the name of the GeoTIFF."""
        return {"output": f"{scene_stem}.tif"}

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> PrepareResult:
        """Write the prepared scene."""
        path = files["output"]
        with open_scene(source, self.config, scratch=path.parent) as original:
            area = self.aoi_on(original)
            scene = prepare_scene(original, self.config, area)
            with limit_gdal_cache(original, 2 * COPY_WINDOW_SIZE):
                write_scene(scene, path, progress)
        return PrepareResult(
            input=str(source),
            output=path.name,
            width=scene.grid.width,
            height=scene.grid.height,
            pixel_size=scene.grid.pixel_size,
            bands=scene.bands,
            notes=original.notes.merge(scene.notes),
        )
