"""Resample a georeferenced scene onto a grid in another CRS, window by window."""

from contextlib import ExitStack

import numpy as np
from numpy.typing import ArrayLike

from rsnas.imagery.grid import Grid, crs_transformer
from rsnas.imagery.ortho.scene import OrthoScene, RawImage
from rsnas.imagery.ortho.sensors import WGS84, Points, apply_affine, reproject
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.ortho.warp import Warp
from rsnas.imagery.scene import Scene


def reproject_scene(scene: Scene, grid: Grid) -> Scene:
    """Return a scene on a grid of about the same pixel size. Closing the result closes it."""
    warp = Warp(grid, Terrain(), pixel_size=float(np.mean(grid.pixel_size or 1)))
    image = RawImage(scene, _MapModel(scene))
    resources = ExitStack()
    reprojected = OrthoScene(image, warp, bits=scene.values().bits, resources=resources)
    resources.enter_context(scene)
    return reprojected


class _MapModel:
    """The `SensorModel` of a scene that is already on a map grid. It ignores heights."""

    def __init__(self, scene: Scene) -> None:
        self._transform = scene.grid.transform
        self._from_wgs84 = crs_transformer(WGS84, scene.grid.crs, scene.path)
        self._to_wgs84 = crs_transformer(scene.grid.crs, WGS84, scene.path)

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        return apply_affine(~self._transform, reproject(self._from_wgs84, ground))

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        return reproject(self._to_wgs84, apply_affine(self._transform, pixels))
