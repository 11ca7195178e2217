from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rsnas.cli import options, parsing
from rsnas.cli.output import report
from rsnas.errors import UsageError
from rsnas.records import Progress, Record
from rsnas.utils.paths import as_input


def info(
    things: Annotated[
        list[Path] | None,
        Argument(
            parser=as_input,
            metavar="THING...",
            help="Paths, URLs, names, or - for a list on stdin.",
        ),
    ] = None,
    system: Annotated[
        bool, Option("--system", help="Describe this installation, for a bug report.")
    ] = False,
    classes: Annotated[
        int, Option(min=1, max=254, metavar="N", help="Size an architecture for this many classes.")
    ] = 2,
    bands: Annotated[
        int, Option(min=1, max=512, metavar="N", help="Size an architecture for this many bands.")
    ] = 3,
    dem: options.Dem = None,
    height: options.Height = None,
    geoid: options.Geoid = None,
    crs: options.Crs = None,
    pansharpen: options.Pansharpen = True,
    reflectance: options.Reflectance = False,
    gains: options.Gains = None,
) -> None:
    """Describe a scene, dataset, run, model or architecture.

    \b
    Examples:
      rsnas info town.tif tiles/ run/ model.onnx
      rsnas info rbpc --classes 5
    """

    def work(progress: Progress) -> Iterable[Record]:
        if system == bool(things):
            raise UsageError("give either things to describe, or --system")
        if not things:
            from rsnas.commands.info import describe_system

            return [describe_system()]

        from rsnas.commands.info import info

        scene = options.scene_options(dem, height, geoid, crs, pansharpen, reflectance, gains)
        return info(parsing.with_stdin(things), classes, bands, scene)

    report(things[0] if things else Path("system"), work)
