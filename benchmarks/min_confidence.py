"""Measure what `--min-confidence` gains and loses, in clear, dim and coarse imagery.

The imagery is Kharkiv, which no bundled model was trained on, and some other tiles of `cities`.
`lost` counts the dropped buildings that matched a true one. `unmarked` counts the true buildings
that are left without any polygon, where one had lain mostly on them or they mostly under one.
"""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from benchmarks.common import argument_parser, data_folder
from benchmarks.review import read_layer
from rsnas import api
from rsnas.evaluation.objects import match_polygons

_PIXEL_SIZE = 0.3
# Whether the imagery is dimmed, and its pixel size in metres.
_CONDITIONS = {
    "clear": (False, 0.3),
    "dim": (True, 0.3),
    "dim, 0.6 m": (True, 0.6),
    "1 m": (False, 1),
}
_CONFIDENCES = (0, 0.55, 0.6, 0.65, 0.7)
_TRAINING_STEP = 18


def main() -> None:
    """Print a line for each place, condition and confidence."""
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="buildings", help="an ONNX file or a name")
    model = parser.parse_args().model
    truth = _read_truth()
    places = {
        "kharkiv": [image for image in truth if image.name.startswith("Kharkiv")],
        "training": [image for image in truth if "Kharkiv" not in image.name][::_TRAINING_STEP],
    }
    for place, images in places.items():
        for condition, (is_dim, size) in _CONDITIONS.items():
            with tempfile.TemporaryDirectory() as folder:
                copies = [_degrade(image, Path(folder), size, is_dim=is_dim) for image in images]
                records = api.segment(copies, folder, model=model, resolution=size)
                tiles = [
                    _outcomes(read_layer(record), size, truth[image])
                    for record, image in zip(records, images, strict=True)
                ]
            found = pd.concat([predicted for predicted, _ in tiles])
            true = pd.concat([true for _, true in tiles])
            for confidence in _CONFIDENCES:
                figures = _scores(found, true, confidence)
                print(json.dumps({"imagery": place, "condition": condition} | figures), flush=True)


def _read_truth() -> dict[Path, NDArray[np.object_]]:
    """Return the buildings of each tile that has any, in metres from its corner."""
    folder = data_folder() / "buildings/cities"
    coco = json.loads((folder / "annotations.json").read_text())
    paths = {image["id"]: folder / image["file_name"] for image in coco["images"]}
    buildings = defaultdict(list)
    for annotation in coco["annotations"]:
        for ring in annotation["segmentation"]:
            polygon = shapely.Polygon(np.reshape(ring, (-1, 2)) * _PIXEL_SIZE).buffer(0)
            if polygon.area >= 4:
                buildings[paths[annotation["image_id"]]].append(polygon)
    return {path: np.array(polygons) for path, polygons in sorted(buildings.items())}


def _degrade(image: Path, folder: Path, size: float, *, is_dim: bool) -> Path:
    pixels: NDArray[Any] = np.asarray(cv2.imread(str(image)), np.float32)
    if is_dim:
        noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
        pixels = 153 * (pixels / 255) ** 1.6 + 3 * noise
    if (factor := size / _PIXEL_SIZE) > 1:
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 * factor)
        pixels = cv2.resize(
            pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA
        )
    copy = folder / f"{image.stem}.bmp"
    cv2.imwrite(str(copy), pixels.clip(0, 255).astype(np.uint8))
    return copy


def _outcomes(
    layer: pd.DataFrame, size: float, truth: NDArray[np.object_]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the predicted buildings, and the true ones with the confidence of their surest."""
    predicted = shapely.transform(layer.geometry.to_numpy(), lambda points: points * size)
    columns = {
        "confidence": layer.confidence.astype(float),
        "is_match": np.isin(np.arange(len(layer)), match_polygons(truth, predicted).predicted),
        "area": shapely.area(predicted),
        "overlap": shapely.area(shapely.intersection(predicted, shapely.union_all(truth))),
    }
    smaller = np.minimum(shapely.area(predicted), shapely.area(truth)[:, None])
    marks = shapely.area(shapely.intersection(predicted, truth[:, None])) > smaller / 2
    surest = (marks * layer.confidence.to_numpy(float)).max(axis=1, initial=0)
    return pd.DataFrame(columns), pd.DataFrame({"area": shapely.area(truth), "confidence": surest})


def _scores(found: pd.DataFrame, truth: pd.DataFrame, confidence: float) -> dict[str, float]:
    kept, dropped = found[found.confidence >= confidence], found[found.confidence < confidence]
    union = kept.area.sum() + truth.area.sum() - kept.overlap.sum()
    return {
        "min_confidence": confidence,
        "object_f1": round(2 * kept.is_match.sum() / (len(kept) + len(truth)), 3),
        "iou": round(kept.overlap.sum() / union, 3),
        "truth": len(truth),
        "dropped": len(dropped),
        "lost": int(dropped.is_match.sum()),
        "unmarked": int(truth.confidence.between(0, confidence, "neither").sum()),
    }


if __name__ == "__main__":
    main()
