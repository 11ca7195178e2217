"""Find the scenes among the inputs that a user names, and open each as a `Scene`."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError
from rsnas.imagery import gdal
from rsnas.imagery.gaofen import members
from rsnas.imagery.nodata import CleanRaster
from rsnas.imagery.raster import RasterScene, grid_of, open_raster
from rsnas.imagery.scene import Scene
from rsnas.utils.paths import Source, Url, real_path, require_file, stem, visible_entries

IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".img", ".bmp", ".webp")

# What follows the scene's stem in the names of the rasters that segment and classify --grid write.
MASK_ENDING = ".mask.tif"
PROBABILITY_ENDING = ".probability.tif"
PREVIEW_ENDING = ".preview.png"
CLASSES_ENDING = ".classes.tif"

_OUTPUT_ENDINGS = (MASK_ENDING, PROBABILITY_ENDING, PREVIEW_ENDING, CLASSES_ENDING)
_DEFAULT_OPTIONS = OrthoOptions()

_log = logging.getLogger(__name__)


def open_scene(
    path: Source,
    options: OrthoOptions | None = None,
    scratch: Path | None = None,
    *,
    trust_tags: bool = False,
) -> Scene:
    """Open a raster on its own grid, or a raw image or Gaofen package orthorectified.

    Args:
        path: A raster, a URL, or a package's archive, folder or member.
        options: A command's options for raw imagery. The many small images of a dataset or of
            `classify` come without, and are logged only at debug level.
        scratch: Where an archive is unpacked; by default, in the system's temporary folder.
        trust_tags: Take nodata only from the file's tags, and look for no collar or fill.
    """
    raster_type = RasterScene if trust_tags else CleanRaster
    scene = _open(path, options or _DEFAULT_OPTIONS, scratch, raster_type=raster_type)
    level = logging.DEBUG if options is None else logging.INFO
    _log.log(level, "%s: opened as %s", path, scene)
    return scene


def iter_scenes(inputs: Iterable[Source], output: Path | None = None) -> Iterator[Source]:
    """Yield the inputs, with each folder replaced by the scenes in it, as `scenes_in` lists them.

    A folder is listed only when its turn comes, so work on a large tree starts at once. Earlier
    outputs are skipped, as is an `output` folder below an input folder. A folder without scenes
    is itself yielded, so that it fails as one input.
    """
    for source in inputs:
        # Path.is_dir raises for a name that is too long.
        if isinstance(source, Url) or not os.path.isdir(source):  # noqa: PTH112
            yield source
            continue
        scenes = _without_outputs(_walk(source), source, output)
        yield next(scenes, source)
        yield from scenes


def scenes_in(folder: Path) -> list[Path]:
    """Return the scenes in a folder and below it, in order of name, without hidden files.

    A package that shares its folder with other scenes is named by its XML. A folder that cannot
    be listed stands for its scenes, so that it fails as one input. A folder that is also reached
    through a link counts once.
    """
    return list(_walk(folder))


def is_scene(path: Path) -> bool:
    """Return whether a file or folder in a listing is one scene."""
    if not path.is_dir():
        return _is_scene_file(path)
    entries = visible_entries(path)
    return _is_package_folder(path, entries, members.packages_among(entries))


def _open(
    path: Source, options: OrthoOptions, scratch: Path | None, raster_type: type[RasterScene]
) -> Scene:
    if isinstance(path, Path) and path.is_dir() and not _holds_scenes(path):
        raise RsnasError(f"{path}: the folder holds no images; check the path")
    if isinstance(path, Path) and _is_package(path):
        # The code for raw imagery needs OpenCV and SciPy, which are slow to import.
        from rsnas.imagery.gaofen.package import open_package

        return open_package(path, options, scratch)
    with gdal.find_sidecars(), ExitStack() as on_failure:
        raster = on_failure.enter_context(raster_type(path))
        scene = _georeference(raster, options)
        on_failure.pop_all()
    return scene


def _georeference(raster: RasterScene, options: OrthoOptions) -> Scene:
    """Warp a raster without a CRS by its RPCs or control points, if it has any."""
    if options.reflectance:
        raise RsnasError(
            f"{raster.path}: is no raw Gaofen image, so its calibration is not known; "
            "drop --reflectance"
        )
    if raster.grid.crs is not None:
        _refuse(raster, options, OrthoOptions.model_fields, cause="is already georeferenced")
        return raster
    rpb = _find_rpb(raster.path)
    has_rpcs = bool(rpb or raster.dataset.tags(ns="RPC"))
    if not has_rpcs and not raster.dataset.gcps[1]:  # the CRS of the control points
        _refuse(raster, options, OrthoOptions.model_fields, cause="has no RPCs or control points")
        return raster
    _refuse(raster, options, ["pansharpen"], cause="is not a Gaofen package")

    from rsnas.imagery.ortho.scene import georeference_with_gcps, orthorectify_with_rpcs

    if has_rpcs:
        return orthorectify_with_rpcs(raster, rpb or raster.path, options)
    _refuse(raster, options, ["dem", "height"], cause="has control points but no RPCs")
    return georeference_with_gcps(raster, options)


def _find_rpb(path: Source) -> Path | None:
    if isinstance(path, Url):
        return None
    rpb = members.image_files(path).rpb
    return rpb if rpb.exists() else None


def _refuse(scene: Scene, options: OrthoOptions, fields: Iterable[str], *, cause: str) -> None:
    if flags := options.given_flags(fields):
        remedy = "drop it, or reproject with gdalwarp" if flags[0] == "--crs" else "drop it"
        raise RsnasError(f"{scene.path}: {cause}, so {flags[0]} does not apply; {remedy}")


def _is_package(path: Path) -> bool:
    require_file(path)
    has_package_name = members.is_archive(path) or members.is_sidecar(path)
    return path.is_dir() or has_package_name or _is_raw_gaofen_image(path)


def _is_raw_gaofen_image(path: Path) -> bool:
    """The name is not enough: public datasets and finished products keep their packages' names."""
    if members.member_name(path) is None:
        return False
    with open_raster(path) as dataset:
        if grid_of(dataset).crs is not None:
            return False
        is_as_delivered = members.has_delivered_name(path) and dataset.dtypes[0] == "uint16"
    return is_as_delivered or bool(members.packages_among([path]))


