"""Cut scenes into tiles, split the tiles into training and validation, and draw a contact sheet.

Tiles do not overlap. They are written to `images/`, `labels/` and `instances/`, and labelled tiles
are then moved to the folders of those names in `train/` and `val/`.
"""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rsnas.card import IGNORE_INDEX, LabelClass
from rsnas.datasets.label_raster import LabelRaster
from rsnas.datasets.labels import AlignedLabels, Labels
from rsnas.datasets.segmentation import SplitSize
from rsnas.datasets.splits import TileExtent, spatial_block_split, tile_extent
from rsnas.errors import RsnasError
from rsnas.imagery.gdal import allow_no_georeferencing
from rsnas.imagery.geotiff import write_image_tile, write_label_tile
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.render import draw_labels, true_color
from rsnas.imagery.scene import Patch, Scene
from rsnas.records import Progress
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores, map_ahead

TILE_FOLDERS = ("images", "labels", "instances")

_SHEET_COLUMNS = 6
# The number of tiles that a contact sheet shows of each split, or of tiles without labels.
_SHEET_TILES = {"train": 18, "val": 6, None: 24}
_THUMBNAIL_SIDE = 256
_THUMBNAIL_GAP = 4
_CAPTION_HEIGHT = 16
_CAPTION_MARGIN = 2
_CAPTION_NAME_LENGTH = 36
_MAX_THREADS = 4  # more would wait for the GIL

_log = logging.getLogger(__name__)


@dataclass
class Tile:
    """A tile that was written.

    Attributes:
        scene: The scene that it was cut from.
        stem: What its name starts with, which is unique to the scene.
        window: Its window in the scene. At the right and bottom, it may reach past the edge.
        extent: The area that it shows.
        class_pixels: The number of labelled pixels of each class; empty without labels.
        buildings: The pixels of each building on it, by its ID; None if the labels have no
            instances.
        split: "train" or "val"; None before the split, or if the tile is unlabelled or dropped.
    """

    scene: Source
    stem: str
    window: Window
    extent: TileExtent
    class_pixels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    buildings: dict[int, int] | None = None
    split: str | None = None

    @property
    def name(self) -> str:
        """The file name: the scene's stem, and the row and column of the top left pixel."""
        return f"{self.stem}_{self.window.top:06}_{self.window.left:06}.tif"


def cut_tiles(
    scene: Scene,
    labels: AlignedLabels | None,
    classes: Sequence[LabelClass],
    *,
    size: int,
    stem: str,
    folder: Path,
    progress: Progress,
) -> tuple[list[Tile], float]:
    """Write each tile of a scene that has imagery and, if there are `labels`, a labelled pixel.

    Args:
        scene: The scene.
        labels: Its labels, on its grid.
        classes: The classes of the labels.
        size: The side of a tile, in pixels. Tiles at the edges are padded with nodata.
        stem: What the tiles' names start with.
        folder: Where to make the `TILE_FOLDERS`.
        progress: Is called for each tile.

    Returns:
        The tiles, and the fraction of the imagery that is unlabelled, which is 0 without `labels`.
    """
    blocks = list(scene.grid.window.blocks(size))
    area = labels.area if labels else None
    wanted = [block for block in blocks if area is None or area.intersects(block.box())]
    # What is not read counts as all imagery.
    imagery_pixels = math.prod(scene.grid.window.shape) - sum(b.width * b.height for b in wanted)
    threads = min(available_cores(), _MAX_THREADS)

    def read(block: Window) -> Patch:
        return scene.read_padded(block._replace(width=size, height=size))

    def label(patches: Iterable[Patch]) -> Iterator[tuple[Tile, Patch, Labels | None]]:
        nonlocal imagery_pixels
        for done, (block, patch) in enumerate(zip(wanted, patches, strict=True)):
            progress(f"tiling {scene.path.name}", done / len(wanted))
            imagery_pixels += int(np.count_nonzero(patch.valid))
            if not patch.valid.any():
                continue
            window = block._replace(width=size, height=size)
            tile = Tile(scene.path, stem, window, tile_extent(scene.grid, block, scene.path))
            tile_labels = labels.read(window) if labels else None
            if tile_labels is not None:
                tile_labels.classes[~patch.valid] = IGNORE_INDEX
                histogram = np.bincount(tile_labels.classes.ravel(), minlength=256)
                tile.class_pixels = histogram[: len(classes)]
                if not tile.class_pixels.any():
                    continue
            scene.values()  # measured once, before the threads ask for it
            yield tile, patch, tile_labels

    def write(item: tuple[Tile, Patch, Labels | None]) -> Tile:
        tile, patch, tile_labels = item
        grid = scene.grid.cropped(tile.window)
        if tile_labels is not None:
            tile.buildings = _write_labels(
                tile_labels, classes, grid, folder=folder, name=tile.name
            )
        write_image_tile(folder / "images" / tile.name, grid, patch, scene)
        return tile

    # Labels are read on this thread alone, since they count what they meet.
    # Rasterizing them swaps the warning filters under the writers, so theirs is set beforehand.
    with allow_no_georeferencing(), closing(map_ahead(read, wanted, threads)) as patches:
        tiles = list(map_ahead(write, label(patches), threads))
    _log.info("%s: kept %d of %d tiles of %d pixels", scene.path, len(tiles), len(blocks), size)
    if not labels or not imagery_pixels:
        return tiles, 0
    labelled_pixels = sum(int(tile.class_pixels.sum()) for tile in tiles)
    return tiles, 1 - labelled_pixels / imagery_pixels


