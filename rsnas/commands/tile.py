"""`rsnas tile`: scenes, with or without labels, to a dataset of tiles."""

import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from rsnas.batch.cache import OutputCache
from rsnas.batch.fingerprint import content_digest
from rsnas.batch.names import output_stems
from rsnas.batch.runner import Executor, Job, open_executor, refuse_name_clashes
from rsnas.card import ImagerySpec
from rsnas.config.commands.tile import TileConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_files import open_labels
from rsnas.datasets.labels import AlignedLabels, LabelSource
from rsnas.datasets.pairing import exclude_label_images
from rsnas.datasets.segmentation import MANIFEST_NAME, Manifest
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import (
    TILE_FOLDERS,
    Tile,
    cut_tiles,
    split_sizes,
    split_tiles,
    write_contact_sheet,
)
from rsnas.errors import RsnasError, UsageError, WriteError, as_write_error
from rsnas.imagery.bands import match_bands
from rsnas.imagery.open import iter_scenes, open_scene
from rsnas.imagery.preprocess import merge_imagery_specs, prepare_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.records import Failure, Notes, PixelSize, Progress, Record, attempt
from rsnas.results.tile import TileResult
from rsnas.utils.atomic import removed_if_unused, scratch_folder
from rsnas.utils.paths import Source, absolute
from rsnas.vector.reader import AreaOfInterest, Polygons, read_polygons

_CONTACT_SHEET_NAME = "contact-sheet.png"
_DATASET_ENTRIES = (MANIFEST_NAME, _CONTACT_SHEET_NAME, "train", "val", "images")
_UNLABELLED_TILE_SIZE = 512
# This holds a row of tiles, even of imagery that is downsampled several times.
_CACHED_ROWS = 4096


def tile(
    inputs: Iterable[Source], config: TileConfig, progress: Progress
) -> Iterator[TileResult | Failure]:
    """Write one dataset from all the scenes that can be used, then yield a record for each."""
    label_spec = LabelSpec.parse(config.kind, config.classes, config.label_field, config.encoding)
    sources = list(iter_scenes(inputs, config.output))
    if config.labels and config.labels.is_dir():
        sources = exclude_label_images(sources)
    names = [source.name for source in sources]
    cache = OutputCache.for_config(
        config, sources, extra=(label_spec, names, output_stems(sources))
    )
    content = None
    with suppress(RsnasError, OSError):  # the scene at fault fails in its turn
        content = content_digest(sources)

    write = partial(_write_dataset, sources, config, label_spec, progress)
    try:
        with removed_if_unused(config.output):
            records = cache.produce(
                write, TileResult, names=_DATASET_ENTRIES, source=None, content=content
            )
    except _NoDatasetError as error:
        records = error.args[0]
    for source, record in zip(sources, records, strict=True):
        if isinstance(record, TileResult):
            record = replace(record, input=str(source), output=str(config.output))
        yield record


class _NoDatasetError(Exception):
    """Abandons the staging folder, so that an earlier dataset stays. It holds the failures."""


@dataclass(frozen=True, kw_only=True)
class _TiledScene(Record):
    """The tiles of one scene, in a folder of their own."""

    folder: Path
    tiles: list[Tile]
    tile_size: int
    imagery: ImagerySpec
    pixel_size: PixelSize | None
    unlabelled_share: float


