"""The record type of each command. `docs/reference/records.md` is made from these docstrings."""

from dataclasses import dataclass
from typing import Any, Literal

from rsnas.card import Kind, Precision
from rsnas.records import Record

PixelSize = tuple[float, float]
BandNames = tuple[str | None, ...]


@dataclass(frozen=True, kw_only=True)
class TileResult(Record):
    """One scene's part of the dataset that `rsnas tile` wrote.

    Attributes:
        output: The dataset's folder.
        pixel_size: The width and height of a pixel in metres; null without georeferencing.
        bands: The name of each band; null for an untagged one.
        kind: `buildings` or `cover`, if there are labels.
        unlabelled_share: The fraction of the imagery that has no labels, and is ignored.
        tile_size: The side of a tile in pixels.
        tiles: The number of tiles from this scene.
        tiles_dropped_for_overlap: The tiles that were dropped for overlapping validation tiles.
        train: The number of `tiles` and `buildings` in the training split.
        val: The same for the validation split.
    """

    output: str
    pixel_size: PixelSize | None
    bands: BandNames
    kind: Kind | None = None
    unlabelled_share: float | None = None
    tile_size: int
    tiles: int
    tiles_dropped_for_overlap: int | None = None
    train: dict[str, int] | None = None
    val: dict[str, int] | None = None


@dataclass(frozen=True, kw_only=True)
class PrepareResult(Record):
    """The Cloud Optimized GeoTIFF that `rsnas tile --whole` wrote for a scene.

    Attributes:
        output: The file.
        width: Its width in pixels.
        height: Its height in pixels.
        pixel_size: The width and height of a pixel in metres; null without georeferencing.
        bands: The name of each band; null for an untagged one.
        seconds: The wall-clock time that the scene took.
    """

    output: str
    width: int
    height: int
    pixel_size: PixelSize | None
    bands: BandNames
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SearchResult(Record):
    """The architecture that `rsnas search` chose.

    Attributes:
        output: The file of its genotype.
        winner: Whether it came from the `supernet`, or is the `starter` net.
        space: The search space.
        method: The search method.
        origin: How it was derived, in words.
        parameters: Its number of parameters.
        macs_per_pixel: Its multiply-accumulate operations for each input pixel.
        latency_ms_per_mpx: Its measured latency, in milliseconds of one core per megapixel.
        scores: Its validation score after each rung of successive halving, or in the paper's
            space, that of the supernet.
        losses: Its validation loss after each rung.
        survived: In the paper's space, the rounds for which it survived pruning.
        stable: Whether that was three rounds or more.
        candidates: The number of architectures that were evaluated.
        pareto_set: How many of them lie on the Pareto front.
        supernet_steps: The number of steps that the supernet trained for.
        processes: The number of training processes.
        seconds: The wall-clock time of the search.
        resumed: True if a stopped search was continued.
    """

    output: str
    winner: str
    space: str
    method: str
    origin: str
    parameters: int
    macs_per_pixel: int
    latency_ms_per_mpx: float
    scores: list[float]
    losses: list[float] | None = None
    survived: int | None = None
    stable: bool | None = None
    candidates: int
    pareto_set: int
    supernet_steps: int
    processes: int
    seconds: float
    resumed: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TrainResult(Record):
    """The run that `rsnas train` finished.

    A skipped run of release 0.1.0 has null for what it did not record.

    Attributes:
        output: The run folder.
        task: `segmentation` or `classification`.
        kind: `buildings` or `cover`.
        architecture: The name or origin of the architecture.
        parameters: The number of parameters, after any pruning.
        device: Where the net trained: `cpu` or `cuda`.
        processes: The number of training processes.
        steps: The number of optimizer steps.
        best_step: The step of the checkpoint that was kept.
        validation: That checkpoint's validation metrics. It was chosen by `score`, their mean.
        seconds: The wall-clock time of the run.
        resumed_at_step: The step from which a stopped run was continued.
    """

    output: str
    task: str
    kind: Kind
    architecture: str
    parameters: int
    device: str | None
    processes: int | None
    steps: int | None
    best_step: int
    validation: dict[str, float]
    seconds: float | None
    resumed_at_step: int | None = None