def split_tiles(tiles: Sequence[Tile], folder: Path, *, val_fraction: float, seed: int) -> None:
    """Set each tile's `split` by a spatial block split, and move its files to `train/` or `val/`.

    The split is stratified by the pixels of each class and by the number of buildings. Training
    tiles that overlap a validation tile are not moved.
    """
    class_counts = np.array([[*tile.class_pixels, len(tile.buildings or ())] for tile in tiles])
    extents = [tile.extent for tile in tiles]
    splits = spatial_block_split(extents, class_counts, val_fraction=val_fraction, seed=seed)
    if "train" not in splits:
        raise RsnasError(
            f"{tiles[0].scene}: its labelled area is too small to both train and validate on; "
            "label more of it, or pass a smaller --size"
        )
    for tile, split in zip(tiles, splits, strict=True):
        tile.split = split
        if split is None:
            continue
        for name in TILE_FOLDERS:
            path = folder / name / tile.name
            if path.exists():
                destination = folder / split / name
                destination.mkdir(parents=True, exist_ok=True)
                path.rename(destination / tile.name)


def split_sizes(
    tiles: Sequence[Tile], classes: Sequence[LabelClass], *, share_ids: bool = False
) -> dict[str, SplitSize]:
    """Count the tiles, labelled pixels and buildings of "train" and of "val".

    Args:
        tiles: The tiles, after the split.
        classes: The classes of their labels.
        share_ids: Whether an ID is the same building in every scene, as with one label file.
    """
    has_buildings = any(tile.buildings is not None for tile in tiles)
    buildings = _count_buildings(tiles, share_ids=share_ids)
    sizes = {}
    for split in ("train", "val"):
        members = [tile for tile in tiles if tile.split == split]
        pixels = {
            label.name: sum(int(tile.class_pixels[index]) for tile in members)
            for index, label in enumerate(classes)
        }
        count = buildings[split] if has_buildings else None
        sizes[split] = SplitSize(tiles=len(members), pixels=pixels, buildings=count)
    return sizes


def write_contact_sheet(
    path: Path, tiles: Sequence[Tile], classes: Sequence[LabelClass], *, folder: Path
) -> None:
    """Draw up to 24 of the tiles in `folder` with their labels, to check a dataset at a glance."""
    shown = _choose_thumbnails(tiles, ("train", "val") if classes else (None,))
    cell_width = _THUMBNAIL_SIDE + _THUMBNAIL_GAP
    cell_height = _THUMBNAIL_SIDE + _CAPTION_HEIGHT + _THUMBNAIL_GAP
    columns = min(len(shown), _SHEET_COLUMNS)
    rows = math.ceil(len(shown) / _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * cell_width, rows * cell_height), "white")

    def render(tile: Tile) -> Image.Image:
        image = _render_tile(folder / (tile.split or ""), tile.name, classes)
        return image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))

    thumbnails = map_ahead(render, shown, min(available_cores(), _MAX_THREADS))
    for index, (tile, thumbnail) in enumerate(zip(shown, thumbnails, strict=True)):
        row, column = divmod(index, _SHEET_COLUMNS)
        left, top = column * cell_width, row * cell_height
        sheet.paste(thumbnail, (left, top + _CAPTION_HEIGHT))
        caption = f"{tile.split or ''} {tile.name[-_CAPTION_NAME_LENGTH:]}"
        origin = (left + _CAPTION_MARGIN, top + _CAPTION_MARGIN)
        ImageDraw.Draw(sheet).text(origin, caption, "black")
    sheet.save(path, compress_level=1)


def _count_buildings(tiles: Sequence[Tile], *, share_ids: bool) -> Counter[str]:
    """Count each building once, in the split that holds most of it."""
    lead_of_train: Counter[Hashable] = Counter()
    for tile in tiles:
        if tile.split and tile.buildings:
            for building, pixels in tile.buildings.items():
                key = building if share_ids else (tile.stem, building)
                lead_of_train[key] += pixels if tile.split == "train" else -pixels
    return Counter("train" if lead >= 0 else "val" for lead in lead_of_train.values())


def _write_labels(
    labels: Labels, classes: Sequence[LabelClass], grid: Grid, *, folder: Path, name: str
) -> dict[int, int] | None:
    """Write a tile's classes and instances, and return the pixels of each instance by its ID."""
    write_label_tile(folder / "labels" / name, grid, labels.classes, classes)
    if labels.instances is None:
        return None
    instances = np.where(labels.classes == 1, labels.instances, 0).astype(np.uint32)
    write_label_tile(folder / "instances" / name, grid, instances)
    ids, pixels = np.unique(instances[instances > 0], return_counts=True)
    return dict(zip(ids.tolist(), pixels.tolist(), strict=True))


def _choose_thumbnails(tiles: Sequence[Tile], splits: Sequence[str | None]) -> list[Tile]:
    """Return evenly spaced tiles of each split."""
    shown = []
    for split in splits:
        members = [tile for tile in tiles if tile.split == split]
        count = min(len(members), _SHEET_TILES[split])
        indices = np.linspace(0, len(members) - 1, count).round().astype(int)
        shown += [members[index] for index in indices]
    return shown


def _render_tile(folder: Path, name: str, classes: Sequence[LabelClass]) -> Image.Image:
    with RasterScene(folder / "images" / name) as scene:
        rgb = true_color(scene.read(scene.grid.window), scene.bands, scene.values())
    labels = _read_label_tile(folder / "labels" / name)
    if labels is not None:
        rgb = draw_labels(rgb, labels, classes, _read_label_tile(folder / "instances" / name))
    return Image.fromarray(rgb)


def _read_label_tile(path: Path) -> NDArray[Any] | None:
    if not path.exists():
        return None
    with LabelRaster(path) as raster:
        return raster.read(raster.grid, raster.grid)
