"""How the MSS and PAN images of a package lie on each other.

Measure the shift between MSS and PAN that the RPCs leave, in patches all over the scene.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.scene import RawImage
from rsnas.imagery.ortho.sensors import Points, SensorModel
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.ortho.warp import (
    Chip,
    Positions,
    extent,
    interpolate,
    node_positions,
    nodes_around,
    read_chip,
)
from rsnas.imagery.scene import Scene

# The cameras look the same way, so relief moves one against the other by only a PAN pixel in 500 m.
_STEP = 32  # MSS pixels between nodes
_MARGIN = 64  # MSS pixels around the image in which positions are known


class Field(NamedTuple):
    """A smooth (x, y) function of MSS position, kept at the nodes of a lattice."""

    nodes: Window
    values: Points

    @classmethod
    def tabulate(cls, image: Window, function: Callable[[Points], Points]) -> "Field":
        nodes = nodes_around(image.pad(_MARGIN), _STEP)
        return cls(nodes, function(node_positions(nodes, _STEP)))

    def over(self, window: Window) -> Positions:
        """The value at each pixel of a window within the margin."""
        part = self.values[nodes_around(window, _STEP).slices_in(self.nodes)]
        return interpolate(part, window, _STEP)

    def at(self, pixels: Points) -> Points:
        """The values at any positions; beyond the margin, the nearest."""
        indices = np.moveaxis(pixels / _STEP - 0.5 - self.nodes[:2], -1, 0)[::-1]
        parts = np.moveaxis(self.values, -1, 0)
        return np.stack(
            [ndimage.map_coordinates(part, indices, order=1, mode="nearest") for part in parts], -1
        )


class ShiftedModel(NamedTuple):
    """A model corrected by how far each pixel's content lies from where the model puts it."""

    model: SensorModel
    shift: Field

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        predicted = self.model.to_image(ground, heights)
        return predicted + self.shift.at(predicted + self.shift.at(predicted))

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        return self.model.to_ground(pixels - self.shift.at(pixels), heights)


def positions_in_pan(mss: RawImage, pan: RawImage, terrain: Terrain) -> Field:
    """Where the models put each MSS pixel in the PAN image, as `Positions`."""

    def in_pan(pixels: Points) -> Points:
        return pan.model.to_image(*terrain.intersect(mss.model, pixels)) - 0.5

    return Field.tabulate(mss.pixels.grid.window, in_pan)


def pixel_ratio(in_pan: Field) -> float:
    """PAN pixels to an MSS pixel, along a side."""
    steps = np.moveaxis(np.array(np.gradient(in_pan.values, _STEP, axis=(0, 1))), 0, -1)
    return float(np.sqrt(np.median(np.abs(np.linalg.det(steps)))))


def shifted(in_pan: Field, shift: Field) -> Field:
    """`positions_in_pan` once the MSS model is corrected by `shift`."""
    along_rows, along_columns = np.gradient(in_pan.values, _STEP, axis=(0, 1))
    moved = along_columns * shift.values[..., :1] + along_rows * shift.values[..., 1:]
    return Field(in_pan.nodes, in_pan.values - moved)


def blur_reach(sigma: float) -> int:
    return int(np.ceil(3 * sigma))


def blurred(chip: Chip, sigma: float) -> Chip:
    """A PAN chip as the MSS optics would see it."""
    side = 2 * blur_reach(sigma) + 1
    pixels: Any = cv2.GaussianBlur(chip.pixels, (side, side), sigma)
    return chip._replace(pixels=pixels[..., None])


# Lengths are in MSS pixels.
MAX_SHIFT = 8
# The Gaussian sigmas among which to find how much more blurred MSS is than PAN.
BLURS = (0.3, 0.4, 0.5, 0.65, 0.8)
USUAL_BLUR = 0.5  # passes 0.3 of the contrast at the Nyquist frequency

_PATCH_SIZE = 48
_MIN_PATCH_SIZE = 16
_CELLS_PER_SIDE = 12
_MAX_CELL_SIZE = 640  # enough to leave no gaps in a GF-2 scene
_TEXTURE_SIGMA = 3.0
_MIN_CORRELATION = 0.5  # at the best whole-pixel shift
_MIN_EXPLAINED = 0.6  # share of the variance of PAN, at the refined shift
_MAX_UNCERTAINTY = 0.03
_MAX_DISAGREEMENT = 0.5  # with the median of the nearest patches
_NEIGHBORS = 21
_STEPS = 8


class Match(NamedTuple):
    center: Points
    shift: Points  # of the MSS content from where the RPCs put it
    mss: NDArray[np.float32]  # rows, columns, bands
    pan: NDArray[np.float32]  # rows, columns, BLURS: aligned and sampled like `mss`


def find_matches(mss: Scene, pan: Scene, in_pan: Field, ratio: float) -> list[Match]:
    """The patches that match, less those that disagree with their neighbours, as clouds do."""
    tried = (_match(patch, pan, in_pan, ratio) for patch in _textured_patches(mss))
    matches = [match for match in tried if match is not None]
    if len(matches) < 2:
        return matches
    centers, shifts = _centers_and_shifts(matches)
    _, nearest = KDTree(centers).query(centers, min(_NEIGHBORS, len(matches)))
    disagreement = np.linalg.norm(shifts - np.median(shifts[nearest], axis=1), axis=1)
    limit = max(_MAX_DISAGREEMENT, 3 * np.median(disagreement))
    return [matches[index] for index in np.flatnonzero(disagreement < limit)]


