"""Labelme and COCO JSON, as labels for `tile` and as ground truth for `evaluate`."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers.builders import draw_houses, street_plan, write_raster
from tests.helpers.tiles import mosaic_tiles

HOUSES = street_plan(256, 256)
PIXELS = draw_houses(256, 256, HOUSES)
MASK = PIXELS[0] > 120


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def shape(points, shape_type="polygon", label="house", **more):
    return {"label": label, "points": points, "shape_type": shape_type, **more}


def write_labelme(path, shapes, side=256, encoding="utf-8"):
    path = Path(path)
    document = {"version": "5.4.1", "shapes": shapes, "imagePath": f"..\\{path.stem}.png"}
    document |= {"imageData": None, "imageHeight": side, "imageWidth": side}
    path.write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    return path


def write_coco(segmentations_by_name):
    images = [
        {"id": index, "file_name": f"in/{name}", "width": 256, "height": 256}
        for index, name in enumerate(segmentations_by_name)
    ]
    annotations = [
        {"image_id": index, "category_id": 1, "segmentation": segmentation}
        for index, segmentations in enumerate(segmentations_by_name.values())
        for segmentation in segmentations
    ]
    categories = [{"id": 0, "name": "unused"}, {"id": 1, "name": "building"}]
    document = {"categories": categories, "images": images, "annotations": annotations}
    Path("coco.json").write_text(json.dumps(document))
    return "coco.json"


def rings(boxes):
    return [[np.ravel(corners(*box)).tolist()] for box in boxes]


@pytest.fixture
def tile(rsnas):
    write_raster(Path("a.tif"), PIXELS)
    return lambda *labelling: rsnas("tile", "a.tif", "--labels", *labelling, "-o", "tiles")


def test_each_shape_of_labelme_lands_on_its_pixels(tile):
    png = io.BytesIO()
    Image.fromarray(np.tri(10, dtype=np.uint8)).save(png, "PNG")
    shapes = [
        shape(corners(10, 10, 30, 20)),
        shape([[70, 30], [50, 10]], "rectangle"),
        shape([[200, 50], [200, 70]], "circle", label="House"),
        shape([[10, 50], [19, 59]], "mask", mask=base64.b64encode(png.getvalue()).decode()),
        shape(corners(0, 200, 40, 240), label="__ignore__"),
        shape([[200, 200]], "point"),
    ]
    record = tile(write_labelme("renamed.json", shapes)).record
    labels = mosaic_tiles("labels")
    assert record["kind"] == "buildings"
    assert (labels[:40, :100] == 1).sum() == 200 + 400
    assert (labels[:100, 150:] == 1).sum() == pytest.approx(np.pi * 400, rel=0.02)
    assert (labels[50:60, 10:20] == np.tri(10)).all()
    assert labels[[220, 205, 255], [20, 205, 100]].tolist() == [255, 255, 0]


def test_several_names_are_land_cover_unless_the_kind_is_buildings(rsnas, tile):
    shapes = [shape(corners(0, 0, 99, 256), label="水体")]
    shapes.append(shape(corners(200, 0, 256, 256), label="building"))
    labels = write_labelme("a.json", shapes, encoding="gbk")
    assert "--encoding" in tile(labels).error
    assert tile(labels, "--encoding", "gbk").record["kind"] == "cover"
    classes = rsnas("info", "tiles").record["classes"]
    assert [label["name"] for label in classes] == ["background", "building", "水体"]
    assert mosaic_tiles("labels")[9, [50, 150, 220]].tolist() == [2, 0, 1]
    assert tile(labels, "--encoding", "gbk", "--kind", "buildings", "--overwrite").record
    assert mosaic_tiles("labels")[9, [50, 150, 220]].tolist() == [0, 0, 1]


def test_shapes_follow_an_image_that_is_resampled(rsnas, tile):
    labels = write_labelme("a.json", [shape(corners(*box)) for box in HOUSES])
    assert tile(labels, "--resolution", 1, "--size", 32).record
    splits = rsnas("info", "tiles").record["splits"].values()
    assert sum(split["pixels"]["building"] for split in splits) == MASK.sum() / 4


def test_shapes_of_another_image_or_without_an_outline_are_refused(tile):
    assert "512 x 512" in tile(write_labelme("a.json", [], side=512)).error
    assert "cannot be read" in tile(write_labelme("a.json", [shape([[1, None]] * 3)])).error
    assert "lists no image named a" in tile(write_coco({"b.png": [], "c.png": []})).error
    assert "no segmentation" in tile(write_coco({"a.png": [[]]})).error


@pytest.mark.parametrize("form", ["labelme", "coco"])
def test_each_image_of_a_folder_gets_its_own_shapes(rsnas, stub, form):
    boxes_by_name = {"a.png": HOUSES, "b.png": HOUSES[:5], "c.png": []}
    counts = [64, 5, 0]
    labels = "in"
    for name, boxes in boxes_by_name.items():
        image = write_raster(Path("in", name), PIXELS, None)
        if form == "labelme":
            write_labelme(image.with_suffix(".json"), [shape(corners(*box)) for box in boxes])
    if form == "coco":
        labels = write_coco({name: rings(boxes) for name, boxes in boxes_by_name.items()})
    records = rsnas("tile", "in", "--labels", labels, "--size", 64, "-o", "tiles").records
    assert [
        r["train"].get("buildings", 0) + r["val"].get("buildings", 0) for r in records
    ] == counts
    assert {record["unlabelled_share"] for record in records} == {0}
    assert rsnas("segment", "in", "-m", stub, "-o", "out").code == 0
    scores = rsnas("evaluate", *sorted(Path("out").glob("*.gpkg")), "--truth", labels).records
    assert [record["objects"]["hits"] for record in scores] == counts
    scores = rsnas("evaluate", "out/b.mask.tif", "--truth", labels).record
    assert scores["iou"]["building"] == pytest.approx(5 / 64, 1e-4)


# The text is what pycocotools makes of the list.
@pytest.mark.parametrize("counts", [[2580, 40, 216, 30, 226, 5, 62439], "d`2X1h6F:WOUhl1"])
def test_coco_run_lengths_go_down_the_columns(tile, counts):
    assert tile(write_coco({"a.tif": [{"size": [256, 256], "counts": counts}]})).record
    expected = np.zeros((256, 256))
    expected[20:60, 10] = expected[20:50, 11] = expected[20:25, 12] = 1
    assert (mosaic_tiles("labels") == expected).all()
