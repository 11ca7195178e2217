"""The ground that vector labels can be trusted to cover."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from rsnas.imagery.grid import Grid, transform_geometries

MARGIN_METRES = 15
# Labels with no chain of neighbouring cells between them were drawn as separate patches.
CELL_METRES = 150


def labelled_hull(polygons: NDArray[Any], grid: Grid) -> shapely.Geometry:
    """The buffered convex hull of each patch of polygons. Both are in the grid's pixels."""
    to_metres = grid.ground_steps
    ground = transform_geometries(polygons, to_metres)
    patches = _patches(shapely.get_coordinates(shapely.centroid(ground)))
    order = np.argsort(patches, kind="stable")
    hulls = shapely.convex_hull(shapely.geometrycollections(ground[order], indices=patches[order]))
    area = shapely.union_all(shapely.buffer(hulls, MARGIN_METRES))
    return transform_geometries(area, ~to_metres)


def _patches(centres: NDArray[np.float64]) -> NDArray[np.int32]:
    cells, cell_of = np.unique(centres // CELL_METRES, axis=0, return_inverse=True)
    pairs = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(cells), len(cells)))
    return connected_components(links, directed=False)[1][cell_of]
