"""Read a label image as integer codes, on its own grid or resampled to a scene's.

A code stands for what a pixel holds, whatever the file's type: its value, or its colour packed into
one integer. `label_encoding` maps codes to classes.

Labels that were drawn on a transparent layer have their edges in the alpha band alone. So a pixel
that is less than half as opaque as the drawing reads as black, whatever colour it stores.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.vrt import WarpedVRT
from rasterio.warp import reproject

from rsnas.card import LabelClass
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.orientation import UPRIGHT, turned
from rsnas.imagery.raster import grid_of, open_raster, orientation_of, translate_read_errors
from rsnas.utils.paths import Source

# The code of a colour that is not a grey is this flag plus 0xRRGGBB.
COLOR_FLAG = 1 << 40
# The code of a pixel that is outside the raster, or masked.
OUTSIDE_CODE = -(1 << 40)
# The code of NaN, and of a float that is too large to be a label.
NAN_CODE = OUTSIDE_CODE + 1

_SCAN_BLOCK_SIZE = 2048
_IMAGERY_TEST_RADIUS = 256
_ROTATION_TOLERANCE = 1e-9
_BLACK = (0, 0, 0)
_WHITE = 255
# One level between transparent and opaque is more likely a translucent class than an edge.
_MIN_ALPHA_BLENDS = 2
_OPACITY_SAMPLE_SIDE = 2048

# Codes are uint8 where the file is uint8 and covers the window, which is far faster than int64.
Codes = NDArray[np.uint8 | np.int64]
# The red, green, blue and alpha of each pixel value.
_Palette = dict[int, tuple[int, ...]]


class _Drawing(NamedTuple):
    """How labels with an alpha band were drawn.

    Attributes:
        threshold: The alpha above which a pixel is a part of them.
        is_smoothed: Whether their edges are blended in alpha.
        is_black: Whether they are black on nothing, so that only the alpha shows them.
    """

    threshold: float
    is_smoothed: bool
    is_black: bool

    @classmethod
    def of(cls, pixels: NDArray[Any]) -> Self:
        """Measure a sample of shape (bands, ...), with the alpha band last."""
        alpha = pixels[-1]
        is_colored = pixels[:-1].any(axis=0) & (alpha > 0)
        is_smoothed = _has_blends(alpha)
        # Black with a sharp edge is as likely to be an empty mask with a collar of nodata.
        is_black = is_smoothed and not is_colored.any()
        opacity = (alpha if is_black else alpha[is_colored]).max(initial=0)
        return cls(opacity / 2 if is_smoothed else 0, is_smoothed, is_black)

    def flatten(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return pixels without their alpha band: black where it is faint, and else as drawn."""
        colors = np.full_like(pixels[:-1], _WHITE) if self.is_black else pixels[:-1]
        return colors * (pixels[-1] > self.threshold)


