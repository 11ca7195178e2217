"""GDAL's settings and rasterio's warnings, when threads work side by side."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import rasterio.shutil
import shapely
from PIL import Image
from rasterio.errors import NotGeoreferencedWarning

from rsnas.card import ImagerySpec, ValueRange
from rsnas.imagery.chips import open_image, read_image, shared_gdal_env
from rsnas.imagery.gdal import find_sidecars
from rsnas.imagery.geotiff import write_label_tile
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RGB
from rsnas.imagery.views import area_mask
from tests.helpers.builders import write_raster


def warnings_from_threads(work):
    """Run `work(index)` on several threads, and check that the warning filters are restored."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NotGeoreferencedWarning)
        filters = list(warnings.filters)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(200)))
        assert warnings.filters == filters
    return [warning for warning in caught if warning.category is NotGeoreferencedWarning]


def test_threads_read_and_write_plain_images_without_a_warning(tmp_path):
    paths = [tmp_path / "a.jpg", tmp_path / "b.tif"]
    for path in paths:
        Image.new("RGB", (8, 8)).save(path)

    def work(index):
        open_image(paths[index % 2]).close()
        write_label_tile(tmp_path / f"out/{index}.tif", Grid(8, 8), np.ones((8, 8), np.uint8))

    assert not warnings_from_threads(work)


def test_threads_rasterize_without_a_warning():
    area = shapely.box(0, 0, 90, 90)
    assert not warnings_from_threads(lambda _: area_mask(area, Window(0, 0, 200, 200)))


def test_a_vrt_finds_the_sidecars_of_its_source_among_many_images(tmp_path):
    pixels = np.full((3, 8, 8), 9, np.uint8)
    pixels[:, :4] = 0
    source = write_raster(tmp_path / "a.png", pixels, crs=None, mask=pixels[0] > 0)
    with find_sidecars():  # rasterio keeps the setting of an earlier test that hides them
        rasterio.shutil.copy(source, tmp_path / "b.vrt", driver="VRT")
    values = ValueRange(bits=8, low=(0, 0, 0), high=(255, 255, 255))
    spec = ImagerySpec(bands=RGB, values=values, pixel_size=None)
    with shared_gdal_env():
        patch, _, _ = read_image(tmp_path / "b.vrt", spec, 8)
    assert (patch.valid == (pixels[0] > 0)).all()
