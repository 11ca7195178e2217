"""The records of `rsnas tile`."""

from dataclasses import dataclass

from rsnas.card import Kind
from rsnas.records import BandNames, PixelSize, Record


@dataclass(frozen=True, kw_only=True)
class TileResult(Record):
    """One scene's part of the dataset that `rsnas tile` wrote.

    Adjacent chips are one scene, whose `input` is the first of them. A scene without labels has the
    status `skipped` and no tiles.

    Attributes:
        output: The dataset's folder.
        pixel_size: The width and height of a pixel in metres; null without georeferencing.
        bands: The name of each band; null for an untagged one.
        kind: `buildings` or `cover`, if there are labels.
        unlabelled_share: The fraction of the imagery that has no labels, and is ignored.
        tile_size: The side of a tile in pixels.
        tiles: The number of tiles from this scene.
        tiles_dropped_for_overlap: The tiles that were dropped for overlapping validation tiles.
        train: The number of `tiles` and `buildings` in the training split. A building counts
            once, in the split that holds most of it.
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