@dataclass(frozen=True, kw_only=True)
class ExportResult(Record):
    """The ONNX model that `rsnas export` wrote.

    Attributes:
        output: The model's file.
        bytes: Its size.
        size_multiple: The number that a segmenter's input height and width must be multiples of.
        halo: The overlap, in pixels, that each side of a segmenter's sliding window needs.
        input_size: The side of a classifier's input, in pixels.
        precision: The number type that the model computes in.
        parameters: The number of parameters.
        largest_difference: The largest difference in probability between torch and ONNX Runtime.
        latency_ms_per_mpx: A segmenter's latency, in milliseconds of one core per megapixel.
        latency_ms_per_image: A classifier's latency, in milliseconds of one core per image.
        cpu_speed_against_fp32: How many times faster than plain fp32 the model is on this CPU.
        score_change: The change in each validation metric from plain fp32.
        mean_probability_change: The mean absolute change in probability from plain fp32.
        stac: The STAC item's file.
    """

    output: str
    bytes: int
    size_multiple: int | None = None
    halo: int | None = None
    input_size: int | None = None
    precision: Precision
    parameters: int
    largest_difference: float | None = None
    latency_ms_per_mpx: float | None = None
    latency_ms_per_image: float | None = None
    cpu_speed_against_fp32: float | None = None
    score_change: dict[str, float] | None = None
    mean_probability_change: float | None = None
    stac: str | None = None


@dataclass(frozen=True, kw_only=True)
class SegmentResult(Record):
    """The files that `rsnas segment` wrote for a scene.

    Attributes:
        mask: The mask's file.
        vectors: The polygons' file.
        probabilities: The probabilities' file.
        preview: The preview's file.
        polygons: The number of polygons.
        area_m2: The area of each class in the mask, in square metres.
        area_px: The same in pixels, if the scene has no georeferencing.
        dropped_buildings: How many buildings `min_area` and `min_confidence` each dropped.
        dropped_m2: The area that each of those took out of the mask or gave to another class, and
            that a raised `threshold` took out, in square metres.
        dropped_px: The same in pixels, if the scene has no georeferencing.
        nodata_share: The fraction of the mask that is nodata.
        pixel_size: The width and height of the mask's pixels in metres; null if unknown.
        seconds: The wall-clock time that the scene took.
    """

    mask: str
    vectors: str | None = None
    probabilities: str | None = None
    preview: str | None = None
    polygons: int | None = None
    area_m2: dict[str, float] | None = None
    area_px: dict[str, float] | None = None
    dropped_buildings: dict[str, int] | None = None
    dropped_m2: dict[str, float] | None = None
    dropped_px: dict[str, float] | None = None
    nodata_share: float
    pixel_size: PixelSize | None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ClassifyResult(Record):
    """The class that `rsnas classify` gave an image.

    Attributes:
        label: The most probable class.
        score: Its probability.
        top: The `label` and `score` of the `--top` most probable classes.
        nodata_share: The fraction of the image that is nodata, if any is.
    """

    label: str
    score: float
    top: list[dict[str, Any]]
    nodata_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class GridResult(Record):
    """The files that `rsnas classify --grid` wrote for a scene.

    Attributes:
        raster: The file of the class raster, which has a pixel for each cell.
        vectors: The polygons' file.
        columns: The number of cells in a row.
        rows: The number of cells in a column.
        cell_px: The width and height of a cell, in the scene's pixels.
        cell_m: The side of a cell in metres, if the pixel size is known.
        polygons: The number of polygons.
        cells: The number of cells of each class.
        nodata_cells: The number of cells that are mostly nodata.
        area_m2: The area of each class, in square metres.
        area_px: The same in pixels, if the scene has no georeferencing.
        seconds: The wall-clock time that the scene took.
    """

    raster: str
    vectors: str
    columns: int
    rows: int
    cell_px: list[float]
    cell_m: float | None = None
    polygons: int
    cells: dict[str, int]
    nodata_cells: int
    area_m2: dict[str, float] | None = None
    area_px: dict[str, float] | None = None
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SegmentationScores(Record):
    """The metrics that `rsnas evaluate` gives a mask, a polygon file or a segmentation model.

    A metric with nothing to count is null.

    Attributes:
        split: The split that a model was evaluated on.
        images: The number of images in it.
        extent: What defined the area over which a mask or polygons were evaluated.
        unlabelled_share: The fraction of that area that the ground truth does not cover.
        pixel_accuracy: The fraction of pixels with the right class.
        mean_iou: The mean IoU of the classes that are present or predicted.
        iou: The IoU of each class.
        f1: The pixel F1 of each class.
        objects: For buildings, the `precision`, `recall` and `f1` of one-to-one matches at an
            IoU of 0.5, with the counts `hits` (true positives), `predicted` and `truth`.
    """

    split: str | None = None
    images: int | None = None
    extent: str | None = None
    unlabelled_share: float | None = None
    pixel_accuracy: float | None
    mean_iou: float | None
    iou: dict[str, float | None]
    f1: dict[str, float | None]
    objects: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class FootprintScores(SegmentationScores):
    """The metrics that `rsnas evaluate` adds for a building mask or building polygons.

    Attributes:
        boundary_iou: The IoU of the 1 m bands just inside the outlines.
        polis_m: The mean PoLiS distance between matched outlines, in metres.
        polis_px: The same in pixels, if there is no georeferencing.
        corner_ratio: The predicted corners for each true corner, over matched buildings.
        map: The file that `--map` wrote.
    """

    boundary_iou: float | None
    polis_m: float | None
    polis_px: float | None = None
    corner_ratio: float | None
    map: str | None = None

    def _json(self) -> dict[str, Any]:
        result = super()._json()
        if self.polis_px is not None:
            del result["polis_m"]
        return result


