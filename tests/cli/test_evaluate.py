"""`rsnas evaluate` of masks, polygons and segmentation models."""

import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
from PIL import Image

from rsnas.card import LabelClass, ValueRange
from tests.helpers.builders import (
    UTM,
    draw_houses,
    ground_box,
    north_up,
    street_plan,
    stub_model,
    write_polygons,
    write_raster,
)

# An exact true positive, one that is shifted by a quarter, a false negative and a false positive.
# Each is 20 x 20 pixels.
TRUE = [(10, 10, 30, 30), (50, 10, 70, 30), (10, 60, 30, 80)]
PREDICTED = [(10, 10, 30, 30), (55, 10, 75, 30), (50, 60, 70, 80)]
IOU = (400 + 300) / (1200 + 1200 - 700)


@pytest.fixture
def segmented(rsnas, stub, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_houses(100, 100, PREDICTED))
    assert rsnas("segment", scene, "-m", stub, "--shape", "raw", "-o", "out").record
    write_polygons(tmp_path / "all.gpkg", [ground_box(0, 0, 100, 100)])
    # The last footprint lies off the scene, so it is no false negative.
    boxes = [*TRUE, (105, 10, 125, 30)]
    write_polygons(tmp_path / "truth.geojson", [ground_box(*box) for box in boxes], to_crs=4326)
    write_raster(tmp_path / "truth.tif", (draw_houses(100, 100, TRUE)[0] > 120) * np.uint8(255))


@pytest.mark.parametrize("prediction", ["out/a.gpkg", "out/a.mask.tif"])
@pytest.mark.parametrize("truth", ["truth.geojson", "truth.tif"])
def test_metrics_match_those_worked_out_by_hand(rsnas, segmented, prediction, truth):
    record = rsnas("evaluate", prediction, "--truth", truth, "--labelled-area", "all.gpkg").record
    assert record["pixel_accuracy"] == 0.9
    assert record["iou"] == pytest.approx({"background": 8300 / 9300, "building": IOU}, 1e-5)
    assert record["mean_iou"] == pytest.approx((8300 / 9300 + IOU) / 2, 1e-5)
    assert record["f1"]["building"] == pytest.approx(1400 / 2400, 1e-5)
    counts = {"hits": 2, "predicted": 3, "truth": 3}
    metrics = dict.fromkeys(("precision", "recall", "f1"), 2 / 3)
    assert record["objects"] == pytest.approx(counts | metrics, 1e-5)
    # In the shifted pair, half of the corners lie 2.5 m from the other outline.
    assert record["polis_m"] == pytest.approx(1.25 / 2, abs=0.001)
    assert record["corner_ratio"] == 1


def test_nodata_is_left_out_of_the_metrics(rsnas, stub, segmented, tmp_path):
    pixels = draw_houses(100, 100, PREDICTED)
    pixels[:, 50:] = 0
    scene = write_raster(tmp_path / "b.tif", pixels, nodata=0)
    assert rsnas("segment", scene, "-m", stub, "--shape", "raw", "-o", "out").record
    record = rsnas("evaluate", "out/b.gpkg", "--truth", "truth.geojson").record
    assert record["iou"]["building"] == pytest.approx(700 / 900, 1e-5)
    assert record["objects"]["f1"] == 1


def test_polygons_without_their_mask_are_evaluated_within_their_bounds(rsnas, segmented):
    Path("out/a.mask.tif").unlink()
    record = rsnas("evaluate", "out/a.gpkg", "--truth", "truth.geojson").record
    assert "bounding box" in record["extent"]
    assert record["iou"]["building"] == pytest.approx(IOU, 1e-3)
    assert record["objects"]["truth"] == 3