def _walk(root: Path) -> Iterator[Path]:
    """Yield the scenes below `root`, depth first and in order of name."""
    real_root = real_path(root)
    visited = {real_root}

    def visit(folder: Path) -> Iterator[Path]:
        try:
            entries = visible_entries(folder)
            packages = members.packages_among(entries)
            is_one_scene = _is_package_folder(folder, entries, packages)
        except PermissionError:
            is_one_scene = True
        if is_one_scene:
            yield folder
            return
        handles = {package.handle for package in packages}
        for entry in sorted({*entries, *handles}) if handles else entries:
            if entry.is_dir():
                if claim(entry):
                    yield from visit(entry)
            elif entry in handles or _is_standalone_scene(entry, packages):
                yield entry

    def claim(folder: Path) -> bool:
        """Mark a folder as visited, unless the walk reaches it in another way."""
        target = real_path(folder)
        if target in visited:
            return False
        is_linked = target != real_root / folder.relative_to(root)
        if is_linked and _is_visible_below(target, real_root):
            return False  # it is listed under its own name
        visited.add(target)
        return True

    return visit(root)


def _without_outputs(scenes: Iterator[Path], root: Path, output: Path | None) -> Iterator[Path]:
    scenes = (scene for scene in scenes if not scene.name.endswith(_OUTPUT_ENDINGS))
    if output is None:
        return scenes
    real_output = real_path(output)
    if real_path(root) not in real_output.parents:
        return scenes
    return (scene for scene in scenes if not real_path(scene.parent).is_relative_to(real_output))


def _holds_scenes(folder: Path) -> bool:
    return next(_walk(folder), None) is not None


def _is_scene_file(path: Path) -> bool:
    is_image = path.suffix.lower() in IMAGE_SUFFIXES
    is_package = members.is_archive(path) and members.is_gaofen_name(path.name)
    # A broken link counts, so that a drive that is not mounted is reported.
    return (is_image or is_package) and (path.is_file() or path.is_symlink())


def _is_standalone_scene(file: Path, packages: Sequence[members.Package]) -> bool:
    """Return whether a file is a scene that no package in or below its folder stands for."""
    if not _is_scene_file(file) or any(package.owns(file) for package in packages):
        return False
    if not members.is_archive(file):
        return True
    unpacked = file.with_name(stem(file))
    return not (unpacked.is_dir() and next(_walk(unpacked), None) == unpacked)


def _is_package_folder(
    folder: Path, entries: Sequence[Path], packages: Sequence[members.Package]
) -> bool:
    """Return whether a folder holds one package, and no other scene."""
    if len({package.name for package in packages}) != 1:
        return False
    others = [entry for entry in entries if not packages[0].owns(entry)]
    if members.is_gaofen_name(stem(folder)):
        # A folder that is named for its package may also hold a DEM or earlier results.
        return not any(is_scene(entry) for entry in others if members.is_gaofen_name(entry.name))
    return not any(_holds_scenes(entry) if entry.is_dir() else is_scene(entry) for entry in others)


def _is_visible_below(path: Path, root: Path) -> bool:
    if not path.is_relative_to(root):
        return False
    return not any(part.startswith(".") for part in path.relative_to(root).parts)