@dataclass
class TileJob(Job[TileConfig, _TiledScene]):
    """Cuts a scene into tiles, in a new folder below `scratch`.

    The first scene that can be used sets `tile_size` and `bands` for the rest. `stems` has
    the start of each scene's tile names, by the scene's absolute path.
    """

    scratch: Path
    labels: LabelSource | None
    labelled_area: Polygons | None
    scene_count: int
    stems: dict[Source, str]
    tile_size: int | None
    bands: tuple[str | None, ...] | None = None

    @cached_property
    def aoi(self) -> AreaOfInterest | None:
        """The area of interest, which is read once for all scenes."""
        return AreaOfInterest(self.config.aoi) if self.config.aoi else None

    def run(self, sources: Iterable[Source], progress: Progress) -> Iterator[_TiledScene | Failure]:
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

    def process(self, source: Source, progress: Progress) -> _TiledScene:
        """Cut one scene. If it fails half-way, none of its tiles is left."""
        try:
            with ExitStack() as on_failure:
                # On Windows, the tiles would keep the owner-only permissions of tempfile's folders.
                folder = self.scratch / uuid.uuid4().hex[:12]
                folder.mkdir()
                on_failure.callback(shutil.rmtree, folder)
                tiled = self._cut(source, folder, progress)
                on_failure.pop_all()
        except OSError as error:
            raise as_write_error(error, self.scratch) or error from None
        return tiled

    def _cut(self, source: Source, folder: Path, progress: Progress) -> _TiledScene:
        with ExitStack() as stack:
            original = stack.enter_context(open_scene(source, self.config, scratch=self.scratch))
            stack.enter_context(limit_gdal_cache(original, _CACHED_ROWS))
            area = self.aoi.on(original) if self.aoi else None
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
            return _TiledScene(
                input=str(source),
                folder=folder,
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
        return choose_tile_size(labelled.area * self.scene_count)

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
            return RsnasError(
                f"{source}: the labels of {self.labels.path} cover none of its imagery; check "
                "that both show the same place and that each has the right CRS"
            )
        return RsnasError(f"{source}: every pixel is nodata; check the file and its nodata value")


def _write_dataset(
    sources: Sequence[Source],
    config: TileConfig,
    label_spec: LabelSpec,
    progress: Progress,
    folder: Path,
) -> list[TileResult | Failure]:
    if config.scheduler:
        config = config.with_absolute_paths()  # the opened labels travel to the workers too
    labels = open_labels(config.labels, label_spec, sources) if config.labels else None
    stems = output_stems(sources)
    with (
        scratch_folder(folder / "scenes") as scratch,
        open_executor(config.scheduler, progress) as execute,
    ):
        job = TileJob(
            config,
            scratch=scratch.absolute(),
            labels=labels,
            labelled_area=read_polygons(config.labelled_area) if config.labelled_area else None,
            scene_count=len(sources),
            stems=dict(zip(map(absolute, sources), stems, strict=True)),
            tile_size=config.size,
        )
        records = list(refuse_name_clashes(sources, partial(_cut_scenes, job, execute), stems))
        scenes = [record for record in records if isinstance(record, _TiledScene)]
        if not scenes:
            raise _NoDatasetError(records)
        if len(scenes) < len(records) and _would_lose_work(scenes, config):
            raise _NoDatasetError([_withheld(record, config.output) for record in records])
        for scene in scenes:
            _move_tiles(scene.folder, folder)

    manifest = _finish_dataset(folder, scenes, labels, config)
    return [
        _result(record, manifest) if isinstance(record, _TiledScene) else record
        for record in records
    ]


def _would_lose_work(scenes: Sequence[_TiledScene], config: TileConfig) -> bool:
    """Return whether the dataset of a run in which some scene failed must not be committed.

    Only `--skip-existing` may replace a dataset then, and only by one that has all its scenes.
    """
    path = config.output / MANIFEST_NAME
    if not path.exists():
        return False
    if not config.skip_existing:
        return True
    names = Counter(scene.tiles[0].scene.name for scene in scenes)
    return not Counter(Manifest.load(path).scenes) <= names


def _withheld(record: _TiledScene | Failure, output: Path) -> Failure:
    if isinstance(record, Failure):
        return record
    return Failure(
        input=record.input,
        error=f"{record.input}: was not written, since another scene failed, and the dataset in "
        f"{output} is kept; repair or leave out that scene, or change -o",
    )


def _cut_scenes(
    job: TileJob, execute: Executor, sources: Iterable[Source]
) -> Iterator[_TiledScene | Failure]:
    """Cut scenes one by one until one succeeds, and then the rest with its size and bands."""
    remaining = iter(sources)
    for source in remaining:
        (record,) = execute(job, [source])
        yield record
        if isinstance(record, _TiledScene):
            job = replace(job, tile_size=record.tile_size, bands=record.imagery.bands)
            yield from execute(job, remaining)


def _move_tiles(source: Path, dataset: Path) -> None:
    for file in source.glob("*/*"):
        (dataset / file.parent.name).mkdir(exist_ok=True)
        file.rename(dataset / file.relative_to(source))


def _finish_dataset(
    folder: Path, scenes: Sequence[_TiledScene], labels: LabelSource | None, config: TileConfig
) -> Manifest:
    """Split the tiles into training and validation, and write the contact sheet and manifest."""
    tiles = [tile for scene in scenes for tile in scene.tiles]
    classes = labels.classes if labels else ()
    if labels:
        split_tiles(tiles, folder, val_fraction=config.val_share, seed=config.seed)
        for name in TILE_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
    write_contact_sheet(folder / _CONTACT_SHEET_NAME, tiles, classes, folder=folder)
    manifest = Manifest(
        kind=labels.kind if labels else None,
        classes=classes,
        imagery=merge_imagery_specs([scene.imagery for scene in scenes]),
        tile_size=scenes[0].tile_size,
        scenes=tuple(scene.tiles[0].scene.name for scene in scenes),
        splits=split_sizes(tiles, classes) if labels else {},
    )
    manifest.save(folder / MANIFEST_NAME)
    return manifest


def _result(scene: _TiledScene, manifest: Manifest) -> TileResult:
    notes = scene.notes
    missing = [
        f"no {name} in {split}"
        for split, size in manifest.splits.items()
        for name, pixels in size.pixels.items()
        if not pixels
    ]
    if missing:
        notes.warn(f"{', '.join(missing)}; label a larger area")
    result = TileResult(
        input=scene.input,
        output="",
        pixel_size=scene.pixel_size,
        bands=scene.imagery.bands,
        tile_size=manifest.tile_size,
        tiles=len(scene.tiles),
        notes=notes,
    )
    if manifest.kind is None:
        return result
    sizes = split_sizes(scene.tiles, manifest.classes)
    counts = {
        split: size.model_dump(exclude={"pixels"}, exclude_none=True)
        for split, size in sizes.items()
    }
    kept = sum(size.tiles for size in sizes.values())
    return replace(
        result,
        kind=manifest.kind,
        unlabelled_share=scene.unlabelled_share,
        tiles=kept,
        tiles_dropped_for_overlap=len(scene.tiles) - kept,
        train=counts["train"],
        val=counts["val"],
    )
