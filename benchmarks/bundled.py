"""Score a building model on every labelled site, and on coarser and hazy copies of one."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common import data_folder, rsnas

_PIXEL = 0.3  # of the mixed tiles
# Each scene, its labels, and the options that it needs.
SCENES = (
    ("banepa/test.tif", "banepa/footprints.geojson"),
    ("spacenet/sn2_vegas.tif", "spacenet/sn2_vegas.gpkg"),
    ("spacenet/sn4_atlanta_rgba.tif", "spacenet/sn4_atlanta_rgba.geojson"),
    ("spacenet/sn4_atlanta_pan.tif", "spacenet/sn4_atlanta_pan.geojson", "--bands", "1,1,1"),
    ("massachusetts/23429155_15.tif", "massachusetts/23429155_15.gpkg"),
)

Change = Callable[[Image.Image], Image.Image]


def reduced(meters: float) -> Change:
    """Return a function that reduces a tile of `mixed` to this pixel size."""
    return lambda image: image.resize(
        [round(side * _PIXEL / meters) for side in image.size], Image.Resampling.BOX
    )


def hazy(image: Image.Image) -> Image.Image:
    """Replace 40% of the light by haze."""
    return Image.blend(image, Image.new("RGB", image.size, (200, 205, 215)), 0.4)


def changed_copy(source: Path, folder: Path, of_image: Change, of_label: Change) -> Path:
    """Copy a dataset with its images and labels changed, and return the copy."""
    for part, mode, change in (("images", "RGB", of_image), ("labels", "L", of_label)):
        (folder / part).mkdir(parents=True)
        for path in (source / part).iterdir():
            image = change(Image.open(path).convert(mode))
            image = image.point(lambda gray: 255 * (gray > 127)) if mode == "L" else image
            image.save(folder / part / f"{path.stem}.png", compress_level=1)
    return folder


def show(name: str, record: dict[str, Any]) -> None:
    """Print the scores of an evaluation."""
    scores = {"iou": record["iou"]["building"], "object_f1": record["objects"]["f1"]}
    print(json.dumps({"imagery": name} | scores), flush=True)


def main() -> None:
    """Print a line for each test set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the copies and the previews")
    parser.add_argument("--model", default="buildings")
    arguments = parser.parse_args()
    sites, folder, model = data_folder() / "buildings", arguments.folder, arguments.model
    mixed = sites / "mixed/test"
    datasets = {
        "mixed": mixed,
        "whu": sites / "whu",
        "mixed, hazy": changed_copy(mixed, folder / "hazy", hazy, lambda label: label),
    }
    for name, dataset in datasets.items():
        show(name, rsnas("evaluate", model, "--truth", dataset))
    for meters in (0.5, 0.8, 2):
        copy = changed_copy(mixed, folder / f"{meters} m", reduced(meters), reduced(meters))
        record = rsnas("evaluate", model, "--truth", copy, "--resolution", meters)
        show(f"mixed at {meters} m", record)
    for scene, labels, *options in SCENES:
        found = rsnas("segment", sites / scene, "-m", model, *options, "--preview", "-o", folder)
        show(scene, rsnas("evaluate", found["vectors"], "--truth", sites / labels))


if __name__ == "__main__":
    main()
