from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rsnas.cli import options, parsing
from rsnas.cli.output import report
from rsnas.records import Progress, Record


def evaluate(
    results: Annotated[
        list[Path],
        Argument(
            metavar="RESULT...", help="Masks, polygon files, ONNX models, or - for a list on stdin."
        ),
    ],
    truth: Annotated[
        Path, Option(metavar="PATH", help="Vector or raster labels; for a model, a dataset.")
    ],
    kind: options.Kind = None,
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    labelled_area: options.LabelledArea = None,
    split: Annotated[
        Literal["train", "val", "test"] | None,
        Option(help="Of a dataset.  [default: test, else val, else all of it]"),
    ] = None,
    resolution: options.DeclaredResolution = None,
    map_path: Annotated[
        Path | None,
        Option(
            "--map",
            metavar="FILE",
            help="Hits, misses and false finds (.png, .gpkg), or a confusion matrix (.png).",
        ),
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Score masks, polygons or a model against the truth.

    \b
    Examples:
      rsnas evaluate out/town.gpkg --truth footprints.geojson --map errors.png
      rsnas evaluate model.onnx --truth dataset/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.evaluate import Scoring, evaluate
        from rsnas.datasets.classes import LabelSpec

        labels = LabelSpec.parse(kind, classes, label_field)
        scoring = Scoring(labels, labelled_area, split, resolution, map_path, device)
        return evaluate(parsing.with_stdin(results), truth, scoring, overwrite, progress)

    report(results[0], work)
