"""Make pairs of dates from the training set `cities`, and fit the weights of `compare` to them.

Each date is rendered from one tile. Some buildings, and parts of others, are erased on one date.
Then everything else is made to differ, as it does over years: roofs get other colours and lean,
shadows turn, trees grow over roofs, the ground changes, and the sensor is another.

It prints the weights for `rsnas/change/evidence.py`, and what the present ones score.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cv2
import geopandas
import numpy as np
import rasterio
import shapely
from affine import Affine
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.common import argument_parser, data_folder
from rsnas import api
from rsnas.change import detector
from rsnas.change.evidence import WEIGHTS, Evidence, Features
from rsnas.imagery.grid import Grid
from rsnas.imagery.render import draw_polygons

Image = NDArray[np.float32]

CRS = "EPSG:32633"
_TRANSFORM = Affine(0.3, 0, 480_000, 0, -0.3, 5_000_000)
_TILE_SIZE = 500
_TILES_PER_SIDE = 2
_GRID = Grid(_TILE_SIZE * _TILES_PER_SIDE, _TILE_SIZE * _TILES_PER_SIDE, _TRANSFORM)
# The bundled models were not trained on Kharkiv, so it gives every third pair.
_HELD_OUT = "images/Kharkiv"
# A change counts this many times in the fit, which puts the best F1 at a score of about 0.5.
_CHANGE_WEIGHT = 1.5
# Few candidates show clearly on the other date, so the fit alone would say too little against them.
_MAX_ABSENT_WEIGHT = -0.2


class Pair(NamedTuple):
    """The files of each date, and the buildings on it in the map's coordinates."""

    images: list[Path]
    layers: list[Path]
    buildings: list[NDArray[Any]]


