"""Turn a photo upright by its EXIF orientation, as viewers and labelling tools do.

GDAL reports the orientation only of a JPEG, so Pillow reads it from the other formats.
"""

import struct
from contextlib import suppress
from typing import Any

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from rsnas.errors import MAX_TURNED_PIXELS, RsnasError
from rsnas.imagery import gdal

UPRIGHT = 1
# For each other orientation: whether to flip the stored pixels left to right, and then the number
# of anticlockwise quarter turns.
_MOVES = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}
_PILLOW_READERS = {"PNG": PngImageFile, "WEBP": WebPImageFile}


def read_orientation(dataset: DatasetReader) -> int:
    """Return the EXIF orientation of a local image, from 1 to 8.

    A georeferenced image is `UPRIGHT`, since its georeferencing describes the stored pixels. So is
    one whose EXIF data is damaged, as in a viewer.
    """
    orientation = UPRIGHT
    with suppress(OSError, SyntaxError, ValueError, TypeError, struct.error):
        orientation = int(_read_tag(dataset) or UPRIGHT)
    if orientation not in _MOVES:
        return UPRIGHT
    is_placed = not dataset.transform.is_identity or dataset.gcps[0] or dataset.tags(ns="RPC")
    return UPRIGHT if is_placed else orientation


def turned(dataset: DatasetReader, orientation: int) -> DatasetReader:
    """Close a dataset, and return it in memory as it is shown in that `orientation`.

    A JPEG or PNG can only be decoded from the top, so it cannot be turned window by window.
    """
    with dataset:
        if dataset.width * dataset.height > MAX_TURNED_PIXELS:
            raise RsnasError(
                f"{dataset.name}: its metadata turns it, and it is over the limit of "
                f"{MAX_TURNED_PIXELS:,} pixels for that; save it upright"
            )
        pixels = _turn(dataset.read(), orientation)
        count, height, width = pixels.shape
        profile = {"count": count, "dtype": pixels.dtype, "nodata": dataset.nodata}
        with gdal.allow_no_georeferencing():
            copy = rasterio.open("", "w+", driver="MEM", width=width, height=height, **profile)
            copy.transform = Affine.identity()  # by default, this driver flips y
        copy.write(pixels)
        copy.colorinterp = dataset.colorinterp
        copy.descriptions = dataset.descriptions
        copy.update_tags(**dataset.tags())
        if dataset.colorinterp[0] == ColorInterp.palette:
            copy.write_colormap(1, dataset.colormap(1))
        if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            copy.write_mask(_turn(dataset.read_masks(1), orientation))
    return copy


def _read_tag(dataset: DatasetReader) -> Any:
    if dataset.driver == "JPEG":
        return dataset.get_tag_item("EXIF_Orientation")
    exif = Image.Exif()
    if reader := _PILLOW_READERS.get(dataset.driver):
        # `getexif` would decode a whole PNG, in case the data follows the pixels.
        with reader(dataset.name) as image:
            exif.load(image.info.get("exif", b""))
    elif dataset.driver == "GTiff" and dataset.transform.is_identity:
        with open(dataset.name, "rb") as file:  # noqa: PTH123
            exif.load_from_fp(file)
            return exif.get(ExifTags.Base.Orientation)
    return exif.get(ExifTags.Base.Orientation)


def _turn(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn an array whose last two axes are the rows and the columns."""
    is_flipped, quarter_turns = _MOVES[orientation]
    return np.rot90(pixels[..., ::-1] if is_flipped else pixels, quarter_turns, axes=(-2, -1))
