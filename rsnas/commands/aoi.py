"""What the jobs that take `--aoi` share."""

from functools import cached_property
from typing import Any

import shapely

from rsnas.imagery.scene import Scene
from rsnas.vector.reader import Polygons, read_polygons


class AoiMixin:
    """For a job whose config has `aoi`. The file is read once for any number of scenes."""

    config: Any

    def aoi_on(self, scene: Scene) -> shapely.Geometry | None:
        """Return any area of interest, in the scene's pixel coordinates."""
        return self._aoi.area_on(scene.grid, scene.path) if self.config.aoi else None

    @cached_property
    def _aoi(self) -> Polygons:
        # The file is read on first use, so that a bad one is reported in each scene's record.
        return read_polygons(self.config.aoi)
