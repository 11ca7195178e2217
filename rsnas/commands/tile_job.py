"""The work of `rsnas tile` on one scene, which may run on a cluster's worker."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from rsnas.batch.runner import Job
from rsnas.card import ImagerySpec
from rsnas.commands.aoi import AoiMixin
from rsnas.config.commands.tile import TileConfig
from rsnas.datasets.labels import AlignedLabels, LabelSource
from rsnas.datasets.pairing import NoLabelsError
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import (
    Tile,
    cut_tiles,
)
from rsnas.errors import RsnasError, UsageError, WriteError, as_write_error
from rsnas.imagery.bands import match_bands
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.open import open_scene
from rsnas.imagery.preprocess import prepare_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.records import Failure, Notes, PixelSize, Progress, Record, attempt
from rsnas.utils.paths import Source, absolute
from rsnas.vector.reader import Polygons

_UNLABELLED_TILE_SIZE = 512
# This holds a row of tiles, even of imagery that is downsampled several times.
_CACHED_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class TiledScene(Record):
    """The tiles of one scene, in a folder of their own."""

    folder: Path
    file_names: list[str]
    tiles: list[Tile]
    tile_size: int
    imagery: ImagerySpec
    pixel_size: PixelSize | None
    unlabelled_share: float


@dataclass(frozen=True, kw_only=True)
class UnlabelledScene(Failure):
    """A scene that the labels leave out. It fails only if no scene has labels."""


@dataclass
class TileJob(Job[TileConfig, TiledScene | Failure], AoiMixin):
    """Cuts a scene into tiles, in a new folder below `scratch`.

    The first scene that can be used sets `tile_size` and `bands` for the rest. `stems` has
    the start of each scene's tile names, and `parts` its files, by the scene's absolute path.
    """

    scratch: Path
    labels: LabelSource | None
    labelled_area: Polygons | None
    stems: dict[Source, str]
    parts: dict[Source, list[Source]]
    tile_size: int | None
    bands: tuple[str | None, ...] | None = None

    def run(self, sources: Iterable[Source], progress: Progress) -> Iterator[TiledScene | Failure]:
        """Yield each scene's tiles.

        A full disk ends the command, because a thinned dataset must not replace a whole one.
        """
        if not self.scratch.is_dir():
            raise RsnasError(
                f"{self.scratch}: no such folder; workers need the output folder at the same path"
            )
        process = partial(self.process, progress=progress)
        for source in sources:
            yield attempt(process, source, fatal=(UsageError, WriteError))

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        parts = {scene: list(map(absolute, files)) for scene, files in self.parts.items()}
        return replace(super().for_workers(), parts=parts)

    def process(self, source: Source, progress: Progress) -> TiledScene | Failure:
        """Cut one scene. If it fails half-way, none of its tiles is left."""
        try:
            with ExitStack() as on_failure:
                # On Windows, the tiles would keep the owner-only permissions of tempfile's folders.
                folder = self.scratch / uuid.uuid4().hex[:12]
                folder.mkdir()
                on_failure.callback(shutil.rmtree, folder)
                tiled = self._cut(source, folder, progress)
                on_failure.pop_all()
        except NoLabelsError as error:
            return UnlabelledScene.of(source, error)
        except OSError as error:
            raise as_write_error(error, self.scratch) or error from None
        return tiled

    def _cut(self, source: Source, folder: Path, progress: Progress) -> TiledScene:
        parts = self.parts[absolute(source)]
        open_part = partial(open_scene, options=self.config, scratch=self.scratch)
        with ExitStack() as stack:
            if len(parts) > 1:
                assert isinstance(source, Path)
                original: Scene = stack.enter_context(MosaicScene(source, parts, open_part))
            else:
                original = stack.enter_context(open_part(source))
            stack.enter_context(limit_gdal_cache(original, _CACHED_ROWS))
            area = self.aoi_on(original)
            scene = prepare_scene(original, self.config, area)
            if self.bands:
                scene = match_bands(scene, self.bands)
            aligned = None
            if self.labels:
                alignment = self.labels.align(source, original.grid, scene.grid, self.labelled_area)
                aligned = stack.enter_context(alignment)
            size = self.tile_size or self._choose_tile_size(scene, aligned)
            classes = self.labels.classes if self.labels else ()
            stem = self.stems[absolute(source)]
            tiles, unlabelled_share = cut_tiles(
                scene, aligned, classes, size=size, stem=stem, folder=folder, progress=progress
            )
            if not tiles:
                raise self._no_tiles_error(source)
            return TiledScene(
                input=str(source),
                folder=folder,
                file_names=[part.name for part in parts],
                tiles=tiles,
                tile_size=size,
                imagery=self._describe_imagery(scene),
                pixel_size=scene.grid.pixel_size,
                unlabelled_share=unlabelled_share,
                notes=scene.notes.merge(self.labels.notes if self.labels else Notes()),
            )

    def _choose_tile_size(self, scene: Scene, labels: AlignedLabels | None) -> int:
        if labels is None:
            return _UNLABELLED_TILE_SIZE
        extent = scene.grid.window.box()
        labelled = extent if labels.area is None else extent.intersection(labels.area)
        return choose_tile_size(labelled.area * len(self.parts))

    def _describe_imagery(self, scene: Scene) -> ImagerySpec:
        resolution = self.config.resolution
        sides = (resolution, resolution) if resolution else scene.grid.pixel_size
        return ImagerySpec(
            bands=scene.bands,
            values=scene.values(),
            pixel_size=(min(sides), max(sides)) if sides else None,
        )

    def _no_tiles_error(self, source: Source) -> RsnasError:
        if self.labels:
            return NoLabelsError(
                f"{source}: the labels of {self.labels.path} cover none of its imagery; check "
                "that both show the same place and that each has the right CRS"
            )
        return RsnasError(f"{source}: every pixel is nodata; check the file and its nodata value")
