"""finetune, on a town where the model finds the red houses and misses the blue ones."""

import shutil
from pathlib import Path

import geopandas
import numpy as np
import pandas
import pytest
import shapely

from rsnas import api
from tests.helpers.builders import (
    LEFT,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    write_house_set,
    write_polygons,
    write_raster,
)

HEIGHT, WIDTH = 256, 768
PLOTS = street_plan(HEIGHT, WIDTH)
# The number of plots in a row is even, so a period of 5 mixes the kinds in both directions.
BLUE = PLOTS[::5]
EMPTY = PLOTS[2::5]
RED = [plot for plot in PLOTS if plot not in BLUE + EMPTY]


def west(boxes):
    return [box for box in boxes if box[2] < WIDTH // 2]


def east(boxes):
    return [box for box in boxes if box[0] > WIDTH // 2]


def draw_town():
    pixels = draw_houses(HEIGHT, WIDTH, RED)
    pixels[2] = draw_houses(HEIGHT, WIDTH, BLUE)[0]
    return pixels + np.random.default_rng(0).integers(0, 20, pixels.shape, np.uint8)


def write_boxes(name, boxes, **options):
    return write_polygons(Path(name), [ground_box(*box) for box in boxes], **options)


def write_points(name, boxes, **options):
    return write_polygons(Path(name), [ground_box(*box).centroid for box in boxes], **options)


def found(rsnas, model, *kinds):
    """Return the fraction of each list of boxes that a model finds in the east of town.tif."""
    record = rsnas("segment", "town.tif", "-m", model, "--overwrite", "-o", "found").record
    mask = read_band(record["mask"])
    return [np.mean([mask[t:b, l:r].mean() for l, t, r, b in east(boxes)]) for boxes in kinds]  # noqa: E741


@pytest.fixture
def scene():
    return write_raster(Path("town.tif"), draw_town())


@pytest.fixture(scope="module")
def int8(rsnas, run, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "int8.onnx"
    options = ("--precision", "int8", "--halo", 32, "--upsample-to", 0.5, "--description", "Credit")
    assert rsnas("export", run, *options, "-o", path).record
    return path


def test_labels_of_the_west_mend_the_east_and_the_model_runs_as_its_start(rsnas, scene, int8):
    assert found(rsnas, int8, BLUE)[0] < 0.1
    houses = west(RED + BLUE)
    # Each round lies within the other's hull, and must not turn its buildings into background.
    rounds = write_boxes("1.gpkg", houses[::2]), write_boxes("2.geojson", houses[1::2], to_crs=4326)
    labels = ("--labels", rounds[0], "--labels", rounds[1])
    record = rsnas(
        "finetune", scene, *labels, "-m", int8, "--epochs", 200, "-o", "new/town.onnx"
    ).record
    assert (record["outcome"], record["labelled"]) == ("improved", len(houses))
    assert record["after"]["building_iou"] > record["before"]["building_iou"] + 0.1
    red, blue = found(rsnas, "new/town.onnx", RED, BLUE)
    assert min(red, blue) > 0.6
    before, after = (rsnas("info", model).record for model in (int8, "new/town.onnx"))
    for key in ("precision", "halo", "imagery", "description", "parameters"):
        assert after[key] == before[key]
    assert [path.name for path in Path("new").iterdir()] == ["town.onnx"]


def test_corrections_on_chips_mend_the_rest_and_spare_what_was_not_touched(rsnas, scene, run):
    for left in range(0, WIDTH, 208):  # these cut through houses
        chip = draw_town()[..., left : left + 208]
        write_raster(Path(f"chips/{left}.tif"), chip, transform=north_up(left=LEFT + left / 2))
    missed = write_boxes("missed.gpkg", west(BLUE))
    wrong = write_points("wrong.shp", west(EMPTY), to_crs=3857)
    record = api.finetune("chips", "town.onnx", run, add=missed, remove=[wrong], epochs=200)
    assert (record.added, record.removed) == (len(west(BLUE)), len(west(EMPTY)))
    assert (record.outcome, record.scenes, record.labelled_scenes) == ("improved", 4, 2)
    assert min(found(rsnas, "town.onnx", RED, BLUE)) > 0.6


def test_a_mosaic_of_grey_16_bit_sheets_tunes_the_bundled_model(rsnas):
    pixels = draw_houses(128, 256, street_plan(128, 256))[0] * np.uint16(9)
    write_raster(Path("sheets/a.tif"), pixels[:, :128])
    write_raster(Path("sheets/b.tif"), pixels[:, 128:], transform=north_up(left=LEFT + 64))
    labels = write_boxes("houses.gpkg", street_plan(128, 256))
    options = ("--mosaic", "--labels", labels, "--epochs", 2)
    record = rsnas("finetune", "sheets", *options, "-o", "a.onnx").record
    assert (record["teacher"], record["sheets"], record["labelled"]) == ("buildings-large", 2, 32)
    assert "stretched" in record
    start, tuned = (rsnas("info", model).record for model in ("buildings", "a.onnx"))
    assert (tuned["precision"], tuned["halo"]) == (start["precision"], start["halo"])


def test_labels_of_only_the_missed_buildings_are_taken_as_additions(rsnas, scene, model):
    missed = write_boxes("missed.gpkg", west(BLUE))
    record = rsnas(
        "finetune", scene, "--labels", missed, "-m", model, "--epochs", 20, "-o", "a.onnx"
    ).record
    assert "taken as --add" in record["warning"]
    assert found(rsnas, "a.onnx", RED)[0] > 0.8


def test_labels_that_teach_nothing_leave_the_model_as_it_was(rsnas, town, model):
    layer = rsnas("segment", town / "town.tif", "-m", model, "--shape", "raw", "-o", "out").record
    options = ("--labels", layer["vectors"], "-m", model, "--epochs", 2)
    record = rsnas("finetune", town / "town.tif", *options, "-o", "a.onnx").record
    assert (record["outcome"], record["after"]) == ("no_gain", record["before"])
    assert "no gain" in record["warning"]
    assert Path("a.onnx").read_bytes() == model.read_bytes()


def edit(path):
    """Delete two buildings, move one, shorten one, and draw one, as QGIS would."""
    layer = geopandas.read_file(path, layer=0)
    left, bottom, right, top = layer.geometry[7].bounds
    layer.loc[7, "geometry"] = shapely.box(left, bottom, right - 1, top)
    layer.loc[9, "geometry"] = shapely.affinity.translate(layer.geometry[9], 0, -8)
    drawn = geopandas.GeoDataFrame(geometry=[ground_box(0, 0, 5, 5)], crs=layer.crs)
    Path(path).unlink()
    pandas.concat([layer.drop([1, 4]), drawn]).to_file(path)


@pytest.mark.parametrize("is_in_place", [True, False])
def test_the_edits_of_a_layer_are_found(rsnas, town, model, stub, is_in_place):
    scene = town / "town.tif"
    aoi = write_boxes("aoi.gpkg", [(0, 0, 384, 128)])
    options = ("-m", stub, "--aoi", aoi, "--zones", aoi) if is_in_place else ("-m", model)
    edit(rsnas("segment", scene, *options, "-o", "out/roofs.gpkg").record["vectors"])
    layer = "out" if is_in_place else shutil.copy("out/roofs.gpkg", "copy.gpkg")
    record = rsnas("finetune", scene, "--edited", layer, "-m", model, "-o", "a.onnx").record
    # The moved building counts on both sides. The sliver of the shortened one does not.
    assert (record["added"], record["removed"]) == (3, 3)
    assert record["outcome"] == "too_few_labels"
    assert Path("a.onnx").read_bytes() == model.read_bytes()


def test_the_slivers_of_redrawn_buildings_are_no_deletions(rsnas, town, model):
    scene = town / "town.tif"
    layer = geopandas.read_file(rsnas("segment", scene, "-m", model, "-o", "out").record["vectors"])
    layer.loc[:7, "geometry"] = layer.geometry[:8].buffer(-0.5)
    layer.to_file("redrawn.gpkg")
    options = ("--edited", "redrawn.gpkg", "-m", model, "--epochs", 1)
    record = rsnas("finetune", scene, *options, "-o", "a.onnx").record
    assert (record["added"], record["removed"]) == (8, 0)


def test_buildings_that_other_options_left_out_are_not_taken_as_deleted(rsnas, town, model):
    scene = town / "town.tif"
    aoi = write_boxes("aoi.gpkg", [(0, 0, 384, 128)])
    Path(rsnas("segment", scene, "-m", model, "--aoi", aoi, "-o", "out").record["mask"]).unlink()
    outcome = rsnas("finetune", scene, "--edited", "out/town.gpkg", "-m", model, "-o", "a.onnx")
    assert "its mask is not beside it" in outcome.error


def test_a_land_cover_model_learns_from_label_images(rsnas, scene):
    classes = ("--classes", "field,roof", "--crop-size", 64)
    assert rsnas(
        "train", write_house_set(Path("set")), *classes, "--epochs", 15, "-o", "run"
    ).record
    mask = write_raster(
        Path("mask.tif"), (draw_houses(HEIGHT, WIDTH, PLOTS)[0] > 120).view(np.uint8)
    )
    options = ("-m", "run", "--epochs", 80, "-o", "a.onnx")
    assert rsnas("finetune", scene, "--add", mask, *options).code == 2
    record = rsnas("finetune", scene, "--labels", mask, *options).record
    assert record["after"]["mean_iou"] > record["before"]["mean_iou"]


def test_bad_input_is_refused_and_nothing_is_written(rsnas, scene, model):
    def finetune(*arguments, output="new/a.onnx"):
        return rsnas("finetune", scene, *arguments, "-m", model, "-o", output)

    houses = write_boxes("houses.gpkg", BLUE)
    far = [(5000, 5000, 5020, 5020)]
    assert finetune().code == finetune("--add", houses, "--labelled-area", houses).code == 2
    assert "outline" in finetune("--add", write_points("points.gpkg", BLUE)).error
    assert "right CRS" in finetune("--add", houses, "--remove", write_points("far.gpkg", far)).error
    assert "right CRS" in finetune("--labels", write_boxes("away.gpkg", far)).error
    assert "replace the input" in finetune("--add", houses, "--overwrite", output=model).error
    chips = [write_raster(Path(f"{name}.png"), draw_town()[:, :64, :64], None) for name in "ab"]
    in_pixels = write_polygons(Path("c.geojson"), [shapely.box(6, 6, 26, 122)], crs=4326)
    assert (
        "name it after"
        in rsnas("finetune", *chips, "--add", in_pixels, "-m", model, "-o", "a.onnx").error
    )
    assert not Path("new").exists()
