"""Awkward but ordinary files, checked against what rasterio, Pillow and geopandas read in them."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.features import rasterize
from rasterio.warp import reproject

from tests.helpers.builders import read_band, stub_model, write_polygons

EXTERNAL_MASK = "201404_13SED190110_201404_0x1500m_CL_1_extmask.tif"


@pytest.fixture(scope="module")
def any_gsd_model(tmp_path_factory):
    """A model that predicts a building where red is above 120, at any pixel size."""
    return stub_model(tmp_path_factory.mktemp("stub") / "stub.onnx", pixel_size=None)


def tile_pixels(part):
    return np.concatenate([read_band(p).ravel() for p in Path("tiles").glob(f"**/{part}/*.tif")])


@pytest.mark.parametrize(
    "name",
    [
        EXTERNAL_MASK,
        "cogeo.tif",
        "goes.tif",
        "image_2000px.tif",
        "image_51px.tif",
        "image_rgba_nodata.tif",
        "image_webp.tif",
        "rgba8_cog_big.tiff",
        "../buildings/spacenet/sn4_atlanta_rgba.tif",
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The dataset's nodata attribute")
def test_rgb_files_keep_their_pixels_validity_and_grid(rsnas, data, any_gsd_model, name):
    path = data / "rasters" / name
    with rasterio.open(path) as source:
        red, valid = source.read(1), source.dataset_mask() > 0
        georeferencing = (source.crs, source.transform)
    record = rsnas("segment", path, "-m", any_gsd_model, "--no-polygons", "-o", "out").record
    with rasterio.open(record["mask"]) as mask:
        assert (mask.crs, mask.transform) == georeferencing
        assert (mask.read(1) == np.where(valid, red > 120, 255))[red != 120].all()
    assert rsnas("tile", path, "-o", "tiles").record
    assert tile_pixels("images").sum() == red[valid].sum()


def test_a_paletted_file_keeps_its_colors_inside_its_black_collar(rsnas, data, any_gsd_model):
    path = data / "rasters/image_colormap.tif"
    with rasterio.open(path) as source:
        red = np.array([color[0] for color in source.colormap(1).values()])[source.read(1)]
    record = rsnas("segment", path, "-m", any_gsd_model, "--no-polygons", "-o", "out").record
    assert ((read_band(record["mask"]) == 1) == (red > 120))[red != 120].all()


@pytest.mark.parametrize(
    ("name", "bands", "meters"),
    [
        ("4band_test.tif", [None] * 4, [7.17, 9.53]),
        ("RGBA.uint16.tif", ["blue", "green", "red"], [1.38, 1.38]),
        ("rgb.tif", ["red", "green", "blue"], [900, 900]),
        ("cog_dateline.tif", [None], [100, 100]),
        ("cog_scale.tif", [None] * 2, [428.9, 428.9]),
        ("dem.tif", [None], [24, 24]),
        ("float_nan.tif", [None], None),
        ("rotated.tif", [None], None),
        ("s2_band.jp2", [None], [10, 10]),
    ],
)
def test_non_rgb_files_keep_their_values_and_scaling(
    rsnas, data, any_gsd_model, name, bands, meters
):
    path = data / "rasters" / name
    record = rsnas("info", path).record
    assert (record["bands"], record["pixel_size"]) == (
        bands,
        meters and pytest.approx(meters, 0.002),
    )
    written = rsnas("tile", path, "--whole", "-o", "whole").record["output"]
    with rasterio.open(path) as source, rasterio.open(written) as whole:
        valid, count = source.dataset_mask() > 0, whole.count
        assert (whole.crs, whole.transform) == (source.crs, source.transform)
        assert (whole.scales, whole.offsets) == (source.scales[:count], source.offsets[:count])
        pixels = source.read(1)
        if name == "cog_dateline.tif":
            valid &= pixels != 1  # an untagged collar
        assert ((whole.dataset_mask() > 0) == valid).all()
        assert (whole.read(1) == pixels)[valid & (pixels != 0)].all()
    if len(bands) != 3:
        assert "--bands" in rsnas("segment", path, "-m", any_gsd_model, "-o", "out").error


def test_tiles_keep_the_scale_and_offset_of_the_chosen_bands(rsnas, data):
    path = data / "rasters/cog_scale.tif"
    assert rsnas("tile", path, "--bands", "2", "-o", "tiles").record
    with rasterio.open(path) as source, rasterio.open(*Path("tiles/images").iterdir()) as tile:
        assert (tile.scales, tile.offsets) == (source.scales[1:], source.offsets[1:])


@pytest.mark.parametrize("name", ["all-nodata.tif", "inverted_lat.tif"])
def test_a_file_of_only_nodata_is_reported(rsnas, data, any_gsd_model, name):
    path = data / "rasters" / name
    assert rsnas("info", path).record["warning"] == "every pixel is nodata"
    assert "every pixel is nodata" in rsnas("tile", path, "-o", "tiles").error
    record = rsnas("segment", path, "-m", any_gsd_model, "--bands", "1,1,1", "-o", "out").record
    assert (record["nodata_share"], record["polygons"]) == (1, 0)


def test_an_image_with_only_rpcs_is_orthorectified_as_by_gdal(rsnas, data, any_gsd_model):
    path = data / "rasters/RGB.byte.rpc.vrt"
    record = rsnas(
        "segment", path, "-m", any_gsd_model, "--height", 0, "--no-polygons", "-o", "o"
    ).record
    with rasterio.open(path) as source, rasterio.open(record["mask"]) as mask:
        red, found = np.zeros(mask.shape, np.uint8), mask.read(1) == 1
        target = {"dst_crs": mask.crs, "dst_transform": mask.transform}
        reproject(source.read(1), red, rpcs=source.rpcs, src_crs="EPSG:4326", **target)
    assert (found & (red > 120)).sum() > 0.75 * (found | (red > 120)).sum()


def test_a_sidecar_crs_in_feet_gives_sizes_in_meters(rsnas, data, stub):
    path = data / "rasters/autzen.jpg"
    with rasterio.open(path) as source:
        x, y = source.transform @ (0, 0)
        area = write_polygons(Path("a.gpkg"), [shapely.box(x, y - 500, x + 500, y)], source.crs)
    record = rsnas("segment", path, "-m", stub, "--aoi", area, "-o", "out").record
    assert record["resampled"] == "0.305 m to 0.4 m"
    assert sum(record["area_m2"].values()) == pytest.approx((500 * 0.3048) ** 2, rel=0.001)
    found = geopandas.read_file("out/autzen.gpkg")
    assert found.area_m2.sum() == pytest.approx(found.area.sum() * 0.3048**2, rel=0.001)


@pytest.mark.parametrize(
    ("image", "labels", "bands"),
    [
        ("spacenet/sn2_vegas.tif", "spacenet/sn2_vegas.gpkg", "1,2,3"),
        ("spacenet/sn4_atlanta_pan.tif", "spacenet", "1,1,1"),
        ("spacenet/sn4_atlanta_rgba.tif", "spacenet", "1,2,3"),
        ("massachusetts/23429155_15.tif", "massachusetts/23429155_15.gpkg", "1,2,3"),
    ],
)
def test_real_footprints_are_rasterized_as_by_rasterio(
    rsnas, data, any_gsd_model, image, labels, bands
):
    image, labels = data / "buildings" / image, data / "buildings" / labels
    file = image.with_suffix(".geojson") if labels.is_dir() else labels
    with rasterio.open(image) as source:
        shapes = geopandas.read_file(file).to_crs(source.crs).geometry
        true = rasterize(shapes, source.shape, transform=source.transform) > 0
        true &= source.dataset_mask() > 0
        area = write_polygons(Path("a.gpkg"), [shapely.box(*source.bounds)], source.crs)
    labelling = (labels, "--labelled-area", area)
    assert rsnas("tile", image, "--labels", *labelling, "--size", 256, "-o", "tiles").record
    assert (tile_pixels("labels") == 1).sum() == pytest.approx(true.sum(), rel=0.001)
    options = ("-m", any_gsd_model, "--bands", bands, "--no-polygons")
    record = rsnas("segment", image, *options, "-o", "out").record
    assert ("stretched" in record) == ("pan" in image.name)
    found = read_band(record["mask"]) == 1
    iou = rsnas("evaluate", "out", "--truth", *labelling).record["iou"]["building"]
    assert iou == pytest.approx((found & true).sum() / (found | true).sum(), abs=0.001)


@pytest.mark.parametrize("name", ["whu/images/2_102.tif", "whu/images/1009.jpg", "mixed/test"])
def test_real_label_masks_are_decoded_as_by_pillow(rsnas, data, name):
    path = data / "buildings" / name
    image = min(path.glob("images/*")) if path.is_dir() else path
    folder = image.parents[1] / "labels"
    white = np.array(Image.open(*folder.glob(f"{image.stem}.*")).convert("L")) > 127
    assert rsnas("tile", image, "--labels", folder, "-o", "tiles").record
    assert 0 < (tile_pixels("labels") == 1).sum() == white.sum() < white.size / 2
