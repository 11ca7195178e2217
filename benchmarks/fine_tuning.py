"""Compare fine-tuning with training from scratch, on a tenth of Banepa's labels."""

import json
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely

from benchmarks.common import argument_parser, data_folder, rsnas

_LABELLED_FRACTION = 0.1
_TILE_OPTIONS = ("--resolution", 0.3, "--size", 128)


def main() -> None:
    """Train both ways on the west part, and print each model's metrics on the east part."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--init", type=Path, required=True, help="a model that never saw Banepa")
    parser.add_argument("--train", metavar="TIME", default="1m", help="each training's budget")
    arguments = parser.parse_args()
    folder = arguments.folder
    site = data_folder() / "buildings/banepa"
    scene = site / "train.tif"
    truth = site / "footprints.geojson"
    area = folder / "area.gpkg"
    tiles = folder / "tiles"

    folder.mkdir(parents=True)
    _write_labelled_area(scene, truth, area)
    label_options = ["--labels", truth, "--labelled-area", area]
    results = {"tiles": rsnas("tile", scene, *label_options, *_TILE_OPTIONS, "-o", tiles)}

    models = {"untuned": arguments.init}
    for name, options in {"scratch": [], "tuned": ["--init", arguments.init]}.items():
        rsnas("train", tiles, *options, "--time", arguments.train, "-o", folder / name)
        models[name] = rsnas("export", folder / name, "-o", folder / f"{name}.onnx")["output"]

    for name, model in models.items():
        layer = rsnas("segment", site / "test.tif", "-m", model, "-o", folder / name)["vectors"]
        metrics = rsnas("evaluate", layer, "--truth", truth)
        results[name] = {"iou": metrics["iou"]["building"], "object_f1": metrics["objects"]["f1"]}
    print(json.dumps(results, indent=2))


def _write_labelled_area(scene: Path, footprints: Path, path: Path) -> None:
    """Write the square at the scene's centre that holds a tenth of its footprints."""
    with rasterio.open(scene) as raster:
        extent = shapely.box(*raster.bounds)
    frame = geopandas.read_file(footprints, mask=extent)
    center = extent.centroid
    centroids = shapely.get_coordinates(shapely.centroid(frame.geometry.to_numpy()))
    chebyshev_distances = np.sort(np.abs(centroids - center.coords[0]).max(axis=1))
    half_side = chebyshev_distances[round(_LABELLED_FRACTION * len(centroids))]
    square = center.buffer(half_side, cap_style="square")
    geopandas.GeoSeries([square], crs=frame.crs).to_file(path)


if __name__ == "__main__":
    main()
