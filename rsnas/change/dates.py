"""The two sides of a comparison, each imagery or a layer, and how they are put on one grid."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.card import ModelCard, ValueRange
from rsnas.change.tables import DateBuildings
from rsnas.errors import RsnasError
from rsnas.imagery.bands import BandChoice
from rsnas.imagery.grid import Grid, Window, crs_transformer
from rsnas.imagery.ortho.resample import bounding_window, remap
from rsnas.imagery.ortho.sensors import Points, apply_affine, reproject
from rsnas.imagery.ortho.warp import interpolate, node_positions, nodes_around
from rsnas.imagery.preprocess import declared_pixel_size, preprocess_scene
from rsnas.imagery.scene import Patch, Scene, SceneView
from rsnas.imagery.views import rasterize_polygons, with_pixel_size
from rsnas.inference.mask_check import require_imagery
from rsnas.records import Notes
from rsnas.utils.paths import Source
from rsnas.vector.features import FieldType
from rsnas.vector.fields import Fields, read_fields
from rsnas.vector.layer import read_layer
from rsnas.vector.reader import Polygons

# How far the later date's content lies from the reference's, at some points. Both are in the map
# coordinates of the grid, so a shift still holds when the grid is cropped.
Shift = Callable[[Points], Points]

# The fields that `compare` writes. A layer that has them all is an earlier result.
CHANGE_FIELDS: dict[str, FieldType] = {
    "change": "text",
    "how": "text",
    "score": "real",
    "confidence": "real",
    "before_m2": "real",
    "after_m2": "real",
    "iou": "real",
}
# It follows them with `--zones`.
ZONE_FIELD = "zone"

# The pixels between the nodes at which a warp is evaluated.
_NODE_STEP = 64
# A window is only translated while that misplaces none of it by more than this many pixels.
_MAX_TRANSLATION_ERROR = 1.0
# Imagery that is finer than the grid by more than this factor is reduced first, against aliasing.
_MAX_OVERSAMPLING = 1.2
_EXTENT_VERTICES = 32  # along the longer side
# The 98th percentile of a well-exposed 8-bit photograph.
_HIGHLIGHT_LEVEL = 205
_EPSILON = 1e-9


def no_shift(points: Points) -> Points:
    """The `Shift` of the reference, and of a date that is not co-registered."""
    return np.zeros_like(points)


class Imagery:
    """A date that is imagery.

    Attributes:
        path: The input.
        scene: The imagery as the model's input.
        pixel_size: The side of that scene's pixels in metres; None if it is unknown.
        is_placed: Whether the imagery has map coordinates, with or without a CRS.
        notes: What was done to the imagery.
    """

    def __init__(
        self, scene: Scene, card: ModelCard, bands: BandChoice | None, resolution: float | None
    ) -> None:
        if not bands:
            require_imagery(scene)
        declared = declared_pixel_size(scene, resolution)
        self.path = scene.path
        self.scene = preprocess_scene(scene, card.imagery, bands, resolution)
        self.notes = scene.notes.merge(self.scene.notes)
        self.is_placed = not scene.grid.transform.is_identity
        self._values = card.imagery.values
        self.pixel_size = None
        if declared:
            area_scale = self.scene.grid.transform.determinant / scene.grid.transform.determinant
            self.pixel_size = float(np.sqrt(np.prod(declared) * abs(area_scale)))

    def extent_on(self, grid: Grid) -> shapely.Polygon:
        """Return the outline of the imagery in a grid's pixels; empty if it has no place there."""
        own = self.scene.grid
        outline = own.window.box().segmentize(max(own.window.shape) / _EXTENT_VERTICES)
        points = conversion(own.crs, grid.crs, self.path)(
            shapely.get_coordinates(own.to_map(outline))
        )
        if not np.isfinite(points).all():
            return shapely.Polygon()
        return grid.to_pixels(shapely.Polygon(points)).buffer(0)

    def on(self, grid: Grid, shift: Shift) -> "WarpedScene":
        """Return the imagery on a grid whose pixels are no finer than its own."""
        scene = self.scene
        own = scene.grid.pixel_size
        if own and grid.pixel_size and max(grid.pixel_size) > _MAX_OVERSAMPLING * min(own):
            width, height = np.maximum(own, grid.pixel_size).tolist()
            scene = with_pixel_size(scene, own, (width, height))
        to_scene = conversion(grid.crs, scene.grid.crs, self.path)
        return WarpedScene(
            scene, grid, lambda points: to_scene(points + shift(points)), self._values
        )


