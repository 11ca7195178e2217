"""Squaring beside buildingregulariser and geoai's orthogonalize, on the same raw polygons.

    python -m benchmarks.squaring SCENE --truth FOOTPRINTS [--model MODEL] --peer-python PYTHON

PYTHON belongs to an environment that has geoai-py and buildingregulariser. Everything runs on one
core and is timed in CPU seconds, best of three, without imports. rsnas and orthogonalize start
from a raster of the raw polygons, so their times include tracing it. Prints a JSON object for each
method; the peers run at their defaults and at coarser settings.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from functools import reduce
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.commands.segment import SegmentOptions, segment
from rsnas.config.groups import PolygonOptions
from rsnas.evaluation.metrics import corner_counts, match_polygons, polis
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import open_scene
from rsnas.imagery.preprocess import preprocess_scene
from rsnas.inference.model import BUNDLED_MODEL, Model
from rsnas.polygonize.components import label_groups
from rsnas.polygonize.contours import OUTSIDE, BuildingContours, find_corners, link_rings
from rsnas.polygonize.regularize.overlaps import OverlapResolver
from rsnas.polygonize.regularize.regularizer import Regularizer
from rsnas.vector.features import measure_footprints
from rsnas.vector.reader import read_polygons

Polygons = NDArray[np.object_]

REPEATS = 3
TOUCHING = 0.001  # metres between two walls that count as one
PEER_SETTINGS = [
    ("buildingregulariser", {}),
    ("buildingregulariser", {"simplify_tolerance": 0.75}),
    ("buildingregulariser", {"simplify_tolerance": 1.0, "allow_45_degree": False}),
    ("orthogonalize", {}),
    ("orthogonalize", {"epsilon": 1.0}),
    ("orthogonalize", {"epsilon": 2.0}),
]
PEER_PROGRAM = """
import json, sys, time
import geopandas, shapely
from buildingregulariser import regularize_geodataframe
from geoai.utils.geometry import orthogonalize

job = json.load(sys.stdin)
raw = geopandas.GeoDataFrame(geometry=shapely.from_wkb(job["raw"]), crs=job["crs"])
calls = {
    "buildingregulariser": lambda **s: regularize_geodataframe(raw, num_cores=1, **s),
    "orthogonalize": lambda **s: orthogonalize(job["raster"], **s),
}
results = []
for name, settings in job["settings"]:
    seconds = []
    for _ in range(job["repeats"]):
        started = time.process_time()
        frame = calls[name](**settings)
        seconds.append(time.process_time() - started)
    results.append([shapely.to_wkb(frame.geometry.to_numpy(), hex=True).tolist(), min(seconds)])
with open(job["results"], "w") as file:
    json.dump(results, file)
"""


def raw_polygons(scene_path: Path, model_path: Path, work: Path) -> tuple[Grid, Polygons]:
    """The grid that the model sees, and the buildings in its pixels."""
    options = SegmentOptions(style=PolygonOptions(shape="raw"))
    (record,) = segment([scene_path], work, model_path, options)
    if record["status"] != "ok":
        raise SystemExit(record["error"])
    with open_scene(scene_path) as scene:
        grid = preprocess_scene(
            scene, Model(model_path, "cpu", False).card.imagery, None, None
        ).grid
    return grid, read_polygons(Path(record["vectors"])).on_grid(grid)[0]


def in_meters(grid: Grid) -> Grid:
    """The same pixels in a metric CRS, because the peers measure in the CRS's own units."""
    place = Affine.translation(500_000, 100_000) @ grid.metric_transform
    return Grid(grid.width, grid.height, place, CRS.from_epsg(32631))


def paint(polygons: Polygons, grid: Grid) -> NDArray[np.int32]:
    numbered = zip(polygons, range(1, len(polygons) + 1), strict=True)
    return rasterio.features.rasterize(
        numbered, grid.window.shape, transform=grid.transform, dtype="int32"
    )


def run_rsnas(ids: NDArray[np.int32], grid: Grid, style: PolygonOptions) -> tuple[Polygons, float]:
    count, seconds = int(ids.max()), []
    renumber = np.append(np.arange(count + 1), OUTSIDE).astype(np.int32)
    ones, uncut = np.ones(count), np.zeros(count, bool)
    for _ in range(REPEATS):
        started = time.process_time()
        rings = link_rings(find_corners(np.pad(ids, 1, constant_values=OUTSIDE), renumber))
        x, y = rings.points[rings.bounds[:-1][rings.areas > 0]].T
        traced = BuildingContours(
            rings, label_groups(ids > 0)[1][y, x].astype(np.intp), ones, uncut
        )
        squarer = Regularizer(grid, style)
        drawn = measure_footprints(grid, squarer.polygons(traced), ones.astype("u1"), ones, uncut)
        spacer = OverlapResolver(grid, squarer.reach)
        spacer.add(drawn, traced.neighbors)
        polygons = spacer.release([]).geometry
        seconds.append(time.process_time() - started)
    return polygons, min(seconds)


