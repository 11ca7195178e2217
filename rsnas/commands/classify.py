"""`rsnas classify`: a class for each image, as records and as a CSV file."""

import csv
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rsnas.batch.runner import Job, open_executor, shard_by_hash
from rsnas.commands.classify_model import check_image, open_classifier, with_model_file
from rsnas.config.commands.classify import ClassifyConfig
from rsnas.errors import RsnasError, as_write_error
from rsnas.imagery.open import iter_scenes
from rsnas.inference.classifier import Classifier, ImagePrediction, predict_images
from rsnas.records import Failure, Progress
from rsnas.results.classify import ClassifyResult
from rsnas.utils.atomic import OutputGuard, staged_files
from rsnas.utils.paths import Source

# A spreadsheet runs a cell that begins with one of these, or its full-width form, as a formula.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def classify(
    inputs: Iterable[Source], config: ClassifyConfig, progress: Progress
) -> Iterator[ClassifyResult | Failure]:
    """Yield a record for each image, in order. The CSV file appears after the last of them."""
    job = ClassifyJob(with_model_file(config))
    class_count = len(job.classifier.card.classes)
    sources = iter_scenes(inputs)
    if config.shard:
        sources = shard_by_hash(sources, config.shard)
    with open_executor(config.scheduler, progress) as execute:
        records = execute(job, sources)
        if config.output:
            guard = OutputGuard(overwrite=config.overwrite, inputs=[job.classifier.path])
            records = _copy_to_csv(records, config.output, min(config.top, class_count), guard)
        yield from records


@dataclass
class ClassifyJob(Job[ClassifyConfig, ClassifyResult]):
    """Classifies images in batches, on several threads."""

    INPUTS_PER_TASK = 256

    @cached_property
    def classifier(self) -> Classifier:
        """The classifier, which is loaded once for all images."""
        return open_classifier(self.config, self.local_device(self.config.device))

    def run(
        self, sources: Iterable[Source], progress: Progress
    ) -> Iterator[ClassifyResult | Failure]:
        """Yield a record for each image, in order."""
        config = self.config
        predictions = predict_images(
            self.classifier,
            sources,
            bands=config.bands,
            white_level=config.white_level,
            threads=config.threads,
        )
        for prediction in predictions:
            yield prediction if isinstance(prediction, Failure) else self._result(prediction)

    def _result(self, prediction: ImagePrediction) -> ClassifyResult | Failure:
        if not np.isfinite(prediction.probs).all():
            cause = "its probabilities are not numbers; check its values and the model"
            return Failure(input=str(prediction.source), error=f"{prediction.source}: {cause}")
        try:
            check_image(prediction, self.config)
        except RsnasError as error:
            return Failure.of(prediction.source, error)
        names = self.classifier.card.outputs
        probs = prediction.probs.tolist()
        ranked = sorted(range(len(names)), key=probs.__getitem__, reverse=True)
        return ClassifyResult(
            input=str(prediction.source),
            label=names[ranked[0]],
            score=probs[ranked[0]],
            top=[{"label": names[i], "score": probs[i]} for i in ranked[: self.config.top]],
            nodata_share=prediction.nodata_fraction or None,
            notes=prediction.notes,
        )


class _NothingClassifiedError(Exception):
    """Abandons the staged file, so that an earlier table stays. The records say what failed."""


def _copy_to_csv(
    records: Iterator[ClassifyResult | Failure], path: Path, top: int, guard: OutputGuard
) -> Iterator[ClassifyResult | Failure]:
    """Pass the records on, and write each as a row that a spreadsheet opens safely."""
    if path.is_dir():
        raise RsnasError(f"{path}: is a folder, but a CSV file goes here; change -o")
    runners_up = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score")]
    statuses = set()
    try:
        with (
            suppress(_NothingClassifiedError),
            staged_files(path.parent, [path.name], lambda: guard.check(path)) as staging,
            # Without the byte order mark, Excel reads names in the local code page.
            (staging / path.name).open(
                "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
            ) as file,
        ):
            table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            table.writerow(["input", "status", "label", "score", *runners_up, "message"])
            for record in records:
                if isinstance(record, Failure) and _is_same_file(record.input, path):
                    raise RsnasError(
                        f"{path}: writing here would replace the input {path}; change -o"
                    )
                table.writerow(_row(record, top))
                statuses.add(record.status)
                yield record
            if statuses == {"failed"}:
                raise _NothingClassifiedError
    except OSError as error:
        raise as_write_error(error, path) or error from None


def _is_same_file(name: str, path: Path) -> bool:
    return os.path.realpath(name) == os.path.realpath(path)


def _row(record: ClassifyResult | Failure, top: int) -> list[str | float]:
    row: list[str | float] = [_as_text(record.input), record.status]
    if isinstance(record, Failure):
        return [*row, *[""] * 2 * top, _as_text(record.error)]
    for entry in record.top:
        row += [_as_text(entry["label"]), round(entry["score"], 6)]
    return [*row, _as_text(record.get("warning", ""))]


def _as_text(cell: str) -> str:
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
