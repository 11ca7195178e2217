"""rsnas train on several datasets."""

from pathlib import Path

import numpy as np
import pytest

from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.mixture import open_mixture
from rsnas.nets.registry import find_architecture
from rsnas.training.recipes import FLIPS, segmentation_recipe
from rsnas.training.tasks import Segmentation
from tests.helpers.builders import write_house_set, write_raster

BRIEF = ("--epochs", 1, "--crop-size", 32)


def write_sets(*names, **options):
    return [write_house_set(Path(name), count=4, side=64, **options) for name in names]


def write_flat_set(name, value, count, label=255):
    """Write images of one value, whose left half has the label."""
    for index in range(count):
        labels = np.tile(np.repeat(np.uint8([label, 0]), 16), (32, 1))
        write_raster(Path(name, f"images/{index}.tif"), np.full((3, 32, 32), value, "u1"), None)
        write_raster(Path(name, f"labels/{index}.png"), labels, None)
    return Path(name)


def test_a_net_learns_the_roofs_of_each_dataset(rsnas):
    red = write_house_set(Path("red"))
    green = write_house_set(Path("green"), bands=(1, 0, 2))
    assert rsnas("train", red, green, "--epochs", 25, "--crop-size", 64, "-o", "run").record
    assert rsnas("export", "run", "-o", "m.onnx").record
    for dataset in (red, green):
        assert rsnas("evaluate", "m.onnx", "--truth", dataset).record["iou"]["building"] > 0.8
    assert rsnas("info", "run").record["provenance"]["dataset"] == "red, green"


@pytest.mark.parametrize(("weights", "dark_share"), [(None, 0.25), ((3, 1), 0.75)])
def test_weights_are_shares_of_the_crops_and_val_is_never_trained_on(weights, dark_share):
    datasets = [write_flat_set("dark", 50, count=2), write_flat_set("bright", 150, count=6)]
    held_out = write_flat_set("held-out", 250, count=3)
    mixture = open_mixture(datasets, LabelSpec(), weights=weights, validation=held_out)
    recipe = segmentation_recipe(find_architecture("starter"), "quick")
    recipe = recipe.replace(crop_size=32, batch_size=1000, augmentation=FLIPS)
    task = Segmentation(mixture, recipe, Path(), lambda *_: None)

    images, _ = task.batch(seed=0, number=0)
    values = (images[:, 0, 0, 0] * task.card.std[0] + task.card.mean[0]).round().numpy()
    assert set(values) == {50, 150}
    assert np.mean(values == 50) == pytest.approx(dark_share, abs=0.04)
    assert [example.pixels.max() for example in task.val_examples] == [250] * 3


def test_the_model_takes_the_pixel_sizes_of_every_dataset(rsnas, tiles):
    fine, coarse, held_out = write_sets("fine", "coarse", "held-out")
    options = ("--resolution", "0.2,2,0.3", "--val", held_out, *BRIEF)
    assert rsnas("train", fine, tiles, coarse, *options, "-o", "run").record
    assert rsnas("info", "run").record["imagery"]["pixel_size"] == [0.18, 2.22]


def test_datasets_that_do_not_go_together_are_refused(rsnas, tiles):
    (plain,) = write_sets("plain")
    cover = write_flat_set("cover", 50, count=4)
    write_raster(cover / "labels/0.png", np.full((32, 32), 7, np.uint8), None)
    options = (*BRIEF, "-o", "run")
    assert "plain: its pixel size is unknown" in rsnas("train", tiles, plain, *options).error
    assert "give all the same classes" in rsnas("train", plain, cover, *options).error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--weights", "1,2,3"), "one number for each"),
        (("--weights", "1,0"), "--weights"),
        (("--resolution", "1,2,3"), "one for each of a, b"),
        (("--val", "b"), "is trained on too"),
        (("--refine-labels",), "without --teacher"),
    ],
)
def test_options_that_do_not_fit_the_datasets_are_usage_errors(rsnas, options, message):
    outcome = rsnas("train", *write_sets("a", "b"), *options, *BRIEF, "-o", "run")
    assert outcome.code == 2
    assert message in outcome.stderr


def test_a_run_does_not_resume_with_other_weights(rsnas):
    command = ("train", *write_sets("a", "b"), *BRIEF, "--resume", "-o", "run")
    assert rsnas(*command, "--weights", "1,2").record["status"] == "ok"
    assert rsnas(*command, "--weights", "1,2").record["status"] == "skipped"
    assert "the run had weights" in rsnas(*command, "--weights", "2,1").error
