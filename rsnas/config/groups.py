"""Groups of options that several commands share. A command's config inherits them."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.card import Device, Kind
from rsnas.config.base import Config, option
from rsnas.config.values import (
    HEIGHT_RANGE,
    Bands,
    Duration,
    Geoid,
    PositiveNumbers,
    RecipeName,
    Shape,
    ShardOption,
    VectorFormat,
)
from rsnas.errors import UsageError


class OverwriteOptions(Config):
    """Whether outputs may be replaced."""

    overwrite: bool = option(False, "Replace outputs that already exist.")


class OutputFolderOptions(OverwriteOptions):
    """The output of a command that writes a folder."""

    output: Path = option(..., "The folder to write into.", metavar="FOLDER", aliases=("-o",))


class BandOptions(Config):
    """Which bands of the imagery to use."""

    HEADING = "Imagery"

    bands: Bands | None = option(
        None,
        "The bands to use, counted from 1 (3,2,1), or a name for each band of the file "
        "(blue,green,red,nir).",
        metavar="LIST",
        aliases=("--bidx",),
        auto="from the file's tags",
    )


class ResolutionOptions(Config):
    """The pixel size of imagery that does not state its own."""

    HEADING = "Imagery"

    resolution: float | None = option(
        None, "The pixel size (GSD) of images without georeferencing.", metavar="METRES", gt=0
    )


class AoiOptions(Config):
    """The area of interest."""

    HEADING = "Imagery"

    aoi: Path | None = option(
        None, "Work only within the polygons of this vector file.", metavar="FILE"
    )


class OrthoOptions(Config):
    """How raw imagery is orthorectified, pansharpened and calibrated."""

    HEADING = "Raw imagery (GF-2 packages and RPC images)"

    dem: Path | None = option(None, "An elevation model to orthorectify with.", metavar="FILE")
    height: float | None = option(
        None,
        "One terrain height for the whole scene, in place of --dem.",
        metavar="METRES",
        auto="the RPCs' mean height",
        ge=HEIGHT_RANGE[0],
        le=HEIGHT_RANGE[1],
    )
    geoid: Geoid | None = option(
        None,
        "The geoid's height above the ellipsoid, which is added to --dem or --height.",
        metavar="egm96|METRES|FILE",
    )
    crs: str | None = option(
        None, "The CRS to orthorectify into.", metavar="CRS", auto="the local UTM zone"
    )
    pansharpen: bool = option(True, "Pansharpen a package's multispectral bands.")
    reflectance: bool = option(
        False, "Convert a package's digital numbers to top-of-atmosphere reflectance."
    )
    gains: PositiveNumbers | None = option(
        None,
        "The radiance per digital number of each band, for --reflectance.",
        metavar="LIST",
        auto="the published gains",
    )

    @model_validator(mode="after")
    def _check_ortho_options(self) -> Self:
        if self.dem is not None and self.height is not None:
            raise UsageError("--dem and --height both give the terrain; pass only one")
        if self.geoid is not None and self.dem is None and self.height is None:
            raise UsageError("--geoid corrects --dem or --height; pass one of them too")
        if self.gains is not None and not self.reflectance:
            raise UsageError("--gains are used only for reflectance; pass --reflectance too")
        return self


class ClassOptions(Config):
    """What the labels stand for."""

    HEADING = "Labels"

    kind: Kind | None = option(
        None,
        "Whether the labels are separate buildings or land cover.",
        auto="buildings for one unnamed class, else cover",
    )
    classes: str | None = option(
        None,
        "The land-cover classes: gid5, gid15, a CSV file, or names, as a,b (values from 0), "
        "a=1,b=2 or a=#ff0000,b=#00ff00.",
        metavar="LIST",
    )


class LabelOptions(ClassOptions):
    """How to read a label file."""

    label_field: str | None = option(
        None, "The field of vector labels that holds the class.", metavar="NAME"
    )
    encoding: str | None = option(
        None,
        "The text encoding of the labels' class names, such as gbk or cp1252.",
        metavar="NAME",
        auto="the declared one, else UTF-8",
    )
    labelled_area: Path | None = option(
        None,
        "A vector file of the area that is fully labelled. The rest is ignored.",
        metavar="FILE",
        auto="the hull of vector labels",
    )

    @model_validator(mode="after")
    def _check_encoding(self) -> Self:
        try:
            "".encode(self.encoding or "UTF-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding} is not known; give one such as gbk or cp1252"
            ) from None
        return self


class FormatOptions(Config):
    """The file format of polygons."""

    HEADING = "Polygons"

    format: VectorFormat = option("gpkg", "The file format of the polygons.", aliases=("-f",))


class PolygonOptions(Config):
    """How masks are polygonized. Sizes are ground metres in every CRS."""

    HEADING = "Polygons"

    shape: Shape = option(
        "square",
        "raw follows the pixel edges, simple simplifies them, and square also regularizes "
        "buildings to right angles.",
    )
    min_area: float = option(
        4.0, "Drop polygons and fill holes under this many square metres.", metavar="M2", ge=0
    )
    tolerance: float | None = option(
        None,
        "Smooth away details of a building's outline up to this size.",
        metavar="METRES",
        auto="suits the pixel size",
        gt=0,
    )


class ZoneOptions(Config):
    """The zones to add up the results by."""

    HEADING = "Zones"

    zones: Path | None = option(
        None,
        "A vector file of districts. Each building gets its zone, and the zones are written back "
        "with their totals, as <stem>.zones.gpkg.",
        metavar="FILE",
    )
    zone_field: str | None = option(
        None,
        "The field of --zones that names each zone.",
        metavar="NAME",
        auto="the first that tells them apart",
    )

    @model_validator(mode="after")
    def _check_zone_options(self) -> Self:
        if self.zones is None:
            self.refuse(["zone_field"], "without --zones")
        return self


class DeviceOptions(Config):
    """Where a net runs."""

    HEADING = "Hardware"

    device: Device = option("auto", "Where the net runs. auto takes a GPU if one works.")


class InferenceOptions(DeviceOptions):
    """Where an ONNX model runs, and on how many threads."""

    threads: int | None = option(
        None,
        "The number of threads that read imagery and run the model.",
        metavar="N",
        auto="one for each core",
        ge=1,
        le=256,
    )


class BatchOptions(Config):
    """How a batch of inputs is run. None of these changes a result."""

    HEADING = "Batches"

    skip_existing: bool = option(
        False, "Resume a batch: skip results that are up to date, and redo stale ones."
    )
    scheduler: str | None = option(
        None, "Run on this Dask cluster, which must share your storage.", metavar="ADDRESS"
    )
    shard: ShardOption | None = option(
        None, "Process only part I of N of the inputs, from 1/N to N/N.", metavar="I/N"
    )


class SeedOptions(Config):
    """The random seed."""

    seed: int = option(0, "The seed of every random choice.", metavar="N", ge=0, le=2**32)


class RunOptions(OutputFolderOptions, SeedOptions, ClassOptions, DeviceOptions):
    """The budget and recipe of a training or a search."""

    HEADING = "Training"

    time: Duration | None = option(
        None, "The wall-clock budget, such as 90s, 10m or 1h30m.", metavar="TIME", auto="10m"
    )
    epochs: int | None = option(
        None, "A reproducible budget in epochs, in place of --time.", metavar="N", ge=1
    )
    recipe: RecipeName = option(
        "quick",
        "The optimizer, schedule and augmentation. quick suits minutes on a CPU, robust also "
        "imitates other sensors, light and weather, and paper is the published one, for a GPU.",
    )
    batch_size: int | None = option(
        None, "The number of crops in a step.", metavar="N", auto="the recipe's", ge=2, le=4096
    )
    crop_size: int | None = option(
        None,
        "The side of a training crop, or of a classifier's input, in multiples of 32.",
        metavar="PIXELS",
        auto="the recipe's",
        ge=32,
        le=2048,
        multiple_of=32,
    )
    resume: bool = option(False, "Continue a stopped run, and skip one that has finished.")

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.time is not None and self.epochs is not None:
            raise UsageError("give --time or --epochs, not both")
        return self
