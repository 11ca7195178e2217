from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from rsnas.cli import options, parsing
from rsnas.cli.output import report
from rsnas.config import PolygonOptions, Shape
from rsnas.records import Progress, Record


def segment(
    scenes: options.Scenes,
    output: options.OutputFolder,
    model: Annotated[
        Path | None,
        Option(
            "-m",
            "--model",
            metavar="FILE",
            help="From rsnas export.  [default: the bundled building model]",
        ),
    ] = None,
    bands: options.Bands = None,
    resolution: options.DeclaredResolution = None,
    aoi: options.Aoi = None,
    mosaic: Annotated[
        bool, Option("--mosaic", help="Treat the inputs as sheets of one scene, named mosaic.")
    ] = False,
    polygons: Annotated[
        bool | None, Option("--polygons/--no-polygons", help="[default: for building models]")
    ] = None,
    vector_format: options.VectorFormat = "gpkg",
    shape: Annotated[
        Shape, Option(help="Pixel outlines, simplified ones, or squared buildings.")
    ] = PolygonOptions.shape,
    min_area: Annotated[
        float, Option(metavar="M2", help="Smaller polygons and holes are dropped.")
    ] = PolygonOptions.min_area,
    tolerance: Annotated[
        float | None,
        Option(metavar="METRES", help="Detail to smooth away.  [default: suits the pixel size]"),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write <stem>.probability.tif.")
    ] = False,
    preview: Annotated[
        bool, Option("--preview", help="Also write <stem>.preview.png: the result over the image.")
    ] = False,
    tta: Annotated[
        bool, Option("--tta", help="Average eight flips and turns, at eight times the work.")
    ] = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    dem: options.Dem = None,
    height: options.Height = None,
    geoid: options.Geoid = None,
    crs: options.Crs = None,
    pansharpen: options.Pansharpen = True,
    reflectance: options.Reflectance = False,
    gains: options.Gains = None,
    overwrite: options.Overwrite = False,
    skip_existing: options.SkipExisting = False,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
) -> None:
    """Turn scenes into masks and building footprints.

    \b
    Examples:
      rsnas segment town.tif -o out/
      find scenes -name '*.tif' | rsnas segment - -m model.onnx -o out/ | jq .polygons
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.segment import SegmentOptions, segment

        chosen = SegmentOptions(
            scene=options.scene_options(dem, height, geoid, crs, pansharpen, reflectance, gains),
            bands=parsing.band_choice(bands),
            resolution=resolution,
            area=aoi,
            mosaic=mosaic,
            polygons=polygons,
            vector_format=vector_format,
            style=PolygonOptions(shape, min_area, tolerance),
            probabilities=probabilities,
            preview=preview,
            turns=tta,
            device=device,
            threads=threads,
        )
        batching = options.batching(skip_existing, scheduler, shard)
        inputs = parsing.with_stdin(scenes)
        return segment(inputs, output, model, chosen, overwrite, progress, batching)

    report(scenes[0], work)
