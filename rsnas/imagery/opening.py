"""Open whatever the user names as a Scene, and find the scenes in a folder."""

from pathlib import Path

import rasterio

from rsnas.errors import RsnasError
from rsnas.files import require_file, stem
from rsnas.imagery.gaofen import members
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Scene

IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".img", ".bmp", ".webp")

_DEFAULTS = SceneOptions()


def is_scene(path: Path) -> bool:
    """Whether a file or folder met while listing is one scene."""
    if not path.is_dir():
        is_package = members.is_archive(path) and members.is_gaofen_name(path.name)
        return path.is_file() and (is_package or path.suffix.lower() in IMAGE_SUFFIXES)
    entries = _visible(path)
    packages = members.packages_among(entries)
    if len(packages) != 1:
        return False
    # A folder named for its package may also hold a DEM, or earlier results.
    others = (entry for entry in entries if not packages[0].owns(entry))
    is_named_for_it = stem(path) == packages[0].name or members.is_gaofen_name(stem(path))
    has_more = any(
        (entry.is_dir() and is_scene(entry)) or (members.is_archive(entry) and is_scene(entry))
        if is_named_for_it
        else is_scene(entry) or (entry.is_dir() and scenes_in(entry))
        for entry in others
    )
    return not has_more


def scenes_in(folder: Path) -> list[Path]:
    """The scenes in a folder and below it, in order of name, without hidden files.

    A package that shares its folder with other scenes is named by its XML.
    """
    if is_scene(folder):
        return [folder]
    entries = _visible(folder)
    packages = members.packages_among(entries)
    found = [package.handle for package in packages]
    for entry in entries:
        if entry.is_dir():
            found += scenes_in(entry)
        elif is_scene(entry) and not any(package.owns(entry) for package in packages):
            found.append(entry)
    # An archive beside its own unpacked folder is the same scene.
    listed = set(found)
    return sorted(
        path
        for path in found
        if not (members.is_archive(path) and path.with_name(stem(path)) in listed)
    )


def open_scene(path: Path, options: SceneOptions = _DEFAULTS) -> Scene:
    """Open a raster on its own grid, or a raw image or package on a map grid."""
    # The raw kinds are imported on demand: they bring OpenCV and SciPy, which are slow to load.
    require_file(path)
    is_sidecar = path.suffix.lower() in members.SIDECAR_SUFFIXES and (
        members.is_gaofen_name(path.name) or members.member_name(path) is not None
    )
    if not (path.is_dir() or members.is_archive(path) or is_sidecar):
        # A common cloud setting hides sidecars from GDAL, and with them a raw image's RPCs.
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=False):
            raster = RasterScene(path)
        if not _is_raw_gaofen(raster):
            try:
                return _on_the_map(raster, options)
            except BaseException:
                raster.close()
                raise
        raster.close()

    from rsnas.imagery.gaofen.package import open_package

    return open_package(path, options)


def _on_the_map(raster: RasterScene, options: SceneOptions) -> Scene:
    if options.reflectance:
        raise RsnasError(
            f"{raster.path}: is no raw Gaofen image, so its calibration is not known; "
            "drop --reflectance"
        )
    if raster.grid.crs is not None:
        return raster
    has_rpcs = bool(raster.dataset.tags(ns="RPC"))
    rpb = members.image_files(raster.path).rpb
    if not has_rpcs and rpb.exists():
        raise RsnasError(f"{rpb}: the RPCs are empty, cut short or damaged; get the file again")
    if not has_rpcs and not raster.dataset.gcps[1]:
        return raster

    from rsnas.imagery.ortho.scene import orthorectify

    return orthorectify(raster, options)


def _is_raw_gaofen(raster: RasterScene) -> bool:
    """Public datasets and finished products keep the names of the packages they came from."""
    if raster.grid.crs is not None or members.member_name(raster.path) is None:
        return False
    files = members.image_files(raster.path)
    if files.rpb.exists() or (members.is_gaofen_name(raster.path.name) and files.xml.exists()):
        return True
    return members.has_delivered_name(raster.path) and raster.dtype == "uint16"


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
