"""The preview of a comparison: the reference, the later date and the changes, side by side."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from rsnas.change.dates import Placed, PlacedMap
from rsnas.change.tables import Changes
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.render import Outlines, Rgb, add_legend, draw_polygons, true_color
from rsnas.imagery.scene import Patch

# They can be told apart with any common colour blindness.
CHANGE_COLORS: dict[str, Rgb] = {
    "new": (0, 230, 255),
    "removed": (255, 60, 30),
    "changed": (255, 225, 0),
    "unchanged": (215, 215, 215),
}

_MAX_PANEL_SIDE = 2048
_GAP_PIXELS = 8
_MAP_BACKGROUND = 70
_MAP_BUILDING = (170, 170, 170)
_FILL_OPACITY = 0.45


class Preview:
    """Builds the three panels window by window. A large grid is reduced by a whole factor."""

    def __init__(self, dates: Sequence[Placed], grid: Grid) -> None:
        self._dates = dates
        self._step = math.ceil(max(grid.window.shape) / _MAX_PANEL_SIDE)
        self._panel = self._reduce(grid.window)
        self._images = np.full((2, *self._panel.shape, 3), _MAP_BACKGROUND, np.uint8)
        self._fills = np.zeros((*self._panel.shape, 3), np.uint8)
        self._outlines = Outlines(self._panel.shape, 1 / self._step)
        for image, date in zip(self._images, dates, strict=True):
            if isinstance(date, PlacedMap):
                polygons = date.buildings.geometry
                draw_polygons(image, polygons, 1 / self._step, _MAP_BUILDING, filled=True)

    def add_imagery(self, date: int, window: Window, patch: Patch) -> None:
        """Draw a window of a date that is imagery."""
        scene = self._dates[date]
        assert not isinstance(scene, PlacedMap)
        target = self._reduce(window)
        if target.width and target.height:
            image = true_color(patch, scene.bands, scene.values())
            reduced = cv2.resize(image, target.shape[::-1], interpolation=cv2.INTER_AREA)
            self._images[date][target.slices_in(self._panel)] = reduced

    def add_changes(self, changes: Changes) -> None:
        """Outline buildings in the colour of their change, and fill those that changed."""
        for change, color in reversed(CHANGE_COLORS.items()):
            polygons = changes.geometry[changes.change == change]
            if change != "unchanged":
                draw_polygons(self._fills, polygons, 1 / self._step, color, filled=True)
            self._outlines.add(polygons, color)

    def save(self, path: Path, counts: dict[str, int]) -> None:
        """Write the panels, with a legend that gives the number of each change."""
        before, after = self._images
        is_map = [isinstance(date, PlacedMap) for date in self._dates]
        backdrop = before if is_map == [False, True] else after
        opacity = _FILL_OPACITY * self._fills.any(axis=2, keepdims=True).astype(np.float32)
        tinted = (backdrop * (1 - opacity) + self._fills * opacity).astype(np.uint8)
        gap = np.full((self._panel.height, _GAP_PIXELS, 3), 255, np.uint8)
        panels = np.hstack([before, gap, after, gap, self._outlines.over(tinted)])
        legend = {f"{counts[change]} {change}": color for change, color in CHANGE_COLORS.items()}
        Image.fromarray(add_legend(panels, legend)).save(path, compress_level=1)

    def _reduce(self, window: Window) -> Window:
        edges = (window.left, window.top, window.right, window.bottom)
        return Window.between(*(math.ceil(edge / self._step) for edge in edges))
