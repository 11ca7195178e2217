"""Scenes, with or without labels, to a folder of tiles."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt

from rsnas.batch import Batching, Record, succeeded
from rsnas.card import ImagerySpec
from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.contact_sheet import write_contact_sheet
from rsnas.datasets.labels import LabelSource, open_labels
from rsnas.datasets.manifest import MANIFEST_NAME, Manifest
from rsnas.datasets.pairing import without_labels
from rsnas.datasets.tiling import PARTS, Tile, split_sizes, split_tiles
from rsnas.errors import RsnasError, UsageError
from rsnas.files import removed_if_unused, scratch_folder
from rsnas.imagery.fitting import pooled_imagery
from rsnas.imagery.sources import content_digest
from rsnas.imagery.vectors import read_polygons
from rsnas.progress import Progress, silent
from rsnas.workflows.cutting import Cut, Cutter, cut_scenes
from rsnas.workflows.prepare import Preparation
from rsnas.workflows.scenes import find_scenes
from rsnas.workflows.spreading import result_folder, workers

CONTACT_SHEET = "contact-sheet.png"
_OWNED = (MANIFEST_NAME, CONTACT_SHEET, "train", "val", "images")


@dataclass(frozen=True)
class Tiling:
    labels: Path | None = None
    label_options: LabelOptions = field(default_factory=LabelOptions)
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
    if tiling.labels is None and (tiling.labelled_area or tiling.label_options != LabelOptions()):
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
            imagery=pooled_imagery(self._imagery),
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