class WarpedScene(SceneView):
    """A model's input on another grid.

    Args:
        source: The scene.
        grid: The other grid.
        to_source: Converts the grid's map coordinates to those of the scene.
        values: The model's value range.
    """

    def __init__(
        self, source: Scene, grid: Grid, to_source: Callable[[Points], Points], values: ValueRange
    ) -> None:
        super().__init__(source)
        self._values = values
        self.grid = grid
        self._to_source = to_source

    def read(self, window: Window) -> Patch:
        """Read any window, also one beyond the grid. A mere translation does not blur it."""
        nodes = node_positions(nodes_around(window, _NODE_STEP), _NODE_STEP)
        on_map = self._to_source(apply_affine(self.grid.transform, nodes))
        in_source = apply_affine(~self.source.grid.transform, on_map)
        offsets = (in_source - nodes).reshape(-1, 2)
        x, y = np.rint(offsets.mean(axis=0)).astype(int).tolist()
        if np.abs(offsets - (x, y)).max() <= _MAX_TRANSLATION_ERROR:
            moved = window._replace(left=window.left + x, top=window.top + y)
            return self.source.read_padded(moved)

        covered = bounding_window(in_source.astype(np.float32)).pad(1)
        local = in_source - 0.5 - (covered.left, covered.top)
        positions = interpolate(local, window, _NODE_STEP)
        pixels, valid = self.source.read_padded(covered)
        # An interleaved mask is resampled with the bands in one pass.
        dtype = np.uint8 if self.dtype == np.uint8 else np.float32
        stack = cv2.merge(
            [plane.astype(dtype, copy=False) for plane in (*pixels, valid * dtype(255))]
        )
        *bands, weight = cv2.split(remap(stack, positions, cv2.INTER_LINEAR))
        return Patch(np.stack(bands).astype(self.dtype, copy=False), weight > 254)

    def brightness(self, patch: Patch) -> NDArray[np.uint8]:
        """Return the mean of a patch's bands, on the scale of an 8-bit photograph."""
        values = self.values()
        gain = 1 if values.bits == 8 else _HIGHLIGHT_LEVEL / max(fmean(values.high), _EPSILON)
        total = patch.pixels.sum(axis=0, dtype=np.uint16 if self.dtype == np.uint8 else np.float32)
        return np.asarray(cv2.convertScaleAbs(total, alpha=gain / len(self.bands)), np.uint8)


class Map:
    """A date that is a layer. Each part of a multipolygon is a building.

    Attributes:
        path: The file.
        polygons: The buildings. Their values are the indices of their features.
        fields: The fields of the features.
        notes: How many features were repaired or have no polygon.
    """

    def __init__(self, path: Path) -> None:
        layer = read_layer(path, None, None)
        self.path = path
        self.fields = read_fields(path)
        features = np.arange(len(layer.geometry))
        if CHANGE_FIELDS.keys() <= self.fields.types.keys():
            features = features[self.fields.values["change"] != "removed"]
            kept = [name for name in self.fields.types if name not in (*CHANGE_FIELDS, ZONE_FIELD)]
            self.fields = Fields(
                {name: self.fields.types[name] for name in kept},
                {name: self.fields.values[name] for name in kept},
            )
        layer = layer._replace(geometry=layer.geometry[features], values=features.astype(object))
        self.polygons = Polygons.of(layer, path)
        self.notes = Notes()
        if len(features) and not len(self.polygons.geometry):
            raise RsnasError(f"{path}: holds no polygons; give a layer of building footprints")
        if self.polygons.repaired:
            self.notes.add(labels_repaired=self.polygons.repaired)
        if skipped := self.polygons.skipped:
            self.notes.add(labels_skipped=skipped)
            self.notes.warn(f"{path.name}: left out {skipped} features that have no polygon")

    def frame(self, grid: Grid) -> Grid:
        """Return a grid as the layer sees it. QGIS counts a plain image's rows down from 0."""
        is_plain = grid.crs is None and grid.transform.e > 0
        if is_plain and len(self.polygons.geometry) and self.polygons.has_negative_rows:
            return replace(grid, transform=Affine.scale(1, -1) @ grid.transform)
        return grid

    def surrounds(self, grid: Grid) -> bool:
        """Return whether the layer's bounding box reaches a grid, or the ground around it."""
        box = shapely.box(*shapely.total_bounds(self.polygons.geometry))
        selected, _ = replace(self.polygons, geometry=np.array([box])).on_grid(grid)
        return bool(len(selected))

    def on(self, grid: Grid, shift: Shift) -> "PlacedMap":
        """Return the buildings on and around a grid. Each is shifted as a whole."""
        polygons, rows = self.polygons.on_grid(self.frame(grid))
        if len(polygons) and shift is not no_shift:
            centers = shapely.get_coordinates(shapely.centroid(polygons))
            on_map = apply_affine(grid.transform, centers)
            offsets = apply_affine(~grid.transform, on_map - shift(on_map)) - centers
            counts = shapely.get_num_coordinates(polygons)
            polygons = shapely.transform(polygons, np.repeat(offsets, counts, axis=0).__add__)
        return PlacedMap(DateBuildings.of_layer(polygons, rows)[shapely.area(polygons) > 0])


class PlacedMap:
    """The `buildings` of a layer, in the pixels of a grid."""

    def __init__(self, buildings: DateBuildings) -> None:
        self.buildings = buildings
        self._tree = shapely.STRtree(buildings.geometry)

    def draw(self, window: Window) -> NDArray[np.uint8]:
        """Return a window as a perfect model would predict it, but with no 0, which is nodata."""
        polygons = self.buildings.geometry[self._tree.query(window.box())]
        return rasterize_polygons(polygons, [254] * len(polygons), window).astype(np.uint8) + 1


Date = Imagery | Map
Placed = WarpedScene | PlacedMap


def conversion(source: CRS | None, target: CRS | None, file: Source) -> Callable[[Points], Points]:
    """Return the conversion of map coordinates. Without two CRSs, they are taken to be the same."""
    if source is None or target is None or source == target:
        return lambda points: points
    transformer = crs_transformer(source, target, file)
    return lambda points: reproject(transformer, points)
