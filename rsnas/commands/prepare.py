"""Make scenes ready for analysis, and write each as one Cloud Optimized GeoTIFF."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from rsnas.batch.fingerprint import content_digest
from rsnas.batch.runner import Batching, SceneJob, result_folder, run_scenes
from rsnas.card import ValueRange
from rsnas.config import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery.geotiff import cog_writer
from rsnas.imagery.grid import Window
from rsnas.imagery.open import find_scenes, open_input
from rsnas.imagery.preprocess import BandChoice, choose_bands, match_bands
from rsnas.imagery.raster import RGB, limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import AreaView, StretchedScene, with_pixel_size
from rsnas.records import Progress, Record, silent
from rsnas.utils.paths import stem
from rsnas.utils.threads import available_cores, map_ahead
from rsnas.vector.reader import AreaOfInterest

_FULL_BYTE = ValueRange(bits=8, low=(0, 0, 0), high=(255, 255, 255))
_WINDOW = 1024
_MAX_THREADS = 8  # each has its own working memory
_MAX_ENLARGEMENT = 16


@dataclass(frozen=True)
class Preparation:
    scene: OrthoOptions = field(default_factory=OrthoOptions)
    bands: BandChoice | None = None
    resolution: PositiveFloat | None = None  # resamples or, without georeferencing, declares
    area: Path | None = None
    rgb8: bool = False

    @cached_property
    def _area(self) -> AreaOfInterest | None:
        return AreaOfInterest(self.area) if self.area else None

    def unpacking_in(self, folder: Path) -> Self:
        return replace(self, scene=replace(self.scene, scratch=self.scene.scratch or folder))

    def open(self, path: Path) -> Scene:
        return open_input(path, self.scene)

    def apply(self, scene: Scene) -> Scene:
        scene = choose_bands(scene, self.bands)
        if self.rgb8:
            scene = StretchedScene(match_bands(scene, RGB), _FULL_BYTE, floor=1)
        scene = AreaView(scene, self._area.on(scene)) if self._area else scene
        own = scene.grid.pixel_size
        if not self.resolution or not own:
            return scene
        if min(own) > _MAX_ENLARGEMENT * self.resolution:
            raise RsnasError(
                f"{scene.path}: its pixels of {min(own):.3g} m would be enlarged over "
                f"{_MAX_ENLARGEMENT} times; --resolution is in metres, whatever the CRS"
            )
        return with_pixel_size(scene, own, (self.resolution, self.resolution))

    def pixel_size(self, scene: Scene) -> tuple[float, float] | None:
        return (self.resolution, self.resolution) if self.resolution else scene.grid.pixel_size


def write_whole(
    inputs: Iterable[Path],
    output: Path,
    preparation: Preparation = Preparation(),
    overwrite: bool = False,
    progress: Progress = silent,
    batching: Batching = Batching(),
) -> Iterator[Record]:
    """Write `<output>/<stem>.tif` for each scene."""
    paths = list(find_scenes(inputs, output))
    results = result_folder(output, paths, ("whole", preparation), overwrite, batching)
    return run_scenes(
        _Copying(results, preparation.unpacking_in(output)), paths, batching, progress
    )


@dataclass
class _Copying(SceneJob):
    preparation: Preparation

    def __call__(self, path: Path, progress: Progress) -> Record:
        name = f"{stem(path)}.tif"

        def make(draft: Path) -> Record:
            with self.preparation.open(path) as source:
                scene = self.preparation.apply(source)
                with limit_gdal_cache(source, 2 * _WINDOW):
                    _copy(scene, draft / name, progress)
            size = {"width": scene.grid.width, "height": scene.grid.height}
            described = {"pixel_size": scene.grid.pixel_size, "bands": scene.bands}
            return size | described | source.notes | scene.notes

        record = self.results.produce(path, content_digest([path]), [name], make)
        return {"output": str(self.results.path / name)} | record


def _copy(scene: Scene, target: Path, progress: Progress) -> None:
    is_float, threads = scene.dtype.kind == "f", min(available_cores(), _MAX_THREADS)
    nodata = np.nan if is_float else np.iinfo(scene.dtype).min

    def read(window: Window) -> NDArray[Any]:
        pixels, valid = scene.read(window)
        if not is_float:
            # To GDAL, a black pixel in any one band would be nodata there.
            np.maximum(pixels, nodata + 1, out=pixels)
        if not valid.all():
            np.copyto(pixels, nodata, where=~valid)
        return pixels

    windows = list(scene.grid.window.blocks(_WINDOW))
    with cog_writer(
        target, scene.grid, scene.bands, scene.dtype, nodata, (), threads, scene.scaling
    ) as write:
        for done, pixels in enumerate(map_ahead(read, windows, threads)):
            progress(f"writing {target.name}", done / len(windows))
            write(windows[done], pixels)
