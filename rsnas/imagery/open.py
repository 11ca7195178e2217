"""Open whatever the user names as a Scene, and find the scenes in a folder.

Find the scenes that the user names, and open them as asked.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import rasterio

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery.gaofen import members
from rsnas.imagery.raster import RasterScene, grid_of, open_raster
from rsnas.imagery.scene import Scene
from rsnas.utils.paths import Source, Url, require_file, stem, unique_paths, visible_entries

IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".img", ".bmp", ".webp")

_DEFAULTS = OrthoOptions()


def is_scene(path: Path) -> bool:
    """Whether a file or folder met while listing is one scene."""
    if not path.is_dir():
        is_package = members.is_archive(path) and members.is_gaofen_name(path.name)
        # A broken link counts, so that a drive that is not mounted is reported.
        is_there = path.is_file() or path.is_symlink()
        return is_there and (is_package or path.suffix.lower() in IMAGE_SUFFIXES)
    entries = visible_entries(path)
    packages = members.packages_among(entries)
    if len(packages) != 1:
        return False
    others = [entry for entry in entries if not packages[0].owns(entry)]
    if members.is_gaofen_name(stem(path)):
        # Named for its package, the folder may also hold a DEM or earlier results.
        return not any(is_scene(entry) for entry in others if members.is_gaofen_name(entry.name))
    return not any(scenes_in(entry) if entry.is_dir() else is_scene(entry) for entry in others)


def scenes_in(folder: Path) -> list[Path]:
    """The scenes in a folder and below it, in order of name, without hidden files.

    A package that shares its folder with other scenes is named by its XML. A folder that cannot
    be listed stands for its scenes, so that it fails as one input.
    """
    return unique_paths(_scenes_below(folder))


def _scenes_below(folder: Path) -> list[Path]:
    try:
        if is_scene(folder):
            return [folder]
        entries = visible_entries(folder)
    except PermissionError:
        return [folder]
    packages = members.packages_among(entries)
    found = [package.handle for package in packages]
    for entry in entries:
        if entry.is_dir():
            found += _scenes_below(entry)
        elif is_scene(entry) and not any(package.owns(entry) for package in packages):
            found.append(entry)
    # An archive beside its own unpacked folder is the same scene.
    listed = set(found)
    return [
        path
        for path in found
        if not (members.is_archive(path) and path.with_name(stem(path)) in listed)
    ]


def open_scene(
    path: Source, options: OrthoOptions = _DEFAULTS, scratch: Path | None = None
) -> Scene:
    """Open a raster on its own grid, or a raw image or package on a map grid.

    An archive is unpacked below `scratch`, or else in the system's temporary folder.
    """
    if isinstance(path, Path) and path.is_dir() and not scenes_in(path):
        raise RsnasError(f"{path}: the folder holds no images; check the path")
    # The raw kinds are imported on demand: they bring OpenCV and SciPy, which are slow to load.
    if isinstance(path, Path) and _is_package(path):
        from rsnas.imagery.gaofen.package import open_package

        return open_package(path, options, scratch)
    # A common cloud setting hides sidecars from GDAL, and with them a raw image's RPCs.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=False), ExitStack() as opening:
        scene = _on_the_map(opening.enter_context(RasterScene(path)), options)
        opening.pop_all()
    return scene


def _on_the_map(raster: RasterScene, options: OrthoOptions) -> Scene:
    if options.reflectance:
        raise RsnasError(
            f"{raster.path}: is no raw Gaofen image, so its calibration is not known; "
            "drop --reflectance"
        )
    if raster.grid.crs is not None:
        _refuse_options(raster, options, OrthoOptions.model_fields, "is already georeferenced")
        return raster
    rpb = members.image_files(raster.path).rpb if isinstance(raster.path, Path) else None
    has_rpb = rpb is not None and rpb.exists()
    has_rpcs = has_rpb or raster.dataset.tags(ns="RPC")
    if not has_rpcs and not raster.dataset.gcps[1]:
        _refuse_options(raster, options, OrthoOptions.model_fields, "has no RPCs or control points")
        return raster
    _refuse_options(raster, options, ["pansharpen"], "is not a Gaofen package")

    from rsnas.imagery.ortho.scene import place_by_control_points, place_by_rpcs

    if has_rpcs:
        return place_by_rpcs(raster, rpb if rpb and has_rpb else raster.path, options)
    _refuse_options(raster, options, ["dem", "height"], "has control points but no RPCs")
    return place_by_control_points(raster, options)


def _refuse_options(scene: Scene, options: OrthoOptions, fields: Iterable[str], cause: str) -> None:
    if flags := options.given_flags(fields):
        remedy = "drop it, or reproject with gdalwarp" if flags[0] == "--crs" else "drop it"
        raise RsnasError(f"{scene.path}: {cause}, so {flags[0]} does not apply; {remedy}")


def _is_package(path: Path) -> bool:
    require_file(path)
    is_named_so = members.is_archive(path) or members.is_sidecar(path)
    return path.is_dir() or is_named_so or _is_raw_gaofen(path)


def _is_raw_gaofen(path: Path) -> bool:
    """Public datasets and finished products keep the names of the packages they came from."""
    if members.member_name(path) is None:
        return False
    with open_raster(path) as dataset:
        if grid_of(dataset).crs is not None:
            return False
        is_as_delivered = members.has_delivered_name(path) and dataset.dtypes[0] == "uint16"
    return is_as_delivered or bool(members.packages_among([path]))


# What follows the stem in the names of the rasters that segment writes.
MASK_ENDING, PROBABILITY_ENDING, PREVIEW_ENDING = ".mask.tif", ".probability.tif", ".preview.png"
CLASSES_ENDING = ".classes.tif"  # of classify --grid
_OUTPUT_ENDINGS = (MASK_ENDING, PROBABILITY_ENDING, PREVIEW_ENDING, CLASSES_ENDING)


def iter_scenes(inputs: Iterable[Source], output: Path | None = None) -> Iterator[Source]:
    """Yield the scenes that the inputs name, without earlier outputs or anything in `output`."""
    for source in inputs:
        if isinstance(source, Url):
            yield source
        else:
            yield from _find_scenes([source], output) if output else _images([source])


def _find_scenes(inputs: Iterable[Path], output: Path | None = None) -> Iterator[Path]:
    """Folders give the scenes within, less earlier outputs. An empty one stays, to be refused."""
    for path in inputs:
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            yield path
            continue
        is_nested = output and path.resolve() in output.resolve().parents
        found = [
            scene
            for scene in scenes_in(path)
            if not (
                output and is_nested and scene.parent.resolve().is_relative_to(output.resolve())
            )
            and not scene.name.endswith(_OUTPUT_ENDINGS)
        ]
        yield from found or [path]


def _images(inputs: Iterable[Path]) -> Iterator[Path]:
    """Like `_find_scenes`, but a folder of folders is listed one of them at a time."""
    for path in inputs:
        found = _images_below(path) if _is_tree(path) else _find_scenes([path])
        yield next(found, path)  # an empty folder stays, to be refused
        yield from found


def _images_below(tree: Path) -> Iterator[Path]:
    for folder in filter(Path.is_dir, visible_entries(tree)):
        if _is_tree(folder):
            yield from _images_below(folder)
        elif (found := list(_find_scenes([folder]))) != [folder] or scenes_in(folder) == [folder]:
            yield from found


def _is_tree(path: Path) -> bool:
    """Whether a folder holds no scene or link of its own."""
    try:
        with os.scandir(path) as entries:
            return not any(
                entry.is_symlink() or (entry.is_file() and is_scene(Path(entry.path)))
                for entry in entries
            )
    except (OSError, ValueError):
        return False
