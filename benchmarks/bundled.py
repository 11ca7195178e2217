"""Score building models on every labelled test set, and time them.

The first model is the baseline for the time. The previews of the scenes are left in the folder.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import argument_parser, data_folder
from rsnas import api
from rsnas.export.checks import measure_latency
from rsnas.inference.model import open_model, resolve_model

# Each dataset under `buildings/`, and its pixel size in metres.
_DATASETS = {"christchurch/test": 0.3, "xbd": 0.5, "whu": 0.3, "mixed/test": 0.3}
# Each scene under `buildings/`, and its footprints.
_SCENES = {
    "spacenet/sn2_vegas.tif": "spacenet/sn2_vegas.gpkg",
    "spacenet/sn4_atlanta_rgba.tif": "spacenet/sn4_atlanta_rgba.geojson",
    "spacenet/sn4_atlanta_pan.tif": "spacenet/sn4_atlanta_pan.geojson",
    "massachusetts/23429155_15.tif": "massachusetts/23429155_15.gpkg",
    "banepa/test.tif": "banepa/footprints.geojson",
}
# Classes of `scenes/resisc12` that have next to no buildings.
_OPEN_GROUND = ("beach", "desert", "forest", "island", "lake", "mountain", "river", "wetland")
_LATENCY_ROUNDS = 5


def main() -> None:
    """Print a line for each model and test set, and then the latencies."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the results")
    parser.add_argument("models", type=Path, nargs="+", help="ONNX files or bundled models")
    arguments = parser.parse_args()
    mexico = _link_mexico(arguments.folder / "mexico")
    for index, model in enumerate(arguments.models):
        for name, record in _evaluations(model, mexico, arguments.folder / str(index)):
            scores = {"iou": record["iou"]["building"], "object_f1": record["objects"]["f1"]}
            print(json.dumps({"model": str(model), "imagery": name} | scores), flush=True)
        print(json.dumps({"model": str(model), "open_ground": _open_ground_share(model)}))
    _print_latencies(arguments.models)


def _link_mexico(dataset: Path) -> Path:
    """Make a dataset of the first date of the change pairs."""
    pairs = data_folder() / "change/mexico"
    dataset.mkdir(parents=True)
    (dataset / "images").symlink_to(pairs / "before")
    (dataset / "labels").symlink_to(pairs / "buildings")
    return dataset


def _evaluations(model: Path, mexico: Path, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    sites = data_folder() / "buildings"
    for name, resolution in _DATASETS.items():
        (record,) = api.evaluate(model, truth=sites / name, resolution=resolution)
        yield name, record
    (record,) = api.evaluate(model, truth=mexico, resolution=1)
    yield "mexico", record

    accepts_gray = open_model(resolve_model(model))[1].imagery.accepts_gray
    for scene, footprints in _SCENES.items():
        bands = (1, 1, 1) if scene.endswith("_pan.tif") and not accepts_gray else None
        (found,) = api.segment(sites / scene, folder, model=model, bands=bands, preview=True)
        (record,) = api.evaluate(found["vectors"], truth=sites / footprints)
        yield scene, record


def _open_ground_share(model: Path) -> float:
    """Return the share of the pixels of open ground that the net takes for buildings."""
    _, card, session = open_model(resolve_model(model))
    shares = []
    for name in _OPEN_GROUND:
        for path in (data_folder() / "scenes/resisc12/test" / name).iterdir():
            image = np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)
            shares.append(np.mean(session.run(image[None])[0, 0] > card.thresholds.building))
    return float(np.mean(shares))


def _print_latencies(models: list[Path]) -> None:
    """The models take turns, so that a change in the machine's speed affects them alike."""
    opened = [open_model(resolve_model(model)) for model in models]
    rounds = [
        [measure_latency(session, card) for _, card, session in opened]
        for _ in range(_LATENCY_ROUNDS)
    ]
    latencies = [min(timings) for timings in zip(*rounds, strict=True)]
    for model, latency in zip(models, latencies, strict=True):
        figures = {"ms_per_mpx": latency, "relative_time": latency / latencies[0]}
        print(json.dumps({"model": str(model)} | figures))


if __name__ == "__main__":
    main()
