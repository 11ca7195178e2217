"""Read the JSON of image annotation tools: Labelme's, for one image, and COCO, for many.

Both give shapes in the pixels of an image, each with the name of its class.
"""

import base64
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray
from PIL import Image

from rsnas.errors import MAX_TEXT_VECTOR_BYTES, RsnasError, first_line, require_size
from rsnas.vector.layer import Layer, encoding_error
from rsnas.vector.reader import Polygons

# The format is told from the first keys, because a GeoJSON file may be too large to parse.
_HEAD_BYTES = 2**16
_FIRST_LIST = re.compile(rb'"(shapes|images|annotations|categories|features|coordinates)"\s*:\s*\[')
_GEOJSON_LISTS = (b"features", b"coordinates")


@dataclass(frozen=True)
class AnnotatedImage:
    """The annotations of one image.

    Attributes:
        path: The JSON file.
        image_name: The image's path, as that file gives it, with forward slashes.
        size: The width and height of the image that was annotated; None if the file omits them.
        names: The class name of each shape.
        shapes: The JSON object of each shape.
        to_geometry: Converts such an object.
    """

    path: Path
    image_name: str
    size: tuple[int, int] | None
    names: list[str]
    shapes: list[dict[str, Any]]
    to_geometry: Callable[[dict[str, Any]], shapely.Geometry]

    def polygons(self) -> Polygons:
        """Return the shapes in the image's pixels, with their class names as values."""
        with _refusing_malformed(self.path, f"a shape of {self.image_name}"):
            geometry = np.array([self.to_geometry(shape) for shape in self.shapes], object)
        return Polygons.of(Layer(geometry, None, np.array(self.names, object)), self.path)


def is_annotation_file(path: Path) -> bool:
    """Return whether a file is Labelme or COCO JSON."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        first_list = _FIRST_LIST.search(file.read(_HEAD_BYTES))
    return first_list is not None and first_list[1] not in _GEOJSON_LISTS


def read_annotations(path: Path, encoding: str | None) -> list[AnnotatedImage]:
    """Read a Labelme or COCO file, whose text is UTF-8 unless `encoding` is given."""
    require_size(path, MAX_TEXT_VECTOR_BYTES, "divide it between several files")
    try:
        text = path.read_text(encoding=encoding or "UTF-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise encoding_error(path, encoding or "UTF-8") from error
    with _refusing_malformed(path, "its Labelme or COCO JSON"):
        document = json.loads(text)
        if "shapes" in document:
            return [_labelme_image(document, path)]
        return _coco_images(document, path)


@contextmanager
def _refusing_malformed(path: Path, part: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OSError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise RsnasError(f"{path}: {part} cannot be read ({cause}); export it again") from error


def _labelme_image(document: dict[str, Any], path: Path) -> AnnotatedImage:
    return AnnotatedImage(
        path=path,
        image_name=(document.get("imagePath") or path.name).replace("\\", "/"),
        size=_size(document.get("imageWidth"), document.get("imageHeight")),
        names=[str(shape["label"] or "") for shape in document["shapes"]],
        shapes=document["shapes"],
        to_geometry=_labelme_geometry,
    )


def _coco_images(document: dict[str, Any], path: Path) -> list[AnnotatedImage]:
    # Some exporters write an ID as a number in one list, and as text in another.
    name_of = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    shapes_of = defaultdict(list)
    for shape in document["annotations"]:
        shapes_of[str(shape["image_id"])].append(shape)
    return [
        AnnotatedImage(
            path=path,
            image_name=image["file_name"].replace("\\", "/"),
            size=_size(image.get("width"), image.get("height")),
            names=[name_of[str(shape["category_id"])] for shape in shapes_of[str(image["id"])]],
            shapes=shapes_of[str(image["id"])],
            to_geometry=_coco_geometry,
        )
        for image in document["images"]
    ]


def _size(width: Any, height: Any) -> tuple[int, int] | None:
    return (int(width), int(height)) if width and height else None


def _labelme_geometry(shape: dict[str, Any]) -> shapely.Geometry:
    points = _points(shape["points"])
    shape_type = shape.get("shape_type")
    if shape_type == "rectangle" and len(points) == 2:
        return shapely.box(*points.ravel())
    if shape_type == "circle":
        center, rim = points
        return shapely.Point(center).buffer(math.dist(center, rim))
    if shape_type == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as mask:
            return _trace(np.array(mask.convert("L")) > 0, *points.min(axis=0).astype(int))
    if shape_type in ("line", "linestrip") and len(points) > 1:
        return shapely.LineString(points)
    return shapely.MultiPoint(points) if shape_type == "points" else _polygon(points)


def _coco_geometry(shape: dict[str, Any]) -> shapely.Geometry:
    segmentation = shape.get("segmentation")
    if not segmentation:
        raise ValueError("it has a bounding box, but no segmentation")
    if isinstance(segmentation, dict):
        return _trace(_decode_run_lengths(segmentation))
    rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return shapely.GeometryCollection([_polygon(_points(ring)) for ring in rings])


def _points(coordinates: Any) -> NDArray[np.float64]:
    points = np.array(coordinates, float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points


def _polygon(points: NDArray[np.float64]) -> shapely.Geometry:
    return shapely.Polygon(points) if len(points) > 2 else shapely.MultiPoint(points)


def _trace(mask: NDArray[np.bool_], left: int = 0, top: int = 0) -> shapely.Geometry:
    """Return the outline of a mask whose first pixel lies at `left`, `top` in the image."""
    transform = Affine.translation(left, top)
    shapes = rasterio.features.shapes(mask.astype(np.uint8), mask, transform=transform)
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])


def _decode_run_lengths(segmentation: dict[str, Any]) -> NDArray[np.bool_]:
    """Decode COCO's runs of 0 and 1, which go down the columns, to a mask of shape (H, W)."""
    height, width = segmentation["size"]
    runs = segmentation["counts"]
    if isinstance(runs, str):
        runs = _decompress_run_lengths(runs)
    if sum(runs) != height * width:
        raise ValueError("its run lengths do not fill its size")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _decompress_run_lengths(text: str) -> list[int]:
    """Decode COCO's signed LEB128 variant, which is too short to need a compiled dependency.

    Each character, less 48, holds five bits of a number, and a sixth that says that more follow.
    From the fourth on, a number is the difference from the run that is two earlier.
    """
    runs: list[int] = []
    number = 0
    shift = 0
    for character in text:
        bits = ord(character) - 48
        number |= (bits & 0x1F) << shift
        shift += 5
        if bits & 0x20:
            continue
        if bits & 0x10:
            number -= 1 << shift
        runs.append(number + (runs[-2] if len(runs) > 2 else 0))
        number = 0
        shift = 0
    return runs
