"""The config of each command: its own options, its shared groups, and the rules between them."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, model_validator

from rsnas.card import Precision
from rsnas.config.base import Config, option
from rsnas.config.groups import (
    AoiOptions,
    BandOptions,
    BatchOptions,
    DeviceOptions,
    FormatOptions,
    InferenceOptions,
    LabelOptions,
    OrthoOptions,
    OutputFolderOptions,
    OverwriteOptions,
    PolygonOptions,
    ResolutionOptions,
    RunOptions,
    SeedOptions,
)
from rsnas.config.values import (
    VECTOR_FORMAT_SUFFIXES,
    Attention,
    Count,
    Grouping,
    MethodName,
    Permutation,
    PositiveNumbers,
    SpaceName,
    Split,
)
from rsnas.errors import MAX_BANDS, UsageError

DENSEASPP_OPTIONS = ("attention", "attention_in_blocks", "grouping", "permutation")
_MAP_SUFFIXES = (".png", *VECTOR_FORMAT_SUFFIXES.values())
# Whoever ends -o in one of these expects a file.
_FILE_SUFFIXES = (*_MAP_SUFFIXES, ".tif", ".tiff", ".jpg", ".json", ".csv", ".kml", ".onnx", ".zip")


def _names_a_file(output: Path) -> bool:
    # Path.is_dir raises for a name that is too long.
    return output.suffix.lower() in _FILE_SUFFIXES and not os.path.isdir(output)  # noqa: PTH112


def _require_folder(output: Path, remedy: str = "give -o FOLDER") -> None:
    if _names_a_file(output):
        raise UsageError(f"-o {output}: names a file, but this command writes a folder; {remedy}")


class PrepareConfig(OutputFolderOptions, BandOptions, AoiOptions, OrthoOptions, BatchOptions):
    """The options of `rsnas tile --whole`."""

    HEADING = "Imagery"

    resolution: float | None = option(
        None,
        "Resample to this pixel size (GSD). For images without georeferencing, it declares "
        "their pixel size instead.",
        metavar="METRES",
        aliases=("--res",),
        gt=0,
    )
    rgb8: bool = option(False, "Convert to 8-bit RGB, with one contrast stretch for each scene.")

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        _require_folder(self.output)
        return self


class TileConfig(LabelOptions, SeedOptions, PrepareConfig):
    """The options of `rsnas tile`."""

    HEADING = "Dataset"

    labels: Path | None = option(
        None, "The labels: a vector file, a label image, or a folder of either.", metavar="PATH"
    )
    size: int | None = option(
        None,
        "The side of a tile.",
        metavar="PIXELS",
        auto="512, or less for small scenes",
        ge=32,
        le=8192,
    )
    val_share: float = option(
        0.2,
        "The fraction of the labelled area that is held out for validation.",
        metavar="FRACTION",
        ge=0.01,
        le=0.9,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels is None:
            self.refuse([*LabelOptions.model_fields, "val_share", "seed"], "without --labels")
        if self.shard:
            raise UsageError(
                "a dataset has one split over all its scenes, so --shard needs --whole; tile the "
                "shards' COGs afterwards, or use --scheduler"
            )
        return self


class SearchConfig(RunOptions, ResolutionOptions):
    """The options of `rsnas search`."""

    HEADING = "Search"

    max_params: Count | None = option(
        None,
        "The most parameters that the net may have.",
        metavar="N",
        auto="250k, or 210k in the paper's space",
    )
    max_latency: float | None = option(
        None,
        "The highest latency that the net may have, in milliseconds of one core per megapixel.",
        metavar="MS",
        auto="1.5 times the starter net's, or any in the paper's space",
        gt=0,
    )
    space: SpaceName = option(
        "fast", "The search space. fast is built for speed; paper is the published one, for a GPU."
    )
    method: MethodName = option(
        "rbpc", "The search method: RBPC-NAS, one of its two ablations, or its baseline."
    )
    gamma: float | None = option(
        None,
        "The weight of MACs in the resource loss of --space paper.",
        metavar="WEIGHT",
        auto="0.5",
        ge=0,
        le=100,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_folder(self.output)
        if self.space == "fast" and self.method == "pruning-only":
            raise UsageError("in the fast space, pruning-only is rbpc itself; add --space paper")
        has_resource_loss = self.space == "paper" and self.method in ("rbpc", "pruning-only")
        if self.gamma is not None and not has_resource_loss:
            raise UsageError("--gamma is for --space paper, with --method rbpc or pruning-only")
        return self


class DatasetOptions(Config):
    """How the datasets of `rsnas train` are mixed and validated."""

    HEADING = "Datasets"

    weights: PositiveNumbers | None = option(
        None,
        "Each dataset's relative share of the training crops, as 3,1.",
        metavar="LIST",
        auto="in proportion to its labelled pixels",
    )
    val: Path | None = option(
        None,
        "Validate on this dataset, such as a held-out place, and train on the val splits too.",
        metavar="DATASET",
        auto="each dataset's val split",
    )
    resolution: PositiveNumbers | PositiveFloat | None = option(
        None,
        "The pixel size (GSD) of datasets without georeferencing: one for all of them, or one "
        "for each, as 0.3,1, with that of --val last.",
        metavar="METRES",
    )

    @property
    def resolutions(self) -> tuple[float, ...]:
        """The values of `resolution`."""
        return (self.resolution,) if isinstance(self.resolution, float) else self.resolution or ()


class TrainConfig(RunOptions, DatasetOptions):
    """The options of `rsnas train`."""

    HEADING = "Net"

    arch: str | Path | None = option(
        None,
        "The architecture: a name, timm:NAME, or a genotype from rsnas search.",
        metavar="NAME|FILE",
        auto="rbpc, or timm:mobilenetv2_100 to classify",
    )
    init: Path | None = option(
        None, "Fine-tune this run, ONNX model or bundled model.", metavar="MODEL"
    )
    teacher: Path | None = option(
        None, "Also learn from this run or ONNX model, by knowledge distillation.", metavar="MODEL"
    )
    refine_labels: bool = option(
        False,
        "Use the teacher to move offset building labels onto their roofs, and to ignore buildings "
        "whose label is missing.",
    )
    pretrained: bool = option(
        True, "Start a timm net from its published weights, which are downloaded."
    )
    learning_rate: float | None = option(
        None, "The peak learning rate.", metavar="RATE", auto="the recipe's", gt=0
    )
    backbone: str | None = option(
        None, "The timm encoder of fpn or a DenseASPP.", metavar="NAME", auto="the architecture's"
    )
    attention: Attention | None = option(
        None, "Which attention a DenseASPP uses, and in what order.", auto="the architecture's"
    )
    attention_in_blocks: bool = option(
        False, "Put a DenseASPP's attention in every block, rather than once before them."
    )
    grouping: Grouping | None = option(
        None, "Which convolutions of a DenseASPP are grouped.", auto="the architecture's"
    )
    permutation: Permutation | None = option(
        None, "How a DenseASPP permutes channels between groups.", auto="the architecture's"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_folder(self.output, "give -o FOLDER, and then run rsnas export")
        if self.init:
            self.refuse(
                ["arch", "backbone", *DENSEASPP_OPTIONS],
                "with --init, which brings its architecture",
            )
        if not self.teacher:
            self.refuse(["refine_labels"], "without --teacher")
        return self


class ExportConfig(OverwriteOptions):
    """The options of `rsnas export`."""

    output: Path = option(..., "The .onnx file to write.", metavar="FILE", aliases=("-o",))
    precision: Literal["auto", Precision] = option(
        "auto",
        "The number type to compute in. auto takes int8 if that is faster and costs under 0.005 "
        "of IoU or accuracy on validation tiles, and else fp32.",
    )
    compact: bool = option(False, "Compute in fp32, but store 16-bit weights: half the file.")
    upsample_to: float | None = option(
        None,
        "Have a segmenter enlarge coarser imagery to this pixel size. It finds more small "
        "objects, and takes longer.",
        metavar="METRES",
        gt=0,
    )
    halo: int | None = option(
        None,
        "The overlap of a segmenter's windows. A smaller one is faster, and leaves more seams.",
        metavar="PIXELS",
        auto="measured",
        ge=16,
        le=512,
    )
    description: str = option(
        "", "Text for the model card: the data, its credit, the model's limits.", metavar="TEXT"
    )
    for_: Literal["rsnas", "deepness"] = option(
        "rsnas", "The tool that will run the model. deepness is a QGIS plugin."
    )
    stac: bool = option(False, "Also write <stem>.stac.json, a STAC item with the MLM extension.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output.suffix.lower() != ".onnx":
            raise UsageError(f"-o {self.output}: name the file to write, ending in .onnx")
        if self.precision not in ("auto", "fp32"):
            self.refuse(["compact"], f"to --precision {self.precision}, which is compact already")
            self.refuse(["for_"], f"to --precision {self.precision}, since Deepness gets fp32")
        if self.for_ == "deepness":
            self.refuse(["stac"], "with --for deepness")
        return self


class SegmentConfig(
    OutputFolderOptions,
    BandOptions,
    ResolutionOptions,
    AoiOptions,
    FormatOptions,
    PolygonOptions,
    InferenceOptions,
    OrthoOptions,
    BatchOptions,
):
    """The options of `rsnas segment`."""

    HEADING = "Options"

    output: Path = option(
        ...,
        "The folder to write into or, for one scene, the polygons' file, such as buildings.gpkg.",
        metavar="PATH",
        aliases=("-o",),
    )
    model: Path | None = option(
        None,
        "An ONNX model from rsnas export, or the name of a bundled model.",
        metavar="MODEL",
        aliases=("-m",),
        auto="buildings",
    )
    mosaic: bool = option(
        False, "Treat the inputs as adjacent tiles of one scene, and name its outputs mosaic."
    )
    polygons: bool | None = option(
        None, "Polygonize the mask into a vector file.", auto="for building models"
    )
    threshold: float | None = option(
        None,
        "The probability from which a pixel is a building. Lower it to find more buildings.",
        metavar="PROBABILITY",
        auto="the model's",
        gt=0,
        lt=1,
    )
    min_confidence: float = option(
        0.0,
        "Drop buildings whose mean probability is lower, from the polygons and the mask.",
        metavar="PROBABILITY",
        ge=0,
        le=1,
    )
    probabilities: bool = option(False, "Also write the probabilities, as <stem>.probability.tif.")
    preview: bool = option(False, "Also draw the result over the image, as <stem>.preview.png.")
    tta: bool = option(
        False, "Use test-time augmentation: average 8 flips and rotations, at 8 times the work."
    )

    @property
    def named_layer(self) -> Path | None:
        """`output` if it names the polygons' file, and not a folder."""
        is_layer = self.output.suffix in VECTOR_FORMAT_SUFFIXES.values()
        return self.output if is_layer and _names_a_file(self.output) else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.named_layer is None:
            suffixes = ", ".join(VECTOR_FORMAT_SUFFIXES.values())
            _require_folder(self.output, f"give -o FOLDER, or a name that ends in {suffixes}")
        elif self.polygons is False:
            self.refuse(["polygons"], f"with -o {self.output}")
        elif "format" in self.model_fields_set and f".{self.format}" != self.output.suffix:
            raise UsageError(f"--format {self.format} contradicts -o {self.output}; drop it")
        if self.mosaic:
            self.refuse(["shard"], "to --mosaic, which makes one result")
        if self.shape == "raw":
            self.refuse(["tolerance"], "to --shape raw")
        return self


