"""What `rsnas evaluate --map` writes: a map of matched buildings, or a confusion matrix."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rsnas.evaluation.objects import PolygonArray
from rsnas.imagery.grid import Grid
from rsnas.imagery.render import draw_polygons
from rsnas.vector.features import Footprints
from rsnas.vector.writer import layer_writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRUE_POSITIVE_COLOR = (0, 158, 115)
_FALSE_NEGATIVE_COLOR = (0, 114, 178)
_FALSE_POSITIVE_COLOR = (230, 159, 0)
_OUTLINE_COLOR = (0, 0, 0)
# These two follow the order of the fields of `MatchedPolygons`.
_LAYER_CLASSES = ("hit", "miss", "false find")
_LEGEND = {
    "true positives": _TRUE_POSITIVE_COLOR,
    "false negatives": _FALSE_NEGATIVE_COLOR,
    "false positives": _FALSE_POSITIVE_COLOR,
}
_MAX_MAP_SIDE = 4096
_LEGEND_HEIGHT = 24
_LEGEND_ENTRY_WIDTH = 160
_LEGEND_MARGIN = 6
_SWATCH_SIDE = 12

_DPI = 120
_POINTS_PER_INCH = 72
_CELL_INCHES = 0.45
_MIN_FIGURE_INCHES = 3.5
_MAX_FIGURE_INCHES = 28
_COLORBAR_INCHES = 0.15
_MAX_FONT_POINTS = 9
_FONT_FRACTION_OF_CELL = 0.7
_MAX_NAME_LENGTH = 32
# With more classes than this, the cells are too small to hold their counts.
_MAX_ANNOTATED_CLASSES = 50
# These have the characters that the default font lacks. Those that are installed are used.
_CJK_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "SimHei"}


class MatchedPolygons(NamedTuple):
    """The buildings of an evaluation, by the outcome of matching.

    Attributes:
        true_positives: The predicted polygons that have a match.
        false_negatives: The ground-truth polygons that have none.
        false_positives: The predicted polygons that have none.
    """

    true_positives: PolygonArray
    false_negatives: PolygonArray
    false_positives: PolygonArray


def write_match_map(path: Path, grid: Grid, polygons: MatchedPolygons) -> None:
    """Write polygons in a grid's pixels as a PNG or, for any other suffix, as a vector layer.

    In a layer, the class of a true positive is "hit", that of a false negative is "miss", and that
    of a false positive is "false find".
    """
    if path.suffix.lower() == ".png":
        _draw_match_map(grid, polygons).save(path)
        return
    with layer_writer(path, grid, _LAYER_CLASSES) as layer:
        for class_index, group in enumerate(polygons):
            layer.write(_as_footprints(group, grid, class_index))


def draw_confusion(path: Path, matrix: NDArray[np.int64], class_names: Sequence[str]) -> None:
    """Write a confusion matrix, whose rows are the true classes, as a PNG.

    The numbers are counts. The colours are normalized by row, so that a rare class shows.
    """
    import matplotlib.font_manager  # slow to import, and needed only here

    cjk_fonts = sorted(_CJK_FONTS & set(matplotlib.font_manager.get_font_names()))
    style: Any = {"font.family": ["DejaVu Sans", *cjk_fonts], "text.parse_math": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = _confusion_figure(matrix, class_names)
        figure.savefig(path, format="png", dpi=_DPI, bbox_inches="tight")


def _as_footprints(polygons: PolygonArray, grid: Grid, class_index: int) -> Footprints:
    # Clipping can split a polygon, and leave lines or points beside it.
    parts = shapely.get_parts(polygons)
    parts = parts[shapely.area(parts) > 0]
    return Footprints(
        geometry=grid.to_map(parts),
        class_index=np.full(len(parts), class_index, np.uint8),
        area=shapely.area(parts) * (grid.pixel_area or np.nan),
        confidence=np.full(len(parts), np.nan),
        cut=~shapely.contains_properly(grid.window.box(), parts),
    )


def _draw_match_map(grid: Grid, polygons: MatchedPolygons) -> Image.Image:
    scale = min(1, _MAX_MAP_SIDE / max(grid.width, grid.height))
    width, height = round(grid.width * scale), round(grid.height * scale)
    canvas_width = max(width, len(_LEGEND) * _LEGEND_ENTRY_WIDTH)
    canvas = np.full((height + _LEGEND_HEIGHT, canvas_width, 3), 255, np.uint8)
    for group, color in zip(polygons, _LEGEND.values(), strict=True):
        draw_polygons(canvas, group, scale, color=color, filled=True)
    predicted = np.concatenate([polygons.true_positives, polygons.false_positives])
    draw_polygons(canvas, predicted, scale, color=_OUTLINE_COLOR)
    # A false negative often lies under a false positive that merged or split it.
    draw_polygons(canvas, polygons.false_negatives, scale, color=_FALSE_NEGATIVE_COLOR)
    image = Image.fromarray(canvas)
    _draw_legend(image, polygons, top=height + _LEGEND_MARGIN)
    return image


def _draw_legend(image: Image.Image, polygons: MatchedPolygons, top: int) -> None:
    draw = ImageDraw.Draw(image)
    for index, (group, (name, color)) in enumerate(zip(polygons, _LEGEND.items(), strict=True)):
        left = _LEGEND_MARGIN + index * _LEGEND_ENTRY_WIDTH
        right, bottom = left + _SWATCH_SIDE, top + _SWATCH_SIDE
        draw.rectangle((left, top, right, bottom), color)
        draw.text((right + _LEGEND_MARGIN, top), f"{name}: {len(group)}", "black")


def _confusion_figure(matrix: NDArray[np.int64], class_names: Sequence[str]) -> "Figure":
    from matplotlib.figure import Figure

    num_classes = len(class_names)
    inches = min(max(_CELL_INCHES * num_classes, _MIN_FIGURE_INCHES), _MAX_FIGURE_INCHES)
    cell_points = _POINTS_PER_INCH * inches / num_classes
    font_points = min(_MAX_FONT_POINTS, _FONT_FRACTION_OF_CELL * cell_points)
    figure = Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1))
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    colorbar_width = _COLORBAR_INCHES / inches
    colorbar_axes = figure.add_axes((1 + colorbar_width, 0, colorbar_width, 1))
    figure.colorbar(image, colorbar_axes).set_label("fraction of the true class")

    # The indices tell classes apart even where no font has the characters of their names.
    labels = [f"{_shorten(name)} ({index})" for index, name in enumerate(class_names)]
    axes.set_xticks(range(num_classes), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(num_classes), labels)
    axes.tick_params(labelsize=font_points)
    axes.set(xlabel="predicted", ylabel="true")
    accuracy = np.trace(matrix) / max(matrix.sum(), 1)
    axes.set_title(f"accuracy {accuracy:.1%} of {matrix.sum():,} images")

    if num_classes <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            count = str(matrix[row, column])
            axes.text(column, row, count, ha="center", va="center", color=color, size=font_points)
    return figure


def _shorten(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
