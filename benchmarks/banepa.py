"""Train on the west of Banepa and score footprints on the east, through the command line."""

import argparse
import json
from pathlib import Path

import geopandas
import numpy as np
import shapely

from benchmarks.common import bare_rates, data_folder, plain_net_graph, rsnas
from rsnas.evaluation.metrics import corner_counts


def geometry_faults(path: Path) -> dict[str, float]:
    frame = geopandas.read_file(path)
    polygons = frame.to_crs(frame.estimate_utm_crs()).geometry.to_numpy()
    one, other = shapely.STRtree(polygons).query(polygons, "intersects")
    shared = shapely.area(shapely.intersection(polygons[one], polygons[other]))[one < other]
    return {
        "invalid": int((~frame.is_valid).sum()),
        "overlaps_over_1_cm2": int((shared > 1e-4).sum()),
        "median_corners": float(np.median(corner_counts(polygons))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--search", metavar="TIME", help="search first; else the default net")
    parser.add_argument("--train", metavar="TIME", required=True)
    arguments = parser.parse_args()
    site, folder = data_folder() / "buildings/banepa", arguments.folder
    truth, tiles, model = site / "footprints.geojson", folder / "tiles", folder / "model.onnx"

    results = {}
    rsnas("tile", site / "train.tif", "--labels", truth, "--resolution", 0.25, "-o", tiles)
    architecture: tuple[object, ...] = ()
    if arguments.search:
        budgets = ("--time", arguments.search, "--max-params", "250k")
        results["search"] = rsnas("search", tiles, *budgets, "-o", folder / "search")
        architecture = ("--arch", folder / "search/best.json")
    budget = ("--time", arguments.train)
    results["train"] = rsnas("train", tiles, *architecture, *budget, "-o", folder / "run")
    results["export"] = rsnas("export", folder / "run", "-o", model)
    for shape in ("raw", "square"):
        options = ("--shape", shape, "--preview", "-o", folder / shape)
        found = Path(rsnas("segment", site / "test.tif", "-m", model, *options)["vectors"])
        results[shape] = rsnas("evaluate", found, "--truth", truth) | geometry_faults(found)
    ours, plain = bare_rates(model.read_bytes(), plain_net_graph())
    results["speed"] = {"mpx_per_s": ours, "plain_net": plain, "ratio": ours / plain}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
