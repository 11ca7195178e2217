"""Convert images with COCO polygons into two building datasets, one of them a held-out place."""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from rasterio.features import rasterize


def instance_ids(rings: list[list[float]], height: int, width: int) -> NDArray[np.uint16]:
    """Rasterize polygons, each given as x, y, x, y..., with an ID from 1 for each."""
    drawn = [shapely.Polygon(np.reshape(ring, (-1, 2))) for ring in rings if len(ring) >= 6]
    valid = shapely.make_valid(drawn, method="structure", keep_collapsed=False)
    # Small buildings come last, so that they show where polygons overlap.
    polygons = sorted((polygon for polygon in valid if polygon.area), key=lambda p: -p.area)
    ids = np.zeros((height, width), np.uint16)
    if polygons:
        rasterize([(polygon, number) for number, polygon in enumerate(polygons, 1)], out=ids)
    return ids


def main() -> None:
    """Write `images/`, `labels/` and `instances/` of each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO file, with paths relative to it")
    parser.add_argument("place", help="the images with this in their name are held out")
    parser.add_argument("train", type=Path, help="the folder for the other images")
    parser.add_argument("held_out", type=Path, help="the folder for the held-out images")
    arguments = parser.parse_args()

    coco = json.loads(arguments.annotations.read_bytes())
    rings = defaultdict(list)
    for annotation in coco["annotations"]:
        rings[annotation["image_id"]] += annotation["segmentation"]
    for image in coco["images"]:
        source = arguments.annotations.parent / image["file_name"]
        dataset = arguments.held_out if arguments.place in source.name else arguments.train
        for part in ("images", "labels", "instances"):
            (dataset / part).mkdir(parents=True, exist_ok=True)
        ids = instance_ids(rings[image["id"]], image["height"], image["width"])
        shutil.copyfile(source, dataset / "images" / source.name)
        Image.fromarray(np.uint8(255) * (ids > 0)).save(dataset / f"labels/{source.stem}.png")
        Image.fromarray(ids).save(dataset / f"instances/{source.stem}.png")


if __name__ == "__main__":
    main()
