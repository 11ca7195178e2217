"""Measure how far cloud, fill, collars, darkness and haze change what `segment` finds.

Each case spoils Banepa at 0.3 m in one way. Its mask is compared with that of the unspoilt scene of
the same value type, on the ground that stays clear. "Building" is the share of the covered ground
that is taken for buildings. A second table counts the scenes of forest, water and sand that are
taken for dark or hazy imagery, and the share of all their ground that becomes building by that.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import geopandas
import numpy as np
import rasterio
from numpy.typing import NDArray

from benchmarks.common import argument_parser, data_folder
from rsnas import api
from rsnas.card import IGNORE_INDEX
from rsnas.imagery.exposure import match_exposure
from rsnas.imagery.open import open_scene, scenes_in
from rsnas.inference.model import BUNDLED_MODEL, Model, predict_classes, resolve_model

PIXEL_SIZE = 0.3
# Ground that is truly dark or flat.
FLAT_FOLDERS = (
    "buildings/desert/images",
    "scenes/resisc12/{part}/forest",
    "scenes/resisc12/{part}/lake",
    "scenes/resisc12/{part}/desert",
    "scenes/resisc12/{part}/wetland",
)

Pixels = NDArray[Any]


class Case(NamedTuple):
    """A spoilt scene.

    Attributes:
        name: What was done to it.
        pixels: Shape (3, height, width).
        cover: The opacity of what hides the ground, of shape (height, width).
        nodata: The value of its nodata tag.
    """

    name: str
    pixels: Pixels
    cover: Pixels
    nodata: float | None = None


def main() -> None:
    """Print two Markdown tables."""
    parser = argument_parser(__doc__)
    parser.add_argument("--model", type=Path, default=BUNDLED_MODEL)
    parser.add_argument("--part", choices=["train", "test"], default="test", help="of the data")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _compare_cases(Path(folder), arguments.part, arguments.model)
    _count_corrected(arguments.part, arguments.model)


def cases(town: Pixels) -> Iterator[Case]:
    """Yield the spoilt forms of an 8-bit scene. The first of each value type is unspoilt."""
    height, width = shape = town.shape[1:]
    rows, columns = np.indices(shape)
    nothing = np.zeros(shape)
    deep = town * 3.0 + 200

    def covered(name: str, ground: Pixels, cover: Pixels, value: Any, dtype: str) -> Case:
        return Case(name, np.rint(ground * (1 - cover) + value * cover).astype(dtype), cover)

    def stripe(share: float) -> Pixels:
        return abs(rows - height / 2) < share * height / 2

    yield covered("16-bit (x3 + 200)", deep, nothing, 0, "uint16")
    for share in (0.03, 0.5):
        yield covered(f"{share:.0%} at 4095", deep, stripe(share), 4095, "uint16")
        yield covered(f"{share:.0%} at 65535", deep, stripe(share), 65535, "uint16")
    for level in (1500, 3000):
        cloud = level * (1 + 0.05 * _noise(shape, 24, seed=0))
        for seed in (1, 2):
            name = f"Soft cloud of {level} over half, seed {seed}"
            yield covered(name, deep, _clouds(shape, 200, 0.5, seed), cloud, "uint16")
        name = f"Small clouds of {level} over a fifth"
        yield covered(name, deep, _clouds(shape, 24, 0.2, seed=3), cloud, "uint16")
    yield covered("Float", deep, nothing, 0, "float32")
    yield covered("10% at -9999", deep, stripe(0.1), -9999, "float32")

    yield covered("8-bit", town, nothing, 0, "uint8")
    hole = abs(rows - height / 2) + abs(columns - width / 2) < 0.4 * width
    for color, value in (("White", 255), ("Black", 0)):
        yield covered(f"{color} collar", town, columns > 0.7 * width, value, "uint8")
        yield covered(f"{color} hole", town, hole, value, "uint8")
    cloud = _clouds(shape, 200, 0.3, seed=4)
    yield covered("White cloud", town, cloud, 250 + _noise(shape, 24, seed=0).clip(-4, 4), "uint8")
    yield covered("Dark (x0.25)", town / 4, nothing, 0, "uint8")
    yield covered("Dark, with grey cloud", town / 4, cloud, 180, "uint8")
    yield covered("Hazy (x0.4 + 130)", town * 0.4 + 130, nothing, 0, "uint8")
    specks = town * (town.max(axis=0) > np.percentile(town.max(axis=0), 2))
    yield Case("Darkest 2% black, nodata=0", specks, nothing, nodata=0)


def _noise(shape: tuple[int, ...], scale: int, seed: int) -> Pixels:
    """Return smooth noise of about unit variance, with features of `scale` pixels."""
    coarse = np.random.default_rng(seed).normal(size=[side // scale + 2 for side in shape])
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _clouds(shape: tuple[int, ...], scale: int, share: float, seed: int) -> Pixels:
    """Return the opacity of clouds that touch a `share` of the scene, and fade at their edges."""
    field = _noise(shape, scale, seed)
    return np.asarray(2 * (field - np.quantile(field, 1 - share))).clip(0, 1)


def _compare_cases(folder: Path, part: str, model: Path) -> None:
    source = data_folder() / f"buildings/banepa/{part}.tif"
    api.write_whole(source, folder, resolution=PIXEL_SIZE)
    with rasterio.open(folder / source.name) as raster:
        town = raster.read()
        profile = {key: raster.profile[key] for key in ("width", "height", "crs", "transform")}

    print(
        "| Scene | Mask IoU on clear ground | Polygons | `cut` | Building |\n|---|---|---|---|---|"
    )
    unspoilt: dict[str, Pixels] = {}
    for index, case in enumerate(cases(town)):
        path = folder / f"{index}.tif"
        dtype = case.pixels.dtype.name
        with rasterio.open(path, "w", count=3, dtype=dtype, nodata=case.nodata, **profile) as file:
            file.write(case.pixels)
        (record,) = api.segment(path, folder / "out", model, threads=1)
        with rasterio.open(record["mask"]) as file:
            mask = file.read(1)
        is_building = (mask > 0) & (mask != IGNORE_INDEX)
        found = is_building[case.cover == 0]
        wanted = unspoilt.setdefault(dtype, is_building)[case.cover == 0]
        iou = (found & wanted).sum() / (found | wanted).sum()
        cut = geopandas.read_file(record["vectors"], layer=0, ignore_geometry=True).cut.sum()
        on_cover = f"{is_building[case.cover == 1].mean():.1%}" if case.cover.any() else ""
        print(f"| {case.name} | {iou:.3f} | {record['polygons']} | {cut} | {on_cover} |")


def _count_corrected(part: str, model_path: Path) -> None:
    model = Model(resolve_model(model_path))
    print("\n| Ground | Scenes | Corrected | Building that it adds |\n|---|---|---|---|")
    for pattern in FLAT_FOLDERS:
        folder = pattern.format(part=part)
        images = scenes_in(data_folder() / folder)
        added = []
        for image in images:
            with open_scene(image) as scene:
                corrected = match_exposure(scene, model.card.imagery.values)
                if corrected is not scene:
                    probs = model.predict(
                        [each.read(scene.grid.window) for each in (scene, corrected)]
                    )
                    before, after = (predict_classes(model.card, each).mean() for each in probs)
                    added.append(after - before)
        print(f"| `{folder}` | {len(images)} | {len(added)} | {sum(added) / len(images):.2%} |")


if __name__ == "__main__":
    main()
