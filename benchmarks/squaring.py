"""Compare building regularization with buildingregulariser and geoai, on the same raw polygons.

Every method runs on one core. Its time is CPU time without imports, the best of three. rsnas and
geoai's `orthogonalize` start from a label image of the raw polygons, so their times include contour
tracing. It prints a line of JSON for each method.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import rasterio
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS

from benchmarks.common import argument_parser
from rsnas import api
from rsnas.config.groups import PolygonOptions
from rsnas.evaluation.objects import corner_counts, match_polygons, polis
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import open_scene
from rsnas.imagery.preprocess import preprocess_scene
from rsnas.inference.model import BUNDLED_MODEL, Model, resolve_model
from rsnas.polygonize.contours import BuildingContours, find_corners, link_rings
from rsnas.polygonize.labeling import OUTSIDE, label_components
from rsnas.polygonize.regularize.overlaps import OverlapResolver
from rsnas.polygonize.regularize.regularizer import Regularizer
from rsnas.vector.features import measure_footprints
from rsnas.vector.reader import read_polygons

Polygons = NDArray[np.object_]

_PEERS_SCRIPT = Path(__file__).with_name("squaring_peers.py")
_REPEATS = 3
# Two walls within this distance count as one.
_TOUCHING_M = 0.001
# A shorter boundary between two buildings is not counted as a shared wall.
_MIN_WALL_M = 2
# A raw wall is simplified by this much, or its length would be that of the pixel staircase.
_STAIRCASE_M = 0.5
_OUTLINE_POINTS = 100
_MAX_QUOTED_CHARACTERS = 2000


class _Result(NamedTuple):
    polygons: Polygons
    cpu_seconds: float


def main() -> None:
    """Segment a scene into raw polygons, regularize them with each method, and print metrics."""
    parser = argument_parser(__doc__)
    parser.add_argument("scene", type=Path, help="the image to segment")
    parser.add_argument("--truth", type=Path, required=True, help="its true footprints")
    parser.add_argument("--model", type=Path, default=BUNDLED_MODEL, help="an ONNX building model")
    parser.add_argument(
        "--peer-python",
        type=Path,
        help="a Python that has geoai-py and buildingregulariser; without it, only rsnas runs",
    )
    arguments = parser.parse_args()
    arguments.model = resolve_model(arguments.model)

    model_grid = _model_grid(arguments.scene, arguments.model)
    grid = _in_meters(model_grid)
    raw = _segment_raw(arguments.scene, arguments.model, model_grid)
    raw = grid.to_map(shapely.transform(raw, np.round))
    truth, _ = read_polygons(arguments.truth).on_grid(model_grid)
    truth = grid.to_map(shapely.intersection(truth, grid.window.box()))
    truth = truth[shapely.area(truth) >= PolygonOptions().min_area]
    labels = _rasterize(raw, grid)

    cv2.setNumThreads(1)
    results = {
        "rsnas square": _run_rsnas(labels, grid, PolygonOptions(shape="square")),
        "rsnas simple": _run_rsnas(labels, grid, PolygonOptions(shape="simple")),
    }
    if arguments.peer_python:
        results |= _run_peers(arguments.peer_python, raw, labels, grid=grid)

    # Shapes are compared on the buildings that every method matches, so a miss is no advantage.
    outputs = [raw, *(_make_valid(result.polygons) for result in results.values())]
    matched = [match_polygons(truth, polygons).truth for polygons in outputs]
    common = reduce(np.intersect1d, matched)
    print(json.dumps({"method": "raw"} | _measure(raw, raw, truth, common=common, grid=grid)))
    for method, (polygons, cpu_seconds) in results.items():
        row = {"method": method} | _measure(polygons, raw, truth, common=common, grid=grid)
        row["cpu_seconds"] = round(cpu_seconds, 3)
        row["time_ratio"] = round(cpu_seconds / results["rsnas square"].cpu_seconds, 1)
        print(json.dumps(row))


def _model_grid(scene_path: Path, model: Path) -> Grid:
    """Return the grid that the model sees the scene on, and that raw polygons follow."""
    with open_scene(scene_path) as scene:
        return preprocess_scene(scene, Model(model).card.imagery, None, None).grid


def _in_meters(grid: Grid) -> Grid:
    """Return the same pixels in a metric CRS, because the peers measure in the CRS's own units."""
    transform = Affine.translation(500_000, 100_000) @ grid.metric_transform
    return Grid(grid.width, grid.height, transform, crs=CRS.from_epsg(32631))


