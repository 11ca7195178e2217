from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rsnas.cli import learning, options
from rsnas.cli.output import report
from rsnas.nets.registry import (
    DEFAULT_BACKBONE,
    DEFAULT_CLASSIFIER,
    DEFAULT_SEGMENTER,
    NAMED,
    Ablation,
)
from rsnas.nets.spec import Attention, Grouping, Permutation
from rsnas.records import Progress, Record
from rsnas.training.recipes import Adjustments


def train(
    dataset: Annotated[
        Path,
        Argument(help="The output of rsnas tile, images/ and labels/, or a folder per class."),
    ],
    output: options.OutputFolder,
    arch: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help=f"{', '.join(NAMED)}, timm:NAME, or a genotype from rsnas search.  "
            f"[default: {DEFAULT_SEGMENTER}, or {DEFAULT_CLASSIFIER} to classify]",
        ),
    ] = None,
    time: options.Time = None,
    epochs: options.Epochs = None,
    init: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Fine-tune a run, an ONNX model, or the bundled: buildings."),
    ] = None,
    teacher: Annotated[
        Path | None, Option(metavar="MODEL", help="Also learn from this run or ONNX model.")
    ] = None,
    pretrained: Annotated[
        bool, Option(help="Start a timm net from its published weights, which are downloaded.")
    ] = True,
    kind: options.Kind = None,
    classes: options.Classes = None,
    resolution: options.DeclaredResolution = None,
    recipe: learning.Recipe = "quick",
    batch_size: learning.BatchSize = None,
    crop_size: learning.CropSize = None,
    learning_rate: learning.LearningRate = None,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help=f"DenseASPP: its timm encoder.  [default: {DEFAULT_BACKBONE}]"),
    ] = None,
    attention: Annotated[Attention | None, Option(help="DenseASPP: which, in what order.")] = None,
    attention_in_blocks: Annotated[
        bool | None, Option("--attention-in-blocks", help="DenseASPP: in every block, not once.")
    ] = None,
    grouping: Annotated[
        Grouping | None, Option(help="DenseASPP: which convolutions are grouped.")
    ] = None,
    permutation: Annotated[
        Permutation | None, Option(help="DenseASPP: the order of channels between groups.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    resume: learning.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a net, and keep the weights that validate best.

    \b
    Examples:
      rsnas train tiles/ --arch search/best.json --time 10m -o run/
      rsnas train tiles/ --init buildings --time 3m -o run/
      rsnas train gid/ --classes gid5 --arch attention-denseaspp -o run/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.train import train
        from rsnas.datasets.classes import LabelSpec
        from rsnas.training.learning import Learning, Student

        ablation = Ablation(backbone, attention, attention_in_blocks, grouping, permutation)
        student = Student(arch, ablation, pretrained, init, teacher)
        labels = LabelSpec.parse(kind, classes)
        adjustments = Adjustments(batch_size, crop_size, learning_rate)
        how = Learning(time, epochs, seed, device, labels, resolution, recipe, adjustments, resume)
        return filter(None, [train(dataset, output, student, how, overwrite, progress)])

    report(dataset, work)
