"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rsnas import card
from rsnas import config as style
from rsnas.batch import runner as batch
from rsnas.cli import parsing
from rsnas.config import OrthoOptions
from rsnas.utils.paths import as_input

Scenes = Annotated[
    list[Path],
    Argument(
        parser=as_input,
        metavar="SCENE...",
        help="Images, GF-2 packages, folders, URLs of COGs, or - for a list on stdin.",
    ),
]
Dataset = Annotated[
    Path, Argument(help="The output of rsnas tile, or a folder with images/ and labels/.")
]
OutputFolder = Annotated[Path, Option("-o", "--output", metavar="FOLDER", help="Where to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
SkipExisting = Annotated[
    bool,
    Option("--skip-existing", help="Resume: skip results that are up to date, redo stale ones."),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, over shared storage.")
]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Take only part I of N of the inputs, from 1/N to N/N.")
]
Threads = Annotated[int | None, Option(min=1, max=256, metavar="N", help="[default: one per core]")]
VectorFormat = Annotated[style.VectorFormat, Option("-f", "--format", help="Of the polygons.")]
Seed = Annotated[int, Option(min=0, max=2**32, metavar="N", help="Seed of every random choice.")]
Device = Annotated[card.Device, Option(help="auto takes a GPU if one works.")]
Time = Annotated[
    float | None,
    Option(parser=parsing.duration, metavar="TIME", help="Wall-clock budget.  [default: 10m]"),
]
Epochs = Annotated[
    int | None, Option(min=1, metavar="N", help="A reproducible budget, in place of --time.")
]

Bands = Annotated[
    str | None,
    Option(
        "--bands",
        "--bidx",
        metavar="LIST",
        help="Bands to use, from 1 (3,2,1), or a name for each band (blue,green,red,nir).",
    ),
]
DeclaredResolution = Annotated[
    float | None,
    Option(
        parser=parsing.positive,
        metavar="METRES",
        help="The pixel size of images without georeferencing.",
    ),
]
Aoi = Annotated[
    Path | None, Option(metavar="FILE", help="Work only within the polygons of this vector file.")
]

Kind = Annotated[
    card.Kind | None,
    Option(help="Separate objects, or land cover.  [default: buildings for one unnamed class]"),
]
Classes = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="gid5, gid15, a CSV file, or names: a,b (from 0), a=1,b=2 or a=#ff0000,b=#00ff00.",
    ),
]
LabelField = Annotated[
    str | None, Option(metavar="NAME", help="The field of vector labels that holds the class.")
]
LabelledArea = Annotated[
    Path | None,
    Option(metavar="FILE", help="Polygons of the labelled ground.  [default: the labels' hull]"),
]

Dem = Annotated[Path | None, Option(metavar="FILE", help="Raw imagery: terrain heights.")]
Height = Annotated[
    float | None,
    Option(metavar="METRES", help="Raw imagery: one terrain height, in place of --dem."),
]
Geoid = Annotated[
    str | None,
    Option(
        metavar="egm96|METRES|FILE", help="Raw imagery: the geoid's height, added to the terrain's."
    ),
]
Crs = Annotated[
    str | None,
    Option("--crs", metavar="CRS", help="Raw imagery: its map.  [default: local UTM zone]"),
]
Pansharpen = Annotated[bool, Option(help="GF-2: fuse the colour bands with the panchromatic.")]
Reflectance = Annotated[
    bool, Option("--reflectance", help="GF-2: top-of-atmosphere reflectance in place of counts.")
]
Gains = Annotated[
    str | None, Option(metavar="LIST", help="GF-2: each band's gain, for --reflectance.")
]


def batching(skip_existing: bool, scheduler: str | None, shard: str | None) -> batch.Batching:
    return batch.Batching(
        skip_existing, scheduler, None if shard is None else batch.Shard.parse(shard)
    )


def scene_options(
    dem: Path | None,
    height: float | None,
    geoid: str | None,
    crs: str | None,
    pansharpen: bool,
    reflectance: bool = False,
    gains: str | None = None,
) -> OrthoOptions:
    return OrthoOptions(
        dem, height, geoid, crs, pansharpen, reflectance, parsing.numbers(gains, "--gains")
    )
