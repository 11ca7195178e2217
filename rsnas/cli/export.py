from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rsnas.card import Precision
from rsnas.cli import options
from rsnas.cli.output import report
from rsnas.records import Progress, Record


def export(
    run: Annotated[Path, Argument(help="A run, a model, or the bundled one: buildings.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The .onnx file to write.")
    ],
    precision: Annotated[
        Precision,
        Option(help="The record gives the measured change in speed and score."),
    ] = "fp32",
    compact: Annotated[
        bool, Option("--compact", help="Halve the file, and still compute in fp32.")
    ] = False,
    description: Annotated[
        str, Option(metavar="TEXT", help="For the card: the data, its credit, the model's limits.")
    ] = "",
    tool: Annotated[
        Literal["rsnas", "deepness"], Option("--for", help="deepness is a plugin of QGIS.")
    ] = "rsnas",
    stac: Annotated[
        bool, Option("--stac", help="Also write <stem>.stac.json, a STAC MLM item.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a trained net as one self-contained ONNX file.

    \b
    Examples:
      rsnas export run/ -o model.onnx
      rsnas export buildings --for deepness -o qgis.onnx
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.export import ExportOptions, export

        chosen = ExportOptions(precision, description, tool, stac, compact)
        return [export(run, output, chosen, overwrite)]

    report(run, work)
