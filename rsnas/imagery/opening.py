"""Open whatever the user names as a Scene."""

from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Scene

IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".vrt", ".img", ".bmp", ".webp")


def is_scene(path: Path) -> bool:
    """Whether a path met while listing a folder is one scene."""
    return path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES


def scenes_in(folder: Path) -> list[Path]:
    """The scenes in a folder and below it, in order of name, without hidden files."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if is_scene(path):
            found.append(path)
        elif path.is_dir():
            found += scenes_in(path)
    return found


def open_scene(path: Path, options: SceneOptions = SceneOptions()) -> Scene:  # noqa: B008
    scene = RasterScene(path)
    if scene.grid.crs is None and (scene.dataset.rpcs or scene.dataset.gcps[0]):
        scene.close()
        raise RsnasError(
            f"{path}: is placed by RPCs or control points only; warp it first, with gdalwarp"
        )
    return scene
