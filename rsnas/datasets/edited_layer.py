"""Work out what a user changed in a layer of `rsnas segment`.

The mask that was written with the layer shows the buildings as they were, whatever the model and
the options. A polygon was drawn by the user if it no longer has the area that its field states, or
if it does not lie on the mask. A part of the mask was deleted if no polygon is near it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray
from pyproj import CRS

from rsnas.card import BUILDING_CLASSES
from rsnas.datasets.label_raster import LabelRaster
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.views import rasterize_polygons
from rsnas.utils.morphology import dilate
from rsnas.vector.layer import Layer
from rsnas.vector.reader import Polygons, read_polygons

_BLOCK_SIZE = 2048
_BLOCK_MARGIN = 64
# A stored area survives rounding and reprojection to within this fraction plus these square metres.
_AREA_TOLERANCE = (0.02, 0.2)
# Regularization leaves more than this fraction of a polygon on the mask.
_MIN_FRACTION_ON_MASK = 0.5
# It also cuts off parts of the mask, but none that is this thick.
_MIN_THICKNESS_METERS = 3.5
# A part of the mask adjoins a polygon that is no further away than this.
_ADJOINING_PIXELS = 2
# On a coarse mask, a polygon of fewer pixels than this may miss the mask's altogether.
_MIN_PIXELS = 8
# On a fine mask, regularization leaves crumbs that touch no polygon, of under this many m².
_MIN_DELETED_AREA = 1
# The IDs do not show that a layer's last features were deleted, and one deletion may leave several
# pieces. So the pieces may outnumber the missing IDs by this factor, plus this many.
_DELETION_SLACK = (1.5, 5)


class Edits(NamedTuple):
    """What a user changed.

    Attributes:
        added: The buildings that were drawn, moved or reshaped.
        removed: The areas that were deleted.
        slivers: The thin parts of the mask that stick out from under the added buildings. They are
            background too, but nobody deleted them.
    """

    added: Polygons
    removed: Polygons
    slivers: Polygons


def find_edits(layer: Path, mask: Path, *, is_own_mask: bool = True) -> Edits:
    """Compare an edited layer with a mask of the buildings as they were.

    Args:
        layer: The layer.
        mask: The mask.
        is_own_mask: False if the mask was made again, perhaps with other settings than the layer.

    Raises:
        RsnasError: If such a mask differs from the layer by more than edits explain.
    """
    file, stored_areas = _read_with_numbers(layer, "area_m2")
    with LabelRaster(mask) as raster:
        if len(raster.classes) > len(BUILDING_CLASSES):
            raise RsnasError(f"{mask}: is not a mask of buildings; give the layer to --labels")
        grid = raster.grid
        polygons, indices = file.on_grid(grid)
        if len(file.geometry) and not shapely.intersects(polygons, grid.window.box()).any():
            raise file.no_overlap_error(grid, mask)
        is_drawn = _has_other_area(polygons, stored_areas[indices], grid)
        thickness = _MIN_THICKNESS_METERS / abs(grid.metric_transform.determinant) ** 0.5
        pixels, on_mask, pieces = _compare(raster, polygons, is_drawn, thickness=thickness)
    is_drawn |= (pixels >= _MIN_PIXELS) & (on_mask < _MIN_FRACTION_ON_MASK * pixels)
    added = polygons[is_drawn]
    is_sliver = _are_slivers(pieces, added, thickness)
    deleted = pieces[~is_sliver]
    if not is_own_mask:
        _require_same_origin(layer, kept=int((~is_drawn).sum()), deleted=len(deleted))

    def as_file(shapes: NDArray[Any]) -> Polygons:
        crs = CRS(grid.crs) if grid.crs else None
        return Polygons.of(Layer(grid.to_map(shapes), crs, None), layer)

    return Edits(as_file(added), as_file(deleted), as_file(pieces[is_sliver]))


def _read_with_numbers(path: Path, field: str) -> tuple[Polygons, NDArray[np.float64]]:
    """Read a layer and each polygon's number in a field. That is NaN if either lacks one."""
    try:
        file = read_polygons(path, field, may_be_empty=True)
        assert file.values is not None
        return file, np.array([float(text or "nan") for text in file.values])
    except (RsnasError, ValueError):
        # A fault of the file itself is raised again.
        file = read_polygons(path, may_be_empty=True)
        return file, np.full(len(file.geometry), np.nan)


