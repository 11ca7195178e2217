"""Find the scenes that the user names, and open them as asked."""

import os
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import shapely

from rsnas.errors import RsnasError
from rsnas.imagery.opening import is_scene, open_scene, scenes_in
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.scene import Scene

# What follows the stem in the names of the rasters that segment writes.
MASK_ENDING, PROBABILITY_ENDING, PREVIEW_ENDING = ".mask.tif", ".probability.tif", ".preview.png"
CLASSES_ENDING = ".classes.tif"  # of classify --grid
_OUTPUT_ENDINGS = (MASK_ENDING, PROBABILITY_ENDING, PREVIEW_ENDING, CLASSES_ENDING)


def find_scenes(inputs: Iterable[Path], output: Path | None = None) -> Iterator[Path]:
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


def open_input(path: Path, options: SceneOptions) -> Scene:
    if path.is_dir() and not is_scene(path):
        raise RsnasError(f"{path}: the folder holds no images; check the path")
    return open_scene(path, options)


class AreaOfInterest:
    """A vector file that is read once, however many scenes it limits."""

    def __init__(self, path: Path) -> None:
        from rsnas.imagery.vectors import read_polygons  # slow to import, and seldom needed

        # On first use, so that a bad file is reported in each scene's record.
        self._polygons = cache(partial(read_polygons, path))

    def on(self, scene: Scene) -> shapely.Geometry:
        """Its polygons as one area, in the scene's pixels."""
        return self._polygons().area_on(scene.grid, scene.path)
