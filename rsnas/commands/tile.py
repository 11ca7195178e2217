"""`rsnas tile`: scenes, with or without labels, to a dataset of tiles."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rsnas.batch.cache import OutputCache
from rsnas.batch.fingerprint import content_digest
from rsnas.batch.names import output_stems
from rsnas.batch.runner import Executor, open_executor, refuse_name_clashes
from rsnas.commands.tile_job import TiledScene, TileJob, UnlabelledScene
from rsnas.config.commands.tile import TileConfig
from rsnas.datasets.adjacency import group_adjacent
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_files import is_placed_by_coordinates, open_labels
from rsnas.datasets.labels import LabelSource
from rsnas.datasets.pairing import exclude_label_images
from rsnas.datasets.segmentation import MANIFEST_NAME, Manifest
from rsnas.datasets.splits import choose_tile_size
from rsnas.datasets.tiling import (
    TILE_FOLDERS,
    split_sizes,
    split_tiles,
    write_contact_sheet,
)
from rsnas.errors import RsnasError
from rsnas.imagery.open import iter_scenes
from rsnas.imagery.preprocess import merge_imagery_specs
from rsnas.records import Failure, Progress
from rsnas.results.tile import TileResult
from rsnas.utils.atomic import removed_if_unused, scratch_folder
from rsnas.utils.paths import Source, absolute
from rsnas.vector.reader import read_polygons

_CONTACT_SHEET_NAME = "contact-sheet.png"
_DATASET_ENTRIES = (MANIFEST_NAME, _CONTACT_SHEET_NAME, "train", "val", "images")


def tile(
    inputs: Iterable[Source], config: TileConfig, progress: Progress
) -> Iterator[TileResult | Failure]:
    """Write one dataset from all the scenes that can be used, then yield a record for each.

    Under one map of labels, adjacent chips are one scene, which the first of them stands for.
    """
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

    scenes = [[source] for source in sources]
    if len(sources) > 1 and config.labels and is_placed_by_coordinates(config.labels):
        scenes = group_adjacent(sources)
    write = partial(_write_dataset, scenes, config, label_spec, progress)
    try:
        with removed_if_unused(config.output):
            records = cache.produce(
                write, TileResult, names=_DATASET_ENTRIES, source=None, content=content
            )
    except _NoDatasetError as error:
        records = error.args[0]
    for (source, *_), record in zip(scenes, records, strict=True):
        if isinstance(record, TileResult):
            record = replace(record, input=str(source), output=str(config.output))
        yield record


class _NoDatasetError(Exception):
    """Abandons the staging folder, so that an earlier dataset stays. It holds the failures."""


def _write_dataset(
    parts: Sequence[list[Source]],
    config: TileConfig,
    label_spec: LabelSpec,
    progress: Progress,
    folder: Path,
) -> list[TileResult | Failure]:
    sources = [first for first, *_ in parts]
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
            stems=dict(zip(map(absolute, sources), stems, strict=True)),
            parts=dict(zip(map(absolute, sources), parts, strict=True)),
            tile_size=config.size,
        )
        records = _cut_dataset(job, execute, sources, stems=stems)
        scenes = [record for record in records if isinstance(record, TiledScene)]
        if not scenes:
            raise _NoDatasetError(records)
        if any(map(_has_failed, records)) and _would_lose_work(scenes, config):
            raise _NoDatasetError([_withheld(record, config.output) for record in records])
        for scene in scenes:
            _move_tiles(scene.folder, folder)

    manifest = _finish_dataset(folder, scenes, labels, config)
    return [_result(record, manifest) for record in records]


def _has_failed(record: TiledScene | Failure) -> bool:
    return isinstance(record, Failure) and not isinstance(record, UnlabelledScene)


def _would_lose_work(scenes: Sequence[TiledScene], config: TileConfig) -> bool:
    """Return whether the dataset of a run in which some scene failed must not be committed.

    Only `--skip-existing` may replace a dataset then, and only by one that has all its scenes.
    """
    path = config.output / MANIFEST_NAME
    if not path.exists():
        return False
    if not config.skip_existing:
        return True
    names = Counter(name for scene in scenes for name in scene.file_names)
    return not Counter(Manifest.load(path).scenes) <= names


def _withheld(record: TiledScene | Failure, output: Path) -> Failure:
    if isinstance(record, Failure) and _has_failed(record):
        return record
    return Failure(
        input=record.input,
        error=f"{record.input}: was not written, since another scene failed, and the dataset in "
        f"{output} is kept; repair or leave out that scene, or change -o",
    )


def _cut_dataset(
    job: TileJob, execute: Executor, sources: Sequence[Source], *, stems: Sequence[str]
) -> list[TiledScene | Failure]:
    """Cut all scenes, and again into smaller tiles if fewer had labels than the size counted on."""
    records = list(refuse_name_clashes(sources, partial(_cut_scenes, job, execute), stems))
    tiles = [tile for record in records if isinstance(record, TiledScene) for tile in record.tiles]
    if job.tile_size or not tiles or not any(isinstance(r, UnlabelledScene) for r in records):
        return records
    size = choose_tile_size(sum(tile.class_pixels.sum() for tile in tiles))
    if size >= tiles[0].window.width:
        return records
    return _cut_dataset(replace(job, tile_size=size), execute, sources, stems=stems)


def _cut_scenes(
    job: TileJob, execute: Executor, sources: Iterable[Source]
) -> Iterator[TiledScene | Failure]:
    """Cut scenes one by one until one succeeds, and then the rest with its size and bands."""
    remaining = iter(sources)
    for source in remaining:
        (record,) = execute(job, [source])
        yield record
        if isinstance(record, TiledScene):
            job = replace(job, tile_size=record.tile_size, bands=record.imagery.bands)
            yield from execute(job, remaining)


def _move_tiles(source: Path, dataset: Path) -> None:
    for file in source.glob("*/*"):
        (dataset / file.parent.name).mkdir(exist_ok=True)
        file.rename(dataset / file.relative_to(source))


def _finish_dataset(
    folder: Path, scenes: Sequence[TiledScene], labels: LabelSource | None, config: TileConfig
) -> Manifest:
    """Split the tiles into training and validation, and write the contact sheet and manifest."""
    tiles = [tile for scene in scenes for tile in scene.tiles]
    classes = labels.classes if labels else ()
    sizes = {}
    if labels:
        split_tiles(tiles, folder, val_fraction=config.val_share, seed=config.seed)
        sizes = split_sizes(tiles, classes, share_ids=is_placed_by_coordinates(labels.path))
        for name in TILE_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
    write_contact_sheet(folder / _CONTACT_SHEET_NAME, tiles, classes, folder=folder)
    manifest = Manifest(
        kind=labels.kind if labels else None,
        classes=classes,
        imagery=merge_imagery_specs([scene.imagery for scene in scenes]),
        tile_size=scenes[0].tile_size,
        scenes=tuple(name for scene in scenes for name in scene.file_names),
        splits=sizes,
    )
    manifest.save(folder / MANIFEST_NAME)
    return manifest


def _result(scene: TiledScene | Failure, manifest: Manifest) -> TileResult | Failure:
    notes = scene.notes
    if isinstance(scene, UnlabelledScene):
        notes.warn("has no labels, so it is left out")
        return TileResult(
            input=scene.input,
            status="skipped",
            output="",
            pixel_size=None,
            bands=manifest.imagery.bands,
            tile_size=manifest.tile_size,
            tiles=0,
            notes=notes,
        )
    if isinstance(scene, Failure):
        return scene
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
