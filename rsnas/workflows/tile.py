"""Scenes, with or without labels, to a folder of tiles."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rsnas.batch import Record, run_batch
from rsnas.card import ImagerySpec
from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.contact_sheet import write_contact_sheet
from rsnas.datasets.labels import LabelSource, PlacedLabels, open_labels
from rsnas.datasets.manifest import MANIFEST_NAME, Manifest
from rsnas.datasets.pairing import without_labels
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import PARTS, Tile, cut_tiles, split_sizes, split_tiles
from rsnas.errors import RsnasError, UsageError
from rsnas.files import atomic_folder, scratch_folder
from rsnas.imagery.fitting import fit_bands, pooled_imagery
from rsnas.imagery.raster import bounded_cache
from rsnas.imagery.scene import Scene
from rsnas.imagery.vectors import read_polygons
from rsnas.progress import Progress, silent
from rsnas.workflows.prepare import Preparation
from rsnas.workflows.scenes import find_scenes

CONTACT_SHEET = "contact-sheet.png"
_UNLABELLED_TILE_SIZE = 512
_CACHED_ROWS = 4096  # a row of tiles, even of imagery that is reduced several times


@dataclass(frozen=True)
class Tiling:
    labels: Path | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
    labelled_area: Path | None = None
    size: int | None = None
    validation_share: float = 0.2
    seed: int = 0


def tile(
    inputs: Iterable[Path],
    output: Path,
    tiling: Tiling = Tiling(),
    preparation: Preparation = Preparation(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Iterator[Record]:
    """Write one dataset from all the scenes that can be used, then yield a record for each."""
    if tiling.labels is None and (tiling.labelled_area or tiling.label_options != LabelOptions()):
        raise UsageError("--kind, --classes, --label-field and --labelled-area need --labels")
    paths = list(find_scenes(inputs, output))
    if tiling.labels and tiling.labels.is_dir():
        paths = without_labels(paths)
    sources = [*paths, *filter(None, [tiling.labels, tiling.labelled_area, preparation.area])]
    owned = (MANIFEST_NAME, CONTACT_SHEET, "train", "val", "images")
    with suppress(_NothingTiledError), atomic_folder(output, owned, overwrite, sources) as draft:
        labels = open_labels(tiling.labels, tiling.label_options, paths) if tiling.labels else None
        tiler = _Tiler(draft, tiling, preparation.unpacking_in(draft), labels, len(paths), progress)
        records = list(run_batch(paths, tiler.add))
        if not tiler.tiles:
            raise _NothingTiledError
        tiler.finish()
    for path, record in zip(paths, records, strict=True):
        yield tiler.summarised(record, path, output) if record["status"] == "ok" else record


class _NothingTiledError(Exception):
    """Abandons the draft, so that an earlier dataset stays. The records say what failed."""


class _Tiler:
    def __init__(
        self,
        folder: Path,
        tiling: Tiling,
        preparation: Preparation,
        labels: LabelSource | None,
        scene_count: int,
        progress: Progress,
    ) -> None:
        self._folder, self._tiling, self._preparation = folder, tiling, preparation
        self._labels, self._scene_count, self._progress = labels, scene_count, progress
        self._classes = labels.classes if labels else ()
        self._area = read_polygons(tiling.labelled_area) if tiling.labelled_area else None
        self._size = tiling.size
        self._imagery: list[ImagerySpec] = []
        self.tiles: dict[Path, list[Tile]] = {}

    def add(self, path: Path) -> Record:
        with ExitStack() as stack:
            source = stack.enter_context(self._preparation.open(path))
            stack.enter_context(bounded_cache(source, _CACHED_ROWS))
            scene = self._preparation.apply(source)
            if self._imagery:
                scene = fit_bands(scene, self._imagery[0].bands)
            placed = None
            if self._labels:
                placing = self._labels.place(path, source.grid, scene.grid, self._area)
                placed = stack.enter_context(placing)
            tiles, left_out = self._cut(scene, placed)
            sides = self._preparation.pixel_size(scene)
            sizes = (min(sides), max(sides)) if sides else None
            self._imagery.append(
                ImagerySpec(bands=scene.bands, values=scene.values(), pixel_size=sizes)
            )
        self.tiles[path] = tiles
        record = {"pixel_size": scene.grid.pixel_size, "bands": scene.bands} | scene.notes
        if self._labels:
            record |= {"kind": self._labels.kind, "unlabelled_share": left_out} | self._labels.notes
        return record

    def _cut(self, scene: Scene, placed: PlacedLabels | None) -> tuple[list[Tile], float]:
        size = self._size or _UNLABELLED_TILE_SIZE
        if placed and not self._size:
            ground = scene.grid.window.box()
            labelled = ground if placed.area is None else ground.intersection(placed.area)
            size = choose_tile_size(labelled.area * self._scene_count)
        # A scene that fails half-way must leave none of its tiles in the dataset.
        with scratch_folder(self._folder / "scene") as scratch:
            tiles, left_out = cut_tiles(scene, placed, self._classes, size, scratch, self._progress)
            if not tiles:
                raise RsnasError(
                    f"{scene.path}: the labels of {self._labels.path} cover none of its imagery; "
                    "check that both show the same place and that each has the right CRS"
                    if self._labels
                    else f"{scene.path}: every pixel is nodata; check the file and its nodata value"
                )
            for written in scratch.glob("*/*"):
                (self._folder / written.parent.name).mkdir(exist_ok=True)
                written.rename(self._folder / written.relative_to(scratch))
        self._size = size
        return tiles, left_out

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
            imagery=pooled_imagery(self._imagery),
            tile_size=self._size,
            scenes=tuple(path.name for path in self.tiles),
            splits=self._splits,
        ).save(self._folder / MANIFEST_NAME)

    def summarised(self, record: Record, path: Path, output: Path) -> Record:
        tiles = self.tiles[path]
        record = record | {"output": str(output), "tile_size": self._size, "tiles": len(tiles)}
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
