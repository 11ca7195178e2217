"""Pixel sizes and longitudes."""

import pytest
from affine import Affine
from rasterio.crs import CRS

from rsnas.imagery.grid import Grid, wrap_longitude
from tests.helpers.builders import north_up


@pytest.mark.parametrize(
    ("epsg", "transform", "meters"),
    [
        (32633, north_up(0.5), 0.5),
        (32633, north_up(0.5) @ Affine.rotation(30), 0.5),
        (2263, Affine(1, 0, 1e6, 0, -1, 2e5), 0.3048006),  # US survey feet
        (3857, Affine(1, 0, 0, 0, -1, 8_399_738), 0.501),  # 60 degrees north: half scale
        (4326, Affine(1e-5, 0, 179.99995, 0, 1e-5, 0), 1.11),  # south up, on the antimeridian
    ],
)
def test_pixel_size_is_in_ground_meters_in_any_crs(epsg, transform, meters):
    grid = Grid(10, 10, transform, crs=CRS.from_epsg(epsg))
    assert grid.pixel_size == pytest.approx((meters, meters), rel=0.005)


def test_longitudes_wrap_to_within_180_degrees_of_the_center():
    assert wrap_longitude([[-179, 179], [541, 10]], 180).tolist() == [[181, 179], [181, 10]]
