"""`Scene`: the interface through which tiling, training and inference all read imagery."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rsnas.card import ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.ground import find_ground
from rsnas.records import Notes
from rsnas.utils.paths import Source

# A sample has enough pixels for stable percentiles. It is read as patches, so that no large scene
# is decoded whole.
_PATCHES_PER_SIDE = 8
PATCH_SIZE = 256
_SCAN_BLOCK_SIZE = 4 * PATCH_SIZE
_MIN_STRIP_PIXELS = PATCH_SIZE**2 // 8
_MAX_SAMPLE_PIXELS = 2**21
_RANGE_PERCENTILES = (2, 98)

# For each band, the scale and offset that convert its stored values to physical ones.
Scaling = tuple[tuple[float, float], ...]


class Patch(NamedTuple):
    """The pixels of a window, with their validity mask.

    Attributes:
        pixels: Shape (bands, height, width). Meaningless, but finite, where not valid.
        valid: Shape (height, width). False at nodata.
    """

    pixels: NDArray[Any]
    valid: NDArray[np.bool_]


Read = Callable[[Window], Patch]


class Scene(ABC):
    """Imagery on a grid, which is read window by window, from any number of threads at once.

    Attributes:
        path: The input that messages name.
        grid: The size and georeferencing.
        bands: The name of each band, such as "red", "nir" or "pan"; None for an untagged one.
        dtype: The type of the pixels that `read` returns.
        notes: What was done to the input, for its record.
        strip_bytes: The bytes of one row if the file can only be decoded in whole rows; else 0.
        scaling: The bands' scales and offsets. They are never applied, only copied to outputs.
    """

    path: Source
    grid: Grid
    bands: tuple[str | None, ...]
    dtype: np.dtype[Any]
    notes: Notes
    strip_bytes = 0
    scaling: Scaling | None = None
    _values: ValueRange | None = None

    @abstractmethod
    def read(self, window: Window) -> Patch:
        """Read a window that lies inside the grid, into arrays that the caller may keep."""

    @abstractmethod
    def close(self) -> None:
        """Release the scene's files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        bands = ", ".join(name or "untagged" for name in self.bands)
        text = f"{self.grid.width} x {self.grid.height} pixels of {self.dtype} ({bands})"
        if self.grid.crs is None:
            return f"{text}, no CRS"
        if size := self.grid.pixel_size:
            text += f", GSD {np.mean(size):.3g} m"
        return f"{text}, in {self.grid.crs}"

    @property
    def extent(self) -> Window:
        """The window outside which the file says that all is nodata. Mostly it is the grid's."""
        return self.grid.window

    def read_padded(self, window: Window) -> Patch:
        """Read any window. What lies outside the grid is nodata."""
        inside = window.intersection(self.grid.window)
        if inside == window:
            return self.read(window)
        patch = self.blank(window)
        if inside.width and inside.height:
            rows, columns = inside.slices_in(window)
            patch.pixels[:, rows, columns], patch.valid[rows, columns] = self.read(inside)
        return patch

    def blank(self, window: Window) -> Patch:
        """Return a patch of nodata in the shape of a window."""
        pixels = np.zeros((len(self.bands), *window.shape), self.dtype)
        return Patch(pixels, np.zeros(window.shape, bool))

    @property
    def has_known_values(self) -> bool:
        """Whether `values` would read no pixels, as when the file's tags give the range."""
        return self._values is not None

    def values(self) -> ValueRange:
        """Return the value range of the ground: from the file's tags, or else measured."""
        if self._values is None:
            pixels, valid = read_sample(self.read, self.extent)
            if not valid.any():
                self.notes.warn("every pixel is nodata")
            # In 8 bits, cloud is no brighter than sand or roofs, and spoils nothing.
            ground = find_ground(pixels, valid, keep_cloud=self.dtype == np.uint8)
            self._values = measure_values(select_pixels(pixels, ground))
        return self._values

    def sample(self) -> NDArray[Any]:
        """Return valid pixels from all over the scene, in the shape (bands, pixels)."""
        return select_pixels(*read_sample(self.read, self.extent))


class SceneView(Scene):
    """A scene that transforms another one as it is read. Closing the view closes that `source`."""

    def __init__(self, source: Scene) -> None:
        self.source = source
        self.path = source.path
        self.grid = source.grid
        self.bands = source.bands
        self.dtype = source.dtype
        self.strip_bytes = source.strip_bytes
        self.scaling = source.scaling
        self.notes = source.notes.merge()  # a copy

    @property
    def extent(self) -> Window:
        """The source's extent, if the view is on the same grid."""
        return self.source.extent if self.grid == self.source.grid else self.grid.window

    def close(self) -> None:
        """Close the source."""
        self.source.close()


def read_sample(read: Read, extent: Window) -> Patch:
    """Read patches from all over a scene, and join them as one image. A small scene is read whole.

    Args:
        read: Reads a window of the scene.
        extent: The window of the imagery.
    """
    columns = _patch_spans(extent.left, extent.width)
    rows = [
        [read(Window(left, top, width, height)) for left, width in columns]
        for top, height in _patch_spans(extent.top, extent.height)
    ]
    sample = Patch(
        np.block([[patch.pixels for patch in row] for row in rows]),
        np.block([[patch.valid for patch in row] for row in rows]),
    )
    if sample.valid.any():
        return sample
    # The imagery may be a narrow strip that runs between the patches.
    for patch in map(read, extent.blocks(_SCAN_BLOCK_SIZE)):
        sample = max(sample, patch, key=lambda each: np.count_nonzero(each.valid))
        if np.count_nonzero(sample.valid) > _MIN_STRIP_PIXELS:
            break
    return sample


def select_pixels(pixels: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Return a bounded number of the pixels under a mask, patch by patch, as (bands, pixels)."""
    extent = Window(0, 0, *mask.shape[::-1])
    patches = (patch.slices_in(extent) for patch in extent.blocks(PATCH_SIZE))
    selected = np.concatenate([_under(mask[part], pixels[:, *part]) for part in patches], axis=1)
    stride = 1 + selected.shape[1] // _MAX_SAMPLE_PIXELS
    return np.ascontiguousarray(selected[:, ::stride])


def measure_values(sample: NDArray[Any]) -> ValueRange:
    """Return the bit depth and each band's 2nd and 98th percentile, of (bands, pixels)."""
    if not sample.size:
        sample = np.zeros((len(sample), 1), sample.dtype)
    low, high = np.percentile(sample, _RANGE_PERCENTILES, axis=1)
    # The values decide, not the dtype: many 16-bit and float files hold integers from 0 to 255.
    holds_integers = sample.dtype.kind != "f" or (sample.max() > 1 and not (sample % 1).any())
    bits = max(8, int(sample.max()).bit_length()) if holds_integers else None
    return ValueRange(bits=bits, low=tuple(low.tolist()), high=tuple(high.tolist()))


def _under(mask: NDArray[np.bool_], pixels: NDArray[Any]) -> NDArray[Any]:
    """Return `pixels[:, mask]`, in a fifth of the time."""
    return pixels.reshape(len(pixels), -1).compress(mask.ravel(), axis=1)


def _patch_spans(start: int, length: int) -> list[tuple[int, int]]:
    """Return the offset and the length of each patch along one side."""
    if length <= _PATCHES_PER_SIDE * PATCH_SIZE:
        return [(start, length)]
    offsets = np.linspace(0, length - PATCH_SIZE, _PATCHES_PER_SIDE)
    return [(start + int(offset), PATCH_SIZE) for offset in offsets]
