"""The records of `classify` as a CSV file that a spreadsheet opens safely.

Give each image a class.
"""

import csv
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import PositiveInt

from rsnas.batch.runner import Batching, lost_scene, workers
from rsnas.errors import RsnasError, UsageError, as_write_error
from rsnas.imagery.open import find_scenes, is_scene, scenes_in
from rsnas.inference.classifier import Classifier, ClassifyOptions, predict_images
from rsnas.inference.model import Model
from rsnas.records import Progress, Record, failed, silent, succeeded
from rsnas.utils.atomic import OutputGuard, staged_files
from rsnas.utils.paths import visible_entries
from rsnas.utils.threads import in_batches

# A cell that begins with one of these, or with its full-width form, is run as a formula.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class _NothingLabelledError(Exception):
    """Abandons the draft, so that an earlier table stays. The records say what failed."""


def written_to_csv(
    records: Iterator[Record], path: Path, top: int, overwrite: bool, model: Path
) -> Iterator[Record]:
    """Pass the records on. The file appears after the last of them."""
    if path.is_dir():
        raise RsnasError(f"{path}: is a folder, but a CSV file goes here; change -o")
    guard, statuses = OutputGuard(overwrite, [model]), set()
    ranked = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score")]
    try:
        with (
            suppress(_NothingLabelledError),
            staged_files(path.parent, [path.name], lambda: guard.check(path)) as folder,
            # Without the byte order mark, Excel reads names in the local code page.
            (folder / path.name).open("w", -1, "utf-8-sig", "backslashreplace", "") as file,
        ):
            table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            table.writerow(["input", "status", "label", "score", *ranked, "message"])
            for record in records:
                if record["status"] == "failed" and _is_same(record["input"], path):
                    OutputGuard(overwrite, [path]).protect_inputs(path)
                table.writerow(_row(record, top))
                statuses.add(record["status"])
                yield record
            if statuses == {"failed"}:
                raise _NothingLabelledError
    except OSError as error:
        raise as_write_error(error, path) or error from None


def _is_same(name: str, path: Path) -> bool:
    return os.path.realpath(name) == os.path.realpath(path)


def _row(record: Record, top: int) -> list[str | float]:
    best: list[str | float] = []
    for entry in record.get("top", ()):
        best += [_as_text(entry["label"]), round(entry["score"], 6)]
    message = record.get("error") or record.get("warning", "")
    return [
        _as_text(record["input"]),
        record["status"],
        *(best or [""] * 2 * top),
        _as_text(message),
    ]


def _as_text(cell: str) -> str:
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


_IMAGES_PER_TASK = 256  # on a cluster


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
        for path, probs, notes in predict_images(model, paths, self.options):
            if isinstance(probs, Exception):
                yield failed(path, probs)
                continue
            scores = probs.tolist()
            ranked = sorted(range(len(names)), key=scores.__getitem__, reverse=True)[: self.top]
            best = [{"label": names[index], "score": scores[index]} for index in ranked]
            yield succeeded(path, best[0] | {"top": best} | notes)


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
