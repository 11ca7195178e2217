"""Open an input that stands for one scene, but that may be a folder of sheets."""

from collections.abc import Callable
from pathlib import Path

from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.open import iter_scenes, open_scene
from rsnas.imagery.scene import Scene
from rsnas.utils.paths import Source


def open_sheets(source: Source, open_sheet: Callable[[Source], Scene] = open_scene) -> Scene:
    """Open a scene, or the mosaic of the scenes in a folder."""
    sheets = list(iter_scenes([source]))
    if len(sheets) == 1:
        return open_sheet(sheets[0])
    assert isinstance(source, Path)
    return MosaicScene(source, sheets, open_sheet)
