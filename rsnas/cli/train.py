from collections.abc import Iterable
from typing import Annotated

from typer import Option

from rsnas.batch import Record
from rsnas.cli import options, parsing
from rsnas.cli.report import report
from rsnas.nets.named import DEFAULT_ARCHITECTURE
from rsnas.progress import Progress
from rsnas.training.recipe import Recipe


def train(
    dataset: options.Dataset,
    output: options.OutputFolder,
    arch: Annotated[
        str,
        Option(metavar="NAME|FILE", help="A named architecture, or a genotype from rsnas search."),
    ] = DEFAULT_ARCHITECTURE,
    time: options.Time = None,
    epochs: options.Epochs = None,
    kind: options.Kind = None,
    classes: options.Classes = None,
    resolution: options.DeclaredResolution = None,
    batch_size: Annotated[
        int, Option(min=2, metavar="N", help="Crops per step.")
    ] = Recipe.batch_size,
    crop_size: Annotated[
        int, Option(min=64, max=2048, metavar="PIXELS", help="Side of a crop; a multiple of 32.")
    ] = Recipe.crop_size,
    learning_rate: Annotated[
        float, Option(parser=parsing.positive, metavar="RATE", help="At its peak.")
    ] = Recipe.learning_rate,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Train a net, and keep the weights that validate best.

    \b
    Example:
      rsnas train tiles/ --arch search/best.json --time 10m -o run/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.datasets.classes import LabelOptions
        from rsnas.workflows.learning import Learning
        from rsnas.workflows.train import train

        labels, recipe = (
            LabelOptions.parse(kind, classes),
            Recipe(batch_size, crop_size, learning_rate),
        )
        learning = Learning(time, epochs, seed, device, labels, resolution, recipe)
        return [train(dataset, output, arch, learning, overwrite, progress)]

    report(dataset, work)
