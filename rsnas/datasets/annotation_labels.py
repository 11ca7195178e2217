"""Labels from Labelme or COCO files, whose shapes are drawn on whole images."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX
from rsnas.datasets.classes import (
    LabelSpec,
    background_index,
    class_key,
    classes_from_names,
    distinct_names,
)
from rsnas.datasets.labels import AlignedLabels, LabelSource, labelled_area_on
from rsnas.datasets.pairing import LabelFolder, NoLabelsError
from rsnas.datasets.vector_labels import AlignedPolygons, class_indices
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.grid import Grid
from rsnas.records import Notes
from rsnas.utils.paths import Source, stem
from rsnas.vector.annotations import AnnotatedImage
from rsnas.vector.reader import Polygons

_BACKGROUND, _BUILDING = (label.name for label in BUILDING_CLASSES)

_log = logging.getLogger(__name__)


class AnnotationLabels(LabelSource):
    """Named shapes in the pixels of each image. The rest of an image is background.

    Shapes of one name are buildings, and shapes of several names are land cover.

    Args:
        path: The label file or folder.
        spec: What the user says about the labels.
        annotations_of: Returns the annotations of an image.
        all_images: The annotations of every image, in which the classes are found.
    """

    def __init__(
        self,
        path: Path,
        spec: LabelSpec,
        *,
        annotations_of: Callable[[Source], AnnotatedImage],
        all_images: Iterable[AnnotatedImage],
    ) -> None:
        if spec.field:
            raise UsageError(f"--label-field does not apply to {path}, whose shapes have names")
        texts = [name for image in all_images for name in image.names]
        names = [name for name in distinct_names(texts) if class_key(name) != _BACKGROUND]
        self.path = path
        self.kind = spec.kind or ("buildings" if len(names) < 2 else "cover")
        self.notes = Notes()
        self._annotations_of = annotations_of
        if self.kind == "buildings":
            self.classes = BUILDING_CLASSES
            self._index_of = _building_indices(texts, names)
        else:
            self.classes = spec.classes or classes_from_names([_BACKGROUND, *names])
            self._index_of = class_indices(texts, self.classes, path)
        _log.info("%s: annotations of %s, in %d classes", path, self.kind, len(self.classes))

    @contextmanager
    def align(
        self, image: Source, native: Grid, grid: Grid, area: Polygons | None = None
    ) -> Iterator[AlignedLabels]:
        """Place an image's shapes on `grid`."""
        annotations = self._annotations_of(image)
        if annotations.size not in (None, (native.width, native.height)):
            assert annotations.size
            width, height = annotations.size
            raise RsnasError(
                f"{annotations.path}: was drawn on {width} x {height} pixels, but {image} is "
                f"{native.width} x {native.height}; give the image that was annotated"
            )
        in_native_pixels = replace(grid, transform=~native.transform @ grid.transform, crs=None)
        aligned = AlignedPolygons(
            annotations.polygons(),
            in_native_pixels,
            index_of=self._index_of,
            outside=background_index(self.classes),
            kind=self.kind,
        )
        self.notes = aligned.notes
        if area:
            aligned.area = labelled_area_on(area, grid, image)
        yield aligned


def pair_annotations(
    path: Path, annotated: Sequence[AnnotatedImage], scene_count: int
) -> Callable[[Source], AnnotatedImage]:
    """Return a function that finds a scene among the images of the file `path`, by its name."""
    by_name = {path / entry.image_name.lstrip("/"): entry for entry in annotated}
    folder = LabelFolder(path, by_name)

    def annotations_of(image: Source) -> AnnotatedImage:
        # Naming one image's file for one scene pairs them, even if either was renamed.
        if len(annotated) == 1 and scene_count == 1:
            return annotated[0]
        name = folder.find(image)
        if name is None:
            raise NoLabelsError(
                f"{image}: {path} lists no image named {stem(image)}; annotate it, or leave it out"
            )
        return by_name[name]

    return annotations_of


def _building_indices(texts: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Take the shapes with "building" in their name or, if there are none, all of them."""
    keys = {class_key(name) for name in names}
    buildings = {key for key in keys if _BUILDING in key} or keys
    return {
        text: int(class_key(text) in buildings) if class_key(text) else IGNORE_INDEX
        for text in set(texts)
    }
