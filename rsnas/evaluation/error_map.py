"""The map of `rsnas evaluate --map`: matched buildings as a layer, or drawn over the imagery."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.warp import reproject

from rsnas.errors import RsnasError
from rsnas.evaluation.comparison import MatchedBuildings
from rsnas.evaluation.objects import PolygonArray
from rsnas.imagery.bands import choose_bands
from rsnas.imagery.grid import Grid, crs_transformer, transform_geometries
from rsnas.imagery.render import Outlines, Rgb, RgbImage, add_legend, draw_polygons, true_color
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import AreaView, ResampledScene
from rsnas.records import Notes
from rsnas.vector.annotations import is_annotation_file
from rsnas.vector.features import FieldType, Schema
from rsnas.vector.fields import Fields, read_fields
from rsnas.vector.style import categorized_style
from rsnas.vector.writer import feature_writer

_FIELDS: dict[str, FieldType] = {
    "id": "integer",
    "class": "text",
    "area_m2": "real",
    "iou": "real",
    "cut": "boolean",
}
_MIN_SIDE = 768
_MAX_SIDE = 4096
# A narrower picture is padded, so that its legend fits.
_MIN_WIDTH = 256
_BLANK_GRAY = 110
_FILL_OPACITY = 0.35
_IGNORED_BRIGHTNESS = 0.45
# Two grids without a CRS are taken to use the same coordinates, and GDAL needs a name for those.
_ANY_CRS = CRS.from_epsg(3857)


class _Outcome(NamedTuple):
    """The buildings with one outcome of matching.

    Attributes:
        name: Their class in a layer.
        caption: Their name in a legend.
        color: Their colour in both.
        polygons: In the grid's pixels.
        truth: The index of each one's true building, or -1.
        iou: Each one's IoU with its match, or NaN.
    """

    name: str
    caption: str
    color: Rgb
    polygons: PolygonArray
    truth: NDArray[np.intp]
    iou: NDArray[np.float64]


def write_error_layer(path: Path, grid: Grid, buildings: MatchedBuildings, notes: Notes) -> None:
    """Write the buildings with their outcome as `class`, and with the ground truth's own fields."""
    outcomes = _outcomes(buildings, grid)
    # Clipping can split a polygon, and leave lines or points beside it.
    polygons = np.concatenate([outcome.polygons for outcome in outcomes])
    parts, rows = shapely.get_parts(polygons, return_index=True)
    has_area = shapely.area(parts) > 0
    parts, rows = parts[has_area], rows[has_area]
    names = np.array([outcome.name for outcome in outcomes for _ in outcome.polygons], object)
    attributes = {
        "id": np.arange(len(parts)) + 1,
        "class": names[rows],
        "area_m2": (shapely.area(parts) * (grid.pixel_area or np.nan)).round(2),
        "iou": np.concatenate([outcome.iou for outcome in outcomes])[rows].round(3),
        "cut": ~shapely.contains_properly(grid.window.box(), parts),
    }
    fields = Fields({}, {})
    source = buildings.true_features
    if source and not is_annotation_file(source.path):
        try:
            fields = read_fields(source.path).avoiding(_FIELDS, "truth_")
        except RsnasError as error:
            notes.warn(f"the map lacks the fields of {error}")
        truth = np.concatenate([outcome.truth for outcome in outcomes])[rows]
        attributes |= fields.take(np.append(source.rows, -1)[truth])
    style = categorized_style("class", {outcome.name: outcome.color for outcome in outcomes})
    with feature_writer(path, Schema(grid.crs, _FIELDS | fields.types, style=style)) as write:
        write(grid.to_map(parts), attributes)


