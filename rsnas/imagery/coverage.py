"""Where a raster has pixels at all, as its file says: a VRT's sources, a sparse GeoTIFF's blocks.

GDAL's `GetDataCoverageStatus` tells the same, but rasterio does not offer it.
"""

from xml.etree import ElementTree

import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes
from rasterio.io import DatasetReader
from shapely.geometry import shape

from rsnas.imagery.gdal import stored_blocks

# Asking about each block is not worth its time for a smaller GeoTIFF.
_MIN_SPARSE_PIXELS = 2**26


def find_coverage(dataset: DatasetReader) -> shapely.Geometry | None:
    """Return the part of a raster that is stored, in pixels; None if that is all, or unknown."""
    whole = shapely.box(0, 0, dataset.width, dataset.height)
    if dataset.driver == "VRT":
        boxes = _source_boxes(dataset)
    elif dataset.driver == "GTiff" and whole.area >= _MIN_SPARSE_PIXELS:
        boxes = _block_boxes(dataset)
    else:
        return None
    if not boxes:
        return None
    coverage = shapely.union_all(boxes).intersection(whole)
    return coverage if 0 < coverage.area < whole.area else None


def _source_boxes(dataset: DatasetReader) -> list[shapely.Polygon]:
    """Return the place of each source of a plain VRT; none if any band is computed otherwise."""
    root = ElementTree.fromstring(dataset.tags(ns="xml:VRT").get("xml:VRT", "<none/>"))
    edges = set()
    for band in root.findall("VRTRasterBand"):
        places = [child.find("DstRect") for child in band if child.tag.endswith("Source")]
        if band.get("subClass", "VRTSourcedRasterBand") != "VRTSourcedRasterBand":
            return []
        for place in places:
            if place is None:
                return []
            left, top, width, height = (
                float(place.attrib[name]) for name in ("xOff", "yOff", "xSize", "ySize")
            )
            edges.add((*np.floor([left, top]), *np.ceil([left + width, top + height])))
    return [shapely.box(*box) for box in edges]


def _block_boxes(dataset: DatasetReader) -> list[shapely.Polygon]:
    """Return the areas of the tiles that a GeoTIFF stores. A URL is not asked."""
    height, width = dataset.block_shapes[0]
    # GDAL presents one huge strip as many blocks, of which only the first seems to be stored.
    if width >= dataset.width or dataset.name.startswith("/vsi"):
        return []
    is_stored = stored_blocks(dataset)
    regions = shapes(is_stored.view(np.uint8), is_stored, transform=Affine.scale(width, height))
    return [shape(region) for region, _ in regions]
