"""The fast path for small JPEG and PNG images."""

import numpy as np
from affine import Affine
from PIL import Image

from rsnas.imagery.chips import DecodedScene, open_image
from rsnas.imagery.open import open_scene
from tests.helpers.builders import write_raster


def test_open_image_reads_the_same_grid_and_pixels_as_open_scene(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 24, 40), np.uint8)
    pixels[:, :16, :16] = 0
    image = Image.fromarray(pixels.transpose(1, 2, 0))
    for name, mode in [
        ("rgb.jpg", "RGB"),
        ("grey.jpg", "L"),
        ("cmyk.jpg", "CMYK"),
        ("rgb.png", "RGB"),
    ]:
        image.convert(mode).save(tmp_path / name)
    for mode in ("1", "L", "P", "RGBA"):
        image.convert(mode).save(tmp_path / f"{mode}.png")
    image.save(tmp_path / "clear.png", transparency=(0, 0, 0))
    image.save(tmp_path / "misnamed.jpg", "png")
    image.save(tmp_path / "World.jpg")
    (tmp_path / "world.JGW").write_text("2\n0\n0\n-2\n101\n199\n")
    write_raster(tmp_path / "tagged.jpg", pixels, nodata=0)
    write_raster(tmp_path / "uint16.png", pixels.astype(np.uint16) * 9, crs=None)
    write_raster(tmp_path / "masked.jpg", pixels, crs=None, mask=pixels[0] > 0)
    fast = set()
    for path in [*tmp_path.glob("*.jpg"), *tmp_path.glob("*.png")]:
        with open_image(path) as one, open_scene(path) as other:
            assert (one.grid, one.bands, one.dtype) == (other.grid, other.bands, other.dtype)
            patches = (scene.read(scene.grid.window) for scene in (one, other))
            assert all(map(np.array_equal, *patches)), path
            if isinstance(one, DecodedScene):
                fast.add(path.name)
    assert fast == {"rgb.jpg", "grey.jpg", "cmyk.jpg", "rgb.png"}
    with open_image(tmp_path / "World.jpg") as scene:
        assert scene.grid.transform == Affine(2, 0, 100, 0, -2, 200)
