"""The recipes for the full WHU and GID sets, on small folders of the same layout."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers.builders import draw_houses, street_plan
from tests.helpers.processes import bash

EXAMPLES = Path(__file__).parent.parent / "examples"
BRIEFLY = ("--epochs", "1", "--crop-size", "32", "--batch-size", "4")


def run_recipe(name, source, folder):
    done = bash(EXAMPLES / name, source, folder, *BRIEFLY)
    assert done.returncode == 0, done.stderr
    assert json.loads((folder / "search/best.json").read_text())["space"] == "paper"
    return json.loads(done.stdout.splitlines()[-1])


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_whu(tmp_path):
    pixels = draw_houses(64, 64, street_plan(64, 64)).transpose(1, 2, 0)
    for split, count in (("train", 3), ("val", 1), ("test", 2)):
        for index in range(count):
            save(tmp_path / f"3. The tiles/{split}/image/{index}.tif", pixels)
            save(tmp_path / f"3. The tiles/{split}/label/{index}.tif", pixels[..., 0] > 120)
    scores = run_recipe("paper_whu.sh", tmp_path / "3. The tiles", tmp_path / "work")
    assert (scores["split"], scores["images"], scores["objects"]["truth"]) == ("test", 2, 8)


def test_gid(tmp_path):
    colors = np.uint8([(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)])
    labels = colors[np.indices((64, 64)).sum(axis=0) // 16 % 4]
    for index in range(7):
        name = f"GF2_PMS1__L1A000056453{index}-MSS1"
        save(tmp_path / f"GID/image_RGB/{name}.tif", labels // 2 + 20)
        save(tmp_path / f"GID/label_5classes/{name}_label.tif", labels)
    scores = run_recipe("paper_gid.sh", tmp_path / "GID", tmp_path / "work")
    assert scores["images"] == 2
    assert set(scores["iou"]) == {"built-up", "farmland", "forest", "meadow", "water"}
