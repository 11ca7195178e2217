"""Cut each scene of a dataset into tiles, in a folder of its own, here or on a cluster.

Scenes, with or without labels, to a folder of tiles.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from rsnas.batch.fingerprint import content_digest
from rsnas.batch.runner import Batching, Workers, lost_scene, name_clashes, result_folder, workers
from rsnas.card import ImagerySpec
from rsnas.commands.prepare import Preparation
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.labels import AlignedLabels, LabelSource, open_labels, without_labels
from rsnas.datasets.segmentation import MANIFEST_NAME, Manifest
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import (
    PARTS,
    Tile,
    cut_tiles,
    split_sizes,
    split_tiles,
    write_contact_sheet,
)
from rsnas.errors import RsnasError, UsageError, WriteError, as_write_error
from rsnas.imagery.open import find_scenes
from rsnas.imagery.preprocess import match_bands, merge_imagery_specs
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.records import Progress, Record, failed, silent, succeeded
from rsnas.utils.atomic import removed_if_unused, scratch_folder
from rsnas.vector.reader import Polygons, read_polygons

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
            stack.enter_context(limit_gdal_cache(source, _CACHED_ROWS))
            scene = self.preparation.apply(source)
            if self.bands:
                scene = match_bands(scene, self.bands)
            placed = None
            if labels:
                placed = stack.enter_context(labels.align(path, source.grid, scene.grid, self.area))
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

    def _size(self, scene: Scene, placed: AlignedLabels | None) -> int:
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


CONTACT_SHEET = "contact-sheet.png"
_OWNED = (MANIFEST_NAME, CONTACT_SHEET, "train", "val", "images")


@dataclass(frozen=True)
class Tiling:
    labels: Path | None = None
    label_options: LabelSpec = field(default_factory=LabelSpec)
    labelled_area: Path | None = None
    size: Annotated[int, Field(ge=32, le=8192)] | None = None
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    seed: NonNegativeInt = 0


def tile(
    inputs: Iterable[Path],
    output: Path,
    tiling: Tiling = Tiling(),
    preparation: Preparation = Preparation(),
    overwrite: bool = False,
    progress: Progress = silent,
    batching: Batching = Batching(),
) -> Iterator[Record]:
    """Write one dataset from all the scenes that can be used, then yield a record for each."""
    if tiling.labels is None and (tiling.labelled_area or tiling.label_options != LabelSpec()):
        raise UsageError("--kind, --classes, --label-field and --labelled-area need --labels")
    if batching.shard:
        raise UsageError(
            "a dataset has one split over all its scenes, so --shard needs --whole; tile the "
            "shards' COGs afterwards, or use --scheduler"
        )
    paths = list(find_scenes(inputs, output))
    if tiling.labels and tiling.labels.is_dir():
        paths = without_labels(paths)
    settings = ("tile", tiling, preparation, [path.name for path in paths])
    results = result_folder(output, paths, settings, overwrite, batching)

    def make(draft: Path) -> Record:
        labels = open_labels(tiling.labels, tiling.label_options, paths) if tiling.labels else None
        area = read_polygons(tiling.labelled_area) if tiling.labelled_area else None
        tiler = _Tiler(draft, tiling, labels)
        with scratch_folder(draft / "scenes") as pieces:
            unpacking = preparation.unpacking_in(pieces)
            cutter = Cutter(pieces, unpacking, labels, area, len(paths), tiling.size)
            with workers(batching.scheduler, progress) as pool:
                records = [tiler.add(*cut) for cut in cut_scenes(cutter, paths, pool)]
        if not tiler.tiles:
            raise _NothingTiledError(records)
        tiler.finish()
        summaries = list(map(tiler.summarised, records, paths))
        return {"scenes": summaries, "failures": len(paths) - len(tiler.tiles)}

    try:
        with removed_if_unused(output):
            result = results.produce(None, _content(paths), _OWNED, make)
    except _NothingTiledError as nothing:
        yield from nothing.args[0]
        return
    for path, record in zip(paths, result["scenes"], strict=True):
        if record["status"] == "ok":
            record = succeeded(path, {"output": str(output)}) | record
            record["status"] = result.get("status", "ok")
        yield {"input": str(path)} | record


def _content(paths: list[Path]) -> str | None:
    with suppress(RsnasError, OSError):  # the scene at fault fails in its turn
        return content_digest(paths)
    return None


class _NothingTiledError(Exception):
    """Abandons the draft, so that an earlier dataset stays. It holds the scenes' records."""


class _Tiler:
    """Gathers the tiles of all scenes into one dataset."""

    def __init__(self, folder: Path, tiling: Tiling, labels: LabelSource | None) -> None:
        self._folder, self._tiling, self._labels = folder, tiling, labels
        self._classes = labels.classes if labels else ()
        self._size = tiling.size
        self._imagery: list[ImagerySpec] = []
        self.tiles: dict[Path, list[Tile]] = {}

    def add(self, path: Path, record: Record, cut: Cut | None) -> Record:
        if cut:
            for written in cut.folder.glob("*/*"):
                (self._folder / written.parent.name).mkdir(exist_ok=True)
                written.rename(self._folder / written.relative_to(cut.folder))
            self.tiles[path] = [replace(tile, scene=path) for tile in cut.tiles]
            self._imagery.append(cut.imagery)
            self._size = cut.size
        return record

    def finish(self) -> None:
        assert self._size
        tiles = [tile for own in self.tiles.values() for tile in own]
        if self._labels:
            split_tiles(tiles, self._folder, self._tiling.validation_share, self._tiling.seed)
            for part in PARTS:
                shutil.rmtree(self._folder / part, ignore_errors=True)
        write_contact_sheet(self._folder / CONTACT_SHEET, self._folder, tiles, self._classes)
        self._splits = split_sizes(tiles, self._classes) if self._labels else {}
        Manifest(
            kind=self._labels.kind if self._labels else None,
            classes=self._classes,
            imagery=merge_imagery_specs(self._imagery),
            tile_size=self._size,
            scenes=tuple(path.name for path in self.tiles),
            splits=self._splits,
        ).save(self._folder / MANIFEST_NAME)

    def summarised(self, record: Record, path: Path) -> Record:
        """Without the paths, which a run that skips the dataset may spell otherwise."""
        record = {key: value for key, value in record.items() if key != "input"}
        if record["status"] != "ok":
            return record
        tiles = self.tiles[path]
        record |= {"tile_size": self._size, "tiles": len(tiles)}
        if not self._labels:
            return record
        sizes = split_sizes(tiles, self._classes)
        record["tiles"] = sum(size.tiles for size in sizes.values())
        record["tiles_dropped_for_overlap"] = len(tiles) - record["tiles"]
        for split, size in sizes.items():
            record[split] = size.model_dump(exclude={"pixels"}, exclude_none=True)
        missing = [
            f"no {name} in {split}"
            for split, size in self._splits.items()
            for name, pixels in size.pixels.items()
            if not pixels
        ]
        if missing:
            warnings = [record.get("warning"), f"{', '.join(missing)}; label more ground"]
            record["warning"] = "; ".join(filter(None, warnings))
        return record
