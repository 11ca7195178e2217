"""Images as other tools save them: with a world file and a .prj, or turned by their metadata."""

from pathlib import Path

import geopandas
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from rasterio.crs import CRS

from rsnas.imagery.chips import open_image
from tests.helpers.builders import LEFT, TOP, UTM, draw_houses, ground_box, read_band

HOUSE = (8, 16, 32, 32)
PICTURE = Image.fromarray(draw_houses(64, 96, [HOUSE]).transpose(1, 2, 0))
WORLD_FILE = f"0.5\n0\n0\n-0.5\n{LEFT + 0.25}\n{TOP - 0.25}\n"


def save_turned(image, name, orientation):
    """Save an image with an EXIF orientation, and return it as Pillow shows it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(name, exif=exif, lossless=True, quality=100, subsampling=0)
    shown = image.copy()
    shown.info["exif"] = exif.tobytes()
    return ImageOps.exif_transpose(shown)


def write_sheet(prj_text, prj="a.prj"):
    PICTURE.save("a.png")
    Path("a.pgw").write_text(WORLD_FILE)
    Path(prj).write_text(prj_text)
    return "a.png"


@pytest.mark.parametrize(
    ("prj", "version"), [("a.prj", "WKT1_ESRI"), ("a.PRJ", "WKT1_GDAL"), ("a.png.prj", "WKT2_2019")]
)
def test_a_prj_gives_the_crs_of_a_world_file(rsnas, stub, prj, version):
    sheet = write_sheet(CRS.from_string(UTM).to_wkt(version=version), prj)
    record = rsnas("segment", sheet, "-m", stub, "-o", "out").record
    found = geopandas.read_file(record["vectors"])
    assert (found.crs, record["pixel_size"]) == (UTM, [0.5, 0.5])
    assert found.total_bounds == pytest.approx(ground_box(*HOUSE).bounds, abs=0.1)
    assert "warning" not in record


@pytest.mark.parametrize(
    ("text", "cause"), [("UTM, I think", "holds no CRS"), (CRS.from_epsg(4326).wkt, "in degrees")]
)
def test_a_prj_that_cannot_be_right_is_refused(rsnas, text, cause):
    error = rsnas("info", write_sheet(text)).error
    assert "a.prj: " in error and cause in error


@pytest.mark.parametrize(
    ("name", "orientation"),
    [*(("a.jpg", turn) for turn in range(9)), ("a.png", 6), ("a.tif", 8), ("a.webp", 5)],
)
def test_a_photo_is_segmented_as_a_viewer_shows_it(rsnas, stub, name, orientation):
    shown = np.asarray(save_turned(PICTURE, name, orientation))
    record = rsnas("segment", name, "-m", stub, "-o", "out").record
    assert np.array_equal(read_band(record["mask"]), shown[..., 0] > 120)


def test_a_turned_photo_keeps_its_transparency(rsnas, stub):
    picture = PICTURE.convert("RGBA")
    picture.paste((0, 0, 0, 0), (60, 0, 96, 20))
    shown = np.asarray(save_turned(picture, "a.png", 6))
    record = rsnas("segment", "a.png", "-m", stub, "-o", "out").record
    assert np.array_equal(read_band(record["mask"]) == 255, shown[..., 3] == 0)


def test_a_world_file_describes_the_stored_pixels(rsnas, stub):
    save_turned(PICTURE, "a.jpg", 6)
    Path("a.jgw").write_text(WORLD_FILE)
    record = rsnas("segment", "a.jpg", "-m", stub, "-o", "out").record
    assert np.array_equal(read_band(record["mask"]), np.asarray(PICTURE)[..., 0] > 120)


@pytest.mark.parametrize("mode", ["L", "P"])
@pytest.mark.parametrize("is_upright", [True, False])
def test_a_mask_may_be_upright_or_turned_like_its_photo(rsnas, stub, mode, is_upright):
    save_turned(PICTURE, "a.jpg", 6)
    mask = PICTURE.getchannel("R").point(lambda red: 255 * (red > 120)).convert(mode)
    shown = save_turned(mask, "truth.png", 6)
    if is_upright:
        shown.save("truth.png")
    record = rsnas("segment", "a.jpg", "-m", stub, "--no-polygons", "-o", "out").record
    assert rsnas("evaluate", record["mask"], "--truth", "truth.png").record["mean_iou"] == 1


def test_a_mask_of_the_stored_size_is_turned_with_its_photo(rsnas):
    save_turned(PICTURE, "a.jpg", 6)
    PICTURE.getchannel("R").point(lambda red: 255 * (red > 120)).save("truth.png")
    assert rsnas("tile", "a.jpg", "--labels", "truth.png", "-o", "tiles").code == 0
    images, labels = (
        np.concatenate(
            [read_band(tile).ravel() for tile in sorted(Path().glob(f"**/{part}/*.tif"))]
        )
        for part in ("images", "labels")
    )
    assert (labels == 1).any() and np.array_equal(labels == 1, images > 120)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_the_fast_path_of_classify_turns_a_photo_too(name):
    shown = np.asarray(save_turned(PICTURE, name, 6))
    with open_image(Path(name)) as scene:
        assert np.array_equal(scene.read(scene.grid.window).pixels[0] > 120, shown[..., 0] > 120)


def test_skip_existing_notices_a_changed_prj(rsnas, stub):
    for code in (32633, 32634):
        sheet = write_sheet(CRS.from_epsg(code).wkt)
        record = rsnas("segment", sheet, "-m", stub, "-o", "out", "--skip-existing").record
        assert geopandas.read_file(record["vectors"]).crs.to_epsg() == code
