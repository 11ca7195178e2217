from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from rsnas.cli import options, parsing
from rsnas.cli.output import report
from rsnas.errors import UsageError
from rsnas.records import Progress, Record


def classify(
    scenes: options.Scenes,
    model: Annotated[
        Path, Option("-m", "--model", metavar="FILE", help="A classifier from rsnas export.")
    ],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="PATH", help="A .csv file or, with --grid, a folder."),
    ] = None,
    top: Annotated[
        int | None,
        Option(min=1, metavar="K", help="How many of the likeliest classes to give.  [default: 3]"),
    ] = None,
    bands: options.Bands = None,
    grid: Annotated[
        bool, Option("--grid", help="Classify each scene cell by cell, into a raster and polygons.")
    ] = False,
    cell: Annotated[
        float | None,
        Option(
            parser=parsing.positive,
            metavar="METRES",
            help="The side of a cell.  [default: the ground that a training image covered]",
        ),
    ] = None,
    resolution: options.DeclaredResolution = None,
    vector_format: options.VectorFormat = "gpkg",
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    skip_existing: options.SkipExisting = False,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
) -> None:
    """Give each image a class, or each cell of a large scene.

    \b
    Examples:
      rsnas classify images/ -m model.onnx -o labels.csv
      rsnas classify scene.tif -m model.onnx --grid --cell 640 -o out/
    """

    def work(progress: Progress) -> Iterable[Record]:
        is_csv = output is not None and output.suffix.lower() == ".csv"
        if grid and (output is None or is_csv or top):
            raise UsageError("--grid writes a raster and polygons; give -o FOLDER, and no --top")
        if not grid and (cell or resolution or vector_format != "gpkg"):
            raise UsageError("--cell, --resolution and --format are for --grid; pass that too")
        if not grid and output is not None and not is_csv:
            raise UsageError(f"-o {output}: name a .csv file, or pass --grid to write a folder")
        batching = options.batching(skip_existing, scheduler, shard)

        from rsnas.commands.classify import classify
        from rsnas.inference.classifier import ClassifyOptions

        inputs = parsing.with_stdin(scenes)
        chosen = ClassifyOptions(parsing.band_choice(bands), device, threads)
        if not (grid and output):
            return classify(inputs, model, output, top or 3, chosen, overwrite, progress, batching)

        from rsnas.commands.classify_grid import Cells, classify_grid

        cells = Cells(cell, resolution, vector_format)
        return classify_grid(inputs, model, output, cells, chosen, overwrite, progress, batching)

    report(scenes[0], work)