def main() -> None:
    """Compare every pair as two images and as a map and an image, and fit to the candidates."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the pairs are made and kept")
    parser.add_argument("--pairs", type=int, default=90)
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    samples = defaultdict(list)
    for seed in range(arguments.pairs):
        pair = make_pair(arguments.folder, seed)
        for reference in (pair.images[0], pair.layers[0]):
            for kind, row in _candidates(pair, reference, arguments.model):
                samples[kind].append(row)
    for kind, rows in samples.items():
        table = np.array(rows)
        features, is_change = table[:, :-1], table[:, -1] > 0
        fitted = _fit(features, is_change, is_used=np.not_equal(WEIGHTS[kind], 0))
        passes = features @ WEIGHTS[kind] >= 0
        record = {
            "is_imagery": kind,
            "candidates": len(table),
            "changes": int(is_change.sum()),
            "precision": round(is_change[passes].mean(), 3),
            "recall": round(passes[is_change].mean(), 3),
            "fitted": dict(zip(Features._fields, fitted.round(2).tolist(), strict=True)),
        }
        print(json.dumps(record))


def make_pair(folder: Path, seed: int) -> Pair:
    """Write the two images and the two maps of a pair, unless they are there already."""
    images = [folder / f"{seed}.{date}.tif" for date in ("before", "after")]
    layers = [path.with_suffix(".gpkg") for path in images]
    if not layers[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(seed)
        image, buildings = _town(rng, is_held_out=seed % 3 == 0)
        for date, (pixels, present) in enumerate(_dates(image, buildings, rng)):
            # Only the later date is off, so the truth is in the position of the result.
            offset = rng.uniform(-5, 5, 2) * date
            scale = Affine.scale(_GRID.width / len(pixels))
            write_image(images[date], pixels, Affine.translation(*offset) @ _TRANSFORM @ scale)
            geopandas.GeoSeries(_GRID.to_map(present), crs=CRS).to_file(layers[date])
    return Pair(images, layers, [geopandas.read_file(path).geometry.to_numpy() for path in layers])


def write_image(
    path: Path, pixels: NDArray[np.uint8], transform: Affine, crs: Any = CRS, **options: Any
) -> None:
    """Write RGB pixels of shape (H, W, 3) as a GeoTIFF."""
    height, width, count = pixels.shape
    profile = {"crs": crs, "transform": transform, "dtype": "uint8", "tiled": True} | options
    with rasterio.open(path, "w", width=width, height=height, count=count, **profile) as raster:
        raster.write(pixels.transpose(2, 0, 1))


def _candidates(pair: Pair, reference: Path, model: Path | None) -> list[tuple[Any, Any]]:
    """Return the kind of each candidate that `compare` measures, and its features and truth."""
    found: list[tuple[Any, Any]] = []
    before, after = (shapely.union_all(date) for date in pair.buildings)
    differences = (before.difference(after), after.difference(before))
    is_imagery = (reference.suffix == ".tif", True)
    measure = Evidence.measure

    def record(evidence: Evidence, candidate: Any, date: int, *, is_part: bool) -> Features | None:
        features = measure(evidence, candidate, date, is_part=is_part)
        on_map = regions.call_args.args[0].to_map(candidate)
        is_change = on_map.intersection(differences[date]).area > 0.4 * on_map.area
        if features:
            found.append(((is_imagery[date], is_imagery[1 - date]), (*features, is_change)))
        return features

    with (
        mock.patch.object(Evidence, "measure", record),
        mock.patch.object(detector, "Region", wraps=vars(detector)["Region"]) as regions,
    ):
        output = reference.with_suffix(".changes.gpkg")
        try:
            api.compare(reference, pair.images[1], output, model=model, overwrite=True, threads=1)
        except api.RsnasError as error:
            print(error)
    return found


def _fit(features: Any, is_change: NDArray[np.bool_], is_used: NDArray[np.bool_]) -> Any:
    """Fit a logistic regression to the features that are used."""
    sample_weights = np.where(is_change, _CHANGE_WEIGHT, 1)

    def loss(weights: Any) -> tuple[float, Any]:
        logits = features @ weights
        losses = np.logaddexp(0, logits) - is_change * logits
        return sample_weights @ losses, features.T @ (sample_weights * (expit(logits) - is_change))

    bounds: list[Any] = [(None, None) if used else (0, 0) for used in is_used]
    bounds[Features._fields.index("absent")] = (None, _MAX_ABSENT_WEIGHT)
    return minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x


@cache
def _tiles() -> dict[str, list[shapely.Polygon]]:
    """Return the buildings of each whole tile of `cities`, in its pixels."""
    coco = json.loads((data_folder() / "buildings/cities/annotations.json").read_text())
    names = {
        i["id"]: i["file_name"] for i in coco["images"] if i["width"] == i["height"] == _TILE_SIZE
    }
    tiles: dict[str, list[shapely.Polygon]] = {name: [] for name in names.values()}
    for annotation in coco["annotations"]:
        polygon = shapely.Polygon(np.reshape(annotation["segmentation"][0], (-1, 2)))
        if annotation["image_id"] in names and polygon.is_valid and polygon.area > 50:
            tiles[names[annotation["image_id"]]].append(polygon)
    return tiles


def _town(rng: Generator, *, is_held_out: bool) -> tuple[Image, NDArray[Any]]:
    """Return a `_mosaic` of built-up tiles of one place."""
    names = [name for name, buildings in _tiles().items() if len(buildings) >= 10]
    place = _HELD_OUT if is_held_out else rng.choice(names)[: len("images/") + 5]
    return _mosaic([name for name in names if name.startswith(place)], rng)


def _mosaic(names: list[str], rng: Generator) -> tuple[Image, NDArray[Any]]:
    """Join some of the named tiles, and return the image and its buildings."""
    chosen = rng.choice(names, _TILES_PER_SIDE**2)
    image = np.zeros((*_GRID.window.shape, 3), np.float32)
    buildings = []
    for name, window in zip(chosen, _GRID.window.blocks(_TILE_SIZE), strict=True):
        tile: Any = cv2.imread(str(data_folder() / "buildings/cities" / name))
        image[window.slices_in(_GRID.window)] = tile[..., ::-1]
        buildings += [shapely.affinity.translate(b, *window[:2]) for b in _tiles()[name]]
    return image, np.array(buildings)


def _dates(
    image: Image, buildings: NDArray[Any], rng: Generator
) -> Iterator[tuple[NDArray[np.uint8], NDArray[Any]]]:
    """Yield the image and the buildings of each date."""
    # Building and clearing come in estates, with single houses in between.
    x, y = (
        shapely.get_coordinates(shapely.centroid(buildings)).astype(int).clip(0, _GRID.width - 1).T
    )
    estates = expit(6 * _noise(4, rng, 2) + rng.uniform(-20, (2, -4)))
    rates = 0.9 * estates[y, x] + 10 ** rng.uniform(-2.3, (-0.7, -1))
    is_absent = rng.random(rates.shape) < rates
    absent_on = np.select(list(is_absent.T), [0, 1], -1)
    is_partial = rng.random(len(buildings)) < 0.3 * (1 - rates.max(axis=1))
    heights = rng.uniform(0.3, 1, len(buildings))
    pixel_size = rng.choice([0.3, 0.5, 0.5, 0.8, 1])
    for date in range(2):
        present = buildings.copy()
        for index in np.flatnonzero(absent_on == date):
            left, top, right, bottom = buildings[index].bounds
            half = buildings[index].intersection(shapely.box(left, top, (left + right) / 2, bottom))
            is_halved = is_partial[index] and half.geom_type == "Polygon"
            present[index] = half if is_halved else shapely.Polygon()
        holes = shapely.buffer(shapely.difference(buildings, present), rng.uniform(8, 20))
        cleared = np.maximum(_mask(holes, 3), estates[..., date, None])
        is_standing = ~shapely.is_empty(present)
        pixels = _change_ground(image, cleared, present, rng)
        pixels = _change_roofs(pixels, present[is_standing], heights[is_standing], rng)
        yield (
            _photograph(_grow_trees(pixels, present[is_standing], rng), pixel_size, rng),
            present[is_standing],
        )


def _mask(polygons: Any, blur: float = 0.7) -> Image:
    """Return soft masks of polygons, of shape (H, W, 1)."""
    mask = np.zeros(_GRID.window.shape, np.uint8)
    draw_polygons(mask, polygons[~shapely.is_empty(polygons)], 1, (255, 255, 255), filled=True)
    return np.float32(1 / 255) * cv2.GaussianBlur(mask, (0, 0), blur)[..., None]


def _noise(cells: int, rng: Generator, channels: int = 1) -> Image:
    """Return smooth noise of about unit deviation, with `cells` bumps along a side."""
    coarse = rng.standard_normal((cells, cells, channels), np.float32)
    smooth: Any = cv2.resize(coarse, _GRID.window.shape, interpolation=cv2.INTER_CUBIC)
    return np.reshape(smooth, (*_GRID.window.shape, channels))


def _blend(image: Image, other: Any, weight: Image) -> Image:
    return np.asarray(image + (other - image) * weight, np.float32)


def _change_ground(image: Image, cleared: Image, present: Any, rng: Generator) -> Image:
    """Put other ground where it is `cleared` and elsewhere, and tint it for another season."""
    rural = [name for name, buildings in _tiles().items() if sum(b.area for b in buildings) < 1500]
    other = np.roll(_mosaic(rural, rng)[0], rng.integers(0, _TILE_SIZE, 2), axis=(0, 1))
    other *= (image.mean(axis=(0, 1)) / other.mean(axis=(0, 1))) ** 0.7
    share = np.maximum(cleared, expit(12 * _noise(14, rng) + rng.uniform(-20, 0)))
    ground = _blend(image, other, share)
    ground *= np.exp(0.12 * _noise(10, rng) + 0.02 * _noise(6, rng, 3) + rng.normal(0, 0.03, 3))
    return _blend(ground, image, _mask(shapely.buffer(present, 1)))


def _change_roofs(image: Image, buildings: Any, heights: Any, rng: Generator) -> Image:
    """Recolour roofs, light their slopes anew, cast their shadows, and lean them."""
    sun, lean = rng.normal(0, 8, 2), rng.normal(0, 4, 2)
    gains: Any = np.ones_like(image)
    for building in buildings:
        gain = np.exp(rng.normal(0, 0.4 if rng.random() < 0.3 else 0.12) + rng.normal(0, 0.06, 3))
        slope = building.intersection(shapely.affinity.translate(building, *rng.normal(0, 15, 2)))
        for part, factor in ((building, 1), (slope.buffer(0), np.exp(rng.normal(0, 0.15)))):
            draw_polygons(gains, np.array([part]), 1, tuple(gain * factor), filled=True)
    # The tile's own shadows are lifted, or both dates would have the same.
    gray = image.mean(axis=2, keepdims=True) + 1
    floor = cv2.blur(gray, (61, 61))[..., None] * rng.uniform(0.3, 0.9)
    roofs = image * np.clip(floor / gray, 1, 2.5) * gains * np.exp(0.06 * _noise(110, rng))

    def moved(offset: Any) -> Any:
        steps = np.repeat(heights[:, None] * offset, shapely.get_num_coordinates(buildings), axis=0)
        return shapely.transform(buildings, steps.__add__)

    shadows = np.maximum(_mask(moved(sun)), _mask(moved(sun / 2))) * (1 - _mask(buildings))
    shaded = roofs * (1 - rng.uniform(0.2, 0.65) * shadows)
    relief: Any = np.zeros(_GRID.window.shape, np.float32)
    for roof, height in zip(moved(lean), heights, strict=True):
        draw_polygons(relief, np.array([roof.buffer(1)]), 1, (height,) * 3, filled=True)
    rows, columns = np.indices(relief.shape)
    positions = np.dstack([columns, rows]) - relief[..., None] * lean + 0.8 * _noise(25, rng, 2)
    warped = cv2.remap(shaded, positions.astype(np.float32), None, cv2.INTER_LINEAR)
    return np.asarray(warped, np.float32)


def _grow_trees(image: Image, buildings: Any, rng: Generator) -> Image:
    """Plant trees at the walls of some buildings, so that their crowns hide a part of the roof."""
    walls = shapely.boundary(rng.choice(buildings, int(len(buildings) * rng.uniform(0, 1.2))))
    trunks = shapely.line_interpolate_point(walls, rng.random(len(walls)), normalized=True)
    crowns = _mask(shapely.buffer(trunks, rng.uniform(7, 18, len(trunks))), 2)
    leaves = _noise(220, rng)
    color = np.array([50, 62, 42]) * rng.uniform(0.7, 1.4) * np.exp(0.25 * leaves)
    return _blend(image, color, expit(12 * (crowns * (1 + 0.3 * leaves) - 0.5)))


def _photograph(image: Image, pixel_size: float, rng: Generator) -> NDArray[np.uint8]:
    """Imitate another sensor and light: blur, haze, a tone curve, noise and compression."""
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 2.2))
    side = round(_GRID.width * _TRANSFORM.a / pixel_size)
    pixels = cv2.resize(blurred, (side, side), interpolation=cv2.INTER_AREA).clip(0, 255) / 255
    pixels = pixels ** rng.uniform(0.7, 1.25) * rng.uniform(0.75, 1.15) * rng.uniform(0.96, 1.04, 3)
    pixels += (pixels - pixels.mean()) * rng.uniform(-0.4, 0.6)
    pixels = 255 * pixels + rng.uniform(0, 25) + rng.normal(0, rng.uniform(0.5, 4), (side, side, 1))
    quality = (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 95)))
    _, encoded = cv2.imencode(".jpg", pixels.clip(1, 255).astype(np.uint8), quality)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR), np.uint8)


if __name__ == "__main__":
    main()