def run_peers(
    python: Path, raw: Polygons, ids: NDArray[np.int32], grid: Grid, work: Path
) -> dict[str, tuple[Polygons, float]]:
    raster, results = work / "ids.tif", work / "peers.json"
    size = grid.width, grid.height, 1
    with rasterio.open(raster, "w", "GTiff", *size, grid.crs, grid.transform, "int32") as dataset:
        dataset.write(ids, 1)
    job = {
        "raw": shapely.to_wkb(raw, hex=True).tolist(),
        "crs": str(grid.crs),
        "raster": str(raster),
        "results": str(results),
        "settings": PEER_SETTINGS,
        "repeats": REPEATS,
    }
    done = subprocess.run(
        [python, "-c", PEER_PROGRAM],
        input=json.dumps(job),
        text=True,
        capture_output=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    if done.returncode:
        raise SystemExit(f"the peers failed:\n{done.stderr[-2000:]}")
    outcomes = zip(PEER_SETTINGS, json.loads(results.read_text()), strict=True)
    return {
        " ".join([name, *(f"{key}={value}" for key, value in settings.items())]): (
            shapely.from_wkb(polygons),
            seconds,
        )
        for (name, settings), (polygons, seconds) in outcomes
    }


def touching_pairs(polygons: Polygons) -> NDArray[np.intp]:
    pairs = shapely.STRtree(polygons).query(polygons, "intersects")
    return pairs[:, pairs[0] < pairs[1]]


def count_gaps(raw: Polygons, polygons: Polygons) -> tuple[int, int]:
    """Of the raw walls of 2 m or more that two buildings share: how many have opened, of how many.

    A wall has opened when its two buildings touch, or overlap, along less than half of it.
    """
    matches = match_polygons(raw, polygons)
    redrawn = np.full(len(raw), shapely.Polygon())
    redrawn[matches.truth] = polygons[matches.predicted]
    one, two = touching_pairs(raw)
    before = shapely.length(shapely.simplify(shapely.line_merge(raw[one] & raw[two]), 0.5))
    after = shapely.length(shapely.boundary(redrawn[one]) & shapely.buffer(redrawn[two], TOUCHING))
    is_wall = before >= 2
    return int((is_wall & (after < before / 2)).sum()), int(is_wall.sum())


def repaired(polygons: Polygons) -> Polygons:
    polygons = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    return polygons[shapely.area(polygons) > 0]


def measure(
    polygons: Polygons, raw: Polygons, truth: Polygons, found_by_all: NDArray[np.intp], grid: Grid
) -> dict[str, Any]:
    """Shapes are scored on the same buildings for every method, so that a miss is no advantage."""
    invalid = int((~shapely.is_valid(polygons)).sum())
    polygons = repaired(polygons)
    matches = match_polygons(truth, polygons)
    true_mask, mask = paint(truth, grid) > 0, paint(polygons, grid) > 0
    overlaps = shapely.area(shapely.intersection(*polygons[touching_pairs(polygons)]))
    gaps, walls = count_gaps(raw, polygons)
    corners = corner_counts(polygons)
    is_common = np.isin(matches.truth, found_by_all)
    true_hits, hits = truth[matches.truth[is_common]], polygons[matches.predicted[is_common]]
    return {
        "polygons": len(polygons),
        "invalid": invalid,
        "iou": round((true_mask & mask).sum() / (true_mask | mask).sum(), 4),
        "object_f1": round(matches.counts.f1 or 0, 4),
        "polis_m": round(polis(true_hits, hits).mean(), 4),
        "median_corners": np.median(corners),
        "corner_ratio": round(corner_counts(hits).sum() / corner_counts(true_hits).sum(), 2),
        "shared_walls": walls,
        "gaps": gaps,
        "overlaps": int((overlaps > TOUCHING**2).sum()),
        "overlap_m2": round(overlaps.sum(), 2),
    }


def compare(grid: Grid, raw: Polygons, truth: Polygons, python: Path | None, work: Path) -> None:
    """`raw` and `truth` are in the grid's pixels."""
    grid = in_meters(grid)
    truth = grid.to_map(shapely.intersection(truth, grid.window.box()))
    truth = truth[shapely.area(truth) >= PolygonOptions().min_area]
    raw = grid.to_map(shapely.transform(raw, np.round))
    ids = paint(raw, grid)
    methods = {
        "rsnas square": run_rsnas(ids, grid, PolygonOptions(shape="square")),
        "rsnas simple": run_rsnas(ids, grid, PolygonOptions(shape="simple")),
    }
    if python:
        methods |= run_peers(python, raw, ids, grid, work)
    found = [match_polygons(truth, repaired(polygons)).truth for polygons, _ in methods.values()]
    common = reduce(np.intersect1d, found, match_polygons(truth, raw).truth)
    print(json.dumps({"method": "raw"} | measure(raw, raw, truth, common, grid)))
    for name, (polygons, seconds) in methods.items():
        ratio = seconds / methods["rsnas square"][1]
        times = {"cpu_seconds": round(seconds, 3), "time_ratio": round(ratio, 1)}
        print(json.dumps({"method": name} | measure(polygons, raw, truth, common, grid) | times))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scene", type=Path)
    parser.add_argument("--truth", type=Path, required=True)
    parser.add_argument("--model", type=Path, default=BUNDLED_MODEL)
    parser.add_argument("--peer-python", type=Path, help="without it, only rsnas is measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        grid, raw = raw_polygons(arguments.scene, arguments.model, Path(folder))
        truth = read_polygons(arguments.truth).on_grid(grid)[0]
        cv2.setNumThreads(1)
        compare(grid, raw, truth, arguments.peer_python, Path(folder))


if __name__ == "__main__":
    main()
