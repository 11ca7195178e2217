"""Terrain heights for orthorectification: DEMs of all kinds, and the geoid."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from pydantic import ValidationError
from pyproj import Transformer

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.open import open_scene
from rsnas.imagery.ortho.terrain import EGM96, HeightRaster
from tests.helpers.gaofen_standins import Cameras, flat, hills, marker_errors, marker_package

# EGM96 at 116.4 E, 39.9 N, as PROJ gives it from the full grid.
BEIJING_GEOID = -9.92


@pytest.fixture(scope="module")
def hilly(tmp_path_factory):
    """A function that orthorectifies markers on hills, and returns the worst error and notes."""
    folder = tmp_path_factory.mktemp("hilly")
    markers = marker_package(folder, Cameras.synthetic(), hills)

    def check(**options):
        with open_scene(next(folder.glob("*PAN1.tiff")), OrthoOptions(**options)) as scene:
            return marker_errors(scene, *markers).max(), scene.notes.facts

    return check


def write_heights(path, heights, crs="EPSG:32650", cell=20, west=446_500, units=None, **profile):
    """Write a UTM raster four kilometres a side, with the scene in the middle."""
    count = round(4000 / cell)
    transform = Affine(cell, 0, west, 0, -cell, 4_419_000)
    xs, ys = transform @ np.meshgrid(np.arange(count) + 0.5, np.arange(count) + 0.5)
    values = heights(*Transformer.from_crs(32650, 4326, always_xy=True).transform(xs, ys))
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width=count,
        height=count,
        count=1,
        crs=crs,
        transform=transform,
        dtype="float32",
        **profile,
    ) as dem:
        dem.write(values.astype(np.float32), 1)
        dem.units = [units]
    return path


def with_void(radius, value):
    """Return the hills with a round void of `radius` metres that holds `value`."""

    def terrain(lon, lat):
        distance = np.hypot((lon - 116.398) * 85_000, (lat - 39.9) * 111_000)
        return np.where(distance < radius, value, hills(lon, lat))

    return terrain


@pytest.mark.parametrize("cell", [5, 20])
def test_a_dem_in_utm_removes_relief_displacement(hilly, tmp_path, cell):
    error, notes = hilly(dem=write_heights(tmp_path / "dem.tif", hills, cell=cell))
    assert error < 0.1
    assert 420 <= notes["height_range_m"][0] < notes["height_range_m"][1] <= 780
    assert "ellipsoidal" in notes["geoid"]


def test_a_dem_in_feet_is_converted_to_meters(hilly, tmp_path):
    dem = write_heights(tmp_path / "dem.tif", lambda *place: hills(*place) / 0.3048, units="ft")
    assert hilly(dem=dem)[0] < 0.1


def test_the_geoid_may_be_a_number_a_grid_or_egm96(hilly, tmp_path):
    dem = write_heights(tmp_path / "dem.tif", lambda *place: hills(*place) - BEIJING_GEOID)
    grid = write_heights(tmp_path / "geoid.tif", flat(BEIJING_GEOID), cell=500)
    assert hilly(dem=dem)[0] > 2
    for geoid in (BEIJING_GEOID, str(BEIJING_GEOID), str(grid), "EGM96"):
        error, notes = hilly(dem=dem, geoid=geoid)
        assert error < 0.2
        assert notes["geoid_m"] == pytest.approx(BEIJING_GEOID, abs=0.3)


def test_a_dem_with_a_vertical_datum_gets_egm96_by_default(hilly, tmp_path):
    dem = write_heights(
        tmp_path / "dem.tif", lambda *place: hills(*place) - BEIJING_GEOID, "EPSG:32650+5773"
    )
    error, notes = hilly(dem=dem)
    assert error < 0.2
    assert notes["geoid"] == "egm96"
    assert hilly(dem=dem, geoid=0)[0] > 2


def test_the_geoid_corrects_a_constant_height(tmp_path):
    markers = marker_package(tmp_path, Cameras.synthetic(), flat(50 + BEIJING_GEOID))
    with open_scene(tmp_path, OrthoOptions(height=50, geoid="egm96")) as scene:
        assert marker_errors(scene, *markers).max() < 0.2


@pytest.mark.parametrize(("place", "height"), [((0, 0), 17.16), ((78.8, 4.7), -107)])
def test_the_bundled_geoid_matches_known_heights(place, height):
    ground = np.array([place], float)
    assert HeightRaster(EGM96, ground).at(ground) == pytest.approx(height, abs=0.5)


@pytest.mark.parametrize(("value", "nodata"), [(np.nan, None), (-32768, None), (0, 0)])
def test_small_dem_voids_are_filled_and_reported(hilly, tmp_path, value, nodata):
    error, notes = hilly(
        dem=write_heights(tmp_path / "dem.tif", with_void(45, value), nodata=nodata)
    )
    assert error < 0.5
    assert 0 < notes["dem_filled_share"] < 0.03


@pytest.mark.parametrize(
    "dem",
    [
        {"heights": hills, "west": 448_500},
        {"heights": hills, "west": 600_000},
        {"heights": with_void(400, np.nan)},
        {"heights": flat(np.nan)},
    ],
)
def test_a_dem_that_does_not_cover_the_scene_is_refused(hilly, tmp_path, dem):
    with pytest.raises(RsnasError, match=r"dem\.tif: does not cover the scene \(\d+%"):
        hilly(dem=write_heights(tmp_path / "dem.tif", **dem))


def test_files_that_are_not_a_dem_or_not_a_geoid_are_refused(hilly, tmp_path):
    with pytest.raises(RsnasError, match="is not georeferenced"):
        hilly(dem=write_heights(tmp_path / "plain.tif", hills, crs=None))
    with pytest.raises(RsnasError, match="it is not a geoid"):
        hilly(height=0, geoid=str(write_heights(tmp_path / "dem.tif", hills)))
    with pytest.raises(RsnasError, match="takes metres, egm96, or a geoid grid"):
        hilly(height=0, geoid="egm2008")


def test_a_fine_dem_is_averaged_down_without_shifting(tmp_path):
    ground = np.array([(116.39, 39.895), (116.4, 39.9), (116.41, 39.905)])
    raster = HeightRaster(write_heights(tmp_path / "dem.tif", hills, cell=5), ground, max_side=100)
    assert max(raster.heights.shape) <= 100
    assert raster.at(ground) == pytest.approx(hills(*ground.T), abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dem": "dem.tif", "height": 0}, "--dem and --height both give the terrain"),
        ({"geoid": "egm96"}, "--geoid corrects --dem or --height"),
        ({"gains": (0.1,)}, "--gains are used only for reflectance"),
    ],
)
def test_contradictory_options_are_a_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        OrthoOptions(**options)


@pytest.mark.parametrize(
    ("options", "field", "error_type"),
    [
        ({"height": float("nan")}, "height", "finite_number"),
        ({"height": 30_000}, "height", "less_than_equal"),
        ({"height": 0, "geoid": "500"}, "geoid", "less_than_equal"),
        ({"reflectance": True, "gains": (0.0,)}, "gains", "greater_than"),
    ],
)
def test_an_ortho_option_out_of_range_fails_validation(options, field, error_type):
    with pytest.raises(ValidationError) as caught:
        OrthoOptions(**options)
    first = caught.value.errors()[0]
    assert (first["loc"][0], first["type"]) == (field, error_type)


def test_an_unknown_crs_or_one_that_cannot_hold_the_scene_is_refused(hilly):
    with pytest.raises(UsageError, match="--crs utm"):
        hilly(crs="utm")
    with pytest.raises(RsnasError, match="cannot hold it"):
        hilly(crs="+proj=ortho +lon_0=-70 +lat_0=-40 +datum=WGS84")
