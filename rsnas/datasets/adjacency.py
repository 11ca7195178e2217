"""Find the chips that were cut from one scene, so that they can be read as one again.

Chips belong together if they lie in one folder, have the same bands and pixel size, and touch.
Images of one place on several dates must stay apart, so chips that overlap have to show the same
pixels there.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rsnas.errors import MAX_SIDE, RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.open import IMAGE_SUFFIXES
from rsnas.imagery.raster import RasterScene
from rsnas.utils.paths import Source

# A larger image gives many tiles on its own, and is worth a task of its own on a cluster.
_MAX_CHIP_SIDE = 4096
# Rounding each chip's position to a whole pixel can leave a gap or an overlap of this many pixels.
_SEAM_PIXELS = 1
_MAX_COMPARED_OVERLAPS = 16
_COMPARED_SIDE = 128
# JPEG compression changes the pixels of an overlap by less than this fraction of their mean.
_MAX_DIFFERENCE = 0.04


def group_adjacent(sources: Sequence[Source]) -> list[list[Source]]:
    """Divide the inputs into scenes, each of adjacent chips or of one input, in the given order."""
    alike: dict[Hashable, dict[int, Grid]] = defaultdict(dict)
    for index, source in enumerate(sources):
        if not isinstance(source, Path) or source.suffix.lower() not in IMAGE_SUFFIXES:
            continue
        # An image that cannot be opened fails in its turn.
        with suppress(RsnasError, OSError), RasterScene(source) as scene:
            grid = scene.grid
            if not grid.transform.is_identity and max(grid.window.shape) <= _MAX_CHIP_SIDE:
                steps = tuple(f"{step:.5g}" for step in np.ravel(grid.transform.column_vectors[:2]))
                traits = (grid.crs, steps, scene.bands, scene.dtype, scene.scaling)
                alike[source.parent, traits][index] = grid

    first_of = list(range(len(sources)))
    for grids in alike.values():
        for members in _find_scenes(grids, sources):
            for index in members:
                first_of[index] = members[0]
    groups = defaultdict(list)
    for source, first in zip(sources, first_of, strict=True):
        groups[first].append(source)
    return list(groups.values())


def _find_scenes(grids: dict[int, Grid], sources: Sequence[Source]) -> Iterator[list[int]]:
    """Yield the indices of each connected set of chips that is one scene."""
    indices = np.array(list(grids))
    to_pixels = ~grids[indices[0]].transform
    windows = []
    for grid in grids.values():
        left, top = to_pixels @ (grid.transform.c, grid.transform.f)
        windows.append(Window(round(left), round(top), grid.width, grid.height))
    boxes = np.array([window.box() for window in windows])
    pairs = shapely.STRtree(boxes).query(boxes, "dwithin", _SEAM_PIXELS)
    pairs = pairs[:, pairs[0] < pairs[1]]
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(boxes), len(boxes)))
    _, component = connected_components(graph, directed=False)

    overlaps = defaultdict(list)
    for one, other in pairs.T:
        if min(windows[one].intersection(windows[other]).shape) > _SEAM_PIXELS:
            overlaps[component[one]].append((one, other))
    for number in np.flatnonzero(np.bincount(component) > 1):
        members = np.flatnonzero(component == number)
        left, top, right, bottom = shapely.total_bounds(boxes[members])
        compared = overlaps[number][:: 1 + len(overlaps[number]) // _MAX_COMPARED_OVERLAPS]
        if max(right - left, bottom - top) <= MAX_SIDE and all(
            _continue_each_other({sources[indices[chip]]: windows[chip] for chip in pair})
            for pair in compared
        ):
            yield indices[members].tolist()


def _continue_each_other(chips: dict[Source, Window]) -> bool:
    """Return whether two chips overlap only in part, and show the same pixels where they do."""
    if len(chips) < 2:  # one file that is listed twice
        return False
    one, other = chips.values()
    overlap = one.intersection(other)
    if overlap in (one, other):
        return False
    probe = overlap._replace(width=_COMPARED_SIDE, height=_COMPARED_SIDE).intersection(overlap)
    patches = []
    for path, window in chips.items():
        with suppress(RsnasError), RasterScene(path) as scene:
            patches.append(scene.read(probe.relative_to(window)))
    if len(patches) < 2:
        return False
    is_valid = patches[0].valid & patches[1].valid
    first, second = (patch.pixels[:, is_valid].astype(float) for patch in patches)
    return bool(abs(first - second).sum() <= _MAX_DIFFERENCE * abs(first).sum())
