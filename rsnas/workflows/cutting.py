"""Cut each scene of a dataset into tiles, in a folder of its own, here or on a cluster."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rsnas.batch import Record, failed, name_clashes, succeeded
from rsnas.card import ImagerySpec
from rsnas.datasets.labels import LabelSource, PlacedLabels
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import Tile, cut_tiles
from rsnas.errors import RsnasError, UsageError, WriteError, as_write_error
from rsnas.imagery.fitting import fit_bands
from rsnas.imagery.raster import bounded_cache
from rsnas.imagery.scene import Scene
from rsnas.imagery.vectors import Polygons
from rsnas.progress import Progress
from rsnas.workflows.prepare import Preparation
from rsnas.workflows.spreading import Workers, lost_scene

_UNLABELLED_TILE_SIZE = 512
_CACHED_ROWS = 4096  # a row of tiles, even of imagery that is reduced several times


@dataclass(frozen=True)
class Cut:
    folder: Path
    tiles: list[Tile]
    size: int
    imagery: ImagerySpec


@dataclass(frozen=True)
class Cutter:
    scratch: Path
    preparation: Preparation
    labels: LabelSource | None
    area: Polygons | None
    scene_count: int
    size: int | None
    bands: tuple[str | None, ...] | None = None

    def __call__(self, path: Path, progress: Progress) -> tuple[Record, Cut | None]:
        # A scene that fails half-way must leave none of its tiles in the dataset.
        try:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
        except (FileNotFoundError, PermissionError) as error:
            raise RsnasError(
                f"{self.scratch}: {error.strerror}; workers need the output folder at the same path"
            ) from error
        try:
            return self._cut(path, folder, progress)
        except (UsageError, WriteError):
            raise  # a dataset thinned by a full disk must not replace a whole one
        except (RsnasError, OSError) as error:
            if isinstance(error, OSError) and (no_room := as_write_error(error, path)):
                raise no_room from error
            shutil.rmtree(folder)
            return failed(path, error), None

    def _cut(self, path: Path, folder: Path, progress: Progress) -> tuple[Record, Cut]:
        labels = self.labels
        with ExitStack() as stack:
            source = stack.enter_context(self.preparation.open(path))
            stack.enter_context(bounded_cache(source, _CACHED_ROWS))
            scene = self.preparation.apply(source)
            if self.bands:
                scene = fit_bands(scene, self.bands)
            placed = None
            if labels:
                placed = stack.enter_context(labels.place(path, source.grid, scene.grid, self.area))
            size, classes = self._size(scene, placed), labels.classes if labels else ()
            tiles, left_out = cut_tiles(scene, placed, classes, size, folder, progress)
            if not tiles:
                raise RsnasError(
                    f"{scene.path}: the labels of {labels.path} cover none of its imagery; "
                    "check that both show the same place and that each has the right CRS"
                    if labels
                    else f"{scene.path}: every pixel is nodata; check the file and its nodata value"
                )
            sides = self.preparation.pixel_size(scene)
            sizes = (min(sides), max(sides)) if sides else None
            imagery = ImagerySpec(bands=scene.bands, values=scene.values(), pixel_size=sizes)
        record = {"pixel_size": scene.grid.pixel_size, "bands": scene.bands} | scene.notes
        if labels:
            record |= {"kind": labels.kind, "unlabelled_share": left_out} | labels.notes
        return succeeded(path, record), Cut(folder, tiles, size, imagery)

    def _size(self, scene: Scene, placed: PlacedLabels | None) -> int:
        if self.size or not placed:
            return self.size or _UNLABELLED_TILE_SIZE
        ground = scene.grid.window.box()
        labelled = ground if placed.area is None else ground.intersection(placed.area)
        return choose_tile_size(labelled.area * self.scene_count)


def cut_scenes(
    cutter: Cutter, paths: Sequence[Path], pool: Workers
) -> Iterator[tuple[Path, Record, Cut | None]]:
    """In order. The first scene that can be used sets the bands and tile size of the rest."""
    clashes = name_clashes(paths)
    cuts = _cut_all(cutter, [p for p, clash in zip(paths, clashes, strict=True) if not clash], pool)
    for path, clash in zip(paths, clashes, strict=True):
        record, cut = (failed(path, clash), None) if clash else next(cuts)
        yield path, record, cut and replace(cut, folder=cutter.scratch / cut.folder.name)


def _cut_all(
    cutter: Cutter, paths: list[Path], pool: Workers
) -> Iterator[tuple[Record, Cut | None]]:
    def lost(path: Path, error: RsnasError) -> tuple[Record, Cut | None]:
        return lost_scene(path, error), None

    remaining = iter(paths)
    for path in remaining:
        ((record, cut),) = pool.map(cutter, [path], lost)
        yield record, cut
        if cut:
            settled = replace(cutter, size=cut.size, bands=cut.imagery.bands)
            yield from pool.map(settled, remaining, lost)
