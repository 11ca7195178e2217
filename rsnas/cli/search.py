from collections.abc import Iterable
from typing import Annotated

from typer import Option

from rsnas.cli import learning, options, parsing
from rsnas.cli.output import report
from rsnas.nets.genotype import Space
from rsnas.records import Progress, Record
from rsnas.search.spaces import MethodName, Plan
from rsnas.training.recipes import Adjustments


def search(
    dataset: options.Dataset,
    output: options.OutputFolder,
    time: options.Time = None,
    epochs: options.Epochs = None,
    max_params: Annotated[
        int | None,
        Option(
            parser=parsing.count,
            metavar="N",
            help="The most parameters that the net may have.  [default: 250k; paper: 210k]",
        ),
    ] = None,
    max_latency: Annotated[
        float | None,
        Option(
            parser=parsing.positive,
            metavar="MS",
            help="Milliseconds of one core per megapixel.  [default: 1.5 times the starter's; "
            "paper: any]",
        ),
    ] = None,
    space: Annotated[
        Space, Option(help="fast is built for speed; paper is the published one, for a GPU.")
    ] = "fast",
    method: Annotated[
        MethodName, Option(help="RBPC-NAS, one of its two ablations, or its baseline.")
    ] = "rbpc",
    gamma: Annotated[
        float | None,
        Option(min=0, max=100, metavar="X", help="paper: how much computation is charged for."),
    ] = None,
    kind: options.Kind = None,
    classes: options.Classes = None,
    resolution: options.DeclaredResolution = None,
    recipe: learning.Recipe = "quick",
    batch_size: learning.BatchSize = None,
    crop_size: learning.CropSize = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    resume: learning.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Find a small, fast architecture that suits a dataset.

    \b
    Examples:
      rsnas search tiles/ --time 10m --max-params 250k -o search/
      rsnas search whu/ --space paper --recipe paper --resume -o search/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.search import search
        from rsnas.datasets.classes import LabelSpec
        from rsnas.training.learning import Learning

        plan = Plan(space, method, max_params, max_latency, gamma)
        labels, adjustments = LabelSpec.parse(kind, classes), Adjustments(batch_size, crop_size)
        how = Learning(time, epochs, seed, device, labels, resolution, recipe, adjustments, resume)
        return filter(None, [search(dataset, output, plan, how, overwrite, progress)])

    report(dataset, work)
