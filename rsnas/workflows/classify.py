"""Give each image a class."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from rsnas.batch import Batching, Record, failed, succeeded
from rsnas.card import Device
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.fitting import BandChoice
from rsnas.imagery.listing import visible_entries
from rsnas.imagery.opening import is_scene, scenes_in
from rsnas.imagery.scene import Patch
from rsnas.imagery.small import opening_many
from rsnas.imagery.squares import read_image
from rsnas.inference.classifier import Classifier
from rsnas.inference.model import Model
from rsnas.parallel import available_cores, in_batches, map_ahead
from rsnas.progress import Progress, silent
from rsnas.workflows.label_table import written_to_csv
from rsnas.workflows.scenes import find_scenes
from rsnas.workflows.spreading import lost_scene, workers

_IMAGES_PER_TASK = 256  # on a cluster
_MAX_SHARE_PIXELS = 3 * 2**19  # that a thread reads before it runs them
_MAX_REDUCTION = 8  # beyond this, an image is likelier a scene than a picture of one class


@dataclass(frozen=True)
class ClassifyOptions:
    bands: BandChoice | None = None
    device: Device = "auto"
    threads: PositiveInt | None = None


class Answer(NamedTuple):
    path: Path
    chances: NDArray[np.float32] | RsnasError | OSError
    notes: Record


def classify(
    inputs: Iterable[Path],
    model: Path,
    output: Path | None = None,
    top: PositiveInt = 3,
    options: ClassifyOptions = ClassifyOptions(),
    overwrite: bool = False,
    progress: Progress = silent,
    batching: Batching = Batching(),
) -> Iterator[Record]:
    """Yield a record for each image, in order. `output` is a CSV file that also gets them."""
    if batching.skip_existing:
        raise UsageError(
            "--skip-existing is for --grid: checking an image takes as long as classifying it"
        )
    job = _Labelling(model, top, options)
    loaded = Classifier(Model(model, "cpu" if batching.scheduler else options.device))
    paths = _images(inputs)
    paths = batching.shard.of_stream(paths) if batching.shard else paths

    def records() -> Iterator[Record]:
        if batching.scheduler is None:
            yield from job.records(loaded, paths)
            return
        with workers(batching.scheduler, progress) as pool:
            for batch in pool.map(job, in_batches(paths, _IMAGES_PER_TASK), _lost):
                yield from batch

    if output is None:
        return records()
    return written_to_csv(records(), output, min(top, len(loaded.card.classes)), overwrite, model)


def answers(model: Classifier, paths: Iterable[Path], options: ClassifyOptions) -> Iterator[Answer]:
    """In order. Each thread reads some images and runs them, so no core waits for another."""

    def answer(batch: list[Path]) -> list[Answer]:
        with opening_many():
            read = [_read(model, path, options.bands) for path in batch]
        chances = iter(model.classify([patch for patch, _ in read if isinstance(patch, Patch)]))
        return [
            Answer(
                path, _checked(path, next(chances)) if isinstance(patch, Patch) else patch, notes
            )
            for path, (patch, notes) in zip(batch, read, strict=True)
        ]

    threads = options.threads or available_cores()
    with closing(map_ahead(answer, _shares(paths, model, threads), threads)) as batches:
        for batch in batches:
            yield from batch


def _shares(paths: Iterable[Path], model: Classifier, threads: int) -> Iterator[list[Path]]:
    """Small at first, so that a few images reach every core. Long ones contend less for the GIL."""
    remaining, most = iter(paths), _MAX_SHARE_PIXELS // model.input_size**2 // model.batch_size
    sizes = (model.batch_size * max(min(turn // threads + 1, most), 1) for turn in count())
    return takewhile(bool, (list(islice(remaining, size)) for size in sizes))


@dataclass
class _Labelling:
    model: Path
    top: int
    options: ClassifyOptions

    @cached_property
    def _loaded(self) -> Classifier:
        return Classifier(Model(self.model, self.options.device))

    def __call__(self, paths: list[Path], progress: Progress) -> list[Record]:
        return list(self.records(self._loaded, paths))

    def records(self, model: Classifier, paths: Iterable[Path]) -> Iterator[Record]:
        names = model.card.outputs
        for path, chances, notes in answers(model, paths, self.options):
            if isinstance(chances, Exception):
                yield failed(path, chances)
                continue
            scores = chances.tolist()
            ranked = sorted(range(len(names)), key=scores.__getitem__, reverse=True)[: self.top]
            best = [{"label": names[index], "score": scores[index]} for index in ranked]
            yield succeeded(path, best[0] | {"top": best} | notes)


def _read(
    model: Classifier, path: Path, bands: BandChoice | None
) -> tuple[Patch | RsnasError | OSError, Record]:
    try:
        patch, notes = read_image(path, model.card.imagery, model.input_size, bands)
        if not (imagery := int(np.count_nonzero(patch.valid))):
            raise RsnasError(f"{path}: is all nodata; check the file and its nodata value")
    except UsageError:
        raise
    except (RsnasError, OSError) as error:
        if isinstance(error, RsnasError) and path.is_dir() and not is_scene(path):
            return RsnasError(f"{path}: the folder holds no images; check the path"), {}
        return error, {}
    if imagery < patch.valid.size:
        notes["nodata_share"] = 1 - imagery / patch.valid.size
    if min(notes.pop("shape")) > _MAX_REDUCTION * model.image_size:
        notes["warning"] = "far larger than the training images; --grid classifies it cell by cell"
    elif "stretched" in notes:
        notes["warning"] = (
            "not of the model's type, so its brightness is guessed; convert the images"
        )
    return patch, notes


def _checked(path: Path, chances: NDArray[np.float32]) -> NDArray[np.float32] | RsnasError:
    if np.isfinite(chances).all():
        return chances
    return RsnasError(f"{path}: its values overflow the model; check its nodata value")


def _lost(paths: list[Path], error: RsnasError) -> list[Record]:
    return [lost_scene(path, error) for path in paths]


def _images(inputs: Iterable[Path]) -> Iterator[Path]:
    """Like `find_scenes`, but a folder of folders is listed one of them at a time."""
    for path in inputs:
        found = _images_below(path) if _is_tree(path) else find_scenes([path])
        yield next(found, path)  # an empty folder stays, to be refused
        yield from found


def _images_below(tree: Path) -> Iterator[Path]:
    for folder in filter(Path.is_dir, visible_entries(tree)):
        if _is_tree(folder):
            yield from _images_below(folder)
        elif (found := list(find_scenes([folder]))) != [folder] or scenes_in(folder) == [folder]:
            yield from found


def _is_tree(path: Path) -> bool:
    """Whether a folder holds no scene or link of its own."""
    try:
        with os.scandir(path) as entries:
            return not any(
                entry.is_symlink() or (entry.is_file() and is_scene(Path(entry.path)))
                for entry in entries
            )
    except (OSError, ValueError):
        return False
