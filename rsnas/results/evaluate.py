"""The records of `rsnas evaluate`."""

from dataclasses import dataclass
from typing import Any

from rsnas.records import Record


@dataclass(frozen=True, kw_only=True)
class SegmentationScores(Record):
    """The metrics that `rsnas evaluate` gives a mask, polygons, a folder or a segmenter.

    A metric with nothing to count is null.

    Attributes:
        split: The split that a model was evaluated on.
        images: The number of images in it, or of a folder's scenes that have labels.
        extent: What defined the area over which one mask or polygon file was evaluated.
        unlabelled_share: The fraction of the predicted area that the ground truth does not cover.
        pixel_accuracy: The fraction of pixels with the right class.
        mean_iou: The mean IoU of the classes that are present or predicted. For buildings it
            is the two-class mean of building and background.
        iou: The IoU of each class.
        f1: The pixel F1 of each class.
        objects: For buildings, the `precision`, `recall` and `f1` of one-to-one matches at an
            IoU of 0.5, with the counts `hits` (true positives), `predicted` and `truth`.
    """

    split: str | None = None
    images: int | None = None
    extent: str | None = None
    unlabelled_share: float | None = None
    pixel_accuracy: float | None
    mean_iou: float | None
    iou: dict[str, float | None]
    f1: dict[str, float | None]
    objects: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class FootprintScores(SegmentationScores):
    """The metrics that `rsnas evaluate` adds for buildings.

    Attributes:
        boundary_iou: The IoU of the 1 m bands just inside the outlines.
        polis_m: The mean PoLiS distance between matched outlines, in metres.
        polis_px: The same in pixels, if their size is unknown.
        corner_ratio: The predicted corners for each true corner, over matched buildings.
        map: The file that `--map` wrote.
    """

    boundary_iou: float | None
    polis_m: float | None
    polis_px: float | None = None
    corner_ratio: float | None
    map: str | None = None

    def _json(self) -> dict[str, Any]:
        result = super()._json()
        if self.polis_px is not None:
            del result["polis_m"]
        return result


@dataclass(frozen=True, kw_only=True)
class ClassifierScores(Record):
    """The metrics that `rsnas evaluate` gives a classifier.

    Attributes:
        split: The split that was evaluated.
        images: The number of images in it.
        accuracy: The top-1 accuracy.
        top5_accuracy: The top-5 accuracy.
        mean_f1: The mean F1 of the classes in the ground truth.
        classes: The `precision`, `recall`, `f1` and `count` of each class.
        map: The file of the confusion matrix.
    """

    split: str
    images: int
    accuracy: float | None
    top5_accuracy: float | None
    mean_f1: float | None
    classes: dict[str, dict[str, Any]]
    map: str | None = None