def shift_field(matches: list[Match], image: Window) -> Field:
    """A smooth shift through the matches. Far from them it stays within what they measured."""
    centers, shifts = _centers_and_shifts(matches)
    size = max(image.shape)
    spline = RBFInterpolator(
        centers / size, shifts, kernel="multiquadric", epsilon=3, degree=0, smoothing=0.02
    )
    # The outermost patches lie inside the image, so a trend goes on a little beyond them.
    slack = 0.15 * np.ptp(shifts, axis=0)
    low, high = shifts.min(axis=0) - slack, shifts.max(axis=0) + slack

    def shift_at(pixels: Points) -> Points:
        return spline(pixels.reshape(-1, 2) / size).clip(low, high).reshape(pixels.shape)

    return Field.tabulate(image, shift_at)


def texture(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Fine detail, free of haze and of the broad differences between bands."""
    return pixels - cv2.GaussianBlur(pixels, (0, 0), _TEXTURE_SIGMA).reshape(pixels.shape)


def _centers_and_shifts(matches: list[Match]) -> tuple[Points, Points]:
    return np.array([m.center for m in matches]), np.array([m.shift for m in matches])


def _textured_patches(mss: Scene) -> Iterator[Chip]:
    """In each cell of the image, the patch with the most widespread texture and no nodata."""
    # Near the edges, the PAN image may have ended.
    image = mss.grid.window.pad(-min(MAX_SHIFT, min(mss.grid.window.shape) // 8))
    size = min(_PATCH_SIZE, *(side // 2 for side in image.shape))
    if size < _MIN_PATCH_SIZE:
        return
    for top, bottom in _cells(image.top, image.height, size):
        for left, right in _cells(image.left, image.width, size):
            cell = Window.between(left, top, right, bottom)
            bands, valid = mss.read(cell)
            # The square root keeps one bright cloud edge from outweighing a town.
            roughness = np.sqrt(np.abs(texture(bands.mean(axis=0, dtype=np.float32))))
            if not valid.all():
                roughness[ndimage.maximum_filter(~valid, 2 * MAX_SHIFT + 1)] = -1e6
            scores = cv2.blur(roughness, (size, size), anchor=(0, 0))[: 1 - size, : 1 - size]
            _, best, _, (column, row) = cv2.minMaxLoc(scores)
            if best > 0.01:
                patch = Window(left + column, top + row, size, size)
                rows, columns = patch.slices_in(cell)
                pixels = np.moveaxis(bands[:, rows, columns], 0, -1).astype(np.float32, order="C")
                yield Chip(patch, pixels, valid[rows, columns])


def _cells(start: int, length: int, patch_size: int) -> Iterator[tuple[int, int]]:
    count = min(_CELLS_PER_SIDE, max(2 * length // patch_size - 2, 1))
    span = min(max(length // count, patch_size * 3 // 2), _MAX_CELL_SIZE, length)
    for first in np.linspace(start, start + length - span, count).astype(int).tolist():
        yield first, first + span


def _match(patch: Chip, pan: Scene, in_pan: Field, ratio: float) -> Match | None:
    searched = patch.window.pad(MAX_SHIFT)
    around = in_pan.over(searched)
    sharp = read_chip(pan, extent(around), blur_reach(max(BLURS) * ratio))
    soft = blurred(sharp, USUAL_BLUR * ratio)
    wanted = texture(patch.pixels)
    scores = cv2.matchTemplate(
        texture(soft.sample(around, cv2.INTER_LINEAR)), wanted.mean(axis=2), cv2.TM_CCOEFF_NORMED
    )
    _, correlation, _, peak = cv2.minMaxLoc(scores)
    if correlation < _MIN_CORRELATION:
        return None

    positions = around[patch.window.slices_in(searched)]
    axes = (np.array([around[0, -1], around[-1, 0]]) - around[0, 0]) / (searched.width - 1)

    def moved(shift: Points) -> Positions:
        return positions - (shift @ axes).astype(np.float32)

    def view(shift: Points) -> NDArray[np.float32]:
        return texture(soft.sample(moved(shift), cv2.INTER_LINEAR)).ravel()

    shift = _refine(MAX_SHIFT - np.array(peak, float), wanted, view)
    if shift is None or not sharp.valid_at(moved(shift)).all():
        return None
    views = [blurred(sharp, blur * ratio).sample(moved(shift), cv2.INTER_LINEAR) for blur in BLURS]
    # The shift belongs where the texture is.
    row, column = ndimage.center_of_mass((wanted**2).sum(axis=2))
    center = np.add(patch.window[:2], (column, row)) + 0.5
    return Match(center, shift, patch.pixels, np.concatenate(views, axis=2))


def _refine(
    shift: Points, mss: NDArray[np.float32], view: Callable[[Points], NDArray[np.float32]]
) -> Points | None:
    """The shift at which a mix of the bands best explains `view`; None if that is in doubt.

    The mix is free, so that a difference of colour is not taken for a shift.
    """
    bands = mss.reshape(-1, mss.shape[2]).astype(np.float64)
    unmix = np.linalg.pinv(bands, rtol=1e-4)
    for _ in range(_STEPS):
        seen = view(shift)
        slopes = [2 * (view(shift + step) - view(shift - step)) for step in np.eye(2) / 4]
        unexplained = np.column_stack([seen, *slopes])
        unexplained = unexplained - bands @ (unmix @ unexplained)
        residual = unexplained[:, 0]
        step, _, _, (strongest, weakest) = np.linalg.lstsq(unexplained[:, 1:], -residual)
        shift = shift + step.clip(-0.5, 0.5)
        if np.abs(shift).max() > MAX_SHIFT:
            return None
        if np.abs(step).max() < 0.01:
            is_explained = residual.var() < (1 - _MIN_EXPLAINED) * seen.var()
            # A lone straight edge fixes the shift across it, but not along it.
            is_certain = weakest > max(strongest / 5, residual.std() / _MAX_UNCERTAINTY)
            return shift if is_explained and is_certain else None
    return None