class ClassifierOptions(OverwriteOptions, BandOptions, InferenceOptions, BatchOptions):
    """The options that `rsnas classify` has both with and without `--grid`."""

    HEADING = "Options"

    model: Path = option(
        ..., "An ONNX classifier from rsnas export.", metavar="MODEL", aliases=("-m",)
    )


class ClassifyConfig(ClassifierOptions):
    """The options of `rsnas classify`."""

    output: Path | None = option(
        None,
        "Also write the records to this .csv file. With --grid, the folder to write into.",
        metavar="PATH",
        aliases=("-o",),
    )
    top: int = option(3, "How many of the most probable classes to list.", metavar="K", ge=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output is not None and self.output.suffix.lower() != ".csv":
            raise UsageError(
                f"-o {self.output}: name a .csv file, or pass --grid to write a folder"
            )
        if self.skip_existing:
            raise UsageError(
                "--skip-existing is for --grid: checking an image takes as long as classifying it"
            )
        return self


class GridConfig(OutputFolderOptions, ClassifierOptions, ResolutionOptions, FormatOptions):
    """The options of `rsnas classify --grid`."""

    cell: float | None = option(
        None,
        "The side of a cell of --grid.",
        metavar="METRES",
        auto="the extent of a training image",
        gt=0,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if _names_a_file(self.output):
            raise UsageError("--grid writes a raster and polygons; give -o FOLDER")
        return self


class EvaluateConfig(OverwriteOptions, LabelOptions, ResolutionOptions, DeviceOptions):
    """The options of `rsnas evaluate`."""

    truth: Path = option(
        ..., "The ground truth: vector or raster labels or, for a model, a dataset.", metavar="PATH"
    )
    split: Split | None = option(
        None,
        "The split of the dataset to evaluate a model on.",
        auto="test, else val, else all of it",
    )
    map: Path | None = option(
        None,
        "Also write a map of true positives, false positives and false negatives (.png, or a "
        "vector file such as .gpkg), or a classifier's confusion matrix (.png).",
        metavar="FILE",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.map is not None and self.map.suffix.lower() not in _MAP_SUFFIXES:
            raise UsageError(f"--map {self.map}: end its name in {', '.join(_MAP_SUFFIXES)}")
        return self


class InfoConfig(OrthoOptions):
    """The options of `rsnas info`."""

    HEADING = "Options"

    system: bool = option(False, "Describe this installation, for a bug report.")
    classes: int = option(
        2, "Count an architecture's parameters for this many classes.", metavar="N", ge=1, le=254
    )
    bands: int = option(
        3,
        "Count an architecture's parameters for this many bands.",
        metavar="N",
        ge=1,
        le=MAX_BANDS,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.system:
            self.refuse(["classes", "bands", *OrthoOptions.model_fields], "to --system")
        return self
