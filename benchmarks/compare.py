"""Measure `rsnas compare`: its accuracy on real pairs of dates, its false changes, and its cost.

It prints a line of JSON for each test. The results and their previews are left in the folder.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import cv2
import geopandas
import numpy as np
from affine import Affine

from benchmarks.change_pairs import write_image
from benchmarks.common import RSNAS, argument_parser, data_folder, time_command
from rsnas import api
from rsnas.imagery.grid import Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.views import rasterize_polygons

Row = dict[str, Any]

_CHANGES = ["new", "removed", "changed"]
_SCENES = ("spacenet/sn2_vegas.tif", "spacenet/sn4_atlanta_rgba.tif", "banepa/test.tif")
# The shift east and north in metres, and the gain, gamma and haze of the light.
_VARIANTS = (((1.2, 0), 0.7, 1, 0), ((-2.1, 2.1), 1.1, 0.7, 0), ((0.4, -2.9), 0.75, 1.3, 25))
_LEVIR_SIZE = 1024
# The width and height of the scenes that are timed. The second is only to show the memory.
_SIZES = ((8192, 8192), (8192, 20480))


def main() -> None:
    """Run the tests that are named, or all."""
    tests = {"levir": _levir, "itself": _itself, "mexico": _mexico, "cost": _cost}
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the inputs are made and kept")
    parser.add_argument("--model", type=Path, default=Path("buildings"))
    parser.add_argument("--tests", nargs="+", choices=tests, default=list(tests))
    arguments = parser.parse_args()
    for name in arguments.tests:
        folder = arguments.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        print(json.dumps({"test": name} | tests[name](folder, arguments.model)), flush=True)


def _pairs(name: str) -> list[tuple[Path, Path]]:
    folder = data_folder() / "change" / name
    return [(path, folder / "after" / path.name) for path in sorted(folder.glob("before/*"))]


def _compare(before: Path, after: Path, output: Path, **options: Any) -> api.CompareResult:
    return api.compare(before, after, output, preview=True, overwrite=True, **options)


def _levir(folder: Path, model: Path) -> Row:
    """Return the pixel scores of every building that is not unchanged.

    `best_f1` is what the same polygons would score if the labels said which of them changed.
    """
    counts = np.zeros((2, 3))
    for before, after in _pairs("levir"):
        result = _compare(
            before, after, folder / f"{before.stem}.gpkg", model=model, resolution=0.5
        )
        labels: Any = cv2.imread(str(before.parent.parent / f"labels/{before.stem}.png"), 0)
        truth = labels > 127
        layer = geopandas.read_file(result.vectors, layer=before.stem)
        window = Window(0, 0, *truth.shape[::-1])
        ids = rasterize_polygons(layer.geometry.to_numpy(), range(1, len(layer) + 1), window)
        hits = np.bincount(ids[truth], minlength=len(layer) + 1)
        is_best = hits > 0.4 * np.bincount(ids.ravel(), minlength=len(layer) + 1)
        for total, is_change in zip(
            counts, (layer.change.isin(_CHANGES), is_best[1:]), strict=True
        ):
            predicted = np.append(False, is_change)[ids]
            total += [(predicted & truth).sum(), predicted.sum(), truth.sum()]
    (correct, predicted, true), best = counts
    return {
        "precision": round(correct / predicted, 3),
        "recall": round(correct / true, 3),
        "f1": round(2 * correct / (predicted + true), 3),
        "best_f1": round(2 * best[0] / (best[1] + best[2]), 3),
    }


def _itself(folder: Path, model: Path) -> Row:
    """Count the changes between scenes and their shifted and relit copies."""
    results = []
    errors = []
    for name in _SCENES:
        scene = data_folder() / "buildings" / name
        for index, (shift, *light) in enumerate(_VARIANTS):
            copy = folder / f"{scene.stem}.{index}.tif"
            _write_copy(scene, copy, shift, light=light)
            results.append(_compare(scene, copy, copy.with_suffix(".gpkg"), model=model))
            errors.append(np.hypot(*np.subtract(results[-1].shift_m or (0, 0), shift)))
    return _change_rate(results) | {"largest_shift_error_m": round(max(errors), 2)}


def _write_copy(scene: Path, copy: Path, shift: tuple[float, float], *, light: list[float]) -> None:
    """Move the content of a scene within its grid, and give it another light."""
    gain, gamma, haze = light
    with RasterScene(scene) as source:
        grid = source.grid
        pixels, valid = source.read(grid.window)
    assert grid.to_meters
    matrix = np.reshape(Affine.translation(*(~grid.to_meters @ shift))[:6], (2, 3))
    tones = (255 * gain * (np.arange(256) / 255) ** gamma + haze).clip(1, 255).astype(np.uint8)
    planes = [cv2.warpAffine(plane, matrix, valid.shape[::-1]) for plane in tones[pixels[:3]]]
    mask = cv2.warpAffine(valid * np.uint8(255), matrix, valid.shape[::-1]) == 255
    write_image(copy, np.dstack(planes) * mask[..., None], grid.transform, grid.crs, nodata=0)


def _mexico(folder: Path, model: Path) -> Row:
    """Count the changes in a city where almost nothing changed."""
    results = [
        _compare(before, after, folder / f"{before.stem}.gpkg", model=model, resolution=1)
        for before, after in _pairs("mexico")
    ]
    return _change_rate(results) | {"not_coregistered": sum(not r.tie_points for r in results)}


def _change_rate(results: list[api.CompareResult]) -> Row:
    counts: Counter[str] = Counter()
    for result in results:
        counts.update({change: result[change] for change in (*_CHANGES, "unchanged")})
    return {**counts, "share": round(1 - counts["unchanged"] / counts.total(), 4)}


def _cost(folder: Path, model: Path) -> Row:
    """Compare the time and memory with those of `segment`, on mosaics of the LEVIR pairs."""
    options = ("-m", model, "--overwrite")
    scenes = [[_mosaic(folder, date, size) for date in range(2)] for size in _SIZES]
    segments = [
        time_command(*RSNAS, "segment", scene, "-o", folder, *options) for scene in scenes[0]
    ]
    small, large = (
        time_command(*RSNAS, "compare", *pair, "-o", folder / "changes.gpkg", *options)
        for pair in scenes
    )
    return {
        "time_ratio": round(small.seconds / sum(run.seconds for run in segments), 2),
        "cpu_time_ratio": round(small.cpu_seconds / sum(run.cpu_seconds for run in segments), 2),
        "segment_peak_mb": round(max(run.peak_mb for run in segments)),
        "peak_mb": [round(small.peak_mb), round(large.peak_mb)],
    }


def _mosaic(folder: Path, date: int, size: tuple[int, int]) -> Path:
    """Write one date of the LEVIR pairs side by side, unless it is there. The later one is off."""
    width, height = size
    path = folder / f"{width}x{height}-{date}.tif"
    if not path.exists():
        tiles: list[Any] = [cv2.imread(str(pair[date])) for pair in _pairs("levir")]
        across = width // _LEVIR_SIZE
        order = np.arange(across * height // _LEVIR_SIZE).reshape(-1, across) % len(tiles)
        pixels = np.vstack([np.hstack([tiles[index] for index in row]) for row in order])
        transform = Affine(0.5, 0, 480_000 + 2.3 * date, 0, -0.5, 5_000_000)
        write_image(path, pixels[..., ::-1], transform, compress="deflate", zlevel=1)
    return path


if __name__ == "__main__":
    main()
