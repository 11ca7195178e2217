"""Tell what kind of labels a file or folder holds, and open them."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rsnas.datasets.annotation_labels import AnnotationLabels, pair_annotations
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.label_encoding import scan_labels
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import LabelSource, RasterLabels
from rsnas.datasets.pairing import LabelFolder
from rsnas.datasets.vector_labels import SegmentLabels, VectorLabels
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.open import MASK_ENDING
from rsnas.utils.paths import Source, require_file
from rsnas.vector.annotations import AnnotatedImage, is_annotation_file, read_annotations
from rsnas.vector.reader import Polygons, is_vector, read_polygons, vectors_in

T = TypeVar("T")


def open_labels(path: Path, spec: LabelSpec, images: Sequence[Source] = ()) -> LabelSource:
    """Open a vector file, a Labelme or COCO file, a label image, or a folder of any of them.

    Args:
        path: The file or folder.
        spec: What the user says about the labels.
        images: The images that the labels are named after.
    """
    require_file(path)
    if is_annotation_file(path):
        annotated = read_annotations(path, spec.encoding)
        annotations_of = pair_annotations(path, annotated, len(images))
        return AnnotationLabels(path, spec, annotations_of=annotations_of, all_images=annotated)
    if is_vector(path):
        _check_encoding_applies(path, spec)
        polygons = read_polygons(path, spec.field, encoding=spec.encoding)
        return VectorLabels(path, spec, polygons_of=lambda image: polygons, all_files=[polygons])
    if path.is_dir():
        return _open_folder(path, spec, images)
    return _open_rasters(path, [path], spec, folder=None)


def is_placed_by_coordinates(path: Path) -> bool:
    """Return whether labels are one file that lies on the map, and so covers any scene there."""
    if not os.path.exists(path) or is_annotation_file(path):  # noqa: PTH110 (it never raises)
        return False
    if is_vector(path):
        return True
    if path.is_dir():
        return False
    with LabelRaster(path) as raster:
        return raster.grid.crs is not None


def _open_folder(path: Path, spec: LabelSpec, images: Sequence[Source]) -> LabelSource:
    raster_folder = LabelFolder(path)
    vector_folder = LabelFolder(path, vectors_in(path))
    rasters = [label for image in images for label in raster_folder.candidates(image)]
    vectors = [label for image in images for label in vector_folder.candidates(image)]
    if not vectors:
        return _open_rasters(path, rasters, spec, folder=raster_folder)
    if is_annotation_file(vectors[0]):
        return _open_annotation_folder(vector_folder, spec, images)
    if rasters and not spec.field:
        with LabelRaster(rasters[0]) as raster:
            is_segment_output = bool(raster.classes) and raster.path.name.endswith(MASK_ENDING)
            # Rasters that are named after the images may be the imagery itself.
            is_imagery = not is_segment_output and raster.looks_like_imagery()
        if not is_imagery:
            masks = _open_rasters(path, rasters, spec, folder=raster_folder)
            if is_segment_output:
                return SegmentLabels(masks, raster_folder, vector_folder)
            return masks
    return _open_vector_folder(vector_folder, spec, images)


def _open_rasters(
    path: Path, rasters: Sequence[Path], spec: LabelSpec, *, folder: LabelFolder | None
) -> RasterLabels:
    if spec.field:
        raise UsageError(
            f"--label-field is for vector labels, and {path} has none for these scenes"
        )
    _check_encoding_applies(path, spec)
    # A broken file in a folder fails only its own scene, when that is aligned.
    encoding = scan_labels(rasters, spec, path, skip_broken=folder is not None)
    return RasterLabels(path, encoding, folder)


def _open_vector_folder(
    folder: LabelFolder, spec: LabelSpec, images: Sequence[Source]
) -> VectorLabels:
    def polygons_of(image: Source) -> Polygons:
        file = folder.require(image)
        return read_polygons(file, spec.field, encoding=spec.encoding, may_be_empty=True)

    _check_encoding_applies(folder.path, spec)
    all_files = _readable(polygons_of, images)
    return VectorLabels(folder.path, spec, polygons_of=polygons_of, all_files=all_files)


def _open_annotation_folder(
    folder: LabelFolder, spec: LabelSpec, images: Sequence[Source]
) -> AnnotationLabels:
    def annotations_of(image: Source) -> AnnotatedImage:
        file = folder.require(image)
        return pair_annotations(file, read_annotations(file, spec.encoding), scene_count=1)(image)

    all_images = _readable(annotations_of, images)
    return AnnotationLabels(folder.path, spec, annotations_of=annotations_of, all_images=all_images)


def _readable(read: Callable[[Source], T], images: Sequence[Source]) -> Iterator[T]:
    """Yield the labels of each image. A broken file fails only its scene, when that is aligned."""
    errors = []
    for image in images:
        try:
            yield read(image)
        except RsnasError as error:
            errors.append(error)
    if len(errors) == len(images):
        raise errors[0]


def _check_encoding_applies(path: Path, spec: LabelSpec) -> None:
    if spec.encoding and not spec.field:
        raise UsageError(f"--encoding does not apply to {path} without --label-field; drop it")
