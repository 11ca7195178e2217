"""Measure what `rsnas finetune` gains in places that the default model has not seen.

Each place is a folder of tiles. A choice of labelled ground is some random whole tiles, and the
building IoU of `rsnas segment` is pooled over all the others.

- labels: tiles with 60 to 100 buildings in all are fully labelled.
- mistakes: in a quarter of the tiles, the missed buildings are added and the false ones removed.

The command gets every tile, as it gets a user's whole scene, but labels only for the chosen ones.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import geopandas
import numpy as np
import pandas
import rasterio
import rasterio.features
import shapely
from affine import Affine
from PIL import Image

from benchmarks.common import argument_parser, data_folder, rsnas
from rsnas import api

# Each place's images, labels, and pixel size in metres.
_PLACES = {
    "christchurch": (
        "buildings/christchurch/test/images",
        "buildings/christchurch/test/labels",
        0.3,
    ),
    "mexico": ("change/mexico/before", "change/mexico/buildings", 1.0),
    "xbd": ("buildings/xbd/images", "buildings/xbd/labels", 0.5),
}
_MODES = ("labels", "mistakes")
_BUILDINGS = (60, 100)
# A building is missed, or false, if the other side covers less than this fraction of it.
_MIN_OVERLAP = 0.25
# The tiles have no georeferencing. They are laid out in a row, this many metres apart.
_CRS = "EPSG:32633"
_SPACING = 1000


@dataclass(frozen=True)
class _Place:
    """Georeferenced tiles, their true masks, and their buildings with the index of their `tile`."""

    scenes: list[Path]
    masks: list[Path]
    buildings: geopandas.GeoDataFrame


def main() -> None:
    """Print a line for each run, and then the mean and the lowest gain of each mode."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--time", default="2m", help="the budget of each run")
    parser.add_argument("--places", nargs="+", choices=_PLACES, default=list(_PLACES))
    parser.add_argument("--modes", nargs="+", choices=_MODES, default=_MODES)
    parser.add_argument("--choices", type=int, default=3, help="of labelled ground, in each place")
    parser.add_argument("--teacher", help="buildings shows what the labels gain on their own")
    arguments = parser.parse_args()
    options = ["--time", arguments.time]
    if arguments.teacher:
        options += ["--teacher", arguments.teacher]

    gains: dict[str, list[float]] = {mode: [] for mode in arguments.modes}
    for name in arguments.places:
        folder = arguments.folder / name
        place = _write_place(name, folder / "scenes")
        before = list(api.segment(place.scenes, folder / "before"))
        for mode, seed in product(arguments.modes, range(arguments.choices)):
            run = _run(
                place, before, folder / f"{mode}-{seed}", mode=mode, seed=seed, options=options
            )
            gains[mode].append(run["gain"])
            print(json.dumps({"place": name, "mode": mode, "choice": seed} | run), flush=True)
    for mode, values in gains.items():
        print(json.dumps({"mode": mode, "mean_gain": mean(values), "lowest_gain": min(values)}))


def _run(
    place: _Place, before: list[Any], folder: Path, *, mode: str, seed: int, options: list[str]
) -> dict[str, Any]:
    """Fine-tune on one choice of tiles, and score both models on the others."""
    folder.mkdir()
    order = np.random.default_rng(seed).permutation(len(place.scenes)).tolist()
    if mode == "labels":
        chosen = list(_fill_quota(place, order))
        given = _write_labels(place, chosen, folder)
    else:
        chosen = order[: round(len(order) / 4)]
        given = _write_mistakes(place, chosen, [before[tile]["vectors"] for tile in chosen], folder)
    model = folder / "tuned.onnx"
    record = rsnas("finetune", *place.scenes, *given, *options, "-o", model)

    rest = sorted(set(order) - set(chosen))
    scenes = [place.scenes[tile] for tile in rest]
    truth = [place.masks[tile] for tile in rest]
    iou_before = _pooled_iou([before[tile] for tile in rest], truth)
    iou_after = _pooled_iou(list(api.segment(scenes, folder / "after", model)), truth)
    shown = ("labelled", "added", "removed", "outcome", "steps", "seconds")
    return {key: record[key] for key in shown if key in record} | {
        "before": round(iou_before, 4),
        "after": round(iou_after, 4),
        "gain": round(iou_after - iou_before, 4),
    }


