"""A raw image as a Scene on a map grid, orthorectified window by window as it is read."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.ortho.chips import CUBIC_REACH, extent, read_chip
from rsnas.imagery.ortho.footprint import ground_pixel_size, map_grid, round_pixel_size
from rsnas.imagery.ortho.projection import Projection
from rsnas.imagery.ortho.sensors import GcpModel, RpcModel, SensorModel
from rsnas.imagery.ortho.terrain import Terrain, terrain_under
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene

# Larger windows are rendered in parts, which bounds memory and keeps the work in the CPU's cache.
_BLOCK_SIZE = 1024


class RawImage(NamedTuple):
    pixels: Scene
    model: SensorModel


class Rendering(NamedTuple):
    pixels: NDArray[np.float32]  # rows, columns, bands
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
        return Rendering(chip.sample(positions), chip.valid_at(positions), chip.pixels.max())

    def close(self) -> None:
        self._resources.close()

    def _store(self, rendering: Rendering, bands: NDArray[Any]) -> None:
        pixels = rendering.pixels
        if self.dtype.kind != "f":
            # Overshoot at bright edges must not make 10-bit imagery pass for 11-bit.
            bits = max(self._bits or 0, int(rendering.brightest).bit_length())
            limits = np.iinfo(self.dtype)
            np.clip(pixels, limits.min, min(2**bits - 1, limits.max), out=pixels)
            np.rint(pixels, out=pixels)
        bands[:] = np.moveaxis(pixels, -1, 0)
        if self.dtype.kind != "f" and not bands[0].all():
            bands[:, ~bands.any(axis=0)] = 1  # 0 in every band is nodata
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


def orthorectify(raster: RasterScene, options: SceneOptions) -> Scene:
    """Place a raster by its RPCs, or else its control points. The result owns the raster."""
    model: SensorModel
    if raster.dataset.tags(ns="RPC"):
        model = RpcModel(raster.dataset, raster.path)
        ground_pixel_size(raster.path, model, raster.grid.window, model.height_offset)
        terrain = terrain_under(model, raster.grid.window, options, model.height_offset)
        notes = {"placed_by": "RPCs"} | terrain.notes
    else:
        model, terrain = GcpModel(raster.dataset, raster.path), Terrain()
        notes = {
            "placed_by": f"{model.count} control points",
            "control_error_px": round(model.rms_error, 2),
            "height_source": "none: control points take no heights",
        }
    image, resources = RawImage(raster, model), ExitStack()
    scene = OrthoScene(image, project(image, terrain, options.crs), raster.values().bits, resources)
    scene.notes = notes
    resources.enter_context(raster)
    return scene
