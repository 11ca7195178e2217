"""rsnas train on small synthetic datasets."""

import logging

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from rsnas import api
from tests.helpers.builders import draw_houses, read_band, street_plan, write_raster

QUICK = ("--epochs", 2, "--crop-size", 64)


def write_folder(folder, convert=lambda pixels: pixels, count=6, **profile):
    """images/ and labels/ without georeferencing."""
    for index in range(count):
        pixels = np.roll(draw_houses(96, 80, street_plan(96, 80)), 5 * index, axis=2)
        write_raster(folder / f"images/{index}.tif", convert(pixels), None, **profile)
        write_raster(folder / f"labels/{index}.png", (pixels[0] > 120) * np.uint8(255), None)
    return folder


def test_a_trained_and_exported_model_finds_the_houses(rsnas, town, run, model):
    assert rsnas("segment", town / "town.tif", "-m", model, "-o", "out").record
    record = rsnas("evaluate", "out/town.gpkg", "--truth", town / "houses.gpkg").record
    assert record["iou"]["building"] > 0.85
    assert record["objects"]["f1"] > 0.95
    assert Image.open(run / "curves.png").width > 300


def test_the_best_checkpoint_is_kept_and_its_export_scores_the_same(rsnas, tiles, run, model):
    log = np.genfromtxt(run / "log.csv", delimiter=",", names=True)
    stored = rsnas("info", run).record["scores"]
    assert log["loss"][-1] < log["loss"][0] / 2
    assert stored["score"] >= log["score"].max() - 1e-4
    exported = rsnas("evaluate", model, "--truth", tiles, "--no-polygons").record
    assert exported["iou"]["building"] == pytest.approx(stored["building_iou"], abs=0.005)


def test_the_same_seed_and_epochs_give_the_same_weights(rsnas, tiles):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert rsnas("train", tiles, *QUICK, "--seed", seed, "-o", name).record
    a, b, c = (load_file(f"{name}/checkpoint.safetensors") for name in "abc")
    assert all((a[key] == b[key]).all() for key in a)
    assert (a["head.weight"] != c["head.weight"]).any()


def test_training_logs_the_dataset_the_recipe_the_precision_and_each_validation(few_tiles, caplog):
    with caplog.at_level(logging.INFO, "rsnas"):
        api.train(few_tiles, output="run", epochs=1, crop_size=64)
    for text in ("3 train images", '"rotation_prob": 0.7', "float", "validation building_iou"):
        assert text in caplog.text


def test_training_on_plain_folders_never_reads_the_test_split(rsnas, tmp_path):
    write_folder(tmp_path / "set/train")
    (write_folder(tmp_path / "set/test") / "labels/0.png").write_text("not an image")
    assert rsnas("train", "set", "--time", "3s", "--resolution", 0.3, "-o", "run").record["steps"]
    finest, coarsest = rsnas("info", "run").record["imagery"]["pixel_size"]
    assert 0.25 < finest < 0.3 < coarsest < 0.35


def test_a_nodata_collar_is_left_out_of_the_band_statistics(rsnas, tmp_path):
    def collared(pixels):
        return np.where(
            np.arange(80) < 30, 0, np.full_like(pixels, 100) + np.uint8([[[0]], [[1]], [[2]]])
        )

    assert rsnas(
        "train", write_folder(tmp_path / "set", collared, nodata=0), *QUICK, "-o", "run"
    ).record
    assert rsnas("info", "run").record["mean"] == [100, 101, 102]


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels[[0, 1, 2, 0, 0]].astype(np.uint16) * 40,
        lambda pixels: pixels[:1] / np.float32(255),
    ],
)
def test_16_bit_and_float_imagery_is_learned_without_a_stretch(rsnas, tmp_path, convert):
    folder = write_folder(tmp_path / "set", convert)
    assert rsnas("train", folder, "--epochs", 60, "--crop-size", 64, "-o", "run").record
    assert rsnas("export", "run", "-o", "m.onnx").record
    record = rsnas("segment", folder / "images/0.tif", "-m", "m.onnx", "-o", "out").record
    assert "stretched" not in record
    scores = rsnas("evaluate", "out/0.mask.tif", "--truth", folder / "labels").record
    assert scores["iou"]["building"] > 0.8


def test_land_cover_is_trained_exported_and_evaluated(rsnas, tmp_path):
    folder = write_folder(tmp_path / "set")
    classes = ("--classes", "field,roof")
    assert rsnas("train", folder, *classes, "--epochs", 60, "--crop-size", 64, "-o", "run").record
    assert rsnas("export", "run", "-o", "m.onnx").record
    assert rsnas("evaluate", "m.onnx", "--truth", folder).record["iou"]["roof"] > 0.8


def test_a_mismatched_label_fails_training_in_one_line(rsnas, tmp_path):
    folder = write_folder(tmp_path / "set")
    write_raster(folder / "labels/3.png", np.zeros((9, 9), np.uint8), None)
    assert "9 x 9" in rsnas("train", folder, *QUICK, "-o", "run").error
    assert "images/" in rsnas("train", folder / "labels", *QUICK, "-o", "run").error


def test_an_earlier_run_is_not_replaced_without_overwrite(rsnas, tiles, run):
    assert "--overwrite" in rsnas("train", tiles, *QUICK, "-o", run).error


def test_masks_of_0_1_and_of_0_255_can_share_a_folder(rsnas, stub, tmp_path):
    folder = write_folder(tmp_path / "set")
    write_raster(folder / "labels/0.png", read_band(folder / "labels/0.png") // 255, None)
    record = rsnas("evaluate", stub, "--truth", folder).record
    assert record["objects"]["hits"] == record["objects"]["truth"] >= 6 * 6
