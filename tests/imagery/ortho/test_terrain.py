"""DEMs of all kinds, and the geoid."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from pyproj import Transformer

from rsnas.config.groups import OrthoOptions
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.open import open_scene
from rsnas.imagery.ortho.terrain import EGM96, Surface
from tests.helpers.gaofen_standins import Cameras, flat, hills, marker_errors, marker_package

# EGM96 at 116.4 E, 39.9 N, as PROJ gives it from the full grid.
BEIJING_GEOID = -9.92


@pytest.fixture(scope="module")
def hilly(tmp_path_factory):
    """Opens a PAN image of markers on hills; gives the worst error and the notes."""
    folder = tmp_path_factory.mktemp("hilly")
    markers = marker_package(folder, Cameras.synthetic(), hills)

    def check(**options):
        with open_scene(next(folder.glob("*PAN1.tiff")), OrthoOptions(**options)) as scene:
            return marker_errors(scene, *markers).max(), scene.notes.facts

    return check


def write_surface(path, heights, crs="EPSG:32650", cell=20, west=446_500, units=None, **profile):
    """Four kilometres a side, in UTM, with the scene in the middle."""
    count = round(4000 / cell)
    transform = Affine(cell, 0, west, 0, -cell, 4_419_000)
    xs, ys = transform @ np.meshgrid(np.arange(count) + 0.5, np.arange(count) + 0.5)
    values = heights(*Transformer.from_crs(32650, 4326, always_xy=True).transform(xs, ys))
    with rasterio.open(
        path, "w", "GTiff", count, count, 1, crs, transform, "float32", **profile
    ) as dem:
        dem.write(values.astype(np.float32), 1)
        dem.units = [units]
    return path


def with_void(radius, value):
    return lambda lon, lat: np.where(
        np.hypot((lon - 116.398) * 85_000, (lat - 39.9) * 111_000) < radius, value, hills(lon, lat)
    )


@pytest.mark.parametrize("cell", [5, 20])
def test_a_projected_dem(hilly, tmp_path, cell):
    error, notes = hilly(dem=write_surface(tmp_path / "dem.tif", hills, cell=cell))
    assert error < 0.1
    assert 420 <= notes["height_range_m"][0] < notes["height_range_m"][1] <= 780
    assert "ellipsoidal" in notes["geoid"]


def test_a_dem_in_feet(hilly, tmp_path):
    dem = write_surface(tmp_path / "dem.tif", lambda *place: hills(*place) / 0.3048, units="ft")
    assert hilly(dem=dem)[0] < 0.1


def test_the_geoid_as_a_number_a_grid_or_a_model(hilly, tmp_path):
    dem = write_surface(tmp_path / "dem.tif", lambda *place: hills(*place) - BEIJING_GEOID)
    grid = write_surface(tmp_path / "geoid.tif", flat(BEIJING_GEOID), cell=500)
    assert hilly(dem=dem)[0] > 2
    for geoid in (BEIJING_GEOID, str(BEIJING_GEOID), str(grid), "EGM96"):
        error, notes = hilly(dem=dem, geoid=geoid)
        assert error < 0.2
        assert notes["geoid_m"] == pytest.approx(BEIJING_GEOID, abs=0.3)


def test_a_dem_that_declares_the_geoid_is_corrected_unasked(hilly, tmp_path):
    dem = write_surface(
        tmp_path / "dem.tif", lambda *place: hills(*place) - BEIJING_GEOID, "EPSG:32650+5773"
    )
    error, notes = hilly(dem=dem)
    assert (error < 0.2, notes["geoid"]) == (True, "egm96")
    assert hilly(dem=dem, geoid=0)[0] > 2


def test_the_geoid_corrects_one_height_too(tmp_path):
    markers = marker_package(tmp_path, Cameras.synthetic(), flat(50 + BEIJING_GEOID))
    with open_scene(tmp_path, OrthoOptions(height=50, geoid="egm96")) as scene:
        assert marker_errors(scene, *markers).max() < 0.2


@pytest.mark.parametrize(("place", "height"), [((0, 0), 17.16), ((78.8, 4.7), -107)])
def test_the_bundled_geoid_at_known_places(place, height):
    ground = np.array([place], float)
    assert Surface(EGM96, ground).at(ground) == pytest.approx(height, abs=0.5)


@pytest.mark.parametrize(("value", "nodata"), [(np.nan, None), (-32768, None), (0, 0)])
def test_small_voids_are_filled_and_reported(hilly, tmp_path, value, nodata):
    error, notes = hilly(
        dem=write_surface(tmp_path / "dem.tif", with_void(45, value), nodata=nodata)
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
def test_a_dem_that_does_not_cover_the_scene(hilly, tmp_path, dem):
    with pytest.raises(RsnasError, match=r"dem\.tif: does not cover the scene \(\d+%"):
        hilly(dem=write_surface(tmp_path / "dem.tif", **dem))


def test_files_that_are_no_dem_or_no_geoid(hilly, tmp_path):
    with pytest.raises(RsnasError, match="is not georeferenced"):
        hilly(dem=write_surface(tmp_path / "plain.tif", hills, crs=None))
    with pytest.raises(RsnasError, match="it is no geoid"):
        hilly(height=0, geoid=str(write_surface(tmp_path / "dem.tif", hills)))
    with pytest.raises(RsnasError, match="takes metres, egm96, or a geoid grid"):
        hilly(height=0, geoid="egm2008")


def test_a_fine_dem_is_averaged_down_in_place(tmp_path):
    ground = np.array([(116.39, 39.895), (116.4, 39.9), (116.41, 39.905)])
    surface = Surface(write_surface(tmp_path / "dem.tif", hills, cell=5), ground, max_side=100)
    assert max(surface.heights.shape) <= 100
    assert surface.at(ground) == pytest.approx(hills(*ground.T), abs=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"dem": "dem.tif", "height": 0},
        {"height": float("nan")},
        {"height": 30_000},
        {"geoid": "egm96"},
        {"height": 0, "geoid": "500"},
        {"gains": (0.1,)},
        {"reflectance": True, "gains": (0.0,)},
    ],
)
def test_contradictory_options(options):
    with pytest.raises((UsageError, ValueError)):
        OrthoOptions(**options)


def test_a_crs_that_is_none_or_is_elsewhere(hilly):
    with pytest.raises(UsageError, match="--crs utm"):
        hilly(crs="utm")
    with pytest.raises(RsnasError, match="cannot hold it"):
        hilly(crs="+proj=ortho +lon_0=-70 +lat_0=-40 +datum=WGS84")
