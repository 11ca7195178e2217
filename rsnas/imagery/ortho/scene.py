"""A raw image as a Scene on a map grid, orthorectified window by window as it is read."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.ortho.chips import CUBIC_REACH, extent, read_chip
from rsnas.imagery.ortho.map_grid import ground_pixel_size, map_grid, round_pixel_size
from rsnas.imagery.ortho.projection import Projection
from rsnas.imagery.ortho.sensors import GcpModel, RpcModel, SensorModel
from rsnas.imagery.ortho.terrain import Terrain, terrain_under
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene

# Raw pixels are read for blocks of this size, which bounds memory, and resampled a few rows at a
# time, which keeps the work in the CPU's cache.
_BLOCK_SIZE = 1024
_ROWS_AT_ONCE = 64


class RawImage(NamedTuple):
    pixels: Scene
    model: SensorModel


class Rendering(NamedTuple):
    resample: Callable[[slice], NDArray[np.float32]]  # these rows, by columns, by bands
    valid: NDArray[np.bool_]
    brightest: float  # of the raw pixels that it was made from


class OrthoScene(Scene):
    """One raw image, resampled once by cubic convolution."""

    def __init__(
        self, image: RawImage, projection: Projection, bits: int | None, resources: ExitStack
    ) -> None:
        """`bits` is the sensor's depth, None for floats; closing the scene closes `resources`."""
        self.path, self.grid, self.notes = image.pixels.path, projection.grid, {}
        self.bands, self.dtype = image.pixels.bands, image.pixels.dtype
        self.strip_bytes, self.scaling = image.pixels.strip_bytes, image.pixels.scaling
        self._image, self._projection = image, projection
        self._bits, self._resources = bits, resources

    def read(self, window: Window) -> Patch:
        patch = self.blank(window)
        for block in window.blocks(_BLOCK_SIZE):
            rendering = self.render(block)
            if rendering is not None:
                rows, columns = block.within(window)
                self._store(rendering, patch.pixels[:, rows, columns])
                patch.valid[rows, columns] = rendering.valid
        return patch

    def render(self, window: Window) -> Rendering | None:
        """None where the image has nothing to show."""
        (positions,) = self._projection.locate(window, [self._image.model])
        chip = read_chip(self._image.pixels, extent(positions), CUBIC_REACH)
        if not chip.valid.any():
            return None
        valid = chip.valid_at(positions)
        return Rendering(lambda rows: chip.sample(positions[rows]), valid, chip.pixels.max())

    def close(self) -> None:
        self._resources.close()

    def _store(self, rendering: Rendering, bands: NDArray[Any]) -> None:
        is_whole = self.dtype.kind != "f"
        if is_whole:
            # Overshoot at bright edges must not make 10-bit imagery pass for 11-bit.
            bits = max(self._bits or 0, int(rendering.brightest).bit_length())
            low, high = np.iinfo(self.dtype).min, min(2**bits - 1, np.iinfo(self.dtype).max)
        for top in range(0, bands.shape[1], _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            if not rendering.valid[rows].any():
                continue
            pixels = rendering.resample(rows)
            if is_whole:
                np.rint(pixels.clip(low, high, out=pixels), out=pixels)
            for band, plane in zip(bands, cv2.split(pixels), strict=True):
                band[rows] = plane
        if is_whole and not bands[0].all():
            bands[:, rendering.valid & ~bands.any(axis=0)] = 1  # 0 in every band is nodata
        if not rendering.valid.all():
            bands *= rendering.valid


def project(
    image: RawImage, terrain: Terrain, crs: str | None, nominal_size: float | None = None
) -> Projection:
    """The projection of an image onto the map grid that suits it."""
    path, window = image.pixels.path, image.pixels.grid.window
    measured = ground_pixel_size(path, image.model, window, terrain.offset)
    size = round_pixel_size(measured, nominal_size)
    return Projection(map_grid(path, image.model, window, terrain, crs, size), terrain, size)


def place_by_rpcs(raster: RasterScene, source: Path, options: SceneOptions) -> Scene:
    """`source` is the file that holds the RPCs. The result owns the raster."""
    model = RpcModel(raster.dataset, source)
    terrain = terrain_under(model, raster.grid.window, options, model.height_offset)
    return _placed(RawImage(raster, model), terrain, options, {"placed_by": "RPCs"} | terrain.notes)


def place_by_control_points(raster: RasterScene, options: SceneOptions) -> Scene:
    """The result owns the raster."""
    model = GcpModel(raster.dataset, raster.path)
    notes = {
        "placed_by": f"{model.count} control points",
        "control_error_px": round(model.rms_error, 2),
        "height_source": "none: control points take no heights",
    }
    return _placed(RawImage(raster, model), Terrain(), options, notes)


def _placed(
    image: RawImage, terrain: Terrain, options: SceneOptions, notes: dict[str, Any]
) -> Scene:
    projection, resources = project(image, terrain, options.crs), ExitStack()
    scene = OrthoScene(image, projection, image.pixels.values().bits, resources)
    scene.notes = notes
    resources.enter_context(image.pixels)
    return scene
