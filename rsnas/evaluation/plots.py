"""A confusion matrix as a picture.

A map of hits, misses and false finds, as a picture or as a layer for a GIS.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rsnas.imagery.grid import Grid
from rsnas.imagery.render import draw_polygons, save_image
from rsnas.utils.atomic import atomic_file
from rsnas.vector.features import Footprints
from rsnas.vector.writer import layer_writer

_MAX_NAME = 32
_MAX_NUMBERED_CLASSES = 50
_CELL_INCHES, _MAX_INCHES = 0.45, 28
# For the letters that the default font lacks, where one of them is installed.
_CJK_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "SimHei"}


def draw_confusion(path: Path, matrix: NDArray[np.int64], names: Sequence[str]) -> None:
    """Colours are shares of each true class, so that a rare class shows. Numbers are counts."""
    installed = _CJK_FONTS & set(font_manager.get_font_names())
    style: Any = {"font.family": ["DejaVu Sans", *sorted(installed)], "text.parse_math": False}
    with rc_context(style), warnings.catch_warnings(), atomic_file(path) as draft:
        warnings.filterwarnings("ignore", "Glyph")
        _figure(matrix, names).savefig(draft, format="png", dpi=120, bbox_inches="tight")


def _figure(matrix: NDArray[np.int64], names: Sequence[str]) -> Figure:
    count = len(names)
    side = min(max(_CELL_INCHES * count, 3.5), _MAX_INCHES)
    points = min(9, 0.7 * 72 * side / count)
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((0, 0, 1, 1))
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, figure.add_axes((1 + 0.15 / side, 0, 0.15 / side, 1))).set_label(
        "share of the true class"
    )
    # The numbers tell classes apart even where no font has the letters of their names.
    labels = [f"{_shortened(name)} ({number})" for number, name in enumerate(names)]
    axes.set_xticks(range(count), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(count), labels)
    axes.tick_params(labelsize=points)
    accuracy = np.trace(matrix) / max(matrix.sum(), 1)
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"accuracy {accuracy:.1%} of {matrix.sum():,} images")
    for row, column in np.argwhere(matrix) if count <= _MAX_NUMBERED_CLASSES else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        text = str(matrix[row, column])
        axes.text(column, row, text, ha="center", va="center", color=color, size=points)
    return figure


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"


_COLORS = {"hit": (0, 158, 115), "miss": (0, 114, 178), "false find": (230, 159, 0)}
_MAX_SIDE, _LEGEND_HEIGHT, _LEGEND_STEP = 4096, 24, 130


def write_match_map(path: Path, grid: Grid, groups: Sequence[NDArray[Any]]) -> None:
    """`groups` holds the hits, the misses and the false finds, in the grid's pixels."""
    if path.suffix.lower() == ".png":
        save_image(_picture(grid, groups), path)
        return
    with layer_writer(path, grid, list(_COLORS)) as layer:
        for index, group in enumerate(groups):
            parts = shapely.get_parts(group)
            parts = parts[shapely.area(parts) > 0]
            count, area = len(parts), shapely.area(parts) * (grid.pixel_area or np.nan)
            is_cut = ~shapely.contains_properly(grid.window.box(), parts)
            kinds, unknown = np.full(count, index, np.uint8), np.full(count, np.nan)
            layer.write(Footprints(grid.to_map(parts), kinds, area, unknown, is_cut))


def _picture(grid: Grid, groups: Sequence[NDArray[Any]]) -> Image.Image:
    scale = min(1, _MAX_SIDE / max(grid.width, grid.height))
    width, height = round(grid.width * scale), round(grid.height * scale)
    canvas = np.full((height + _LEGEND_HEIGHT, max(width, 3 * _LEGEND_STEP), 3), 255, np.uint8)
    for group, color in zip(groups, _COLORS.values(), strict=True):
        draw_polygons(canvas, group, scale, color, filled=True)
    hits, misses, false_finds = groups
    draw_polygons(canvas, np.concatenate([hits, false_finds]), scale, (0, 0, 0))
    # A miss often lies under a false find that merged or split it.
    draw_polygons(canvas, misses, scale, _COLORS["miss"])
    picture = Image.fromarray(canvas)
    legend = ImageDraw.Draw(picture)
    for index, (group, (name, color)) in enumerate(zip(groups, _COLORS.items(), strict=True)):
        left = 4 + index * _LEGEND_STEP
        legend.rectangle((left, height + 6, left + 12, height + 18), color)
        legend.text((left + 18, height + 6), f"{name}: {len(group)}", "black")
    return picture
