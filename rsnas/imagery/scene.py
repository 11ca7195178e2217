"""The one way to read imagery, shared by tiling, training and inference."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rsnas.card import ValueRange
from rsnas.imagery.grid import Grid, Window
from rsnas.records import Notes
from rsnas.utils.paths import Source

# Enough pixels for steady percentiles, read as patches so that no scene is decoded whole.
_PATCHES_PER_SIDE = 8
_PATCH_SIZE = 256
_MAX_SAMPLE = 2**21

# For each band, the scale and offset that turn its stored values into physical ones.
Scaling = tuple[tuple[float, float], ...]


class Patch(NamedTuple):
    pixels: NDArray[Any]  # bands, rows, columns; meaningless, but finite, where not valid
    valid: NDArray[np.bool_]  # rows, columns


class Scene(ABC):
    """Imagery on a grid. `read` may be called from several threads at once."""

    path: Source
    grid: Grid
    bands: tuple[str | None, ...]  # "red", "green", "blue", "nir", "pan", ...; None if untagged
    dtype: np.dtype[Any]
    notes: Notes  # what was done to the source, for the record
    strip_bytes = 0  # of one row, if the file can only be decoded in whole rows
    scaling: Scaling | None = None  # never applied, but passed on to what is written
    _values: ValueRange | None = None

    @abstractmethod
    def read(self, window: Window) -> Patch:
        """The pixels of a window that lies inside the grid, in arrays that the caller may keep."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read_padded(self, window: Window) -> Patch:
        """Like `read`, for any window: what lies outside the grid is not valid."""
        inside = window.intersection(self.grid.window)
        if inside == window:
            return self.read(window)
        patch = self.blank(window)
        if inside.width and inside.height:
            rows, columns = inside.slices_in(window)
            patch.pixels[:, rows, columns], patch.valid[rows, columns] = self.read(inside)
        return patch

    @property
    def has_known_values(self) -> bool:
        """Whether `values` would read no pixels, as when the file's tags give the range."""
        return self._values is not None

    def blank(self, window: Window) -> Patch:
        pixels = np.zeros((len(self.bands), *window.shape), self.dtype)
        return Patch(pixels, np.zeros(window.shape, bool))

    def values(self) -> ValueRange:
        """The range of the valid pixels: as the file's metadata gives it, or else measured."""
        if self._values is None:
            sample = self.sample()
            if not sample.size:
                self.notes.warn("every pixel is nodata")
            self._values = measure_values(sample)
        return self._values

    def sample(self) -> NDArray[Any]:
        """Valid pixels from all over the scene, as bands by pixels."""
        spread = [
            Window(left, top, _PATCH_SIZE, _PATCH_SIZE).intersection(self.grid.window)
            for top in _spread(self.grid.height)
            for left in _spread(self.grid.width)
        ]
        found = [pixels[:, valid] for pixels, valid in map(self.read, spread)]
        if not any(part.size for part in found):
            # The imagery may be a narrow strip that runs between the patches.
            for pixels, valid in map(self.read, self.grid.window.blocks(4 * _PATCH_SIZE)):
                found.append(pixels[:, valid])
                if sum(part.shape[1] for part in found[-_PATCHES_PER_SIDE:]) > _PATCH_SIZE**2:
                    break
        sample = np.concatenate(found, axis=1)
        return sample[:, :: 1 + sample.shape[1] // _MAX_SAMPLE]


class SceneView(Scene):
    """Another scene seen through some change. Closing the view closes that scene."""

    def __init__(self, source: Scene) -> None:
        self.source = source
        self.path, self.grid, self.bands = source.path, source.grid, source.bands
        self.dtype, self.strip_bytes = source.dtype, source.strip_bytes
        self.scaling, self.notes = source.scaling, source.notes.merge()

    def close(self) -> None:
        self.source.close()


def measure_values(sample: NDArray[Any]) -> ValueRange:
    """The value range of pixels given as bands by pixels."""
    if not sample.size:
        sample = np.zeros((len(sample), 1), sample.dtype)
    low, high = np.percentile(sample, [2, 98], axis=1)
    # The values decide, not the type: many 16-bit and float files hold 0..255.
    is_whole = sample.dtype.kind != "f" or (sample.max() > 1 and not (sample % 1).any())
    bits = max(8, int(sample.max()).bit_length()) if is_whole else None
    return ValueRange(bits=bits, low=tuple(low.tolist()), high=tuple(high.tolist()))


def _spread(length: int) -> list[int]:
    if length <= _PATCHES_PER_SIDE * _PATCH_SIZE:
        return list(range(0, length, _PATCH_SIZE))
    return np.linspace(0, length - _PATCH_SIZE, _PATCHES_PER_SIDE).astype(int).tolist()