def test_the_map_layer_has_each_outcome_and_the_fields_of_the_ground_truth(rsnas, segmented):
    shapes = [None, *(ground_box(*box) for box in TRUE)]
    fields = {"osm_id": [9, 2**40, 11, 12], "class": ["hut", "house", "=shed", "barn"]}
    write_polygons(Path("osm.geojson"), shapes, to_crs=4326, **fields)
    write_polygons(Path("area.gpkg"), [ground_box(0, 0, 100, 50), ground_box(0, 50, 40, 100)])
    for name, area in (("all.fgb", "all.gpkg"), ("part.gpkg", "area.gpkg")):
        options = ("--truth", "osm.geojson", "--labelled-area", area, "--map", name)
        assert rsnas("evaluate", "out", *options).record["map"] == name
    assert sorted(geopandas.read_file("all.fgb")["class"]) == ["false find", "hit", "hit", "miss"]
    drawn = geopandas.read_file("part.gpkg", layer="part")
    drawn = drawn.fillna({"osm_id": 0, "truth_class": "", "iou": 0})
    assert sorted(drawn[["class", "osm_id", "truth_class", "iou"]].to_numpy().tolist()) == [
        ["hit", 11, "=shed", 0.6],
        ["hit", 2**40, "house", 1],
        ["miss", 12, "barn", 0],
        ["unlabelled", 0, "", 0],
    ]
    assert drawn.set_index("class").geometry["miss"].hausdorff_distance(shapes[3]) < 0.01


