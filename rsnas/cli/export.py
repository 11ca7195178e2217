from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rsnas.batch import Record
from rsnas.cli import options
from rsnas.cli.report import report
from rsnas.errors import UsageError
from rsnas.progress import Progress


def export(
    run: Annotated[Path, Argument(help="The output of rsnas train.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The .onnx file to write.")
    ],
    precision: Annotated[
        Literal["fp32", "fp16", "int8"],
        Option(help="The record gives the measured change in speed and score."),
    ] = "fp32",
    description: Annotated[
        str, Option(metavar="TEXT", help="For the card: the data, its credit, the model's limits.")
    ] = "",
    overwrite: options.Overwrite = False,
) -> None:
    """Write a trained net as one self-contained ONNX file.

    \b
    Example:
      rsnas export run/ -o model.onnx
    """

    def work(progress: Progress) -> Iterable[Record]:
        if output.suffix.lower() != ".onnx":
            raise UsageError(f"-o {output}: name the file to write, ending in .onnx")

        from rsnas.workflows.export import export

        return [export(run, output, precision, description, overwrite)]

    report(run, work)
