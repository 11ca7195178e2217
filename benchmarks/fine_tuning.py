"""What `train --init` gains over training from scratch, with a tenth of Banepa's labels."""

import argparse
import json
from pathlib import Path
from typing import Any

import geopandas
import rasterio
import shapely

from benchmarks.common import data_folder, rsnas

_SHARE = 0.1


def write_labelled_area(scene: Path, footprints: Path, path: Path) -> None:
    """The square in the middle of the scene that holds a tenth of its footprints."""
    with rasterio.open(scene) as raster:
        ground = shapely.box(*raster.bounds)
    frame = geopandas.read_file(footprints, mask=ground)
    middle = ground.centroid
    places = shapely.get_coordinates(shapely.centroid(frame.geometry.to_numpy()))
    apply_threshold = sorted(abs(places - middle.coords[0]).max(axis=1))
    square = middle.buffer(
        apply_threshold[round(_SHARE * len(apply_threshold))], cap_style="square"
    )
    geopandas.GeoSeries([square], crs=frame.crs).to_file(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--init", type=Path, required=True, help="a model that never saw Banepa")
    parser.add_argument("--train", metavar="TIME", default="1m")
    arguments = parser.parse_args()
    site, folder = data_folder() / "buildings/banepa", arguments.folder
    scene, truth, tiles = site / "train.tif", site / "footprints.geojson", folder / "tiles"
    folder.mkdir(parents=True)
    write_labelled_area(scene, truth, area := folder / "area.gpkg")
    labels = ("--labels", truth, "--labelled-area", area)
    results: dict[str, Any] = {
        "tiles": rsnas("tile", scene, *labels, "--resolution", 0.3, "--size", 128, "-o", tiles)
    }
    models = {"untuned": arguments.init}
    for name, options in (("scratch", ()), ("tuned", ("--init", arguments.init))):
        rsnas("train", tiles, *options, "--time", arguments.train, "-o", folder / name)
        models[name] = rsnas("export", folder / name, "-o", folder / f"{name}.onnx")["output"]
    for name, model in models.items():
        found = rsnas("segment", site / "test.tif", "-m", model, "-o", folder / name)
        scores = rsnas("evaluate", found["vectors"], "--truth", truth)
        results[name] = {"iou": scores["iou"]["building"], "object_f1": scores["objects"]["f1"]}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
