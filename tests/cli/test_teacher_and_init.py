"""train with --init (fine-tuning) and with --teacher (knowledge distillation)."""

from pathlib import Path

import geopandas
import pytest
import rasterio
import torch

from rsnas.training.checkpoint import load_checkpoint
from rsnas.training.finetune import load_trained, net_from_checkpoint, recalibrate_bn
from tests.helpers.builders import write_house_set

BRIEF = ("--epochs", 1, "--crop-size", 64)


@pytest.mark.parametrize("start", ["run", "model"])
def test_one_epoch_of_fine_tuning_beats_one_from_scratch(rsnas, request, tiles, start):
    record = rsnas(
        "train", tiles, "--init", request.getfixturevalue(start), *BRIEF, "-o", "a"
    ).record
    scratch = rsnas("train", tiles, *BRIEF, "-o", "b").record
    assert record["validation"]["building_iou"] > 0.85 > scratch["validation"]["building_iou"]


def test_the_bundled_model_is_fine_tuned_by_name(rsnas, few_tiles):
    record = rsnas("train", few_tiles, "--init", "buildings", *BRIEF, "-o", "run").record
    assert record["architecture"] == "wide"
    assert rsnas("info", "run").record["provenance"]["init"].startswith("sha256:")


def test_the_net_rebuilt_from_onnx_predicts_as_its_checkpoint_does(run, model):
    images = torch.randn(8, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    net = load_trained(model).net
    recalibrate_bn(net, images)
    expected = load_checkpoint(run).net(images).sigmoid()
    torch.testing.assert_close(net(images).sigmoid(), expected, atol=1e-3, rtol=0)
    assert (net.train()(images).sigmoid() - expected).abs().mean() < 0.01


def test_fine_tuning_matches_bands_by_name_and_starts_new_ones_at_zero(run):
    source = load_checkpoint(run)
    image = torch.randn(1, 3, 32, 32)
    imagery = source.card.imagery.model_copy(update={"bands": ("nir", "blue", "green", "red")})
    net = net_from_checkpoint(source, source.card.model_copy(update={"imagery": imagery})).eval()
    reordered = torch.cat([torch.randn(1, 1, 32, 32), image.flip(1)], dim=1)
    torch.testing.assert_close(net(reordered), source.net(image), atol=1e-3, rtol=0)


def test_fine_tuning_takes_other_bands_and_classes(rsnas, model, tmp_path):
    folder = write_house_set(tmp_path / "set", bands=(0,))
    options = ("--classes", "field,roof", "--init", model, "--epochs", 10, "--crop-size", 64)
    assert rsnas("train", folder, *options, "-o", "run").record["validation"]["mean_iou"] > 0.7
    assert rsnas("info", "run").record["outputs"] == ["field", "roof"]


@pytest.mark.parametrize("teacher", ["run", "model"])
def test_distillation_teaches_the_buildings_that_the_labels_miss(rsnas, request, tmp_path, teacher):
    folder = write_house_set(tmp_path / "set", labelled_share=0.25)
    options = ("--teacher", request.getfixturevalue(teacher), "--epochs", 40, "--crop-size", 64)
    assert rsnas("train", folder, *options, "-o", "run").record
    net, _, card = load_checkpoint(Path("run"))
    with rasterio.open(folder / "images/0.tif") as raster:
        pixels = torch.from_numpy(raster.read()).float()
    mean, std = (torch.tensor(v)[:, None, None] for v in (card.mean, card.std))
    probs = net(((pixels - mean) / std)[None])[0, 0].sigmoid()
    assert probs[pixels[0] > 120].mean() > 0.45  # from the labels alone, about a quarter


def test_distillation_of_land_cover_outweighs_incomplete_labels(rsnas):
    options = ("--classes", "field,roof", "--epochs", 60, "--crop-size", 64, "--batch-size", 8)
    write_house_set(Path("sparse/train"), labelled_share=0.25)
    full = write_house_set(Path("sparse/val"))
    assert rsnas("train", full, *options, "-o", "large").record
    student = rsnas("train", "sparse", *options, "--teacher", "large", "-o", "student").record
    alone = rsnas("train", "sparse", *options, "-o", "alone").record
    assert student["validation"]["mean_iou"] > 0.8 > alone["validation"]["mean_iou"]


def test_an_unsuitable_teacher_or_init_model_is_refused(rsnas, tiles, run, model, stub, tmp_path):
    folder = write_house_set(tmp_path / "set", bands=(0,))
    assert "bands" in rsnas("train", folder, "--teacher", model, *BRIEF, "-o", "a").error
    cover = ("--classes", "a,b", "--teacher", run)
    assert "predicts building" in rsnas("train", folder, *cover, *BRIEF, "-o", "a").error
    assert (
        "does not record its architecture"
        in rsnas("train", tiles, "--init", stub, *BRIEF, "-o", "a").error
    )
    assert rsnas("train", tiles, "--init", run, "--arch", "starter", "-o", "a").code == 2
    assert rsnas("train", tiles, "--init", run, "-o", run, "--overwrite").code == 2


def test_a_start_that_training_cannot_beat_is_kept_with_its_card(rsnas, town, run):
    options = ("--precision", "fp32", "--halo", 48, "--upsample-to", 0.5)
    assert rsnas("export", run, *options, "-o", "start.onnx").record
    labels = ("--labels", town / "houses.gpkg", "--resolution", 0.25)
    assert rsnas("tile", town / "town.tif", *labels, "-o", "fine").record
    harmful = ("--init", "start.onnx", "--learning-rate", 1, *BRIEF)
    record = rsnas("train", "fine", *harmful, "-o", "run").record
    assert (record["best_step"], record["validation"]) == (0, record["validation_before"])
    assert "no gain" in record["warning"]
    assert rsnas("export", "run", "--precision", "fp32", "-o", "tuned.onnx").record["halo"] == 48
    start, tuned = (rsnas("info", name).record for name in ("start.onnx", "tuned.onnx"))
    assert tuned["imagery"] == start["imagery"]


def test_buildings_that_few_labels_leave_out_are_not_taught_as_background(rsnas, town, run):
    houses = geopandas.read_file(town / "houses.gpkg")
    houses[:100:5].to_file("some.gpkg")
    assert rsnas("tile", town / "town.tif", "--labels", "some.gpkg", "-o", "some").record
    record = rsnas(
        "train", "some", "--init", run, "--epochs", 40, "--crop-size", 64, "-o", "a"
    ).record
    assert "--add" in record["warning"]
    assert rsnas("segment", town / "town.tif", "-m", "a", "-o", "out").record["polygons"] == len(
        houses
    )
