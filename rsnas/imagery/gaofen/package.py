"""Open one TIFF of a package with its RPCs.

Open a package in any of its forms: an archive, a folder, a sidecar, or one TIFF.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import rasterio

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.archive import unpack
from rsnas.imagery.gaofen.calibration import Reflectance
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
from rsnas.imagery.gaofen.pansharpen import SENSOR_BITS, SharpenedScene, align
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.scene import OrthoScene, RawImage, project
from rsnas.imagery.ortho.sensors import RpcModel
from rsnas.imagery.ortho.terrain import terrain_under
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Notes
from rsnas.utils.atomic import SCRATCH_PREFIX, nearest_folder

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


# Metres, by the start of the package's name.
_NOMINAL_SIZES: dict[str, dict[Camera, float]] = {
    "GF2": {"mss": 3.2, "pan": 0.8},
    "GF1_WFV": {"mss": 16.0},
    "GF1": {"mss": 8.0, "pan": 2.0},
}


def open_package(path: Path, options: OrthoOptions, scratch: Path | None) -> Scene:
    with ExitStack() as opening:
        resources = opening.enter_context(ExitStack())
        if is_archive(path):
            folder = _scratch_folder(scratch, resources)
            unpack(path, folder)
            with _naming_members(folder, path):
                scene = _assemble(_only_package(folder), options, resources)
        else:
            scene = _assemble(_package_named_by(path), options, resources)
        scene.path = path
        opening.pop_all()
    return scene


def _scratch_folder(place: Path | None, resources: ExitStack) -> Path:
    place = place and nearest_folder(place.absolute())
    try:
        return Path(resources.enter_context(tempfile.TemporaryDirectory("", SCRATCH_PREFIX, place)))
    except OSError as error:
        raise RsnasError(
            f"{place or tempfile.gettempdir()}: cannot unpack here ({error.strerror}); "
            "write elsewhere"
        ) from error


@contextmanager
def _naming_members(folder: Path, archive: Path) -> Iterator[None]:
    """Make errors speak of archive.tar.gz/member, since the scratch folder will be gone."""
    try:
        yield
    except RsnasError as error:
        raise type(error)(str(error).replace(str(folder), str(archive))) from error


def _only_package(folder: Path) -> Package:
    files = list(folder.iterdir())
    packages = packages_among(files)
    if len(packages) > 1:
        raise RsnasError(
            f"{folder}: holds {len(packages)} packages; unpack them, and name each by its MSS XML"
        )
    if packages:
        return packages[0]
    for file in sorted(files):
        if name := member_name(file):
            return Package(name.package, {name.camera: image_files(file)})
    raise RsnasError(
        f"{folder}: holds no Gaofen image (*-MSS1.tiff with its .rpb); name an image or a package"
    )


def _package_named_by(path: Path) -> Package:
    if path.is_dir():
        return _only_package(path)
    name = member_name(path)
    if name is None or path.suffix.lower() not in TIFF_SUFFIXES:
        # A sidecar stands for its whole package, as does the <stem>.xml of newer deliveries.
        wanted = path.stem if name is None else name.package
        for package in packages_among(path.parent.iterdir()):
            if package.name == wanted:
                return package
    if name is None:
        raise RsnasError(
            f"{path}: is metadata with no image beside it; name the package's .tar.gz or folder"
        )
    return Package(name.package, {name.camera: image_files(path)})


def _assemble(package: Package, options: OrthoOptions, resources: ExitStack) -> Scene:
    opened = {
        camera: open_camera(files, camera, resources)
        for camera, files in sorted(package.images.items())
    }
    # Where one RPB has a real mean height, the other often has zero.
    height = max((model.height_offset for _, model in opened.values()), key=abs)
    images = {camera: RawImage(*image) for camera, image in opened.items()}
    bands_from: Camera = "mss" if "mss" in images else "pan"
    grid_from: Camera = "pan" if "pan" in images and options.pansharpen else bands_from
    model, window = images[grid_from].model, images[grid_from].pixels.grid.window
    terrain = terrain_under(model, window, options, height)
    notes = Notes({"package": package.name, "placed_by": "RPCs"}).merge(terrain.notes)

    pair = align(images["mss"], images["pan"], terrain) if len(images) == 2 else None
    if pair is not None:
        images["mss"] = pair.mss
        notes = notes.merge(pair.notes)
    projection = project(images[grid_from], terrain, options.crs, _nominal_size(package, grid_from))
    scene: Scene
    if pair is not None and options.pansharpen:
        scene = SharpenedScene(pair, projection, resources)
        notes.add(weights=pair.fusion.weights.round(4).tolist(), blur_mss_px=pair.fusion.blur)
        if pair.fusion.fallback:
            notes.fall_back(f"{pair.fusion.fallback}: sharpened with default weights")
    else:
        scene = OrthoScene(images[grid_from], projection, SENSOR_BITS, resources)
    notes.add(pansharpened=grid_from != bands_from)
    scene.notes = notes
    if options.reflectance:
        return Reflectance(scene, package.images[bands_from].xml, options.gains)
    return scene


def _nominal_size(package: Package, camera: Camera) -> float | None:
    for prefix, sizes in _NOMINAL_SIZES.items():
        if package.name.upper().startswith(prefix):
            return sizes.get(camera)
    return None