def _segment_raw(scene: Path, model: Path, grid: Grid) -> Polygons:
    """Return the raw polygons of a scene's buildings, in the pixels of `grid`."""
    with tempfile.TemporaryDirectory() as folder:
        (record,) = api.segment(scene, folder, model, shape="raw")
        if isinstance(record, api.Failure):
            sys.exit(record.error)
        assert record.vectors
        polygons, _ = read_polygons(Path(record.vectors)).on_grid(grid)
    return polygons


def _rasterize(polygons: Polygons, grid: Grid) -> NDArray[np.int32]:
    """Return a label image that numbers the polygons from 1."""
    shapes = [(polygon, label) for label, polygon in enumerate(polygons, start=1)]
    labels: NDArray[np.int32] = rasterio.features.rasterize(
        shapes, grid.window.shape, transform=grid.transform, dtype="int32"
    )
    return labels


def _run_rsnas(labels: NDArray[np.int32], grid: Grid, options: PolygonOptions) -> _Result:
    cpu_seconds = []
    for _ in range(_REPEATS):
        started = time.process_time()
        polygons = _trace_and_regularize(labels, grid, options)
        cpu_seconds.append(time.process_time() - started)
    return _Result(polygons, min(cpu_seconds))


def _trace_and_regularize(
    labels: NDArray[np.int32], grid: Grid, options: PolygonOptions
) -> Polygons:
    """Do what `BuildingPolygonizer` does after instance separation."""
    count = int(labels.max())
    same_labels = np.append(np.arange(count + 1), OUTSIDE).astype(np.int32)
    rings = link_rings(find_corners(np.pad(labels, 1, constant_values=OUTSIDE), same_labels))
    # A shell starts at the top left corner of one of its building's pixels.
    x, y = rings.first_points[rings.areas > 0].T
    _, components = label_components(labels > 0)
    contours = BuildingContours(
        rings=rings,
        component=components[y, x].astype(np.intp),
        confidence=np.ones(count),
        cut=np.zeros(count, bool),
    )

    regularizer = Regularizer(grid, options)
    footprints = measure_footprints(
        grid,
        regularizer.regularize(contours),
        class_index=np.ones(count, np.uint8),
        confidence=contours.confidence,
        cut=contours.cut,
    )
    resolver = OverlapResolver(grid, regularizer.max_shift_pixels)
    resolver.add(footprints, contours.neighbors)
    return resolver.release(resolver.within_reach([])).geometry


