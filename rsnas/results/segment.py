"""The record of `rsnas segment`."""

from dataclasses import dataclass

from rsnas.results.polygonize import LayerResult


@dataclass(frozen=True, kw_only=True)
class SegmentResult(LayerResult):
    """The files that `rsnas segment` wrote for a scene. It also has the fields of `LayerResult`.

    Attributes:
        mask: The mask's file.
        probabilities: The probabilities' file.
        preview: The preview's file.
    """

    mask: str
    probabilities: str | None = None
    preview: str | None = None
