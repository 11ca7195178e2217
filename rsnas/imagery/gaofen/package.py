"""Open a Gaofen package as one `Scene`, from an archive, a folder, a sidecar or one TIFF.

The steps are to unpack, load the terrain, co-register MSS with PAN, choose the map grid and fit the
pansharpening. Pixels are then orthorectified, pansharpened and calibrated as they are read.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError, WriteError
from rsnas.imagery.gaofen.archive import unpack
from rsnas.imagery.gaofen.calibration import ReflectanceView
from rsnas.imagery.gaofen.coregister import coregister
from rsnas.imagery.gaofen.members import (
    TIFF_SUFFIXES,
    Camera,
    ImageFiles,
    Package,
    image_files,
    is_archive,
    member_name,
    packages_among,
)
from rsnas.imagery.gaofen.offset import coregister_from_afar
from rsnas.imagery.gaofen.pansharpen import PansharpenedScene, fit_pansharpening
from rsnas.imagery.gdal import find_sidecars
from rsnas.imagery.grid import Window
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.ortho.scene import OrthoScene, RawImage, plan_warp
from rsnas.imagery.ortho.sensors import RpcModel
from rsnas.imagery.ortho.terrain import load_terrain
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.atomic import SCRATCH_PREFIX, nearest_folder
from rsnas.utils.paths import Source

_SENSOR_BITS = 10
_BANDS: dict[Camera, tuple[str, ...]] = {"mss": ("blue", "green", "red", "nir"), "pan": ("pan",)}
# Pixel sizes in metres, by the first of these prefixes that the package's name has.
_NOMINAL_SIZES: dict[str, dict[Camera, float]] = {
    "GF2": {"mss": 3.2, "pan": 0.8},
    "GF1_WFV": {"mss": 16.0},
    "GF1": {"mss": 8.0, "pan": 2.0},
}
# The first four bytes of a TIFF and of a BigTIFF, in each byte order.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_log = logging.getLogger(__name__)


def open_package(path: Path, options: OrthoOptions, scratch: Path | None) -> Scene:
    """Open a package as an orthorectified scene.

    Args:
        path: An archive or a folder, which stands for the whole package; a sidecar, which stands
            for its pair of cameras; or a TIFF, which stands for that one image.
        options: How to orthorectify, pansharpen and calibrate it.
        scratch: Where to unpack an archive until the scene is closed; None for the system's
            temporary folder.
    """
    with ExitStack() as on_failure:
        resources = on_failure.enter_context(ExitStack())
        if is_archive(path):
            folder = _make_unpack_folder(scratch, resources)
            unpack(path, folder)
            with _errors_naming_archive(folder, path):
                scene = _join_pairs(_only_package(folder), options, resources)
        else:
            scene = _join_pairs(_package_named_by(path), options, resources)
        scene.path = path
        on_failure.pop_all()
    return scene


def _make_unpack_folder(scratch: Path | None, resources: ExitStack) -> Path:
    parent = None if scratch is None else nearest_folder(scratch.absolute())
    try:
        folder = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent)
    except OSError as error:
        raise RsnasError(
            f"{parent or tempfile.gettempdir()}: cannot unpack here ({error.strerror}); "
            "write elsewhere"
        ) from error
    return Path(resources.enter_context(folder))


@contextmanager
def _errors_naming_archive(folder: Path, archive: Path) -> Iterator[None]:
    """Make errors name `archive.tar.gz/member`, since the unpacked folder will be gone."""
    try:
        yield
    except WriteError:
        raise  # it is about the disk, and is not built from a message
    except RsnasError as error:
        message = str(error).replace(str(folder), str(archive))
        raise type(error)(message) from error


def _only_package(folder: Path) -> list[Package]:
    """Return each pair of cameras of the one package in a folder."""
    files = sorted(folder.iterdir())
    pairs = packages_among(files)
    count = len({pair.name for pair in pairs})
    if count > 1:
        raise RsnasError(
            f"{folder}: holds {count} packages; unpack them, and name each by its MSS XML"
        )
    if pairs:
        return pairs
    # An image without sidecars is returned too, so that opening it names the missing file.
    for file in files:
        if name := member_name(file):
            return [Package(name.package, {name.camera: image_files(file)})]
    raise RsnasError(
        f"{folder}: holds no Gaofen image (*-MSS1.tiff with its .rpb); name an image or a package"
    )


def _package_named_by(path: Path) -> list[Package]:
    """Return the pairs of cameras that a folder, a sidecar or a TIFF stands for."""
    if path.is_dir():
        return _only_package(path)
    name = member_name(path)
    if name is None:
        # Newer deliveries have a <stem>.xml for the whole package.
        pairs = [pair for pair in packages_among(path.parent.iterdir()) if pair.name == path.stem]
        if pairs:
            return pairs
        raise RsnasError(
            f"{path}: is metadata with no image beside it; name the package's .tar.gz or folder"
        )
    if path.suffix.lower() not in TIFF_SUFFIXES:
        for pair in packages_among(path.parent.iterdir()):
            if any(member_name(files.tiff) == name for files in pair.images.values()):
                return [pair]
    return [Package(name.package, {name.camera: image_files(path)})]


def _join_pairs(pairs: list[Package], options: OrthoOptions, resources: ExitStack) -> Scene:
    """Open each pair of cameras, as one scene whose closing releases `resources`."""
    first = _build_scene(pairs[0], options, resources)
    if len(pairs) == 1:
        return first
    # The pairs may lie in different UTM zones, and one grid spares a second resampling.
    assert first.grid.crs is not None
    same_crs = options.model_copy(update={"crs": first.grid.crs.to_string()})
    scenes = [first, *(_build_scene(pair, same_crs, resources) for pair in pairs[1:])]
    by_handle: dict[Source, Scene] = {
        pair.handle: scene for pair, scene in zip(pairs, scenes, strict=True)
    }
    mosaic = MosaicScene(pairs[0].handle, list(by_handle), by_handle.__getitem__)
    mosaic.notes = mosaic.notes.merge(*(scene.notes for scene in reversed(scenes)))
    return mosaic


def _build_scene(package: Package, options: OrthoOptions, resources: ExitStack) -> Scene:
    """Open the images of a package, and chain the processing that the options ask for."""
    images, default_height = _open_images(package, resources)
    is_pair = len(images) == 2
    is_pansharpened = is_pair and options.pansharpen
    band_camera: Camera = "mss" if "mss" in images else "pan"
    grid_camera: Camera = "pan" if is_pansharpened else band_camera

    raw, model = images[grid_camera]
    terrain, terrain_notes = load_terrain(
        model, raw.grid.window, options, default_height=default_height
    )
    notes = Notes()
    notes.add(package=package.name, placed_by="RPCs")
    notes = notes.merge(terrain_notes)
    if is_pair:
        pair, matches = coregister(images["mss"], images["pan"], terrain)
        if not matches:
            pair, matches = coregister_from_afar(pair, terrain, must_align=is_pansharpened)
        images["mss"] = pair.mss
        notes = notes.merge(pair.notes)
    warp = plan_warp(
        images[grid_camera], terrain, options.crs, nominal_size=_nominal_size(package, grid_camera)
    )

    scene: Scene
    if is_pansharpened:
        params = fit_pansharpening(pair, matches)
        scene = PansharpenedScene(pair, params, warp, bits=_SENSOR_BITS, resources=resources)
        notes.add(weights=params.weights.round(4).tolist(), blur_mss_px=params.blur)
        if params.fallback:
            notes.fall_back(f"{params.fallback}: pansharpened with default weights")
    else:
        scene = OrthoScene(images[grid_camera], warp, bits=_SENSOR_BITS, resources=resources)
    notes.add(pansharpened=is_pansharpened)
    scene.notes = notes
    if options.reflectance:
        return ReflectanceView(scene, package.images[band_camera].xml, options.gains)
    return scene


def _open_images(package: Package, resources: ExitStack) -> tuple[dict[Camera, RawImage], float]:
    """Open each image of a package. Return them, and the mean terrain height of their RPCs."""
    images = {}
    height_offsets = []
    for camera, files in sorted(package.images.items()):
        raster, model = _open_image(files, camera, resources)
        images[camera] = RawImage(raster, model)
        height_offsets.append(model.height_offset)
    _log.info("%s: a Gaofen package with %s", package.name, " and ".join(map(str.upper, images)))
    # Where one RPB has a real mean height, the other often has zero.
    return images, max(height_offsets, key=abs)


class _RawTiff(RasterScene):
    """A package's TIFF. It declares no nodata, but holds zeros down its left edge."""

    def read(self, window: Window) -> Patch:
        pixels, valid = super().read(window)
        return Patch(pixels, valid & pixels.any(axis=0))

    def _read_bands(self, window: Window) -> NDArray[Any]:
        # A direct read takes a third of the time if it need not separate the bands.
        interleaved = np.empty((*window.shape, len(self._indexes)), self.dtype).transpose(2, 0, 1)
        self.dataset.read(self._indexes, window=window.for_rasterio(), out=interleaved)
        return np.ascontiguousarray(interleaved)


