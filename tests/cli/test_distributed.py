"""train and search as two processes under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.processes import finish

SMALL = ("--crop-size", "32", "--batch-size", "4")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def record_of(process):
    code, records, errors = finish(process)
    assert code == 0, errors
    (record,) = records
    return record


def in_two_processes(*arguments):
    launcher = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    command = [sys.executable, "-m", *launcher, "--nproc-per-node=2", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return record_of(subprocess.Popen(command, env=ONE_THREAD, **pipes))


def test_two_ranks_divide_the_epochs_and_print_one_record(few_tiles):
    options = (*SMALL, "--epochs", 60, "-o", "run")
    record = in_two_processes("-m", "rsnas", "train", few_tiles, *options)
    assert (record["processes"], record["steps"]) == (2, 60 * 3 * 64**2 / (2 * 4 * 32**2))
    assert record["validation"]["building_iou"] > 0.7


def test_two_ranks_divide_the_teacher_predictions(few_tiles, run):
    """There are three tiles, so one rank is idle while the last is predicted."""
    options = (*SMALL, "--teacher", run, "--epochs", 60, "-o", "student")
    record = in_two_processes("-m", "rsnas", "train", few_tiles, *options)
    assert record["validation"]["building_iou"] > 0.7


def test_two_ranks_of_a_search_prune_to_the_same_weights(few_tiles):
    Path("spy.py").write_text(
        "import os, pathlib\n"
        "from rsnas.cli.main import main\n"
        "from rsnas.search.progressive import ProgressivePruning as Search\n"
        "ranked = Search.ranked\n"
        "def spy(self):\n"
        "    sums = [weights.sum().item() for weights in self.trainer.net.parameters()]\n"
        "    pathlib.Path(os.environ['RANK']).write_text(repr(sums))\n"
        "    return ranked(self)\n"
        "Search.ranked = spy\n"
        "main()\n"
    )
    options = ("--init", "starter", "--max-params", "100k", "--precision", "fp32", "--time", "3s")
    record = in_two_processes("spy.py", "search", few_tiles, *SMALL, *options, "-o", "search")
    assert (record["processes"], record["parameters"] <= 100_000) == (2, True)
    assert Path("0").read_text() == Path("1").read_text()


def test_two_ranks_of_the_papers_search_sample_and_prune_the_same_operations(few_tiles):
    """Each rank runs the command line, then writes what it drew and what it ended with."""
    Path("spy.py").write_text(
        "import atexit, os, pathlib\n"
        "from rsnas.cli.main import main\n"
        "from rsnas.search.paper.arch_params import ArchParams\n"
        "mix, seen = ArchParams.mix, []\n"
        "def spy(self, kind):\n"
        "    drawn = mix(self, kind)\n"
        "    if self.training:\n"
        "        seen.append((list(drawn.operations), self.logits.sum().item(), self.live.sum()))\n"
        "    return drawn\n"
        "ArchParams.mix = spy\n"
        "atexit.register(lambda: pathlib.Path(os.environ['RANK']).write_text(repr(seen)))\n"
        "main()\n"
    )
    options = ("--space", "paper", "--epochs", 4)
    record = in_two_processes("spy.py", "search", few_tiles, *SMALL, *options, "-o", "search")
    assert record["processes"] == 2
    assert "conv" in Path("0").read_text()
    assert Path("0").read_text() == Path("1").read_text()
