"""Read a label image as whole-number codes, on its own grid or on a scene's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.vrt import WarpedVRT

from rsnas.card import LabelClass
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import grid_of, open_raster, translate_read_errors
from rsnas.utils.paths import Source

# A code is a pixel's value, or this flag plus 0xRRGGBB for a colour that is not a grey.
COLOR = 1 << 40
NOT_COVERED = -(1 << 40)
NOT_A_NUMBER = NOT_COVERED + 1
_SURVEY_BLOCK = 2048
_GLANCE = 256

# Bytes where the file holds bytes and covers the window, which is far quicker; otherwise int64.
Codes = NDArray[np.uint8 | np.int64]


def color_code(red: Any, green: Any, blue: Any) -> Any:
    is_gray = (red == green) & (green == blue)
    return np.where(is_gray, red, COLOR | red << 16 | green << 8 | blue)


def describe_code(code: int) -> str:
    return f"#{code - COLOR:06x}" if code >= COLOR else str(code)


class LabelRaster:
    """A palette image that shows colours of the `expected` classes is read by colour."""

    def __init__(self, path: Path, expected: Sequence[LabelClass] = ()) -> None:
        self.path = path
        self._dataset = dataset = open_raster(path)
        self.grid = grid_of(dataset)
        self._bands = [1, 2, 3] if dataset.count >= 3 else [1]
        self.nodata = None if dataset.nodata is None else int(_whole(np.array(dataset.nodata)))
        palette = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else {}
        # Masks and tiles that rsnas wrote name their own classes.
        self.classes = _own_classes(dataset.tags(), palette)
        shown = {color[:3] for color in palette.values()} - {(0, 0, 0)}
        by_color = any(label.rgb in shown for label in expected)
        # With one or two entries the order is arbitrary: a 1-bit TIFF may put white first.
        self._palette = None
        if palette and not self.classes and (by_color or len(palette) <= 2):
            self._palette = color_code(*np.array(list(palette.values()))[:, :3].T)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._dataset.close()

    def count_codes(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for window in self.grid.window.blocks(_SURVEY_BLOCK):
            codes = self._read_own(window).ravel()
            # Labels come in long runs, which are far quicker to count than pixels.
            starts = np.flatnonzero(np.r_[True, codes[1:] != codes[:-1]])
            found, places = np.unique(codes[starts], return_inverse=True)
            totals = np.bincount(places, np.diff(starts, append=codes.size)).astype(int)
            counts.update(dict(zip(found.tolist(), totals.tolist(), strict=True)))
        del counts[NOT_COVERED]
        return counts

    def is_imagery(self) -> bool:
        """Labels come in long runs, and in imagery most neighbours differ."""
        middle = Window(self.grid.width // 2, self.grid.height // 2, 1, 1).pad(_GLANCE)
        codes = self._read_own(middle.intersection(self.grid.window))
        return bool(np.count_nonzero(codes[:, 1:] != codes[:, :-1]) > codes.size / 4)

    def placed_on(self, image: Grid, image_path: Source) -> Grid:
        """Where the labels lie: by their own CRS, or else pixel for pixel on the image."""
        if self.grid.crs and image.crs:
            return self.grid
        if self.grid.window != image.window:
            raise RsnasError(
                f"{self.path}: is {self.grid.width} x {self.grid.height} pixels, but {image_path} "
                f"is {image.width} x {image.height}; give both the same size, or georeference both"
            )
        return image

    def read(self, place: Grid, target: Grid) -> Codes:
        """The codes on `target`, by nearest neighbour, when the labels lie at `place`."""
        relative = ~place.transform @ target.transform
        is_aligned = place.crs == target.crs and abs(relative.b) + abs(relative.d) < 1e-9
        if not is_aligned:
            return self._read_warped(place, target)
        columns = np.floor(relative.c + relative.a * (np.arange(target.width) + 0.5)).astype(int)
        rows = np.floor(relative.f + relative.e * (np.arange(target.height) + 0.5)).astype(int)
        needed = Window.between(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        inside = needed.intersection(place.window)
        if inside == needed:
            codes = self._read_own(inside)
        else:
            codes = np.full(needed.shape, NOT_COVERED)
            if inside.width and inside.height:
                codes[inside.slices_in(needed)] = self._read_own(inside)
        if needed.shape == target.window.shape and (relative.a, relative.e) == (1, 1):
            return codes
        return codes[rows - needed.top][:, columns - needed.left]

    def _read_own(self, window: Window) -> Codes:
        with translate_read_errors(self.path):
            codes = self._codes(self._dataset.read(self._bands, window=window.for_rasterio()))
            if self._dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                codes = _within(codes, self._dataset.read_masks(1, window=window.for_rasterio()))
        return codes

    def _read_warped(self, place: Grid, target: Grid) -> Codes:
        has_alpha = ColorInterp.alpha in self._dataset.colorinterp
        with (
            translate_read_errors(self.path),
            WarpedVRT(
                self._dataset,
                src_crs=place.crs,
                src_transform=place.transform,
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
        return _within(self._codes(bands[: len(self._bands)]), bands[-1])

    def _codes(self, bands: NDArray[Any]) -> Codes:
        if self._palette is not None:
            return self._palette[bands[0]]
        if bands.dtype == np.uint8 and (bands[1:] == bands[0]).all():
            return bands[0]
        values = _whole(bands)
        return values[0] if len(values) == 1 else color_code(*values)


def _within(codes: Codes, mask: NDArray[Any]) -> Codes:
    return np.where(mask > 0, codes, np.int64(NOT_COVERED))


def _whole(values: NDArray[Any]) -> NDArray[np.int64]:
    if values.dtype.kind == "f":
        values = np.where(abs(values) < COLOR, np.rint(values), np.float64(NOT_A_NUMBER))
    return values.astype(np.int64)


def _own_classes(tags: dict[str, Any], palette: dict[int, Any]) -> tuple[LabelClass, ...]:
    return tuple(
        LabelClass(
            name=tags[f"CLASS_{index}"],
            color=f"#{bytes(color[:3]).hex()}",
            value=tags.get(f"LABEL_VALUE_{index}"),
        )
        for index, color in palette.items()
        if f"CLASS_{index}" in tags
    )
