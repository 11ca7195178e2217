"""The records of `rsnas info`."""

from dataclasses import dataclass
from typing import Any, Literal

from rsnas.records import BandNames, PixelSize, Record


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
class BundledModelInfo(Record):
    """What `rsnas info` without an input says of each bundled model. `input` is its name.

    Attributes:
        type: `bundled`.
        use: What the model is for.
        imagery: The imagery that it suits.
        metric: What `scores` measure.
        scores: The metric on imagery that the model was not trained on.
        latency_ms_per_mpx: A segmenter's time on one core of the benchmarks' machine.
        latency_ms_per_image: The same for a classifier.
        bytes: The size of its file.
    """

    type: Literal["bundled"] = "bundled"
    use: str
    imagery: str
    metric: str
    scores: dict[str, float]
    latency_ms_per_mpx: float | None = None
    latency_ms_per_image: float | None = None
    bytes: int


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
