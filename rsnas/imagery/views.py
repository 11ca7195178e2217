"""Lazy transforms of a scene: band selection, linear stretch, clipping and resampling."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.features import rasterize

from rsnas.card import ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch, Scene, SceneView

# The most source pixels that are read at once, per side, however much a window is downsampled.
_MAX_SOURCE_SIDE = 2048
# A resized pixel is valid if valid pixels have more than this fraction of its weight.
_MIN_VALID_WEIGHT = 0.5
# Resizing beside nodata takes floats and ten times as long, so it is kept to pieces of this size.
_MASKED_PIECE_SIZE = 256
_EPSILON = 1e-6
# A stretch takes this many rows at a time, which keeps its floats in the CPU's cache.
_STRIP_ROWS = 64
# Bounds are rounded to this many decimals, so that floating-point error adds no row or column.
_BOUNDS_DECIMALS = 6

# `rasterize` hides a warning of its own with `warnings.catch_warnings`, which is not thread-safe.
_rasterize_lock = threading.Lock()


class BandView(SceneView):
    """Some of a scene's bands, given by their `indexes` from 0, under the given `names`."""

    def __init__(self, source: Scene, indexes: Sequence[int], names: Sequence[str | None]) -> None:
        super().__init__(source)
        self.bands = tuple(names)
        self._indexes = list(indexes)
        if source.scaling:
            self.scaling = tuple(source.scaling[index] for index in indexes)

    def read(self, window: Window) -> Patch:
        """Read the selected bands of a window."""
        pixels, valid = self.source.read(window)
        return Patch(pixels[self._indexes], valid)

    def values(self) -> ValueRange:
        """Return the source's value range for the selected bands."""
        values = self.source.values()
        return ValueRange(
            bits=values.bits,
            low=tuple(values.low[index] for index in self._indexes),
            high=tuple(values.high[index] for index in self._indexes),
        )


class StretchedScene(SceneView):
    """A linear stretch of each band, which takes the scene's percentiles to those of `target`.

    The pixels are float32 or, for an 8-bit target, uint8 clipped to the range from `floor` to 255.
    `current` is the source's range, if the caller has measured it already.
    """

    def __init__(
        self,
        source: Scene,
        target: ValueRange,
        floor: int = 0,
        *,
        current: ValueRange | None = None,
    ) -> None:
        super().__init__(source)
        self.dtype = np.dtype(np.uint8 if target.bits == 8 else np.float32)
        self.scaling = None
        self._values = target
        self._floor = floor
        current = current or source.values()
        span = np.subtract(current.high, current.low)
        wanted_span = np.subtract(target.high, target.low)
        gain = np.where(span == wanted_span, 1, wanted_span / np.where(span > 0, span, 1))
        offset = target.low - gain * current.low
        self._gain = gain.astype(np.float32)[:, None, None]
        self._offset = offset.astype(np.float32)[:, None, None]

    def read(self, window: Window) -> Patch:
        """Read and stretch a window."""
        pixels, valid = self.source.read(window)
        stretched = np.empty(pixels.shape, self.dtype)
        for top in range(0, window.height, _STRIP_ROWS):
            strip = pixels[:, top : top + _STRIP_ROWS] * self._gain
            strip += self._offset
            if self.dtype == np.uint8:
                np.rint(strip, out=strip).clip(self._floor, 255, out=strip)
            stretched[:, top : top + _STRIP_ROWS] = strip
        return Patch(stretched, valid)


class AreaView(SceneView):
    """A scene clipped to an `area` in its pixel coordinates. What lies outside is nodata."""

    def __init__(self, source: Scene, area: shapely.Geometry) -> None:
        super().__init__(source)
        self._area = area
        self._bounds = window_around(area).intersection(source.grid.window)
        self.grid = source.grid.cropped(self._bounds)

    def read(self, window: Window) -> Patch:
        """Read a window, without touching the source if it lies wholly outside the area."""
        left, top = window.left + self._bounds.left, window.top + self._bounds.top
        source_window = window._replace(left=left, top=top)
        inside = area_mask(self._area, source_window)
        if not inside.any():
            return self.blank(window)
        pixels, valid = self.source.read(source_window)
        return Patch(pixels, valid & inside)

    def values(self) -> ValueRange:
        """Return the value range of the whole source."""
        return self.source.values()


class ResampledScene(SceneView):
    """A scene resampled to another `grid` of the same extent. Nodata does not bleed into it."""

    def __init__(self, source: Scene, grid: Grid) -> None:
        super().__init__(source)
        self.grid = grid
        self._resampler = GridResampler(source.grid, grid)

    def read(self, window: Window) -> Patch:
        """Read and resample a window."""
        return self.read_with_mask(window, Window(0, 0, 0, 0))[0]

    def read_with_mask(self, window: Window, part: Window) -> tuple[Patch, NDArray[np.bool_]]:
        """Do `read`, and also return the validity mask of a `part` of the source under the window.

        The source is read once, in blocks that bound the memory.
        """
        patch = self.blank(window)
        part_valid = np.zeros(part.shape, bool)
        block_size = max(1, int(_MAX_SOURCE_SIDE / self._resampler.max_factor))
        for block in window.blocks(block_size):
            covered = self._resampler.source_window(block)
            source = self.source.read(covered)
            if min((shared := covered.intersection(part)).shape):
                part_valid[shared.slices_in(part)] = source.valid[shared.slices_in(covered)]
            for piece in [block] if source.valid.all() else block.blocks(_MASKED_PIECE_SIZE):
                if resampled := self._resample(source, covered, piece):
                    rows, columns = piece.slices_in(window)
                    patch.pixels[:, rows, columns], patch.valid[rows, columns] = resampled
        return patch, part_valid

    def values(self) -> ValueRange:
        """Return the value range of the source."""
        return self.source.values()

    def _resample(self, source: Patch, covered: Window, window: Window) -> Patch | None:
        """Resample a window from the `source` over `covered`; None if it is all nodata."""
        needed = self._resampler.source_window(window)
        rows, columns = needed.slices_in(covered)
        patch = Patch(source.pixels[:, rows, columns], source.valid[rows, columns])
        if not patch.valid.any():
            return None
        resize = partial(self._resampler.apply, covered=needed, window=window)
        pixels, valid = resize_masked(patch, resize)
        needs_rounding = pixels.dtype.kind == "f" and self.dtype.kind != "f"
        return Patch(np.rint(pixels) if needs_rounding else pixels, valid)


