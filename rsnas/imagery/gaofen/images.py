"""Open one TIFF of a package with its RPCs."""

from contextlib import ExitStack

import rasterio

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.members import Camera, ImageFiles
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.sensors import RpcModel
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene

_BANDS: dict[Camera, tuple[str, ...]] = {"mss": ("blue", "green", "red", "nir"), "pan": ("pan",)}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class _Counts(RasterScene):
    """A package's TIFF. It declares no nodata, but holds zeros down its left edge."""

    def read(self, window: Window) -> Patch:
        pixels, valid = super().read(window)
        return Patch(pixels, valid & pixels.any(axis=0))


def open_camera(files: ImageFiles, camera: Camera, resources: ExitStack) -> tuple[Scene, RpcModel]:
    for file in (files.tiff, files.rpb):
        if not file.is_file():
            raise RsnasError(f"{file}: is missing from the package; get the whole package again")
    with files.tiff.open("rb") as tiff:
        # GDAL goes by content, and a VRT under this name could read any file on the computer.
        if tiff.read(4) not in _TIFF_SIGNATURES:
            raise RsnasError(f"{files.tiff}: is not a TIFF; get the package again")
    with RasterScene(files.tiff) as probe:
        # A cut-off file fails here, whereas the direct reads below would not notice.
        probe.read(Window(probe.grid.width - 1, probe.grid.height - 1, 1, 1))
    # Direct reads take only a window's part of each strip, and spare GDAL's cache.
    with rasterio.Env(GTIFF_DIRECT_IO=True, GDAL_DISABLE_READDIR_ON_OPEN=False):
        pixels = resources.enter_context(_Counts(files.tiff))
        model = RpcModel(pixels.dataset, files.rpb)
    if len(pixels.bands) != len(_BANDS[camera]):
        raise RsnasError(
            f"{files.tiff}: has {len(pixels.bands)} bands where {camera.upper()} has "
            f"{len(_BANDS[camera])}; rename it to have it read as a plain image with RPCs"
        )
    pixels.bands = _BANDS[camera]
    if pixels.dataset.compression is None:
        pixels.strip_bytes = 0
    return pixels, model
