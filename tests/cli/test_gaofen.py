"""Raw Gaofen packages through the command line."""

import shutil

import geopandas
import numpy as np
import pytest
import rasterio
import shapely

from rsnas.imagery.open import open_scene
from tests.helpers import gaofen_standins as standins
from tests.helpers.builders import stub_model
from tests.helpers.gaofen_standins import NAME, Cameras, hills


@pytest.fixture(scope="module")
def delivery(tmp_path_factory):
    """An archive of markers, a DEM beside it, and the markers' longitudes and latitudes."""
    folder = tmp_path_factory.mktemp("delivery")
    cameras = Cameras.synthetic()
    markers = standins.marker_package(folder / NAME, cameras, hills, shift=(6, -5))
    archive = standins.pack(folder / NAME, folder / f"{NAME}.tar.gz")
    shutil.rmtree(folder / NAME)
    return archive, standins.write_dem(folder / "dem.tif", cameras, hills), markers


def squares_around(markers, path, side=16):
    points = geopandas.GeoSeries(shapely.points(*markers), crs=4326).to_crs(32650)
    points.buffer(side / 2, cap_style="square").to_file(path)
    return path


def test_an_archive_becomes_one_cog(rsnas, delivery, tmp_path):
    archive, dem, markers = delivery
    record = rsnas("tile", archive, "--dem", dem, "--whole", "-o", tmp_path).record
    assert record["shift_pan_px"] == pytest.approx((6, -5), abs=0.1)
    assert record["height_source"] == "--dem"
    assert {path.name for path in tmp_path.iterdir()} == {f"{NAME}.tif", f".{NAME}.tif.rsnas"}
    assert set(archive.parent.iterdir()) == {archive, dem}
    with rasterio.open(record["output"]) as cog:
        assert cog.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert cog.descriptions == ("blue", "green", "red", "nir")
        assert (cog.dtypes[0], cog.nodata, cog.res) == ("uint16", 0, (0.8, 0.8))
    with open_scene(tmp_path / f"{NAME}.tif") as scene:
        assert standins.marker_errors(scene, *markers).max() < 0.2


def test_an_archive_becomes_labelled_tiles(rsnas, delivery, tmp_path):
    archive, dem, markers = delivery
    labels = squares_around(markers, tmp_path / "spots.gpkg")
    tiles = tmp_path / "tiles"
    assert rsnas("tile", archive, "--dem", dem, "--labels", labels, "-o", tiles).code == 0
    assert not list(tmp_path.rglob(".rsnas-*"))
    on_spots = []
    for path in tiles.glob("*/images/*.tif"):
        label_path = path.parent.with_name("labels") / path.name
        with rasterio.open(path) as image, rasterio.open(label_path) as label:
            assert (image.count, image.dtypes[0]) == (4, "uint16")
            on_spots += label.read(1)[image.read(1) > 400].tolist()
    assert len(on_spots) > 16 * 20
    assert set(on_spots) == {1}


@pytest.mark.parametrize(
    ("options", "count", "dtype", "size"),
    [
        (["--no-pansharpen"], 4, "uint16", 3.2),
        (["--rgb8"], 3, "uint8", 0.8),
        (["--reflectance", "--gains", "0.1,0.2,0.2,0.2", "--geoid", "egm96"], 4, "float32", 0.8),
    ],
)
def test_product_options_set_the_bands_dtype_and_pixel_size(
    rsnas, delivery, tmp_path, options, count, dtype, size
):
    outcome = rsnas("tile", delivery[0], "--height", 600, "--whole", "-o", tmp_path, *options)
    assert outcome.record["height_m"] == 600
    with rasterio.open(outcome.record["output"]) as cog:
        assert (cog.count, cog.dtypes[0], cog.res) == (count, dtype, (size, size))
        assert 0.5 < (cog.dataset_mask() > 0).mean() < 0.8


def test_an_aoi_limits_the_orthorectified_output(rsnas, delivery, tmp_path):
    archive, dem, markers = delivery
    one = np.array(markers)[:, 5:6]
    area = squares_around(one, tmp_path / "area.gpkg", side=80)
    record = rsnas("tile", archive, "--dem", dem, "--aoi", area, "--whole", "-o", tmp_path).record
    assert (record["width"], record["height"]) == pytest.approx((100, 100), abs=2)
    with open_scene(tmp_path / f"{NAME}.tif") as scene:
        assert standins.marker_errors(scene, *one).max() < 0.2


def test_segment_takes_an_archive(rsnas, delivery, tmp_path):
    archive, dem, (lon, lat) = delivery
    model = stub_model(tmp_path / "model.onnx", pixel_size=(0.7, 0.9))
    assert rsnas("segment", archive, "--dem", dem, "-m", model, "-o", tmp_path).code == 0
    with rasterio.open(tmp_path / f"{NAME}.mask.tif") as mask:
        assert (mask.crs.to_epsg(), mask.res) == (32650, (0.8, 0.8))
        spots = zip(*rasterio.warp.transform("EPSG:4326", mask.crs, lon, lat), strict=True)
        assert np.ravel(list(mask.sample(spots))).tolist() == [1] * len(lon)
        assert mask.read(1)[0, 0] == 255


def test_info_reports_the_terrain_height_of_an_archive(rsnas, delivery):
    record = rsnas("info", delivery[0]).record
    assert record["bands"] == ["blue", "green", "red", "nir"]
    assert (record["height_m"], record["height_source"]) == (64, "RPC height offset")


def test_a_coregistration_fallback_is_recorded_and_warned_of(rsnas, tmp_path):
    sea = np.full((8, 8, 4), 100, np.float32)
    folder = standins.imagery_package(tmp_path / NAME, Cameras.synthetic(256), hills, sea)
    outcome = rsnas("tile", folder, "--whole", "-o", tmp_path / "out")
    assert len(outcome.record["fallbacks"]) == 2
    assert "kept the RPC alignment" in outcome.stderr


def test_mss_that_lies_far_from_pan_is_aligned_or_else_refused(rsnas, tmp_path):
    cameras = Cameras.synthetic(768)
    land = standins.synthetic_imagery(1024)
    folder = standins.imagery_package(tmp_path / NAME, cameras, hills, land, (70, -45))
    record = rsnas("info", folder).record
    assert record["shift_pan_px"] == pytest.approx((70, -45), abs=1)
    assert "warning" not in record

    other = standins.imagery_package(tmp_path / "other", cameras, hills, land[::-1].copy())
    (other / f"{NAME}-PAN1.tiff").replace(folder / f"{NAME}-PAN1.tiff")
    assert "--no-pansharpen" in rsnas("info", folder).error
    assert rsnas("info", folder, "--no-pansharpen").code == 0


def test_a_cut_off_archive_does_not_stop_the_batch(rsnas, delivery, tmp_path):
    broken = tmp_path / "GF2_broken.tar.gz"
    broken.write_bytes(delivery[0].read_bytes()[:-2000])
    outcome = rsnas("tile", broken, delivery[0], "--whole", "-o", tmp_path / "out")
    assert f"{NAME}-PAN1.tiff" in outcome.error
    assert {p.name for p in (tmp_path / "out").iterdir()} == {f"{NAME}.tif", f".{NAME}.tif.rsnas"}


@pytest.mark.parametrize("options", [["--height", 5, "--dem", "dem.tif"], ["--crs", "nowhere"]])
def test_wrong_ortho_options_exit_with_code_2(rsnas, delivery, tmp_path, options):
    assert rsnas("tile", delivery[0], "--whole", "-o", tmp_path, *options).code == 2