@pytest.mark.parametrize("crs", [UTM, None])
def test_the_png_map_is_drawn_over_the_imagery(rsnas, stub, crs):
    pixels = draw_houses(96, 96, PREDICTED)
    pixels[2, 85:, 85:] = 220
    scene = write_raster(Path("a.png"), pixels, crs)
    write_raster(Path("truth.png"), draw_houses(96, 96, TRUE)[0] // 220, None)
    assert rsnas("segment", scene, "-m", stub, "-o", "out").record
    command = ("evaluate", "out", "--truth", "truth.png", "--overwrite", "--map")
    assert "would replace the input" in rsnas(*command, scene).error

    def draw(*options):
        """Return the warning, and the colours of a hit, a miss, a false find and a blue corner."""
        record = rsnas(*command, "map.png", *options).record
        centers = np.array([(20, 20), (70, 20), (70, 60), (90, 90)]) * 8
        return record.get("warning"), np.array(Image.open("map.png"))[*centers.T].tolist()

    warning, (hit, miss, false_find, corner) = draw()
    assert warning is None
    assert corner == pytest.approx([0, 0, 255], abs=1)
    assert hit[0] > hit[1] > 50 > hit[2]
    assert miss[2] > 80 > miss[0]
    assert false_find[0] > false_find[2] > 50
    Path("moved").mkdir()
    for file in Path().glob("a.png*"):
        file.rename(Path("moved", file))
    assert "--image" in draw()[0]
    assert draw("--image", "moved/a.png") == (None, [hit, miss, false_find, corner])


def test_ground_truth_of_another_place_is_an_error(rsnas, segmented, tmp_path):
    far = write_raster(tmp_path / "far.tif", np.eye(9, dtype=np.uint8), transform=north_up(1, 9e5))
    assert "far.tif" in rsnas("evaluate", "out/a.gpkg", "--truth", far).error


def test_a_model_is_evaluated_on_the_test_split_with_one_confusion_matrix(rsnas, stub, tmp_path):
    for split, name, predicted, true in [
        ("test", "a", PREDICTED, TRUE),
        ("test", "b", TRUE[:1], TRUE[:1]),
        ("train", "c", [], TRUE),
    ]:
        write_raster(
            tmp_path / f"set/{split}/images/{name}.png", draw_houses(100, 100, predicted), None
        )
        mask = (draw_houses(100, 100, true)[0] > 120) * np.uint8(255)
        write_raster(tmp_path / f"set/{split}/labels/{name}.png", mask, None)
    record = rsnas("evaluate", stub, "--truth", "set").record
    assert (record["split"], record["images"]) == ("test", 2)
    assert record["iou"]["building"] == pytest.approx(1100 / 2100, 1e-5)
    assert record["mean_iou"] == pytest.approx((1100 / 2100 + 17900 / 18900) / 2, 1e-5)
    assert record["objects"]["f1"] == 0.75
    assert record["polis_px"] == pytest.approx(2.5 / 3, abs=0.002)
    declared = rsnas("evaluate", stub, "--truth", "set", "--resolution", 0.5).record
    assert declared["polis_m"] == pytest.approx(1.25 / 3, abs=0.001)


def test_a_model_gets_the_scores_of_what_segment_writes_with_it(rsnas):
    # At 0.25 m, the speck is under 4 m² and the shed is over it. The hole is filled.
    shed, speck = (80, 80, 90, 90), (40, 85, 47, 92)
    pixels = draw_houses(100, 100, [*PREDICTED, shed, speck])
    pixels[0, 15:20, 15:20] = 20
    mask = draw_houses(100, 100, [*TRUE, shed])[0] > 120
    scene = write_raster(Path("set/images/a.tif"), pixels, transform=north_up(0.25))
    write_raster(Path("set/labels/a.png"), mask * np.uint8(255), None)
    model = stub_model(Path("wide.onnx"), pixel_size=(0.1, 4))
    record = rsnas("evaluate", model, "--truth", "set").record
    assert record["iou"]["building"] == pytest.approx(800 / 1800, 1e-5)
    assert [record["objects"][key] for key in ("hits", "predicted", "truth")] == [3, 4, 4]
    unfiltered = rsnas("evaluate", model, "--truth", "set", "--no-polygons").record
    assert unfiltered["iou"]["building"] == pytest.approx((800 - 25) / (1800 + 49), 1e-5)
    assert rsnas("segment", scene, "-m", model, "-o", "out").record
    written = rsnas("evaluate", "out", "--truth", "set/labels").record
    assert (written["iou"], written["objects"]) == (record["iou"], record["objects"])


def test_a_folder_gets_one_pooled_score_without_its_unlabelled_scenes(rsnas, stub):
    for name, predicted, true in [
        ("a", PREDICTED, TRUE),
        ("b", TRUE[:1], TRUE[:1]),
        ("c", TRUE, []),
    ]:
        write_raster(Path(f"in/{name}.tif"), draw_houses(100, 100, predicted))
        if true:
            write_raster(Path(f"labels/{name}.tif"), draw_houses(100, 100, true)[0] // 220)
    assert rsnas("segment", "in", "-m", stub, "-o", "out").code == 0
    record = rsnas("evaluate", "out", "--truth", "labels").record
    assert (record["images"], record["objects"]["f1"]) == (2, 0.75)
    assert record["iou"]["building"] == pytest.approx(1100 / 2100, 1e-5)
    assert record["polis_m"] == pytest.approx(1.25 / 3, abs=0.001)
    assert "1 of 3 scenes have no labels" in record["warning"]
    # A score of only the readable scenes would be mistaken for that of the folder.
    Path("out/b.mask.tif").write_text("junk")
    assert "b.mask.tif" in rsnas("evaluate", "out", "--truth", "labels").error


def test_the_zones_among_the_results_are_no_prediction(rsnas, stub, town):
    houses = town / "houses.gpkg"
    assert rsnas("segment", town / "town.tif", "-m", stub, "--zones", houses, "-o", "out").record
    assert rsnas("evaluate", *Path("out").glob("*.gpkg"), "--truth", houses).record


def test_whu_one_bit_labels_are_not_inverted(rsnas, data):
    site = data / "buildings/whu"
    labels = site / "labels/2_102.tif"
    assert rsnas("tile", site / "images/2_102.tif", "--labels", labels, "-o", "tiles").record
    splits = rsnas("info", "tiles").record["splits"].values()
    white = np.array(Image.open(labels).convert("L")) == 255
    assert sum(split["pixels"]["building"] for split in splits) == white.sum()


def test_a_folder_of_predictions_pairs_with_a_folder_of_labels(rsnas, segmented):
    Path("labels").mkdir()
    shutil.copy("truth.tif", "labels/a_label.tif")
    record = rsnas("evaluate", "out", "--truth", "labels").record
    assert (record["input"], record["images"], record["objects"]["hits"]) == ("out", 1, 2)


def test_an_instance_raster_is_read_as_buildings_only_with_kind_buildings(
    rsnas, segmented, tmp_path
):
    instances = np.zeros((100, 100), np.uint8)
    instances[10:30, 10:30] = 1
    instances[10:30, 30:50] = 2
    truth = ("--truth", write_raster(tmp_path / "instances.tif", instances))
    assert "--kind buildings" in rsnas("evaluate", "out/a.gpkg", *truth).error
    objects = rsnas("evaluate", "out/a.gpkg", *truth, "--kind", "buildings").record["objects"]
    assert (objects["truth"], objects["hits"]) == (2, 1)


def test_land_cover_ground_truth_is_read_with_the_classes_of_the_model(rsnas, tmp_path):
    colors = {"rock": "#ff0000", "wood": "#00ff00", "lake": "#0000ff"}
    classes = tuple(
        LabelClass(name=n, color=c, value=v) for v, (n, c) in enumerate(colors.items(), 1)
    )
    model = stub_model(tmp_path / "cover.onnx", kind="cover", classes=classes)
    pixels = np.zeros((3, 60, 60), np.uint8)
    pixels[0, :40] = 255
    pixels[1, 40:] = 255
    scene = write_raster(tmp_path / "a.tif", pixels)
    assert rsnas("segment", scene, "-m", model, "-o", "out").record
    write_raster(tmp_path / "values.tif", pixels.argmax(axis=0).astype(np.uint8) + 1)
    palette = Image.fromarray(2 - pixels.argmax(axis=0).astype(np.uint8))
    palette.putpalette([0, 0, 255, 0, 255, 0, 255, 0, 0])
    palette.save("palette.png")
    for truth in ("values.tif", "palette.png"):
        record = rsnas("evaluate", "out/a.mask.tif", "--truth", truth).record
        assert record["iou"] == {"rock": 1, "wood": 1, "lake": None}


def test_the_png_map_outlines_a_false_negative_under_a_false_positive(rsnas, segmented, tmp_path):
    covered = ground_box(54, 64, 64, 74)
    truth = write_polygons(tmp_path / "small.gpkg", [ground_box(*TRUE[2]), covered])
    assert rsnas("evaluate", "out/a.gpkg", "--truth", truth, "--map", "map.png").record
    # The map is 7.68 times the scene's size.
    assert [0, 160, 255] in np.array(Image.open("map.png"))[530, 412:418].tolist()


def test_stale_polygons_in_a_folder_are_not_evaluated(rsnas, stub, town):
    segment = ("segment", town / "town.tif", "-m", stub, "-o", "out")
    assert rsnas(*segment).record
    assert rsnas(*segment, "--overwrite", "-f", "fgb").record
    Path("out/town.gpkg").write_text("junk")
    assert rsnas("evaluate", "out", "--truth", town / "houses.gpkg").record["objects"]["f1"] == 1


def test_the_map_never_replaces_the_labelled_area(rsnas, stub, town):
    assert rsnas("segment", town / "town.tif", "-m", stub, "-o", "out").record
    before = write_polygons(Path("area.gpkg"), [ground_box(0, 0, 99, 99)]).read_bytes()
    options = ("--labelled-area", "area.gpkg", "--map", "area.gpkg", "--overwrite")
    error = rsnas("evaluate", "out", "--truth", town / "houses.gpkg", *options).error
    assert "would replace the input" in error
    assert Path("area.gpkg").read_bytes() == before


def test_an_impossible_path_fails_alone(rsnas, town):
    outcome = rsnas("evaluate", ".", "x" * 300, "--truth", town / "houses.gpkg")
    assert [record["status"] for record in outcome.records] == ["failed"] * 2
    outcome = rsnas("info", "x" * 300, town / "town.tif")
    assert [record["status"] for record in outcome.records] == ["failed", "ok"]


def test_a_plain_dataset_of_another_value_range_is_stretched_as_segment_would(rsnas):
    values = ValueRange(bits=9, low=(20,) * 3, high=(220,) * 3)
    stub_model("deep.onnx", values=values)
    pixels = draw_houses(96, 96, street_plan(96, 96))
    write_raster(Path("set/images/a.tif"), pixels.astype(np.uint16) * 200)
    write_raster(Path("set/labels/a.tif"), (pixels[0] > 120).astype(np.uint8))
    assert rsnas("evaluate", "deep.onnx", "--truth", "set").record["iou"]["building"] == 1


@pytest.mark.parametrize(
    ("flag", "value"), [("--split", "val"), ("--resolution", 0.5), ("--device", "cpu")]
)
def test_options_for_models_are_refused_for_a_mask(rsnas, segmented, flag, value):
    outcome = rsnas("evaluate", "out/a.mask.tif", "--truth", "truth.tif", flag, value)
    assert outcome.code == 2
    assert f"{flag} does not apply to masks" in outcome.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--label-field", "class"), ("--labelled-area", "area.gpkg"), ("--map", "map.png")],
)
def test_options_for_masks_are_refused_for_a_model(rsnas, stub, few_tiles, flag, value):
    outcome = rsnas("evaluate", stub, "--truth", few_tiles, flag, value)
    assert outcome.code == 2
    assert f"{flag} does not apply to a" in outcome.stderr


def test_label_field_is_refused_for_raster_ground_truth(rsnas, segmented):
    outcome = rsnas("evaluate", "out/a.gpkg", "--truth", "truth.tif", "--label-field", "class")
    assert outcome.code == 2
    assert "--label-field is for vector labels" in outcome.stderr


def test_overwrite_is_refused_without_a_map(rsnas, segmented):
    outcome = rsnas("evaluate", "out/a.gpkg", "--truth", "truth.tif", "--overwrite")
    assert outcome.code == 2
    assert "--overwrite does not apply without --map" in outcome.stderr


def test_kind_buildings_is_refused_for_a_land_cover_model_and_its_mask(rsnas, few_tiles):
    classes = tuple(LabelClass(name=name, color="#00ff00") for name in ("field", "roof"))
    model = stub_model(Path("cover.onnx"), kind="cover", classes=classes)
    assert rsnas("segment", few_tiles / "images/0.tif", "-m", model, "-o", "out").record
    for prediction, truth in [(model, few_tiles), ("out/0.mask.tif", few_tiles / "labels")]:
        command = ("evaluate", prediction, "--truth", truth)
        assert rsnas(*command, "--kind", "cover").record
        assert "--kind buildings does not apply" in rsnas(*command, "--kind", "buildings").error


def test_resolution_is_refused_for_a_dataset_that_knows_its_pixel_size(rsnas, stub, tiles):
    error = rsnas("evaluate", stub, "--truth", tiles, "--resolution", 1).error
    assert error.startswith(f"{tiles}: ")
    assert "--resolution does not apply" in error


def test_resolution_is_refused_for_a_model_without_a_pixel_size(rsnas, stub, few_tiles):
    options = ("--truth", few_tiles, "--resolution", 1)
    assert rsnas("evaluate", stub, *options).record
    error = rsnas("evaluate", stub_model(Path("m.onnx"), pixel_size=None), *options).error
    assert error.startswith("m.onnx: ")
    assert "--resolution does not apply" in error


def segment_cover(rsnas, names):
    """Segment the set's one image, in which values 10 and 20 are the first and second class."""
    classes = tuple(
        LabelClass(name=name, color="#00ff00", value=value)
        for name, value in zip(names, (10, 20), strict=True)
    )
    model = stub_model(Path("cover.onnx"), kind="cover", classes=classes)
    values = np.repeat(np.uint8([10, 20, 20, 20]), 16)[:, None].repeat(64, axis=1)
    pixels = np.stack([values == 10, values == 20, values == 0]) * np.uint8(255)
    write_raster(Path("set/labels/a.tif"), values)
    scene = write_raster(Path("set/images/a.tif"), pixels)
    assert rsnas("segment", scene, "-m", model, "--polygons", "-o", "out").record
    return values


@pytest.mark.parametrize("names", [("water", "forest"), ("class 10", "class 20")])
@pytest.mark.parametrize(
    ("prediction", "truth"),
    [("out/a.mask.tif", "set/labels"), ("out/a.gpkg", "set/labels"), ("cover.onnx", "set")],
)
def test_land_cover_classes_are_paired_by_name(rsnas, names, prediction, truth):
    segment_cover(rsnas, names)
    command = ("evaluate", prediction, "--truth", truth, "--classes")
    for classes in ("water=10,forest=20", "Forest=20,water=10"):
        assert rsnas(*command, classes).record["iou"] == dict.fromkeys(names, 1)
    assert "'sand', which" in rsnas(*command, "water=10,sand=30").error


def test_ground_truth_whose_classes_cannot_be_told_is_refused(rsnas):
    values = segment_cover(rsnas, ("water", "forest"))
    values[-9:] = 30
    command = ("evaluate", "out", "--truth", write_raster(Path("truth.tif"), values))
    assert "(30) that no predicted class has" in rsnas(*command).error
    assert rsnas(*command, "--classes", "water=10,forest=20").record["mean_iou"] == 1
    polygons = write_polygons(Path("water.gpkg"), [ground_box(0, 0, 64, 16)])
    assert "--label-field" in rsnas("evaluate", "out", "--truth", polygons).stderr