def _run_peers(
    python: Path, raw: Polygons, labels: NDArray[np.int32], *, grid: Grid
) -> dict[str, _Result]:
    with tempfile.TemporaryDirectory() as folder:
        raster_path = Path(folder, "labels.tif")
        job_path = Path(folder, "job.json")
        results_path = Path(folder, "results.json")
        profile = {"width": grid.width, "height": grid.height, "count": 1, "dtype": "int32"}
        with rasterio.open(
            raster_path, "w", crs=grid.crs, transform=grid.transform, **profile
        ) as raster:
            raster.write(labels, 1)
        job = {
            "raw": shapely.to_wkb(raw, hex=True).tolist(),
            "crs": str(grid.crs),
            "raster": str(raster_path),
            "repeats": _REPEATS,
        }
        job_path.write_text(json.dumps(job))
        process = subprocess.run(
            [python, _PEERS_SCRIPT, job_path, results_path],
            text=True,
            capture_output=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        if process.returncode:
            sys.exit(f"the peers failed:\n{process.stderr[-_MAX_QUOTED_CHARACTERS:]}")
        results = json.loads(results_path.read_text())
    return {
        method: _Result(shapely.from_wkb(result["polygons"]), result["cpu_seconds"])
        for method, result in results.items()
    }


def _measure(
    polygons: Polygons, raw: Polygons, truth: Polygons, *, common: NDArray[np.intp], grid: Grid
) -> dict[str, Any]:
    """Return one method's metrics. `common` indexes the true buildings to compare shapes on."""
    invalid = int((~shapely.is_valid(polygons)).sum())
    polygons = _make_valid(polygons)
    mask = _rasterize(polygons, grid) > 0
    true_mask = _rasterize(truth, grid) > 0
    overlap_areas = shapely.area(shapely.intersection(*polygons[_touching_pairs(polygons)]))
    gaps, shared_walls = _count_gaps(raw, polygons)

    matches = match_polygons(truth, polygons)
    is_common = np.isin(matches.truth, common)
    true_shapes = truth[matches.truth[is_common]]
    shapes = polygons[matches.predicted[is_common]]
    right_angles = corner_counts(polygons, 89) - corner_counts(polygons, 91)
    return {
        "polygons": len(polygons),
        "invalid": invalid,
        "iou": round((true_mask & mask).sum() / (true_mask | mask).sum(), 4),
        "object_f1": round(matches.counts.f1 or 0, 4),
        "polis_m": round(polis(true_shapes, shapes).mean(), 4),
        "outline_distance_m": round(_outline_distance(true_shapes, shapes), 4),
        "right_angles": round(right_angles.sum() / corner_counts(polygons).sum(), 3),
        "median_corners": np.median(corner_counts(polygons)),
        "corner_ratio": round(corner_counts(shapes).sum() / corner_counts(true_shapes).sum(), 2),
        "shared_walls": shared_walls,
        "gaps": gaps,
        "overlaps": int((overlap_areas > _TOUCHING_M**2).sum()),
        "overlap_m2": round(overlap_areas.sum(), 2),
    }


def _outline_distance(truth: Polygons, polygons: Polygons) -> float:
    """Return PoLiS from evenly spaced points, so that the number of vertices does not matter."""
    outlines = shapely.boundary([truth, polygons])[..., None]
    fractions = np.linspace(0, 1, _OUTLINE_POINTS, endpoint=False)
    points = shapely.line_interpolate_point(outlines, fractions, normalized=True)
    return float(shapely.distance(points, outlines[::-1]).mean())


def _count_gaps(raw: Polygons, polygons: Polygons) -> tuple[int, int]:
    """Return how many of the raw polygons' shared walls have opened, and how many there are.

    A wall has opened when its two buildings touch, or overlap, along less than half of it.
    """
    matches = match_polygons(raw, polygons)
    regularized = np.full(len(raw), shapely.Polygon())
    regularized[matches.truth] = polygons[matches.predicted]
    one, other = _touching_pairs(raw)
    raw_walls = shapely.line_merge(shapely.intersection(raw[one], raw[other]))
    length_before = shapely.length(shapely.simplify(raw_walls, _STAIRCASE_M))
    walls = shapely.intersection(
        shapely.boundary(regularized[one]), shapely.buffer(regularized[other], _TOUCHING_M)
    )
    is_wall = length_before >= _MIN_WALL_M
    has_opened = shapely.length(walls) < length_before / 2
    return int((is_wall & has_opened).sum()), int(is_wall.sum())


def _touching_pairs(polygons: Polygons) -> NDArray[np.intp]:
    """Return the indices of each pair that touches or overlaps, (2, pairs)."""
    pairs: NDArray[np.intp] = shapely.STRtree(polygons).query(polygons, "intersects")
    return pairs[:, pairs[0] < pairs[1]]


def _make_valid(polygons: Polygons) -> Polygons:
    valid = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    return np.asarray(valid[shapely.area(valid) > 0])


if __name__ == "__main__":
    main()
