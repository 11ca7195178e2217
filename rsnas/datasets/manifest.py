"""The description that `tile` leaves beside its tiles."""

from typing import Literal

from rsnas.card import ImagerySpec, Kind, LabelClass
from rsnas.documents import Document, Frozen

MANIFEST_NAME = "dataset.json"


class SplitSize(Frozen):
    tiles: int
    pixels: dict[str, int]  # labelled, by class
    buildings: int | None  # one that lies on several tiles counts on each


class Manifest(Document):
    FORMAT = "rsnas dataset"
    VERSION = 1

    kind: Kind | None  # None for tiles without labels
    classes: tuple[LabelClass, ...]
    ignored: Literal[255] = 255
    imagery: ImagerySpec
    tile_size: int
    scenes: tuple[str, ...]
    splits: dict[str, SplitSize]
