"""No training loses the net of another, and none starts on a GPU that cannot run it."""

import shutil
from pathlib import Path

import pytest
import torch

from rsnas.training.device import choose_device
from rsnas.training.run_folder import RunFolder
from tests.helpers.processes import finish, start

SMALL = ("--crop-size", 32, "--batch-size", 4, "--epochs", 2)
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture
def earlier(run):
    """Copy a finished run to `run/`, and return its checkpoint's bytes."""
    shutil.copytree(run, "run")
    return (run / CHECKPOINT).read_bytes()


def test_a_diverged_run_leaves_the_earlier_net_in_place(rsnas, few_tiles, earlier):
    options = (*SMALL, "--learning-rate", 1e30, "--overwrite")
    assert "diverged" in rsnas("train", few_tiles, *options, "-o", "run").error
    assert Path("run", CHECKPOINT).read_bytes() == earlier


def test_the_earlier_net_outlives_stopped_runs_until_one_finishes(
    rsnas, few_tiles, earlier, monkeypatch
):
    update = RunFolder.update

    def update_and_stop(*arguments):
        update(*arguments)
        raise KeyboardInterrupt

    command = ("train", few_tiles, *SMALL, "-o", "run")
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "update", update_and_stop)
        for _ in range(2):
            assert rsnas(*command, "--overwrite").code == 130
    assert Path("run/replaced-run", CHECKPOINT).read_bytes() == earlier
    assert rsnas("export", "run/replaced-run", "-o", "m.onnx").record

    assert rsnas(*command, "--resume").record["status"] == "ok"
    assert not Path("run/replaced-run").exists()


def test_a_second_run_into_a_busy_folder_is_refused(rsnas, few_tiles, monkeypatch):
    command = ("train", few_tiles, *SMALL, "--overwrite", "-o", "run")
    update = RunFolder.update
    others = []

    def start_another(*arguments):
        others.append(finish(start(*command)))
        update(*arguments)

    monkeypatch.setattr(RunFolder, "update", start_another)
    assert rsnas(*command).record
    ((code, _, errors),) = others
    assert code == 1
    assert "another run is writing to it" in errors


def test_a_gpu_without_kernels_in_torchs_build_is_not_used(rsnas, few_tiles, monkeypatch):
    ones = torch.ones

    def ones_except_on_cuda(*size, **options):
        if str(options.get("device")).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available")
        return ones(*size, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", ones_except_on_cuda)
    assert choose_device("auto").type == "cpu"
    outcome = rsnas("train", few_tiles, *SMALL, "--device", "cuda", "-o", "run")
    assert "no kernel image" in outcome.error
