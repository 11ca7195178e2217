"""A map of hits, misses and false finds, as a picture or as a layer for a GIS."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rsnas.footprints.layers import layer_writer
from rsnas.footprints.records import Footprints
from rsnas.imagery.grid import Grid
from rsnas.imagery.pictures import draw_polygons, save_picture

_COLOURS = {"hit": (0, 158, 115), "miss": (0, 114, 178), "false find": (230, 159, 0)}
_MAX_SIDE, _LEGEND_HEIGHT, _LEGEND_STEP = 4096, 24, 130


def write_match_map(path: Path, grid: Grid, groups: Sequence[NDArray[Any]]) -> None:
    """`groups` holds the hits, the misses and the false finds, in the grid's pixels."""
    if path.suffix.lower() == ".png":
        save_picture(_picture(grid, groups), path)
        return
    with layer_writer(path, grid, list(_COLOURS)) as layer:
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
    for group, colour in zip(groups, _COLOURS.values(), strict=True):
        draw_polygons(canvas, group, scale, colour, filled=True)
    hits, misses, false_finds = groups
    draw_polygons(canvas, np.concatenate([hits, false_finds]), scale, (0, 0, 0))
    # A miss often lies under a false find that merged or split it.
    draw_polygons(canvas, misses, scale, _COLOURS["miss"])
    picture = Image.fromarray(canvas)
    legend = ImageDraw.Draw(picture)
    for index, (group, (name, colour)) in enumerate(zip(groups, _COLOURS.items(), strict=True)):
        left = 4 + index * _LEGEND_STEP
        legend.rectangle((left, height + 6, left + 12, height + 18), colour)
        legend.text((left + 18, height + 6), f"{name}: {len(group)}", "black")
    return picture
