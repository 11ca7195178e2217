"""A raw image as a `Scene` on a map grid, orthorectified window by window as it is read."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.config.groups import OrthoOptions
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.map_grid import map_grid, measure_pixel_size, round_pixel_size
from rsnas.imagery.ortho.resample import CUBIC_RADIUS, read_chip, remap
from rsnas.imagery.ortho.sensors import GcpModel, RpcModel, SensorModel
from rsnas.imagery.ortho.terrain import Terrain, load_terrain
from rsnas.imagery.ortho.warp import Warp
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.paths import Source

# Raw pixels are read for output blocks of this size, which bounds memory. A window of 1,024 pixels
# fits with its halo.
_BLOCK_SIZE = 1280
# A block is resampled this many rows at a time, which keeps the work in the CPU's cache.
_STRIP_ROWS = 64

_log = logging.getLogger(__name__)


class RawImage(NamedTuple):
    """An image in sensor geometry, with the model that georeferences it."""

    scene: Scene
    model: SensorModel


class BlockResampler(NamedTuple):
    """An output block whose raw pixels have been read, but not yet resampled.

    Attributes:
        resample: Computes some rows of the block, as float32 (rows, columns, bands).
        valid: bool (rows, columns) for the whole block.
        raw_max: The largest of the raw values that were read.
    """

    resample: Callable[[slice], NDArray[np.float32]]
    valid: NDArray[np.bool_]
    raw_max: float


class OrthoScene(Scene):
    """A raw image, orthorectified in one resampling step by cubic convolution.

    Args:
        image: The raw image, whose bands and dtype the scene keeps.
        warp: The map grid, and its mapping into the image.
        bits: The bit depth of the sensor; None for floating-point values.
        resources: What to close when the scene is closed.
    """

    def __init__(
        self, image: RawImage, warp: Warp, *, bits: int | None, resources: ExitStack
    ) -> None:
        self.path = image.scene.path
        self.grid = warp.grid
        self.bands = image.scene.bands
        self.dtype = image.scene.dtype
        self.strip_bytes = image.scene.strip_bytes
        self.scaling = image.scene.scaling
        self.notes = Notes()
        self._image = image
        self._warp = warp
        self._bits = bits
        self._resources = resources

    def read(self, window: Window) -> Patch:
        """Orthorectify a window of the map grid."""
        patch = self.blank(window)
        for block in window.blocks(_BLOCK_SIZE):
            resampler = self.load_block(block)
            if resampler is not None:
                rows, columns = block.slices_in(window)
                self._resample_into(patch.pixels[:, rows, columns], resampler)
                patch.valid[rows, columns] = resampler.valid
        return patch

    def load_block(self, block: Window) -> BlockResampler | None:
        """Read the raw pixels that a block of the map grid needs; None if none is valid."""
        (positions,) = self._warp.locate(block, [self._image.model])
        chip = read_chip(self._image.scene, positions.bounds(), CUBIC_RADIUS)
        if not chip.valid.any():
            return None
        in_chip = positions.in_chip(chip)
        return BlockResampler(
            resample=lambda rows: remap(chip.pixels, in_chip.at(rows), cv2.INTER_CUBIC),
            valid=positions.valid_in(chip),
            raw_max=chip.pixels.max(),
        )

    def close(self) -> None:
        """Close the raw files, and remove any that were unpacked."""
        self._resources.close()

    def _resample_into(self, out: NDArray[Any], resampler: BlockResampler) -> None:
        """Fill `out`, which is (bands, rows, columns) in the scene's dtype. Nodata becomes 0."""
        valid = resampler.valid
        is_integer = self.dtype.kind != "f"
        if is_integer:
            low, high = self._integer_range(resampler.raw_max)
        for top in range(0, out.shape[1], _STRIP_ROWS):
            rows = slice(top, top + _STRIP_ROWS)
            if not valid[rows].any():
                continue
            pixels = resampler.resample(rows)
            if is_integer:
                pixels.clip(low, high, out=pixels)
                np.rint(pixels, out=pixels)
            for band, plane in zip(out, cv2.split(pixels), strict=True):
                band[rows] = plane
        if is_integer and not out[0].all():
            # Zero in every band means nodata, so valid black pixels become 1.
            out[:, valid & ~out.any(axis=0)] = 1
        if not valid.all():
            out *= valid

    def _integer_range(self, raw_max: float) -> tuple[int, int]:
        """Return the range to clip to, so that overshoot cannot make 10-bit imagery 11-bit."""
        bits = max(self._bits or 0, int(raw_max).bit_length())
        limits = np.iinfo(self.dtype)
        return limits.min, min(2**bits - 1, limits.max)


def orthorectify_with_rpcs(raster: RasterScene, source: Source, options: OrthoOptions) -> Scene:
    """Orthorectify a raster with its RPCs.

    Args:
        raster: The raw image. Closing the result closes it.
        source: The file that holds the RPCs, for messages.
        options: The terrain and the CRS.
    """
    model = RpcModel(raster.dataset, source)
    terrain, terrain_notes = load_terrain(
        model, raster.grid.window, options, default_height=model.height_offset
    )
    scene = _orthorectify(RawImage(raster, model), terrain, options.crs)
    scene.notes.add(placed_by="RPCs")
    scene.notes = scene.notes.merge(terrain_notes)
    return scene


def georeference_with_gcps(raster: RasterScene, options: OrthoOptions) -> Scene:
    """Georeference a raster with its ground control points. Closing the result closes it."""
    model = GcpModel(raster.dataset, raster.path)
    _log.info("%s: %d control points, RMS error %.2f px", raster.path, model.count, model.rms_error)
    scene = _orthorectify(RawImage(raster, model), Terrain(), options.crs)
    scene.notes.add(
        placed_by=f"{model.count} control points",
        control_error_px=round(model.rms_error, 2),
        height_source="none: control points take no heights",
    )
    return scene


def plan_warp(
    image: RawImage, terrain: Terrain, crs_name: str | None, nominal_size: float | None = None
) -> Warp:
    """Choose the map grid for a raw image, and return the warp onto it.

    Args:
        image: The raw image.
        terrain: The heights under it.
        crs_name: The CRS of the grid; None for the local UTM zone.
        nominal_size: The sensor's nominal pixel size in metres, if it is known.
    """
    path = image.scene.path
    extent = image.scene.grid.window
    measured = measure_pixel_size(path, image.model, extent, height=terrain.offset)
    pixel_size = round_pixel_size(measured, nominal_size)
    grid = map_grid(
        path, image.model, extent, terrain=terrain, crs_name=crs_name, pixel_size=pixel_size
    )
    _log.info(
        "%s: orthorectifying to %d x %d pixels of %g m (measured %.3g m) in %s",
        path,
        grid.width,
        grid.height,
        pixel_size,
        measured,
        grid.crs,
    )
    return Warp(grid, terrain, pixel_size)


def _orthorectify(image: RawImage, terrain: Terrain, crs_name: str | None) -> OrthoScene:
    warp = plan_warp(image, terrain, crs_name)
    resources = ExitStack()
    scene = OrthoScene(image, warp, bits=image.scene.values().bits, resources=resources)
    resources.enter_context(image.scene)
    return scene
