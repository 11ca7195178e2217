"""Collars, fill, cloud, haze and darkness, none of which may change the result on the ground."""

from pathlib import Path

import cv2
import geopandas
import numpy as np
import pytest

from rsnas.imagery.open import open_scene
from tests.helpers.builders import (
    LEFT,
    draw_houses,
    north_up,
    read_band,
    street_plan,
    stub_model,
    write_raster,
)

SIDE = 384
HOUSES = street_plan(SIDE, SIDE)
TRUTH = draw_houses(SIDE, SIDE, HOUSES)[0] > 120
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]


def grain(scale, seed=0):
    """Return random detail from -1 to 1 of about `scale` pixels, in the shape of the scene."""
    coarse = np.random.default_rng(seed).uniform(-1, 1, (SIDE // scale,) * 2)
    return cv2.resize(coarse, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC).clip(-1, 1)


# Grey houses on grey ground, with texture as real imagery has.
TOWN = (np.where(TRUTH, 200, 45) + 25 * grain(4))[None].repeat(3, axis=0).astype(np.uint8)


@pytest.fixture
def segment(rsnas, stub):
    def run(pixels, **profile):
        scene = write_raster(Path("a.tif"), pixels, **profile)
        record = rsnas("segment", scene, "-m", stub, "-o", "out").record
        return read_band(record["mask"]), record

    return run


@pytest.mark.parametrize("share", [0.09, 0.5])
@pytest.mark.parametrize(
    ("dtype", "value", "is_fill"),
    [
        ("uint16", 4095, False),
        ("uint16", 65535, True),
        ("float32", -9999, True),
        ("float32", np.finfo("float32").min, True),
        ("int16", -32768, True),
        ("uint16", 0, True),
    ],
)
def test_saturation_and_fill_do_not_spoil_the_stretch(segment, share, dtype, value, is_fill):
    is_clear = abs(ROWS - SIDE / 2) > share * SIDE / 2
    mask, _ = segment(np.where(is_clear, TOWN * 3.0 + 200, value).astype(dtype))
    assert (mask == TRUTH)[is_clear].all()
    assert (mask[~is_clear] == 255).all() == is_fill


@pytest.mark.parametrize("brightness", [1400, 3000])
def test_soft_cloud_over_half_a_scene_does_not_spoil_the_stretch(rsnas, segment, brightness):
    field = grain(96, seed=1)
    opacity = np.clip((field - np.median(field)) * 4, 0, 1)
    cloud = brightness * (1 + 0.1 * grain(32, seed=2))
    pixels = (TOWN * 3.0 + 200) * (1 - opacity) + cloud * opacity
    mask, _ = segment(pixels.astype(np.uint16))
    assert (mask == TRUTH)[opacity == 0].all()

    record = rsnas("tile", "a.tif", "--whole", "--rgb8", "-o", "rgb").record
    low, high = np.percentile(TOWN[0], (2, 98))
    expected = np.clip((TOWN[0] - low) * 255 / (high - low), 0, 255)
    assert abs(read_band(record["output"]) - expected)[opacity == 0].mean() < 8


@pytest.mark.parametrize("brightness", [1600, 3000])
def test_many_small_clouds_do_not_spoil_the_value_range(rsnas, brightness):
    opacity = np.clip((grain(16, seed=1) - 0.45) * 3, 0, 1)
    ground = TOWN * 3.0 + 200
    pixels = ground * (1 - opacity) + brightness * opacity
    record = rsnas("info", write_raster(Path("a.tif"), pixels.astype(np.uint16))).record
    assert record["values"]["high"][0] == pytest.approx(np.percentile(ground, 98), abs=20)


def test_small_bright_roofs_among_dark_ground_are_not_taken_for_cloud(rsnas):
    roofs = cv2.GaussianBlur(TRUTH * 1500.0, (0, 0), 0.6)
    pixels = roofs + 300 + 40 * grain(2)
    record = rsnas("info", write_raster(Path("a.tif"), pixels.astype(np.uint16))).record
    assert record["values"]["high"][0] > 1700


def test_cloud_over_hazy_blurred_ground_does_not_spoil_the_value_range(rsnas):
    ground = 300 + 20 * grain(12)
    opacity = np.clip(grain(96, seed=1) * 4, 0, 1)
    pixels = ground * (1 - opacity) + 950 * opacity
    scene = write_raster(Path("a.tif"), pixels.astype(np.uint16))
    (high,) = rsnas("info", scene).record["values"]["high"]
    assert high == pytest.approx(np.percentile(ground, 98), abs=10)


def test_a_town_beside_a_sea_is_not_taken_for_cloud(segment):
    is_land = COLUMNS > 0.7 * SIDE
    sea = np.random.default_rng(0).normal(240, 2, TOWN.shape)
    mask, _ = segment(np.where(is_land, TOWN * 3.0 + 200, sea).astype(np.uint16))
    assert (mask == TRUTH & is_land).all()


def test_white_in_imagery_that_uses_all_16_bits_is_not_fill(segment):
    pixels = TOWN * np.uint16(257)
    pixels[:, 38:54, 38:58] = 65535
    assert (segment(pixels)[0] == TRUTH).all()


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize(
    "is_collar",
    [COLUMNS > 250, ROWS < 2, abs(ROWS - 192) + abs(COLUMNS - 192) > 230],
    ids=["side", "line", "corners"],
)
def test_a_collar_is_nodata_but_a_roof_of_its_color_is_not(segment, value, is_collar):
    pixels = np.where(is_collar, np.uint8(value), TOWN)
    pixels[:, 129:231, 129:231] = 40 if value == 0 else 215  # a lens blurs its edge
    pixels[:, 130:230, 130:230] = value
    assert (segment(pixels)[0] == np.where(is_collar, 255, pixels[0] > 120)).all()


@pytest.mark.parametrize(("value", "dtype"), [(0, "uint8"), (255, "uint8"), (0, "float32")])
def test_a_hole_is_nodata_but_a_large_roof_or_shadow_of_its_color_is_not(segment, value, dtype):
    is_hole = (ROWS - 110) ** 2 + (COLUMNS - 130) ** 2 < 95**2
    roof = np.zeros((SIDE, SIDE))
    roof[225:378, 215:378] = 1.3
    opacity = cv2.GaussianBlur(roof, (0, 0), 1).clip(0, 1)
    pixels = np.where(is_hole, value, np.rint(TOWN * (1 - opacity) + value * opacity))
    mask, _ = segment(pixels.astype(dtype))
    assert (mask[is_hole] != 255).sum() < 10
    assert (mask[~is_hole] != 255).all()


def test_a_white_roof_in_a_corner_is_no_collar(segment):
    pixels = TOWN.copy()
    pixels[:, :60, :80] = 255
    assert (segment(pixels)[0] == (pixels[0] > 120)).all()


@pytest.mark.parametrize("nodata", [None, 255])
def test_a_collar_takes_its_jpeg_ringing_with_it(segment, nodata):
    is_collar = COLUMNS + ROWS / 3 > 300
    jpeg = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 85, "tiled": True}
    mask, _ = segment(np.where(is_collar, np.uint8(255), TOWN), nodata=nodata, **jpeg)
    assert (mask[is_collar] != 255).sum() < 20
    assert (mask[~is_collar] == 255).mean() < 0.005


def test_a_collar_does_not_cover_the_next_sheet_of_a_mosaic(rsnas, stub):
    write_raster(Path("in/1.tif"), np.where(COLUMNS < 200, TOWN, np.uint8(255)))
    write_raster(Path("in/2.tif"), TOWN[:, :, 200:], transform=north_up(0.5, LEFT + 100))
    record = rsnas("segment", "in", "--mosaic", "-m", stub, "-o", "out").record
    assert (read_band(record["mask"]) == TRUTH).all()


def test_black_shadows_are_not_nodata_but_holes_and_margins_are(segment):
    pixels = TOWN.copy()
    for left, top, right, bottom in HOUSES:
        pixels[:, bottom : bottom + 7, left:right] = 8
        pixels[:, bottom + 1 : bottom + 6, left + 1 : right - 1] = 0
        pixels[:, top - 1, left + 5] = 0
    pixels[:, 54:70, 58:70] = 8
    pixels[:, 55:69, 59:69] = 0
    is_nodata = COLUMNS < 3
    is_nodata[41:51, 41:55] = True  # in one roof
    pixels[:, is_nodata] = 0
    mask, record = segment(pixels, nodata=0)
    assert (mask == np.where(is_nodata, 255, TRUTH)).all()
    assert geopandas.read_file(record["vectors"]).cut.sum() == 1


@pytest.mark.parametrize(
    ("name", "nodata_share"),
    [("OSBS_029.tif", 0), ("RGB.byte.tif", 0.325), ("cog_dateline.tif", 0.331)],
)
def test_real_files_lose_their_collars_and_keep_their_highlights(data, name, nodata_share):
    with open_scene(data / "rasters" / name) as scene:
        valid = scene.read(scene.grid.window).valid
    assert 1 - valid.mean() == pytest.approx(nodata_share, abs=0.001)


def test_the_corrected_mask_is_the_same_in_any_window():
    pixels = np.tile(TOWN // 4, (1, 2, 2))
    pixels[:, np.tile(grain(12) > 0.4, (2, 2))] = 0
    pixels[:, 300:310, 50:700] = 0
    pixels[:, np.add(*np.mgrid[: 2 * SIDE, : 2 * SIDE]) > 900] = 255
    is_hole = np.abs(np.mgrid[-150:618, -451:317]).sum(axis=0) < 140
    pixels[:, is_hole] = 255
    path = write_raster(Path("a.tif"), pixels, nodata=0)
    with open_scene(path) as scene:
        extent = scene.grid.window
        whole = scene.read(extent).valid
    assert not whole[305, 50:590].any()
    assert whole[is_hole].mean() < 0.005
    with open_scene(path) as scene:
        for window in extent.blocks(150):
            assert (scene.read(window).valid == whole[window.slices_in(extent)]).all()


@pytest.mark.parametrize(
    ("gain", "offset", "fault"), [(0.25, 0, "dark"), (0.4, 130, "hazy"), (1, 0, "")]
)
def test_dark_and_hazy_imagery_is_corrected(segment, gain, offset, fault):
    mask, record = segment((TOWN * gain + offset).astype(np.uint8))
    assert (mask == TRUTH).all()
    assert record.get("stretched", "")[:4] == fault


@pytest.mark.parametrize("brightness", [160, 255])
@pytest.mark.parametrize(
    "opacity", [abs(ROWS - 192) < 60, np.clip(4 * grain(96, seed=1), 0, 1)], ids=["hard", "soft"]
)
def test_a_cloud_does_not_hide_that_imagery_is_dark(segment, brightness, opacity):
    mask, _ = segment((TOWN // 4 * (1.0 - opacity) + brightness * opacity).astype(np.uint8))
    assert (mask == TRUTH)[opacity == 0].all()


@pytest.mark.parametrize(
    "ground",
    [35 + 20 * grain(1), 20 + 3 * grain(4), 10 + COLUMNS / 8, 100 + 15 * grain(2)],
    ids=["forest", "water", "shallows", "meadow"],
)
def test_ground_that_is_dark_or_flat_stays_as_it_is(segment, ground):
    mask, record = segment(ground[None].repeat(3, axis=0).astype(np.uint8))
    assert "stretched" not in record
    assert not mask.any()


def test_a_land_cover_model_gets_dark_imagery_as_it_is(rsnas):
    model = stub_model(Path("cover.onnx"), kind="cover")
    scene = write_raster(Path("a.tif"), TOWN // 4)
    assert "stretched" not in rsnas("segment", scene, "-m", model, "-o", "out").record


def test_pixels_of_3_m_are_refused_by_the_bundled_model(rsnas):
    scene = write_raster(Path("a.tif"), TOWN, transform=north_up(3))
    assert "far too coarse" in rsnas("segment", scene, "-o", "out").error
