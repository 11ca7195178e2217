"""Score a classifier on a folder per class."""

from pathlib import Path

from rsnas.batch import Record
from rsnas.datasets.class_folders import (
    class_split_folders,
    hold_out,
    images_by_class,
    is_class_folders,
)
from rsnas.datasets.dataset import Split, scored_split
from rsnas.errors import RsnasError
from rsnas.inference.classifier import Classifier
from rsnas.progress import Progress
from rsnas.scoring.labels import LabelScores
from rsnas.workflows.classify import ClassifyOptions, answers


def score_classifier(
    model: Classifier, truth: Path, split: Split | None, picture: Path | None, progress: Progress
) -> Record:
    """Folders are matched to the model's classes by name, so the truth may lack some."""
    split_name, found = _truth(truth, split)
    names = model.card.outputs
    if unknown := [name for name in found if name not in names]:
        raise RsnasError(
            f"{truth}: has the class '{unknown[0]}', which {model.path} lacks; name the folders "
            f"as its classes: {', '.join(names[:12])}{', ...' * (len(names) > 12)}"
        )
    classes = {image: names.index(name) for name, images in found.items() for image in images}
    tally = LabelScores(len(names))
    for done, (image, chances, _) in enumerate(answers(model, classes, ClassifyOptions())):
        progress(f"scoring {model.path.name}", done / len(classes))
        if isinstance(chances, Exception):
            raise chances  # a score of only the readable images would pass for the whole set's
        tally.add(classes[image], chances)
    record = {"split": split_name, "images": len(classes)} | tally.scores(names)
    if picture:
        from rsnas.scoring.confusion_picture import draw_confusion  # matplotlib is slow to load

        draw_confusion(picture, tally.matrix, names)
        record["map"] = str(picture)
    return record


def _truth(path: Path, split: Split | None) -> tuple[str, dict[str, list[Path]]]:
    if not is_class_folders(path):
        raise RsnasError(
            f"{path}: a classifier is scored on a folder that holds a folder of images for each "
            "class; give one"
        )
    folders = class_split_folders(path)
    chosen, name = scored_split(path, folders, split)
    found = {}
    if chosen in folders:
        found = images_by_class(folders[chosen])
    elif chosen == "val" and "train" in folders:
        found = hold_out(images_by_class(folders["train"]))[1]
    if not any(found.values()):
        raise RsnasError(f"{path}: has no images in {chosen}/; choose another --split")
    return name, found
