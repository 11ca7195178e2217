"""Find the scenes that the user names, and open them as asked."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.imagery.opening import is_scene, open_scene, scenes_in
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.scene import Scene
from rsnas.imagery.views import AreaView


def find_scenes(inputs: Iterable[Path], output: Path) -> Iterator[Path]:
    """Folders give the scenes within, less earlier outputs. An empty one stays, to be refused."""
    for path in inputs:
        if not path.is_dir() or is_scene(path):
            yield path
            continue
        skipped = output.resolve()
        is_nested = path.resolve() in skipped.parents
        found = [
            scene
            for scene in scenes_in(path)
            if not (is_nested and scene.resolve().is_relative_to(skipped))
            and not scene.name.endswith((".mask.tif", ".probability.tif", ".preview.png"))
        ]
        yield from found or [path]


def open_input(path: Path, options: SceneOptions) -> Scene:
    if path.is_dir() and not is_scene(path):
        raise RsnasError(f"{path}: the folder holds no images; check the path")
    return open_scene(path, options)


def limit_to_area(scene: Scene, area: Path | None) -> Scene:
    if area is None:
        return scene
    from rsnas.imagery.vectors import read_polygons  # slow to import, and seldom needed

    return AreaView(scene, read_polygons(area).area_on(scene.grid, scene.path))
