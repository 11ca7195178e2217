"""--resume of train and search, after they were killed, stopped or finished."""

import json
import os
import random
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file

from rsnas.training.resume import ResumeState
from tests.helpers.builders import write_house_set
from tests.helpers.processes import finish, start

SMALL = ("--crop-size", "32", "--batch-size", "4")
FP32 = ("--precision", "fp32")


def assert_same_weights(one, other):
    one, other = (load_file(f"{run}/checkpoint.safetensors") for run in (one, other))
    assert all((one[name] == other[name]).all() for name in one)


# Saves at every step, so that the signal may well land in a write, and waits for it if need be.
KILLED = """
import itertools, os, signal, threading, time
from rsnas.training.resume import ResumeState
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
keep, steps = ResumeState.keep, itertools.count()
def keep_until_killed(self, state):
    self._next_save = 0
    step = next(steps)
    if step == {step}:
        threading.Timer({delay}, os.kill, (os.getpid(), {signal})).start()
    keep(self, state)
    if step == {step} + 15:
        time.sleep(600)
ResumeState.keep = keep_until_killed
"""


def test_a_training_killed_at_random_resumes_to_the_weights_of_an_uninterrupted_one(
    rsnas, few_tiles
):
    command = ("train", few_tiles, *SMALL, "--epochs", 45)
    draw = random.Random(0)
    whole = rsnas(*command, "-o", "whole").record
    threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for number in (signal.SIGKILL, signal.SIGINT):
        moment = {"step": draw.randrange(40, 50), "delay": draw.uniform(0, 0.6)}
        prelude = KILLED.format(**moment, signal=int(number))
        process = start(*command, "--resume", "-o", "broken", prelude=prelude, env=threads)
        code, _, errors = finish(process)
        assert (code, errors) in ((-signal.SIGKILL, ""), (130, ""))
    assert rsnas("info", "broken").record["type"] == "run"
    resumed = rsnas(*command, "--resume", "-o", "broken").record
    assert 0 < resumed["resumed_at_step"] < resumed["steps"] == whole["steps"]
    assert_same_weights("whole", "broken")


class StoppedError(Exception):
    pass


@pytest.fixture
def stop_and_resume(rsnas, monkeypatch):
    """Stop a command just after each of the given steps is saved, and resume it."""
    keep = ResumeState.keep

    def run(command, stops):
        steps = iter(range(10**6))

        def keep_and_stop(self, state):
            if next(steps) in stops:
                self._next_save = 0
                keep(self, state)
                raise StoppedError

        with monkeypatch.context() as patch:
            patch.setattr(ResumeState, "keep", keep_and_stop)
            for _ in stops:
                with pytest.raises(StoppedError):
                    rsnas(*command, "--resume", "-o", "broken")

    return run


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        (("--epochs", 20, "--init", "starter", "--max-params", "60k", *FP32), (3, 8, 12, 28, 40)),
        (("--epochs", 3, "--space", "paper"), (4,)),
    ],
)
def test_a_search_stopped_in_any_stage_resumes_to_the_same_results(
    rsnas, few_tiles, stop_and_resume, monkeypatch, options, stops
):
    monkeypatch.setattr("rsnas.search.stages._MIN_STAGE_STEPS", 1)  # for a stage on the way
    command = ("search", few_tiles, *SMALL, *options)
    assert rsnas(*command, "-o", "whole").record
    stop_and_resume(command, stops)
    assert not Path("broken/best.json").exists()
    assert rsnas(*command, "--resume", "-o", "broken").record["resumed"]

    def results(folder):
        report = json.loads(Path(folder, "report.json").read_text())
        texts = [Path(folder, name).read_text() for name in ("best.json", "rounds.json")]
        return texts, [entry["scores"] for entry in report]

    assert results("broken") == results("whole")


def test_a_net_with_pruning_and_dropout_resumes_to_the_same_weights(
    rsnas, few_tiles, stop_and_resume
):
    net = ("--arch", "attention-denseaspp", "--backbone", "test_efficientnet", "--no-pretrained")
    command = ("train", few_tiles, *SMALL, *net, "--epochs", 5)
    assert rsnas(*command, "-o", "whole").record
    stop_and_resume(command, (7,))
    assert rsnas(*command, "--resume", "-o", "broken").record["resumed_at_step"] == 7
    assert_same_weights("whole", "broken")


def test_a_run_resumes_only_when_asked_and_with_its_own_settings(rsnas, few_tiles, stop_and_resume):
    command = ("train", few_tiles, *SMALL, "--epochs", 3, "--learning-rate", 0.01)
    stop_and_resume(command, (3,))
    assert "--resume" in rsnas(*command, "-o", "broken").error
    changed = rsnas(*command, "--learning-rate", 0.02, "--resume", "-o", "broken")
    assert "learning rate 0.01, not 0.02" in changed.error
    assert rsnas(*command, "--resume", "-o", "broken").record["status"] == "ok"
    assert rsnas(*command, "--resume", "-o", "broken").record["status"] == "skipped"


def test_a_finished_run_is_skipped_only_with_the_same_data_and_its_checkpoint(rsnas, tmp_path):
    command = ("train", write_house_set(tmp_path / "set", 4, 64), *SMALL, "--epochs", 1, "--resume")
    assert rsnas(*command, "-o", "run").record
    Path("run/checkpoint.safetensors").unlink()
    assert rsnas(*command, "-o", "run").record["status"] == "ok"
    write_house_set(tmp_path / "set", 4, 64, labelled_share=0.5)
    assert "another dataset" in rsnas(*command, "-o", "run").error


def test_a_resume_file_of_a_later_version_asks_for_an_upgrade(rsnas, few_tiles):
    Path("run").mkdir()
    torch.save({"format": "rsnas resume state", "version": 2}, "run/resume.pt")
    assert "upgrade rsnas" in rsnas("train", few_tiles, "--resume", "-o", "run").error


def test_code_in_a_resume_file_is_never_executed(rsnas, few_tiles):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    Path("run").mkdir()
    torch.save(Intruder(), "run/resume.pt")
    assert "resume.pt: not an" in rsnas("train", few_tiles, "--resume", "-o", "run").error
    assert not Path("executed").exists()


def test_training_on_a_full_disk_fails_in_one_line_and_leaves_no_partial_file(few_tiles):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    process = start("train", few_tiles, *SMALL, "--epochs", 1, "-o", "run", preexec_fn=limit_files)
    _, (record,), errors = finish(process)
    assert record["status"] == "failed"
    assert len(errors.splitlines()) == 1
    assert not list(Path("run").glob("*"))