@dataclass(frozen=True, kw_only=True)
class ClassifierScores(Record):
    """The metrics that `rsnas evaluate` gives a classifier.

    Attributes:
        split: The split that was evaluated.
        images: The number of images in it.
        accuracy: The top-1 accuracy.
        top5_accuracy: The top-5 accuracy.
        mean_f1: The mean F1 of the classes in the ground truth.
        classes: The `precision`, `recall`, `f1` and `count` of each class.
        map: The file of the confusion matrix.
    """

    split: str
    images: int
    accuracy: float | None
    top5_accuracy: float | None
    mean_f1: float | None
    classes: dict[str, dict[str, Any]]
    map: str | None = None


@dataclass(frozen=True, kw_only=True)
class SceneInfo(Record):
    """What `rsnas info` says of a scene.

    Attributes:
        type: `scene`.
        width: The width in pixels, after any orthorectification.
        height: The height in pixels.
        bands: The name of each band; null for an untagged one.
        dtype: The data type of the pixels.
        crs: The coordinate reference system; null without one.
        bounds: The left, bottom, right and top edges, in the units of the CRS.
        pixel_size: The width and height of a pixel in metres; null without georeferencing.
        value_range: The `bits` in use, and each band's 2nd (`low`) and 98th (`high`) percentile.
            In JSON its key is `values`.
    """

    type: Literal["scene"] = "scene"
    width: int
    height: int
    bands: BandNames
    dtype: str
    crs: str | None
    bounds: tuple[float, float, float, float]
    pixel_size: PixelSize | None
    value_range: dict[str, Any]

    def _json(self) -> dict[str, Any]:
        result = super()._json()
        result["values"] = result.pop("value_range")  # as an attribute, it would hide dict.values
        return result


@dataclass(frozen=True, kw_only=True)
class DocumentInfo(Record):
    """What `rsnas info` says of a dataset, run, model or architecture.

    Attributes:
        type: `dataset`, `run`, `model` or `architecture`.
        bytes: The size of a model's file.
        parameters: The number of parameters of a net.
        macs_per_pixel: An architecture's multiply-accumulate operations for each input pixel.
        document: The dataset manifest, model card or genotype, as its stored format has it. In
            JSON its keys are keys of the record itself.
    """

    type: Literal["dataset", "run", "model", "architecture"]
    bytes: int | None = None
    parameters: int | None = None
    macs_per_pixel: int | None = None
    document: dict[str, Any]

    def _json(self) -> dict[str, Any]:
        result = super()._json()
        document = result.pop("document")
        return result | document


@dataclass(frozen=True, kw_only=True)
class SystemInfo(Record):
    """What `rsnas info --system` says. It names no path, user or host.

    Attributes:
        rsnas: The release of rsnas.
        python: The version of Python.
        platform: The operating system.
        cores: The number of CPU cores that rsnas may use.
        nvidia_gpu: Whether an NVIDIA driver answers.
        gdal: The version of GDAL.
        proj: The version of PROJ.
        geos: The version of GEOS.
        packages: The version of each installed dependency.
    """

    rsnas: str
    python: str
    platform: str
    cores: int
    nvidia_gpu: bool
    gdal: str
    proj: str
    geos: str
    packages: dict[str, str]