def _open_image(files: ImageFiles, camera: Camera, resources: ExitStack) -> tuple[Scene, RpcModel]:
    """Open one TIFF of a package, and its RPCs."""
    for file in (files.tiff, files.rpb):
        if not file.is_file():
            raise RsnasError(f"{file}: is missing from the package; get the whole package again")
    _require_whole_tiff(files.tiff)
    # Direct reads take only a window's part of each strip, and spare GDAL's cache.
    with find_sidecars(), rasterio.Env(GTIFF_DIRECT_IO=True):
        raster = resources.enter_context(_RawTiff(files.tiff))
        model = RpcModel(raster.dataset, files.rpb)
    bands = _BANDS[camera]
    if len(raster.bands) != len(bands):
        raise RsnasError(
            f"{files.tiff}: has {len(raster.bands)} bands where {camera.upper()} has "
            f"{len(bands)}; rename it to have it read as a plain image with RPCs"
        )
    raster.bands = bands
    if raster.dataset.compression is None:
        # Direct reads apply, so no whole rows are decoded.
        raster.strip_bytes = 0
    return raster, model


def _require_whole_tiff(path: Path) -> None:
    with path.open("rb") as file:
        # GDAL goes by content, and a VRT under this name could read any file on the computer.
        if file.read(4) not in _TIFF_SIGNATURES:
            raise RsnasError(f"{path}: is not a TIFF; get the package again")
    with RasterScene(path) as raster:
        # The last pixel of a truncated file fails here, whereas a direct read would not notice.
        raster.read(Window(raster.grid.width - 1, raster.grid.height - 1, width=1, height=1))


def _nominal_size(package: Package, camera: Camera) -> float | None:
    for prefix, sizes in _NOMINAL_SIZES.items():
        if package.name.upper().startswith(prefix):
            return sizes.get(camera)
    return None