def draw_error_map(
    path: Path, grid: Grid, buildings: MatchedBuildings, imagery: Scene | None
) -> None:
    """Write a PNG of the tinted buildings over the imagery, or over grey without it.

    The ground that was not evaluated is darkened.
    """
    side = max(grid.window.shape)
    scale = np.clip(side, _MIN_SIDE, _MAX_SIDE) / side
    canvas = grid.resized(max(round(grid.width * scale), 1), max(round(grid.height * scale), 1))
    image = np.full((*canvas.window.shape, 3), _BLANK_GRAY, np.uint8)
    if imagery:
        _draw_imagery(image, canvas, imagery)

    def covered_by(polygons: PolygonArray) -> NDArray[np.bool_]:
        mask = np.zeros(canvas.window.shape, np.uint8)
        draw_polygons(mask, polygons, scale, (1, 1, 1), filled=True)
        return mask > 0

    is_ignored = covered_by(buildings.ignored)
    image[is_ignored] = image[is_ignored] * _IGNORED_BRIGHTNESS
    hits, misses, false_finds, unlabelled = _outcomes(buildings, grid)
    for outcome in (hits, false_finds, misses):
        inside = covered_by(outcome.polygons)
        tint = np.multiply(outcome.color, _FILL_OPACITY)
        image[inside] = image[inside] * (1 - _FILL_OPACITY) + tint
    outlines = Outlines(canvas.window.shape, scale)
    # A false negative often lies under a false positive that merged or split it.
    for outcome in (unlabelled, hits, false_finds, misses):
        outlines.add(outcome.polygons, outcome.color)

    padding = ((0, 0), (0, max(_MIN_WIDTH - canvas.width, 0)), (0, 0))
    image = np.pad(outlines.over(image), padding, constant_values=255)
    listed = [hits, misses, false_finds, *([unlabelled] if len(unlabelled.polygons) else [])]
    legend = {f"{each.caption}: {len(each.polygons):,}": each.color for each in listed}
    Image.fromarray(add_legend(image, legend)).save(path)


def _outcomes(buildings: MatchedBuildings, grid: Grid) -> list[_Outcome]:
    """Return the true positives, false negatives, false positives, and unjudged predictions."""

    def outcome(name: str, caption: str, color: Rgb, polygons: PolygonArray) -> _Outcome:
        in_pixels = transform_geometries(polygons, ~grid.metric_transform)
        count = len(polygons)
        return _Outcome(name, caption, color, in_pixels, np.full(count, -1), np.full(count, np.nan))

    true, predicted, matches = buildings.true, buildings.predicted, buildings.matches
    hits = outcome("hit", "true positives", (80, 255, 80), predicted[matches.predicted])
    misses = outcome("miss", "false negatives", (0, 160, 255), true[matches.false_negatives])
    return [
        hits._replace(truth=matches.truth, iou=matches.iou),
        misses._replace(truth=matches.false_negatives),
        outcome(
            "false find", "false positives", (255, 40, 200), predicted[matches.false_positives]
        ),
        outcome("unlabelled", "on unlabelled ground", (220, 220, 220), buildings.unlabelled),
    ]


def _draw_imagery(image: RgbImage, canvas: Grid, scene: Scene) -> None:
    """Draw, in place, the part of a scene that lies on the grid of an image."""
    extent = canvas.to_map(canvas.window.box())
    has_crs = bool(canvas.crs and scene.grid.crs)
    if has_crs:
        transformer = crs_transformer(canvas.crs, scene.grid.crs, scene.path)
        extent = shapely.transform(extent, transformer.transform, interleaved=False)
    area = scene.grid.to_pixels(extent).envelope & scene.grid.window.box()
    if not area.area:
        raise RsnasError(f"{scene.path}: shows another place than the prediction; check --image")
    view: Scene = AreaView(choose_bands(scene, None), area)
    scale = max(canvas.window.shape) / max(view.grid.window.shape)
    if scale < 1:
        width, height = (max(round(side * scale), 1) for side in view.grid.window.shape[::-1])
        view = ResampledScene(view, view.grid.resized(width, height))
    colors = true_color(view.read(view.grid.window), view.bands, view.values())
    bands = np.ascontiguousarray(image.transpose(2, 0, 1))
    # rasterio takes an identity transform for none, so both are given relative to a far origin.
    shift = Affine.identity() if has_crs else Affine.translation(1e3, 1e3)
    reproject(
        np.ascontiguousarray(colors.transpose(2, 0, 1)),
        bands,
        src_transform=shift @ view.grid.transform,
        src_crs=scene.grid.crs if has_crs else _ANY_CRS,
        dst_transform=shift @ canvas.transform,
        dst_crs=canvas.crs if has_crs else _ANY_CRS,
        resampling=Resampling.bilinear,
        init_dest_nodata=False,
    )
    image[:] = bands.transpose(1, 2, 0)
