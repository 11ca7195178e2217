import numpy as np
import rasterio
import shapely

from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.segmentation import open_dataset
from tests.helpers.builders import LEFT, TOP, north_up, write_raster


def test_chips_that_overlap_by_half_share_no_ground_between_the_splits(tmp_path):
    for row, column in np.ndindex(12, 12):
        transform = north_up(0.5, LEFT + 4 * column, TOP - 4 * row)
        for part in ("images", "labels"):
            path = tmp_path / part / f"{row}_{column}.tif"
            write_raster(path, np.eye(16, dtype=np.uint8), transform=transform)

    def ground(pair):
        with rasterio.open(pair.image) as chip:
            return shapely.box(*chip.bounds)

    splits = open_dataset(tmp_path, LabelSpec()).splits
    train, val = (shapely.union_all(list(map(ground, splits[name]))) for name in ("train", "val"))
    assert train.intersection(val).area == 0
    assert train.area > 2 * val.area > 0
