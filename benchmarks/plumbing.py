"""Time each hand-written building block against the library that could replace it.

The data is generated. The two take turns on one thread, and each time is the least CPU time of
several rounds, so other work on the machine changes the ratios little. It prints a Markdown table.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pyogrio.raw
import rasterio
import rasterio.features
import rasterio.shutil
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS
from skimage.segmentation import find_boundaries, watershed

from benchmarks.common import argument_parser
from rsnas.card import Thresholds
from rsnas.imagery.geotiff import BLOCK_SIZE, IMAGERY_DEFLATE_LEVEL, cog_writer
from rsnas.imagery.grid import Grid
from rsnas.polygonize.contours import Rings, build_polygons, find_corners, link_rings
from rsnas.polygonize.instances import separate_instances
from rsnas.polygonize.labeling import OUTSIDE, label_components
from rsnas.polygonize.sieve import label_regions, sieve
from rsnas.polygonize.simplify import simplify_coverage
from rsnas.vector.features import measure_footprints
from rsnas.vector.writer import layer_writer

_SIZE = 2048
_COG_SIZE = 4096
_CRS = CRS.from_epsg(32633)
_TRANSFORM = Affine(0.3, 0, 480_000, 0, -0.3, 5_000_000)
_CLASSES = 5
_MIN_PIXELS = 44  # the default --min-area at 0.3 m
_FOOTPRINTS = 20_000
_BUILDING_CELLS = 4_000
_ROUNDS = 5


class Comparison(NamedTuple):
    """Two ways to do one task. Each is called with an empty folder that it may write into."""

    task: str
    library: str
    ours: Callable[[Path], object]
    theirs: Callable[[Path], object]


def main() -> None:
    """Print a row for each comparison."""
    argument_parser(__doc__).parse_args()
    cv2.setNumThreads(1)
    print("| Task | Library | rsnas, ms | Library, ms | Library / rsnas |\n|---|---|---|---|---|")
    for make in (_imports, _geopackage, _overviews, _watershed, _contours, _sieve, _simplification):
        task, library, ours, theirs = make()
        rounds = [(_cpu_ms(ours), _cpu_ms(theirs)) for _ in range(_ROUNDS)]
        our_ms, their_ms = np.min(rounds, axis=0)
        ratio = their_ms / our_ms
        print(f"| {task} | {library} | {our_ms:,.0f} | {their_ms:,.0f} | {ratio:.1f} |", flush=True)


def _imports() -> Comparison:
    def start(modules: str) -> None:
        subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)

    return Comparison(
        task="Start Python and import the GeoPackage writer",
        library="pyogrio",
        ours=lambda _: start("rsnas.vector.writer"),
        theirs=lambda _: start("rsnas.vector.writer, pyogrio"),
    )


def _geopackage() -> Comparison:
    grid = Grid(_SIZE, _SIZE, _TRANSFORM, crs=_CRS)
    centers = shapely.points(np.random.default_rng(0).uniform(0, _SIZE, (_FOOTPRINTS, 2)))
    footprints = measure_footprints(
        grid,
        grid.to_map(shapely.buffer(centers, 5, quad_segs=2)),
        class_index=np.zeros(_FOOTPRINTS, np.uint8),
        confidence=np.ones(_FOOTPRINTS),
        cut=np.zeros(_FOOTPRINTS, bool),
    )

    def ours(folder: Path) -> None:
        with layer_writer(folder / "layer.gpkg", grid, ["building"]) as layer:
            layer.write(footprints)

    def theirs(folder: Path) -> None:
        columns = {
            "id": np.arange(_FOOTPRINTS),
            "class": np.full(_FOOTPRINTS, "building", object),
            "area": footprints.area,
            "confidence": footprints.confidence,
            "cut": footprints.cut,
        }
        pyogrio.raw.write(
            str(folder / "layer.gpkg"),
            geometry=shapely.to_wkb(shapely.orient_polygons(footprints.geometry)),
            field_data=list(columns.values()),
            fields=list(columns),
            geometry_type="Polygon",
            crs=_CRS.to_wkt(),
        )

    return Comparison(f"Write {_FOOTPRINTS:,} polygons to a GeoPackage", "pyogrio", ours, theirs)


def _overviews() -> Comparison:
    grid = Grid(_COG_SIZE, _COG_SIZE, _TRANSFORM, crs=_CRS)
    bands = ("red", "green", "blue", "nir")
    pixels = (500 + 100 * _smooth_noise(len(bands), _COG_SIZE, scale=4)).astype(np.uint16)

    def ours(folder: Path) -> None:
        with cog_writer(folder / "cog.tif", grid, bands, dtype=pixels.dtype, nodata=0) as write:
            write(grid.window, pixels)

    def theirs(folder: Path) -> None:
        # The COG driver can only copy, so this too goes through a tiled scratch file.
        profile = {"width": _COG_SIZE, "height": _COG_SIZE, "count": len(bands), "nodata": 0}
        profile |= {"tiled": True, "blockxsize": BLOCK_SIZE, "blockysize": BLOCK_SIZE}
        with rasterio.open(
            folder / "tiled.tif",
            "w",
            dtype=pixels.dtype,
            crs=_CRS,
            transform=_TRANSFORM,
            interleave="band",
            **profile,
        ) as tiled:
            tiled.write(pixels)
        rasterio.shutil.copy(
            folder / "tiled.tif",
            folder / "cog.tif",
            driver="COG",
            compress="deflate",
            level=IMAGERY_DEFLATE_LEVEL,
            predictor="yes",
            blocksize=BLOCK_SIZE,
            overview_resampling="average",
        )

    task = f"Write a 4-band COG of {_COG_SIZE:,} px with overviews"
    return Comparison(task, "The COG driver's own overviews", ours, theirs)


def _watershed() -> Comparison:
    """The buildings are half of the cells of a Voronoi diagram, so many of them touch."""
    rng = np.random.default_rng(0)
    is_not_site = np.ones((_SIZE, _SIZE), np.uint8)
    is_not_site.ravel()[rng.choice(is_not_site.size, _BUILDING_CELLS)] = 0
    _, nearest_site = cv2.distanceTransformWithLabels(is_not_site, cv2.DIST_L2, cv2.DIST_MASK_5)
    cells = np.asarray(nearest_site, np.intp)
    mask = (rng.random(_BUILDING_CELLS + 1) < 0.5)[cells]
    building = 255 * mask.astype(np.uint8)
    edges = 255 * find_boundaries(cells * mask).astype(np.uint8)
    outline = np.asarray(cv2.blur(edges, (3, 3)), np.uint8)
    thresholds = Thresholds()

    def theirs(_: Path) -> object:
        seeds = label_components(mask & (outline < 255 * thresholds.outline))[1]
        return watershed(outline, seeds, mask=mask)

    return Comparison(
        task="Separate touching buildings",
        library="`skimage.segmentation.watershed`",
        # This also merges regions after its watershed, which favours the library.
        ours=lambda _: separate_instances(building, outline, thresholds),
        theirs=theirs,
    )


def _contours() -> Comparison:
    classes = sieve(_land_cover(), _MIN_PIXELS)

    def theirs(_: Path) -> object:
        return [shapely.geometry.shape(shape) for shape, _ in rasterio.features.shapes(classes)]

    return Comparison(
        task="Trace land cover into polygons",
        library="`rasterio.features.shapes`",
        ours=lambda _: _raw_polygons(_trace(classes)),
        theirs=theirs,
    )


def _sieve() -> Comparison:
    classes = _land_cover()
    return Comparison(
        task="Sieve land cover",
        library="`rasterio.features.sieve`",
        ours=lambda _: sieve(classes, _MIN_PIXELS),
        theirs=lambda _: rasterio.features.sieve(classes, _MIN_PIXELS),
    )


def _simplification() -> Comparison:
    rings = _trace(sieve(_land_cover(), _MIN_PIXELS))
    polygons = _raw_polygons(rings)
    return Comparison(
        task="Simplify a land-cover coverage",
        library="`shapely.coverage_simplify`",
        ours=lambda _: build_polygons(*simplify_coverage(rings), rings.label),
        theirs=lambda _: shapely.coverage_simplify(polygons, tolerance=1),
    )


def _land_cover() -> NDArray[np.uint8]:
    """Return class indices with regions of many sizes, (H, W)."""
    scores = _smooth_noise(_CLASSES, _SIZE, scale=64)
    scores += 0.2 * _smooth_noise(_CLASSES, _SIZE, scale=8)
    return np.asarray(scores.argmax(axis=0), np.uint8)


def _smooth_noise(bands: int, size: int, *, scale: int) -> NDArray[np.float32]:
    """Return noise in about [0, 1] with features `scale` pixels wide, (bands, size, size)."""
    coarse = np.random.default_rng(scale).random((bands, size // scale, size // scale), np.float32)
    fine = [cv2.resize(band, (size, size), interpolation=cv2.INTER_CUBIC) for band in coarse]
    return np.asarray(fine, np.float32)


def _trace(classes: NDArray[np.uint8]) -> Rings:
    count, regions = label_regions(classes)
    same_labels = np.append(np.arange(count + 1), OUTSIDE).astype(np.int32)
    return link_rings(find_corners(np.pad(regions, 1, constant_values=OUTSIDE), same_labels))


def _raw_polygons(rings: Rings) -> NDArray[np.object_]:
    return build_polygons(rings.points, rings.lengths, rings.label)


def _cpu_ms(function: Callable[[Path], object]) -> float:
    """Return the CPU milliseconds of a call, including those of the processes that it starts."""

    def cpu_seconds() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    with tempfile.TemporaryDirectory() as folder:
        started = cpu_seconds()
        function(Path(folder))
        return 1000 * (cpu_seconds() - started)


if __name__ == "__main__":
    main()
