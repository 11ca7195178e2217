"""Corrections label what they touch, and nothing else."""

from pathlib import Path

import numpy as np
import shapely

from rsnas.datasets.corrections import Corrections
from rsnas.datasets.edited_layer import find_edits
from rsnas.imagery.grid import Grid
from rsnas.vector.layer import Layer
from rsnas.vector.reader import Polygons
from tests.helpers.builders import ground_box, north_up, write_polygons, write_raster

GRID = Grid(64, 32)


def file_of(*shapes):
    return [Polygons.of(Layer(np.array(shapes, object), None, None), Path("a.gpkg"))]


def terrace():
    """Return three houses of 20 by 10 pixels, wall to wall."""
    predicted = np.zeros((32, 64), np.int32)
    predicted[10:20, :60] = np.repeat([1, 2, 3], 20)
    return predicted


def test_a_point_or_a_close_outline_removes_one_whole_house_of_a_terrace():
    for mark in (shapely.Point(21, 15), shapely.box(21, 11, 39, 19)):
        corrected = Corrections(GRID, [], file_of(mark)).read(GRID.window, terrace())
        assert (corrected.removed == (terrace() == 2)).all()


def test_an_addition_outranks_a_removal_and_spares_its_neighbour():
    added = file_of(shapely.box(20, 10, 30, 20))
    corrected = Corrections(GRID, added, file_of(shapely.Point(35, 15))).read(
        GRID.window, terrace()
    )
    assert (
        np.count_nonzero(corrected.added[10:20, 20:30]) == np.count_nonzero(corrected.added) == 100
    )
    assert corrected.removed[10:20, 30:40].sum() == corrected.removed.sum() == 100
    assert corrected.walls.sum() == 2 * 2 * 14
    assert not corrected.walls[10:20].any()


def test_a_crumb_of_a_fine_mask_is_no_deleted_building(tmp_path):
    mask = np.zeros((100, 200), np.uint8)
    mask[10:70, 10:70] = mask[80:84, 80:84] = mask[10:40, 120:150] = 1
    mask_file = write_raster(tmp_path / "a.mask.tif", mask, transform=north_up(0.1))
    layer = write_polygons(tmp_path / "a.gpkg", [ground_box(10, 10, 70, 70, pixel=0.1)])
    removed = find_edits(layer, mask_file).removed.geometry
    assert shapely.area(removed).round(2).tolist() == [9]
