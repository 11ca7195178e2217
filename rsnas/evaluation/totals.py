"""Pool the comparisons of any number of scenes into one record."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from rsnas.card import Kind, LabelClass
from rsnas.datasets.labels import AlignedLabels
from rsnas.datasets.pairing import NoLabelsError
from rsnas.errors import RsnasError
from rsnas.evaluation.comparison import Comparison, MatchedBuildings
from rsnas.evaluation.inputs import GroundTruth, Prediction, open_prediction
from rsnas.evaluation.metrics import ConfusionMatrix, ratio
from rsnas.evaluation.objects import ObjectCounts, corner_counts, polis
from rsnas.imagery.grid import Grid
from rsnas.records import Notes, Progress
from rsnas.results.evaluate import FootprintScores, SegmentationScores

MapWriter = Callable[[Grid, MatchedBuildings, Notes], None]


class Totals:
    """The counts from which the metrics follow. So each pixel and each building weighs the same.

    Attributes:
        kind: That of the predictions.
        classes: Those of the predictions.
        images: The number of scenes that were added.
        notes: What goes into the record besides the metrics.
    """

    def __init__(self, kind: Kind, classes: tuple[LabelClass, ...]) -> None:
        self.kind = kind
        self.classes = classes
        self.images = 0
        self.notes = Notes()
        self._confusion = ConfusionMatrix(len(classes))
        self._predicted_pixels = 0
        self._boundary_intersection = 0
        self._boundary_union = 0
        self._objects = ObjectCounts()
        self._predicted_corners = 0
        self._true_corners = 0
        # The PoLiS distance of each match, by its unit: "m" or, without georeferencing, "px".
        self._polis: dict[str, list[float]] = {}

    def add(self, comparison: Comparison) -> None:
        """Count one scene."""
        self.images += 1
        self._confusion.matrix += comparison.confusion.matrix
        self._predicted_pixels += comparison.predicted_pixels
        self._boundary_intersection += comparison.boundary.intersection
        self._boundary_union += comparison.boundary.union
        if comparison.buildings:
            self._add_buildings(comparison.buildings, comparison)

    def scores(
        self, path: Path, *, extent: str | None = None, split: str | None = None
    ) -> SegmentationScores:
        """Return the record of `path`: of one prediction with its `extent`, or else of several."""
        pixel_scores = self._confusion.scores([label.name for label in self.classes])
        unlabelled_pixels = self._predicted_pixels - self._confusion.matrix.sum()
        scores = SegmentationScores(
            input=str(path),
            split=split,
            images=None if extent else self.images,
            extent=extent,
            unlabelled_share=ratio(unlabelled_pixels, self._predicted_pixels),
            pixel_accuracy=pixel_scores.pixel_accuracy,
            mean_iou=pixel_scores.mean_iou,
            iou=pixel_scores.iou,
            f1=pixel_scores.f1,
            objects=self._objects.to_record() if self.kind == "buildings" else None,
            notes=self.notes,
        )
        if self.kind != "buildings":
            return scores
        means = {unit: ratio(sum(values), len(values)) for unit, values in self._polis.items()}
        return FootprintScores(
            **{field.name: getattr(scores, field.name) for field in fields(scores)},
            boundary_iou=ratio(self._boundary_intersection, self._boundary_union),
            polis_m=means.get("m"),
            polis_px=None if "m" in means else means.get("px"),
            corner_ratio=ratio(self._predicted_corners, self._true_corners),
        )

    def _add_buildings(self, buildings: MatchedBuildings, comparison: Comparison) -> None:
        true = buildings.true[buildings.matches.truth]
        predicted = buildings.predicted[buildings.matches.predicted]
        self._objects += buildings.matches.counts
        self._predicted_corners += corner_counts(predicted).sum()
        self._true_corners += corner_counts(true).sum()
        distances = polis(true, predicted)
        unit = "m"
        if not comparison.has_pixel_size:
            # These metres come from an assumed pixel size, so they are turned back into pixels.
            distances /= comparison.to_meters.a
            unit = "px"
        self._polis.setdefault(unit, []).extend(distances.tolist())


def evaluate_predictions(
    source: Path,
    paths: Sequence[Path],
    truth: GroundTruth,
    *,
    write_map: MapWriter | None,
    progress: Progress,
) -> SegmentationScores:
    """Return the pooled metrics of masks or polygon files. Those without labels are left out.

    Args:
        source: The input: one such file, or their folder.
        paths: The files.
        truth: The ground truth.
        write_map: Gets the buildings of each file.
        progress: Called for each window.
    """
    totals = None
    unlabelled = []
    skipped_by_file = {}
    for path in paths:
        with open_prediction(path, truth) as prediction:
            if write_map and prediction.kind != "buildings":
                raise RsnasError(f"{path}: holds land cover, and --map shows buildings; drop --map")
            if totals is None:
                totals = Totals(prediction.kind, prediction.classes)
            elif prediction.classes != totals.classes:
                raise RsnasError(
                    f"{path}: has other classes than {paths[0]}; name the files to evaluate"
                )
            try:
                comparison, labels = _compare(prediction, truth, progress)
            except NoLabelsError as error:
                unlabelled.append(error)
                continue
        totals.add(comparison)
        if labels.features:
            skipped_by_file[labels.features.path] = labels.skipped
        if write_map and comparison.buildings:
            write_map(comparison.grid, comparison.buildings, totals.notes)

    assert totals
    if not totals.images:
        raise unlabelled[0]
    if unlabelled:
        totals.notes.warn(
            f"{len(unlabelled)} of {len(paths)} scenes have no labels, and are left out"
        )
    if skipped := sum(skipped_by_file.values()):
        totals.notes.add(labels_skipped=skipped)
    return totals.scores(source, extent=None if source.is_dir() else prediction.extent)


def _compare(
    prediction: Prediction, truth: GroundTruth, progress: Progress
) -> tuple[Comparison, AlignedLabels]:
    with truth.align(prediction) as (labels, lookup):
        report = partial(progress, f"evaluating {prediction.path.name}")
        comparison = Comparison(prediction, labels, lookup, progress=report)
    if not comparison.confusion.matrix.any():
        raise NoLabelsError(
            f"{truth.path}: labels none of the area of {prediction.path}; check that both show "
            "the same place and that each has the right CRS"
        )
    return comparison, labels
