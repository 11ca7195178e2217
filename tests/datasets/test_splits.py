"""Holding out validation images of a segmentation dataset: by spatial blocks, or by name."""

import itertools

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely

from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.segmentation import open_dataset
from rsnas.errors import RsnasError
from tests.helpers.builders import LEFT, TOP, north_up, write_raster


def test_chips_that_overlap_by_half_share_no_area_between_the_splits(tmp_path):
    for row, column in np.ndindex(12, 12):
        transform = north_up(0.5, LEFT + 4 * column, TOP - 4 * row)
        for part in ("images", "labels"):
            path = tmp_path / part / f"{row}_{column}.tif"
            write_raster(path, np.eye(16, dtype=np.uint8), transform=transform)

    def extent(files):
        with rasterio.open(files.image) as chip:
            return shapely.box(*chip.bounds)

    splits = open_dataset(tmp_path, LabelSpec()).splits
    train, val = (shapely.union_all(list(map(extent, splits[name]))) for name in ("train", "val"))
    assert train.intersection(val).area == 0
    assert train.area > 2 * val.area > 0


def write_ungeoreferenced(folder, names):
    for name, part in itertools.product(names, ("images", "labels")):
        write_raster(folder / part / f"{name}.tif", np.eye(8, dtype=np.uint8), crs=None)


def test_the_hold_out_by_name_is_the_same_in_every_release(tmp_path):
    # Otherwise a run could not resume, and `evaluate --split val` would see training images.
    write_ungeoreferenced(tmp_path, range(30))
    val = open_dataset(tmp_path, LabelSpec()).splits["val"]
    assert [files.image.stem for files in val] == ["29", "8", "9"]


def test_images_with_one_stem_are_held_out_together(tmp_path):
    write_ungeoreferenced(tmp_path, [f"{year}/{n}" for year in (2020, 2021) for n in range(5)])
    first, second = open_dataset(tmp_path, LabelSpec()).splits["val"]
    assert first.image.name == second.image.name


def test_a_dataset_of_one_image_is_refused_for_training(tmp_path):
    write_ungeoreferenced(tmp_path, ["a"])
    with pytest.raises(RsnasError, match="to both train and validate on"):
        open_dataset(tmp_path, LabelSpec())
