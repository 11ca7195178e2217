"""`rsnas train --resolution` only declares the pixel size of images without georeferencing."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.builders import (
    north_up,
    write_raster,
)


@pytest.mark.parametrize(
    "folders",
    [("images", "labels"), ("forest", "water")],
    ids=["segmentation", "classification"],
)
def test_train_refuses_resolution_for_a_georeferenced_dataset(rsnas, folders):
    lefts = {"a": 500_000, "b": 600_000}
    for folder, name in itertools.product(folders, "ab"):
        path = Path("set", folder, f"{name}.tif")
        write_raster(path, np.eye(32, dtype=np.uint8), transform=north_up(10, left=lefts[name]))
    outcome = rsnas("train", "set", "--resolution", 3, "-o", "run")
    assert outcome.error == (
        "set: its pixel size is known (10 m), so --resolution does not apply; drop it"
    )
