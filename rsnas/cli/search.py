from collections.abc import Iterable
from typing import Annotated

from typer import Option

from rsnas.batch import Record
from rsnas.cli import options, parsing
from rsnas.cli.report import report
from rsnas.progress import Progress


def search(
    dataset: options.Dataset,
    output: options.OutputFolder,
    time: options.Time = None,
    epochs: options.Epochs = None,
    max_params: Annotated[
        int,
        Option(
            parser=parsing.count, metavar="N", help="The most parameters that the net may have."
        ),
    ] = "250k",  # type: ignore[assignment]
    max_latency: Annotated[
        float | None,
        Option(
            parser=parsing.positive,
            metavar="MS",
            help="Milliseconds of one core per megapixel.  [default: 1.25 times the starter's]",
        ),
    ] = None,
    kind: options.Kind = None,
    classes: options.Classes = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Find a small, fast architecture that suits a dataset.

    \b
    Example:
      rsnas search tiles/ --time 10m --max-params 250k -o search/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.datasets.classes import LabelOptions
        from rsnas.workflows.learning import Learning
        from rsnas.workflows.search import search

        learning = Learning(time, epochs, seed, device, LabelOptions.parse(kind, classes))
        return [search(dataset, output, max_params, max_latency, learning, overwrite, progress)]

    report(dataset, work)