class LabelRaster:
    """An open label image.

    Args:
        path: The file.
        expected_classes: If a palette has a colour of one of these classes, the image is read by
            colour and not by index.

    Attributes:
        grid: The raster's own grid.
        nodata: The code of its nodata value, if it has one.
        classes: The classes that its tags name, as in the masks and tiles that rsnas writes.
            For any other file this is empty.
    """

    def __init__(self, path: Path, expected_classes: Sequence[LabelClass] = ()) -> None:
        dataset = open_raster(path)
        palette = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else {}
        self.path = path
        self.grid = grid_of(dataset)
        self.nodata = None if dataset.nodata is None else int(_to_int64(np.array(dataset.nodata)))
        self.classes = _tagged_classes(dataset.tags(), palette)
        self._dataset = dataset
        self._bands = [1, 2, 3] if dataset.count >= 3 else [1]
        self._palette_codes = None
        self._drawing = None
        if palette and not self.classes and _is_read_by_color(palette, expected_classes):
            entries = np.array(list(palette.values())).T
            colors = entries[:3]
            if _has_blends(entries[3]):
                colors = _Drawing.of(entries).flatten(entries)
            self._palette_codes = color_code(*colors)
        elif dataset.count in (2, 4) and dataset.colorinterp[-1] == ColorInterp.alpha:
            shape = [min(side, _OPACITY_SAMPLE_SIDE) for side in dataset.shape]
            with translate_read_errors(path):
                self._drawing = _Drawing.of(dataset.read(out_shape=(dataset.count, *shape)))
            self._bands = list(dataset.indexes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._dataset.close()

    def read(self, source: Grid, target: Grid) -> Codes:
        """Resample the codes by nearest neighbour.

        Args:
            source: Where this raster lies, from `effective_grid`.
            target: The grid to read.

        Returns:
            Codes of `target`'s shape, with `OUTSIDE_CODE` where the raster does not reach.
        """
        to_source = ~source.transform @ target.transform
        rotation = abs(to_source.b) + abs(to_source.d)
        if source.crs == target.crs and rotation < _ROTATION_TOLERANCE:
            return self._read_axis_aligned(source, target, to_source)
        return self._read_warped(source, target)

    def effective_grid(self, image_grid: Grid, image: Source) -> Grid:
        """Return the raster's own grid if both it and its image have a CRS, else the image's.

        A raster that has the size of a photo's stored pixels is first turned as the photo is.
        """
        if self.grid.crs and image_grid.crs:
            return self.grid
        is_sideways = (
            self.grid.window.shape[::-1] == image_grid.window.shape != self.grid.window.shape
        )
        if is_sideways and (orientation := orientation_of(image)) != UPRIGHT:
            self._dataset = turned(self._dataset, orientation)
            self.grid = grid_of(self._dataset)
        if self.grid.window != image_grid.window:
            raise RsnasError(
                f"{self.path}: is {self.grid.width} x {self.grid.height} pixels, but {image} is "
                f"{image_grid.width} x {image_grid.height}; give both the same size, or "
                "georeference both"
            )
        return image_grid

    def count_codes(self) -> tuple[Counter[int], Counter[int]]:
        """Count the pixels with each code, without masked pixels.

        Returns:
            The counts of all pixels, and of the solid ones: those that share their code with a
            block of 2 x 2. The blends along a smoothed edge are hardly ever solid.
        """
        counts: Counter[int] = Counter()
        solid_counts: Counter[int] = Counter()
        for window in self.grid.window.blocks(_SCAN_BLOCK_SIZE):
            codes = self._read_window(window)
            window_counts = _count(codes.ravel())
            counts.update(window_counts)
            # Two codes have no blend, which saves the work for binary masks.
            solid_counts.update(_count(_solid(codes)) if len(window_counts) > 2 else window_counts)
        del counts[OUTSIDE_CODE], solid_counts[OUTSIDE_CODE]
        return counts, solid_counts

    def is_intact_cog(self) -> bool:
        """Return whether the file has the layout of a COG, which editing its pixels breaks."""
        return self._dataset.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG"

    def looks_like_imagery(self) -> bool:
        """Return whether over a quarter of the central pixels differ from their neighbour.

        Labels come in long runs, whereas in imagery most neighbours differ.
        """
        center = Window(self.grid.width // 2, self.grid.height // 2, width=1, height=1)
        codes = self._read_window(center.pad(_IMAGERY_TEST_RADIUS).intersection(self.grid.window))
        changes = np.count_nonzero(codes[:, 1:] != codes[:, :-1])
        return bool(changes > codes.size / 4)

    def _read_axis_aligned(self, source: Grid, target: Grid, to_source: Affine) -> Codes:
        """Resample by indexing, where `to_source` only scales and shifts the target's pixels."""
        columns = np.floor(to_source.c + to_source.a * (np.arange(target.width) + 0.5)).astype(int)
        rows = np.floor(to_source.f + to_source.e * (np.arange(target.height) + 0.5)).astype(int)
        needed = Window.between(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        inside = needed.intersection(source.window)
        if inside == needed:
            codes = self._read_window(inside)
        else:
            codes = np.full(needed.shape, OUTSIDE_CODE)
            if inside.width and inside.height:
                codes[inside.slices_in(needed)] = self._read_window(inside)
        if needed.shape == target.window.shape and (to_source.a, to_source.e) == (1, 1):
            return codes
        return codes[rows - needed.top][:, columns - needed.left]

    def _read_warped(self, source: Grid, target: Grid) -> Codes:
        has_alpha = ColorInterp.alpha in self._dataset.colorinterp
        with (
            translate_read_errors(self.path),
            WarpedVRT(
                self._dataset,
                src_crs=source.crs,
                src_transform=source.transform,
                src_nodata=None,
                nodata=None,
                crs=target.crs,
                transform=target.transform,
                width=target.width,
                height=target.height,
                resampling=Resampling.nearest,
                add_alpha=not has_alpha,
            ) as warped,
        ):
            bands = warped.read()
        codes = self._to_codes(bands[: len(self._bands)])
        if self._drawing and self._drawing.is_smoothed:
            # Around a drawing, what is transparent is background, and not the end of the labels.
            return _apply_mask(codes, mask=_footprint(source, target))
        return _apply_mask(codes, mask=bands[-1])

    def _read_window(self, window: Window) -> Codes:
        region = window.for_rasterio()
        with translate_read_errors(self.path):
            codes = self._to_codes(self._dataset.read(self._bands, window=region))
            if self._dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                codes = _apply_mask(codes, self._dataset.read_masks(1, window=region))
        return codes

    def _to_codes(self, bands: NDArray[Any]) -> Codes:
        """Turn pixels of shape (bands, height, width) into codes of shape (height, width)."""
        if self._drawing:
            bands = self._drawing.flatten(bands)
        if self._palette_codes is not None:
            return self._palette_codes[bands[0]]
        if bands.dtype == np.uint8 and (bands[1:] == bands[0]).all():
            return bands[0]
        values = _to_int64(bands)
        return values[0] if len(values) == 1 else color_code(*values)


def color_code(red: Any, green: Any, blue: Any) -> Any:
    """Return the code of a colour, from integers or int64 arrays. A grey's code is its level."""
    is_gray = (red == green) & (green == blue)
    return np.where(is_gray, red, COLOR_FLAG | red << 16 | green << 8 | blue)


def brightness(code: int) -> int:
    """Return the highest channel of a colour's code, and any other code as it is."""
    return max((code - COLOR_FLAG).to_bytes(3)) if code >= COLOR_FLAG else code


def describe_code(code: int) -> str:
    """Return a code as a message shows it: a number, or `#rrggbb`."""
    return f"#{code - COLOR_FLAG:06x}" if code >= COLOR_FLAG else str(code)


def _count(codes: Codes) -> dict[int, int]:
    """Count the codes of a flat array by its runs, which are far fewer than its pixels."""
    if not codes.size:
        return {}
    run_starts = np.flatnonzero(np.r_[True, codes[1:] != codes[:-1]])
    run_lengths = np.diff(run_starts, append=codes.size)
    distinct, inverse = np.unique(codes[run_starts], return_inverse=True)
    totals = np.bincount(inverse, run_lengths).astype(int)
    return dict(zip(distinct.tolist(), totals.tolist(), strict=True))


def _solid(codes: Codes) -> Codes:
    """Return the code of each block of 2 x 2 pixels that has only one, as a flat array."""
    corner = codes[:-1, :-1]
    is_solid = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    return corner[is_solid]


def _has_blends(alpha: NDArray[Any]) -> bool:
    """Return whether alpha values have levels between transparent and their highest."""
    between = alpha[(alpha > 0) & (alpha < alpha.max())]
    return len(np.unique(between)) >= _MIN_ALPHA_BLENDS


def _footprint(source: Grid, target: Grid) -> NDArray[np.uint8]:
    """Return 1 where a pixel of `target` lies on `source`, and 0 elsewhere."""
    footprint = np.zeros(target.window.shape, np.uint8)
    reproject(
        np.ones((1, 1), np.uint8),
        footprint,
        src_transform=source.resized(1, 1).transform,
        src_crs=source.crs,
        dst_transform=target.transform,
        dst_crs=target.crs,
    )
    return footprint


def _is_read_by_color(palette: _Palette, expected_classes: Sequence[LabelClass]) -> bool:
    # With one or two entries the order is arbitrary: a 1-bit TIFF may put white first.
    if len(palette) <= 2 or _has_blends(np.array([color[3] for color in palette.values()])):
        return True
    colors = {color[:3] for color in palette.values()} - {_BLACK}
    return any(label.rgb in colors for label in expected_classes)


def _tagged_classes(tags: dict[str, Any], palette: _Palette) -> tuple[LabelClass, ...]:
    return tuple(
        LabelClass(
            name=tags[f"CLASS_{index}"],
            color=f"#{bytes(color[:3]).hex()}",
            value=tags.get(f"LABEL_VALUE_{index}"),
        )
        for index, color in palette.items()
        if f"CLASS_{index}" in tags
    )


def _apply_mask(codes: Codes, mask: NDArray[Any]) -> Codes:
    return np.where(mask > 0, codes, np.int64(OUTSIDE_CODE))


def _to_int64(values: NDArray[Any]) -> NDArray[np.int64]:
    if values.dtype.kind == "f":
        values = np.where(abs(values) < COLOR_FLAG, np.rint(values), np.float64(NAN_CODE))
    return values.astype(np.int64)
