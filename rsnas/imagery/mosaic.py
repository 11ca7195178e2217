"""Adjacent sheets as one scene."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely

from rsnas.errors import MAX_SIDE, RsnasError
from rsnas.imagery.grid import Window
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source

_MAX_OPEN_SHEETS = 64


class MosaicScene(Scene):
    """Sheets lie on the first one's grid, to the nearest pixel. Earlier ones cover later ones."""

    def __init__(
        self, name: Path, paths: Sequence[Source], open_sheet: Callable[[Source], Scene]
    ) -> None:
        self.path, self.notes = name, Notes({"sheets": len(paths)})
        self._paths, self._open_sheet = paths, open_sheet
        self._open: dict[int, Scene] = {}  # the least recently used first
        self._lock = threading.Lock()
        first = self._sheet(0)
        self.grid, self.bands, self.dtype = first.grid, first.bands, first.dtype
        try:
            places = [self._place(self._sheet(index)) for index in range(len(paths))]
            lefts, tops, rights, bottoms = zip(
                *((p.left, p.top, p.right, p.bottom) for p in places), strict=True
            )
            whole = Window.between(min(lefts), min(tops), max(rights), max(bottoms))
            if max(whole.shape) > MAX_SIDE:
                raise RsnasError(
                    f"{paths[0]}: the sheets span over {MAX_SIDE:,} pixels; give adjacent ones"
                )
        except BaseException:
            self.close()
            raise
        self.grid = self.grid.cropped(whole)
        self._places = [p.relative_to(whole) for p in places]
        self._tree = shapely.STRtree([place.box() for place in self._places])

    def read(self, window: Window) -> Patch:
        patch = self.blank(window)
        for index in sorted(self._tree.query(window.box()), reverse=True):
            place = self._places[index]
            part = window.intersection(place)
            if not (part.width and part.height):
                continue
            with self._lock:
                pixels, valid = self._sheet(index).read(part.relative_to(place))
            rows, columns = part.slices_in(window)
            np.copyto(patch.pixels[:, rows, columns], pixels, where=valid)
            patch.valid[rows, columns] |= valid
        return patch

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()

    def _sheet(self, index: int) -> Scene:
        sheet = self._open.pop(index, None) or self._open_sheet(self._paths[index])
        self._open[index] = sheet
        if len(self._open) > _MAX_OPEN_SHEETS:
            self._open.pop(next(iter(self._open))).close()
        self.strip_bytes = max(self.strip_bytes, 2 * sheet.strip_bytes)
        return sheet

    def _place(self, sheet: Scene) -> Window:
        for warning in sheet.notes.warnings:
            self.notes.warn(warning)
        grid = sheet.grid
        if grid.transform.is_identity:
            raise RsnasError(
                f"{sheet.path}: is not georeferenced, so it has no place in a mosaic; drop --mosaic"
            )
        relative = ~self.grid.transform @ grid.transform
        # How far the sheet's far corner would lie from its true place, in pixels.
        drift = np.abs([relative.a - 1, relative.b, relative.d, relative.e - 1]).max() * max(
            grid.window.shape
        )
        if (
            grid.crs != self.grid.crs
            or drift > 0.5
            or (sheet.bands, sheet.dtype) != (self.bands, self.dtype)
        ):
            raise RsnasError(
                f"{sheet.path}: differs from {self._paths[0]} in CRS, pixel size, bands or type; "
                "warp the sheets to one grid, or drop --mosaic"
            )
        return Window(round(relative.c), round(relative.f), grid.width, grid.height)