def _has_other_area(
    polygons: NDArray[Any], stored: NDArray[np.float64], grid: Grid
) -> NDArray[np.bool_]:
    """Return which polygons are new or reshaped, as far as their stored areas tell."""
    if np.isnan(stored).all():
        return np.zeros(len(polygons), bool)
    pixels = shapely.area(polygons)
    # Without a CRS, the areas are those of the --resolution that the layer was made with.
    pixel_area = grid.pixel_area or np.nanmedian(stored / pixels)
    return ~np.isclose(pixels * pixel_area, stored, *_AREA_TOLERANCE)


def _compare(
    mask: LabelRaster, polygons: NDArray[Any], is_drawn: NDArray[np.bool_], *, thickness: float
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each polygon's number of pixels, how many are on the mask, and the deleted areas."""
    grid = mask.grid
    tree = shapely.STRtree(polygons)
    pixel_area = abs(grid.metric_transform.determinant)
    pixels, on_mask = np.zeros((2, len(polygons) + 1))
    pieces: list[shapely.Geometry] = []
    for block in grid.window.blocks(_BLOCK_SIZE):
        padded = block.pad(_BLOCK_MARGIN).intersection(grid.window)
        core = block.slices_in(padded)
        nearby = tree.query(padded.box())
        ids = rasterize_polygons(polygons[nearby], nearby + 1, padded)
        is_building = mask.read(grid, grid.cropped(padded)) == 1
        pixels += np.bincount(ids[core].ravel(), minlength=len(pixels))
        on_mask += np.bincount(ids[core][is_building[core]], minlength=len(pixels))
        is_kept = np.r_[False, ~is_drawn][ids]
        is_deleted = _deleted_pixels(is_building & (ids == 0), is_kept, thickness)
        pieces += _vectorize(is_deleted[core], block)
    deleted = shapely.get_parts(shapely.union_all(pieces))
    is_large = shapely.area(deleted) >= max(_MIN_PIXELS, _MIN_DELETED_AREA / pixel_area)
    return pixels[1:], on_mask[1:], deleted[is_large]


def _deleted_pixels(
    uncovered: NDArray[np.bool_], is_kept: NDArray[np.bool_], thickness: float
) -> NDArray[np.bool_]:
    """Return the pieces of the mask without a polygon that are not the slivers of a kept one."""
    count, labels = cv2.connectedComponents(uncovered.view(np.uint8), connectivity=4)
    pieces = labels.astype(np.int32, copy=False)
    is_deleted = np.ones(count, bool)
    is_deleted[pieces[dilate(is_kept, _ADJOINING_PIXELS)]] = False
    depths = cv2.distanceTransform(uncovered.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    is_deleted[pieces[depths > (thickness + 1) / 2]] = True
    is_deleted[0] = False
    return is_deleted[pieces]


def _are_slivers(pieces: NDArray[Any], added: NDArray[Any], thickness: float) -> NDArray[np.bool_]:
    """Return which pieces adjoin an added polygon, and are under `thickness` pixels thick."""
    adjoining, _ = shapely.STRtree(added).query(pieces, "dwithin", _ADJOINING_PIXELS)
    is_thin: NDArray[np.bool_] = shapely.is_empty(shapely.buffer(pieces, -thickness / 2))
    return is_thin & np.isin(np.arange(len(pieces)), adjoining)


def _vectorize(mask: NDArray[np.bool_], window: Window) -> Iterator[shapely.Geometry]:
    transform = Affine.translation(window.left, window.top)
    for shape, _ in rasterio.features.shapes(mask.astype(np.uint8), mask, transform=transform):
        yield shapely.geometry.shape(shape)


def _require_same_origin(layer: Path, *, kept: int, deleted: int) -> None:
    """Refuse a layer that lacks more buildings than the gaps in its IDs account for.

    Another model, `--aoi` or `--min-area` left them out then, and they are not background.
    """
    _, ids = _read_with_numbers(layer, "id")
    ids = np.unique(ids[np.isfinite(ids)])
    factor, extra = _DELETION_SLACK
    limit = factor * (ids[-1] - len(ids)) + extra if len(ids) else kept / 2
    if deleted > limit:
        raise RsnasError(
            f"{layer}: its mask is not beside it, and the starting model finds other buildings "
            f"than it had, so its edits cannot be told; put its mask there as {layer.stem}.mask.tif"
            ", or give a fully corrected layer to --labels"
        )