def _write_place(name: str, folder: Path) -> _Place:
    """Georeference a place's tiles, and trace its masks as a user would draw them."""
    images, labels, pixel_size = _PLACES[name]
    folder.mkdir(parents=True)
    scenes = []
    masks = []
    buildings = []
    for tile, image in enumerate(sorted((data_folder() / images).iterdir())):
        pixels = np.asarray(Image.open(image).convert("RGB")).transpose(2, 0, 1)
        transform = Affine(pixel_size, 0, 500_000 + tile * _SPACING, 0, -pixel_size, 5_000_000)
        scenes.append(folder / f"{image.stem}.tif")
        profile = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
        with rasterio.open(
            scenes[-1], "w", **profile, dtype="uint8", crs=_CRS, transform=transform
        ) as raster:
            raster.write(pixels)
        masks.append(data_folder() / labels / f"{image.stem}.png")
        mask = _read_truth(masks[-1])
        shapes = rasterio.features.shapes(mask.astype(np.uint8), mask, transform=transform)
        buildings += [(tile, shapely.geometry.shape(shape)) for shape, _ in shapes]
    return _Place(
        scenes, masks, geopandas.GeoDataFrame(buildings, columns=["tile", "geometry"], crs=_CRS)
    )


def _fill_quota(place: _Place, order: list[int]) -> Iterator[int]:
    """Yield tiles until they hold enough buildings, and skip any that would give too many."""
    least, most = _BUILDINGS
    total = 0
    for tile in order:
        count = int((place.buildings.tile == tile).sum())
        if total < least and count and total + count <= most:
            total += count
            yield tile


def _write_labels(place: _Place, tiles: list[int], folder: Path) -> list[object]:
    place.buildings[place.buildings.tile.isin(tiles)].to_file(folder / "labels.gpkg")
    extents = []
    for tile in tiles:
        with rasterio.open(place.scenes[tile]) as raster:
            extents.append(shapely.box(*raster.bounds))
    geopandas.GeoSeries(extents, crs=_CRS).to_file(folder / "area.gpkg")
    return ["--labels", folder / "labels.gpkg", "--labelled-area", folder / "area.gpkg"]


def _write_mistakes(
    place: _Place, tiles: list[int], layers: list[str], folder: Path
) -> list[object]:
    """Write the outlines of the missed buildings, and a point on each false one."""
    true = place.buildings[place.buildings.tile.isin(tiles)].geometry
    found = pandas.concat([geopandas.read_file(layer, layer=0) for layer in layers]).geometry
    missed = true[true.intersection(found.union_all()).area < _MIN_OVERLAP * true.area]
    false = found[found.intersection(true.union_all()).area < _MIN_OVERLAP * found.area]
    missed.to_file(folder / "missed.gpkg")
    false.representative_point().to_file(folder / "wrong.gpkg")
    return ["--add", folder / "missed.gpkg", "--remove", folder / "wrong.gpkg"]


def _pooled_iou(records: list[Any], masks: list[Path]) -> float:
    intersection = union = 0
    for record, mask in zip(records, masks, strict=True):
        with rasterio.open(record["mask"]) as raster:
            predicted = raster.read(1) == 1
        truth = _read_truth(mask)
        intersection += int(np.count_nonzero(predicted & truth))
        union += int(np.count_nonzero(predicted | truth))
    return intersection / union


def _read_truth(path: Path) -> Any:
    return np.asarray(Image.open(path).convert("L")) > 0


if __name__ == "__main__":
    main()
