"""Train on the west part of Banepa, and evaluate the building footprints of the east part."""

import json
from pathlib import Path

import geopandas
import numpy as np
import shapely

from benchmarks.common import argument_parser, data_folder, net_throughputs, rsnas
from benchmarks.plain_net import plain_net_graph
from rsnas.evaluation.objects import corner_counts

_PIXEL_SIZE = 0.25
_MIN_OVERLAP_M2 = 1e-4


def main() -> None:
    """Run the whole pipeline, and print each command's record and the model's speed."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--search", metavar="TIME", help="search first, instead of using rbpc")
    parser.add_argument("--train", metavar="TIME", required=True, help="the training budget")
    arguments = parser.parse_args()
    folder = arguments.folder
    site = data_folder() / "buildings/banepa"
    truth = site / "footprints.geojson"
    tiles = folder / "tiles"
    model = folder / "model.onnx"

    results = {}
    rsnas("tile", site / "train.tif", "--labels", truth, "--resolution", _PIXEL_SIZE, "-o", tiles)
    train_options = ["--time", arguments.train]
    if arguments.search:
        search_options = ["--time", arguments.search, "--max-params", "250k"]
        results["search"] = rsnas("search", tiles, *search_options, "-o", folder / "search")
        train_options += ["--arch", folder / "search/best.json"]
    results["train"] = rsnas("train", tiles, *train_options, "-o", folder / "run")
    results["export"] = rsnas("export", folder / "run", "-o", model)

    for shape in ("raw", "square"):
        options = ["--shape", shape, "--preview", "-o", folder / shape]
        layer = Path(rsnas("segment", site / "test.tif", "-m", model, *options)["vectors"])
        results[shape] = rsnas("evaluate", layer, "--truth", truth) | _check_geometry(layer)

    ours, plain = net_throughputs(model.read_bytes(), plain_net_graph())
    results["speed"] = {"mpx_per_s": ours, "plain_net": plain, "ratio": ours / plain}
    print(json.dumps(results, indent=2))


def _check_geometry(layer: Path) -> dict[str, float]:
    """Count a layer's invalid polygons, its overlapping pairs, and the corners of a polygon."""
    frame = geopandas.read_file(layer, layer=0)
    polygons = frame.to_crs(frame.estimate_utm_crs()).geometry.to_numpy()
    one, other = shapely.STRtree(polygons).query(polygons, "intersects")
    overlap_areas = shapely.area(shapely.intersection(polygons[one], polygons[other]))[one < other]
    return {
        "invalid": int((~frame.is_valid).sum()),
        "overlaps_over_1_cm2": int((overlap_areas > _MIN_OVERLAP_M2).sum()),
        "median_corners": float(np.median(corner_counts(polygons))),
    }


if __name__ == "__main__":
    main()