class GridResampler:
    """Bilinear resampling, window by window, between two grids of the same extent.

    Args:
        source: The grid that is read.
        target: The grid that is made.
        is_smooth: Whether the source has no detail that halving it would alias, as a prediction
            has none.

    Attributes:
        max_factor: The source pixels per target pixel, along the axis that has more.
    """

    def __init__(self, source: Grid, target: Grid, *, is_smooth: bool = False) -> None:
        self._source = source
        self._x_factor = source.width / target.width
        self._y_factor = source.height / target.height
        self.max_factor = max(self._x_factor, self._y_factor)
        self._needs_antialiasing = self.max_factor > (2 if is_smooth else 1)

    def source_window(self, window: Window) -> Window:
        """Return the source pixels that contribute to a target window."""
        left, top, right, bottom = self._source_bounds(window)
        touched = Window.between(int(left), int(top), math.ceil(right), math.ceil(bottom))
        return touched.pad(math.ceil(self.max_factor)).intersection(self._source.window)

    def apply(self, plane: NDArray[Any], covered: Window, window: Window) -> NDArray[Any]:
        """Resample one band.

        Args:
            plane: Source pixels, uint8 or float32, in the shape of `covered`.
            covered: The source window that `plane` holds.
            window: The target window, whose shape the result has.
        """
        left, top, right, bottom = self._source_bounds(window)
        box = (
            left - covered.left,
            top - covered.top,
            min(right - covered.left, covered.width),
            min(bottom - covered.top, covered.height),
        )
        size = (window.width, window.height)
        if not self._needs_antialiasing:
            # OpenCV takes a tenth of Pillow's time.
            x, y = self._x_factor, self._y_factor
            to_plane = np.array([[x, 0, box[0] + (x - 1) / 2], [0, y, box[1] + (y - 1) / 2]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(
                plane, to_plane, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
        # Pillow takes a fractional box and antialiases, so that windows meet without seams.
        return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, box))

    def _source_bounds(self, window: Window) -> tuple[float, float, float, float]:
        x, y = self._x_factor, self._y_factor
        return window.left * x, window.top * y, window.right * x, window.bottom * y


def with_pixel_size(
    scene: Scene, current: tuple[float, float], target: tuple[float, float]
) -> Scene:
    """Resample a scene from one pixel width and height to another, unless its size would stay."""
    width = max(1, round(scene.grid.width * current[0] / target[0]))
    height = max(1, round(scene.grid.height * current[1] / target[1]))
    if (width, height) == (scene.grid.width, scene.grid.height):
        return scene
    return ResampledScene(scene, scene.grid.resized(width, height))


def resize_masked(patch: Patch, resize: Callable[[NDArray[Any]], NDArray[Any]]) -> Patch:
    """Resize a patch by normalized convolution, so that nodata does not bleed into imagery.

    Args:
        patch: The pixels and their mask.
        resize: The kernel, which resizes one uint8 or float32 band of shape (height, width).

    Returns:
        A patch of uint8 if all pixels are valid and uint8, and otherwise of float32.
    """
    pixels, valid = patch
    if valid.all():
        planes = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
        resized = np.stack([resize(plane) for plane in planes])
        return Patch(resized, np.ones(resized.shape[1:], bool))
    weight = resize(valid.astype(np.float32))
    sums = np.stack([resize(plane) for plane in (pixels * valid).astype(np.float32)])
    return Patch(sums / np.maximum(weight, _EPSILON), weight > _MIN_VALID_WEIGHT)


def window_around(area: shapely.Geometry) -> Window:
    """Return the smallest window that holds an area in pixel coordinates."""
    left, top, right, bottom = np.round(area.bounds, _BOUNDS_DECIMALS)
    return Window.between(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))


def area_mask(area: shapely.Geometry, window: Window) -> NDArray[np.bool_]:
    """Return which pixels of a window have their centres in an area in pixel coordinates."""
    clipped = shapely.clip_by_rect(area, *window.box().bounds)
    if clipped.area == window.width * window.height:
        return np.ones(window.shape, bool)
    return rasterize_polygons(np.array([clipped]), [1], window) > 0


def rasterize_polygons(polygons: NDArray[Any], values: Any, window: Window) -> NDArray[np.int32]:
    """Burn each polygon's value into a window of zeros. Later polygons cover earlier ones.

    The polygons are in the pixel coordinates of the window's grid.
    """
    pairs = zip(polygons, values, strict=True)
    shapes = [(polygon, value) for polygon, value in pairs if not polygon.is_empty]
    if not shapes:
        return np.zeros(window.shape, np.int32)
    transform = Affine.translation(window.left, window.top)
    with _rasterize_lock:
        return rasterize(shapes, window.shape, transform=transform, dtype="int32")
