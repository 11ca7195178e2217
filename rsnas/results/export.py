"""The record of `rsnas export`."""

from dataclasses import dataclass

from rsnas.card import Precision
from rsnas.records import Record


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
