"""Datasets, genotypes, runs and models that earlier releases stored still work."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"
SMALL_STEPS = ("--crop-size", 32, "--batch-size", 4)


@pytest.mark.parametrize(
    ("archive", "parameters", "iou"),
    [("version-1.zip", 2288, 0.87172), ("release-0.4.0.zip", 2684, 0.70673)],
)
def test_a_stored_dataset_genotype_run_and_model_work_as_they_did(rsnas, archive, parameters, iou):
    shutil.unpack_archive(STORED / archive)
    assert rsnas("info", "genotype.json").record["parameters"] == parameters
    assert rsnas("export", "run", "-o", "again.onnx").record
    for model in sorted(Path().glob("*.onnx")):
        scores = rsnas("evaluate", model, "--truth", "tiles", "--no-polygons").record
        assert scores["iou"]["building"] == pytest.approx(iou, abs=0.005)
    options = ("--epochs", 1, "--crop-size", 32)
    assert rsnas("train", "tiles", "--init", "run", *options, "-o", "tuned").record


def test_a_compact_model_of_0_4_0_can_be_fine_tuned(rsnas):
    shutil.unpack_archive(STORED / "release-0.4.0.zip")
    command = ("train", "tiles", "--init", "compact.onnx", "--epochs", 1, *SMALL_STEPS)
    assert rsnas(*command, "-o", "tuned").record["parameters"] == 2684


def test_a_finished_run_of_0_4_0_is_skipped_with_its_record(rsnas):
    shutil.unpack_archive(STORED / "release-0.4.0.zip")
    command = ("train", "tiles", "--arch", "genotype.json", "--epochs", 200, *SMALL_STEPS)
    record = rsnas(*command, "--resume", "-o", "run").record
    assert (record["status"], record["steps"], record["best_step"]) == ("skipped", 200, 50)


def test_a_stopped_run_of_0_4_0_resumes(rsnas):
    shutil.unpack_archive(STORED / "release-0.4.0.zip")
    command = ("train", "tiles", "--arch", "genotype.json", "--epochs", 300, *SMALL_STEPS)
    record = rsnas(*command, "--resume", "-o", "stopped").record
    assert (record["resumed_at_step"], record["steps"]) == (200, 300)
    # Release 0.4.0 itself went on to 0.94.
    assert record["validation"]["building_iou"] > 0.85


def test_a_finished_search_of_0_4_0_is_skipped_with_its_record(rsnas):
    shutil.unpack_archive(STORED / "release-0.4.0.zip")
    command = ("search", "tiles", "--epochs", 4, "--max-params", "20k", "--max-latency", 1000)
    record = rsnas(*command, *SMALL_STEPS, "--resume", "-o", "search").record
    assert record["status"] == "skipped"
    assert record["parameters"] <= 20_000


def test_a_run_of_0_1_0_is_skipped_although_it_has_no_resume_state(rsnas):
    shutil.unpack_archive(STORED / "version-1.zip")
    record = rsnas("train", "tiles", "--epochs", 1, "--resume", "-o", "run").record
    assert (record["status"], record["best_step"]) == ("skipped", 150)


def test_a_genotype_a_run_and_an_int8_model_of_version_3_work_as_they_did(rsnas):
    shutil.unpack_archive(STORED / "version-3.zip")
    assert rsnas("info", "genotype.json").record["parameters"] == 2664
    imagery = rsnas("info", "model.onnx").record["imagery"]
    assert (imagery["accepts_gray"], imagery["upsample_to"]) == (True, 0.6)
    assert rsnas("export", "run", "--precision", "fp32", "-o", "again.onnx").record
    for model, iou in (("model.onnx", 0.744), ("again.onnx", 0.786)):
        scores = rsnas("evaluate", model, "--truth", "tiles", "--no-polygons").record
        assert scores["iou"]["building"] == pytest.approx(iou, abs=0.01)
    command = ("train", "tiles", "--init", "model.onnx", "--epochs", 1, *SMALL_STEPS)
    assert rsnas(*command, "-o", "tuned").record


def test_a_search_a_blueprint_and_a_model_of_pruned_nets_work_as_they_did(rsnas):
    shutil.unpack_archive(STORED / "version-3.zip")  # for its tiles
    shutil.unpack_archive(STORED / "version-4.zip")
    assert rsnas("info", "search").record["parameters"] == 10_352
    assert rsnas("info", "blueprint.json").record["parameters"] == 10_566
    assert rsnas("export", "search", "--precision", "fp32", "-o", "again.onnx").record
    for model in ("pruned.onnx", "again.onnx"):
        scores = rsnas("evaluate", model, "--truth", "tiles", "--no-polygons").record
        assert scores["iou"]["building"] == pytest.approx(0.997, abs=0.01)
    command = ("train", "tiles", "--init", "pruned.onnx", "--epochs", 1, *SMALL_STEPS)
    assert rsnas(*command, "-o", "tuned").record
