from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from rsnas.cli import options, parsing
from rsnas.cli.output import report
from rsnas.errors import UsageError
from rsnas.records import Progress, Record


def tile(
    scenes: options.Scenes,
    output: options.OutputFolder,
    labels: Annotated[
        Path | None,
        Option(metavar="PATH", help="A vector file, a label image, or a folder of either."),
    ] = None,
    kind: options.Kind = None,
    classes: options.Classes = None,
    label_field: options.LabelField = None,
    labelled_area: options.LabelledArea = None,
    resolution: Annotated[
        float | None,
        Option(
            "--resolution",
            "--res",
            parser=parsing.positive,
            metavar="METRES",
            help="Resample to this pixel size. Without georeferencing, only declare it.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        Option(
            min=32,
            max=8192,
            metavar="PIXELS",
            help="Tile side.  [default: 512, less for small scenes]",
        ),
    ] = None,
    val_share: Annotated[
        float, Option(min=0.01, max=0.9, metavar="SHARE", help="The share held out for validation.")
    ] = 0.2,
    seed: options.Seed = 0,
    bands: options.Bands = None,
    aoi: options.Aoi = None,
    rgb8: Annotated[
        bool, Option("--rgb8", help="8-bit RGB, with one stretch for each scene.")
    ] = False,
    whole: Annotated[
        bool, Option("--whole", help="Write each scene as one COG, in place of tiles.")
    ] = False,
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
    """Cut scenes and their labels into a dataset.

    \b
    Examples:
      rsnas tile town.tif --labels footprints.geojson --resolution 0.3 -o tiles/
      rsnas tile GF2_PMS1_L1A.tar.gz --dem dem.tif --whole -o ortho/
    """

    def work(progress: Progress) -> Iterable[Record]:
        from rsnas.commands.prepare import Preparation, write_whole

        scene = options.scene_options(dem, height, geoid, crs, pansharpen, reflectance, gains)
        preparation = Preparation(scene, parsing.band_choice(bands), resolution, aoi, rgb8)
        inputs = parsing.with_stdin(scenes)
        batching = options.batching(skip_existing, scheduler, shard)
        if whole and any((labels, kind, classes, label_field, labelled_area, size)):
            raise UsageError(
                "--whole writes imagery only, uncut; drop --labels and --size, and label options"
            )
        if whole:
            return write_whole(inputs, output, preparation, overwrite, progress, batching)

        from rsnas.commands.tile import Tiling, tile
        from rsnas.datasets.classes import LabelSpec

        label_options = LabelSpec.parse(kind, classes, label_field)
        tiling = Tiling(labels, label_options, labelled_area, size, val_share, seed)
        return tile(inputs, output, tiling, preparation, overwrite, progress, batching)

    report(scenes[0], work)
