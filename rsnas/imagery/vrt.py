"""Join adjacent rasters into a GDAL VRT, which keeps their stored values, palette and tags.

A `MosaicScene` gives imagery. A mask has to stay a file, since its palette and tags say what its
values mean.
"""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import rasterio.shutil
from rasterio.enums import ColorInterp, MaskFlags

from rsnas.card import IGNORE_INDEX
from rsnas.errors import RsnasError
from rsnas.imagery import gdal
from rsnas.imagery.grid import Window
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.raster import RasterScene
from rsnas.utils.paths import Source, raster_name

_OWN_TAG_PREFIXES = ("CLASS_", "LABEL_VALUE_", "RSNAS_")
_BAND_METADATA = ("Description", "NoDataValue", "ColorInterp", "ColorTable", "Scale", "Offset")


def write_mosaic_vrt(path: Path, tiles: Sequence[Source]) -> None:
    """Write a VRT of tiles on one grid. Earlier ones cover later ones, and gaps are nodata.

    Raises:
        RsnasError: If a tile would need resampling, or stores its values unlike the first.
    """
    files: dict[Source, str] = {}
    with gdal.find_sidecars(), _open(tiles[0]) as first:

        def open_tile(source: Source) -> RasterScene:
            tile = _open(source)
            files[source] = tile.dataset.name
            if _encoding(tile) != _encoding(first):
                tile.close()
                raise RsnasError(
                    f"{source}: differs from {first.path} in its bands, nodata, palette or "
                    "classes; make the tiles alike, or drop --mosaic"
                )
            return tile

        with MosaicScene(path, tiles, open_tile, may_reproject=False) as mosaic:
            # A VRT paints its sources in order.
            sources = list(zip(map(files.__getitem__, tiles), mosaic.windows, strict=True))[::-1]
        rasterio.shutil.copy(first.dataset, raster_name(path), driver="VRT")
        flags = first.dataset.mask_flag_enums[0]
        nodata = first.dataset.nodata

    grid = mosaic.grid
    root = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
    SubElement(root, "SRS").text = grid.crs.to_wkt() if grid.crs else ""
    SubElement(root, "GeoTransform").text = ",".join(map(str, grid.transform.to_gdal()))
    template = ElementTree.parse(path).getroot()
    root.extend(template.findall("Metadata"))
    for number, stored in enumerate(template.findall("VRTRasterBand"), start=1):
        band = SubElement(root, "VRTRasterBand", dataType=stored.attrib["dataType"])
        band.extend(child for child in stored if child.tag in _BAND_METADATA)
        _add_sources(band, sources, str(number), UseMaskBand="true")
    # An alpha band or a nodata value marks the gaps by itself. But a binary mask's 255 is building
    # even if it is tagged as nodata, so then the mask band is a constant wherever a tile lies.
    if MaskFlags.nodata not in flags and MaskFlags.alpha not in flags:
        _add_sources(_add_mask_band(root), sources, "mask,1", NODATA="0")
    elif nodata == IGNORE_INDEX:
        _add_sources(_add_mask_band(root), sources, "1", ScaleOffset="255", ScaleRatio="0")
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


def _open(source: Source) -> RasterScene:
    if not isinstance(source, Path):
        raise RsnasError(f"{source}: a mosaic of masks takes no URLs; download it")
    return RasterScene(source)


def _encoding(tile: RasterScene) -> tuple[object, ...]:
    """Return all that says what a tile's values mean."""
    dataset = tile.dataset
    palette = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else None
    tags = {key: text for key, text in dataset.tags().items() if key.startswith(_OWN_TAG_PREFIXES)}
    return dataset.dtypes, dataset.descriptions, str(dataset.nodata), tile.scaling, palette, tags


def _add_mask_band(root: Element) -> Element:
    return SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte")


def _add_sources(
    band: Element, sources: Sequence[tuple[str, Window]], source_band: str, **options: str
) -> None:
    for name, (left, top, width, height) in sources:
        source = SubElement(band, "ComplexSource")
        for tag, text in {"SourceFilename": name, "SourceBand": source_band, **options}.items():
            SubElement(source, tag).text = text
        size = {"xSize": str(width), "ySize": str(height)}
        SubElement(source, "SrcRect", size, xOff="0", yOff="0")
        SubElement(source, "DstRect", size, xOff=str(left), yOff=str(top))
