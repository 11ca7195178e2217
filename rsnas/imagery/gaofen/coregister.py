"""Co-register the MSS image of a package with its PAN image.

The RPCs leave a shift of some pixels between the two. It is measured at tie points all over the
scene, smoothed by a radial basis function, and added to the MSS sensor model. So co-registration
needs no resampling of its own.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from rsnas.errors import RsnasError
from rsnas.imagery.gaofen.matching import MAX_SHIFT, Match, find_matches
from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.resample import Positions, bounding_window
from rsnas.imagery.ortho.scene import RawImage
from rsnas.imagery.ortho.sensors import Points, SensorModel
from rsnas.imagery.ortho.terrain import Terrain
from rsnas.imagery.ortho.warp import interpolate, node_positions, nodes_around
from rsnas.imagery.tie_points import fit_shift
from rsnas.records import Notes

# The MSS pixels between the nodes of the interpolation grid. It can be coarse because the cameras
# look the same way: 500 m of relief moves one image against the other by only a PAN pixel.
_NODE_STEP = 32
# The interpolation grid extends this many MSS pixels beyond the image.
_GRID_MARGIN = 64

# The tie points are precise, so the fitted shift follows them closely.
_SMOOTHING = 0.02

_log = logging.getLogger(__name__)


class VectorField(NamedTuple):
    """A smooth (x, y) function of position in the MSS image, held on an interpolation grid.

    Attributes:
        nodes: The indices of the grid's nodes.
        values: The function at each node, (rows, columns, 2).
    """

    nodes: Window
    values: Points

    @classmethod
    def tabulate(cls, image: Window, function: Callable[[Points], Points]) -> "VectorField":
        """Evaluate a function at the nodes over an image and its margin."""
        nodes = nodes_around(image.pad(_GRID_MARGIN), _NODE_STEP)
        return cls(nodes, function(node_positions(nodes, _NODE_STEP)))

    def over(self, window: Window) -> Positions:
        """Return the value at each pixel of a window, which must lie within the margin."""
        values = self.values[nodes_around(window, _NODE_STEP).slices_in(self.nodes)]
        return interpolate(values, window, _NODE_STEP)

    def at(self, pixels: Points) -> Points:
        """Return the value at any positions. Beyond the margin, that is the nearest value."""
        in_nodes = pixels / _NODE_STEP - 0.5 - (self.nodes.left, self.nodes.top)
        indices = np.moveaxis(in_nodes, -1, 0)[::-1]
        components = [
            ndimage.map_coordinates(component, indices, order=1, mode="nearest")
            for component in np.moveaxis(self.values, -1, 0)
        ]
        return np.stack(components, axis=-1)

    def gradient(self) -> tuple[Points, Points]:
        """Return the derivatives at each node along y and along x, per MSS pixel."""
        derivatives: Any = np.gradient(self.values, _NODE_STEP, axis=(0, 1))
        along_y, along_x = derivatives
        return along_y, along_x


class ShiftedModel(NamedTuple):
    """A sensor model with a correction in image space.

    Attributes:
        model: The uncorrected model.
        shift: How far each pixel's content lies from where `model` puts it, in pixels.
    """

    model: SensorModel
    shift: VectorField

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        """Return the column and row that show each longitude and latitude."""
        predicted = self.model.to_image(ground, heights)
        # The shift is a function of the corrected position, so it is found by two iterations.
        estimate = predicted + self.shift.at(predicted)
        return predicted + self.shift.at(estimate)

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        """Return the longitude and latitude that each column and row show."""
        return self.model.to_ground(pixels - self.shift.at(pixels), heights)


class ImagePair(NamedTuple):
    """The two images of a package, co-registered.

    Attributes:
        mss: The MSS image, with its sensor model corrected to agree with PAN.
        pan: The PAN image.
        mss_to_pan: The `Positions` in PAN of each MSS pixel.
        ratio: The number of PAN pixels along the side of an MSS pixel.
        notes: The measured shift, or that none could be measured.
    """

    mss: RawImage
    pan: RawImage
    mss_to_pan: VectorField
    ratio: float
    notes: Notes


def coregister(mss: RawImage, pan: RawImage, terrain: Terrain) -> tuple[ImagePair, list[Match]]:
    """Correct the MSS sensor model to agree with PAN. Without tie points, keep the RPCs.

    Returns:
        The co-registered images, and the matched patches, to which pansharpening is fitted.

    Raises:
        RsnasError: If the images do not overlap.
    """
    mss_to_pan = _predict_pan_positions(mss, pan, terrain)
    ratio = _resolution_ratio(mss_to_pan)
    matches = find_matches(mss.scene, pan.scene, to_pan=mss_to_pan.over, ratio=ratio)
    notes = Notes()
    notes.add(matched_patches=len(matches), shift_pan_px=None)
    if matches:
        shift = _fit_shift_field(matches, mss.scene.grid.window)
        mss = RawImage(mss.scene, ShiftedModel(mss.model, shift))
        mss_to_pan = _apply_shift(mss_to_pan, shift)

        pan_shifts = np.array([match.shift for match in matches]) * ratio
        median = np.median(pan_shifts, axis=0).round(2).tolist()
        largest = round(float(np.linalg.norm(pan_shifts, axis=1).max()), 2)
        notes.add(shift_pan_px=median, largest_shift_pan_px=largest)
        _log.info("co-registration: %d tie points, median shift %s PAN px", len(matches), median)
    else:
        reason = f"MSS and PAN share no texture within {MAX_SHIFT} MSS pixels"
        notes.fall_back(f"{reason}: kept the RPC alignment")
    return ImagePair(mss, pan, mss_to_pan, ratio=ratio, notes=notes), matches


def _predict_pan_positions(mss: RawImage, pan: RawImage, terrain: Terrain) -> VectorField:
    """Return the `Positions` in PAN at which the sensor models put each MSS pixel."""

    def to_pan(pixels: Points) -> Points:
        ground, heights = terrain.intersect(mss.model, pixels)
        return pan.model.to_image(ground, heights) - 0.5

    mss_to_pan = VectorField.tabulate(mss.scene.grid.window, to_pan)
    mss_extent = bounding_window(mss_to_pan.values.astype(np.float32))
    overlap = mss_extent.intersection(pan.scene.grid.window)
    if not (overlap.width and overlap.height):
        raise RsnasError(
            f"{pan.scene.path}: does not overlap {mss.scene.path.name}; "
            "check that each RPB belongs to its TIFF"
        )
    return mss_to_pan


def _resolution_ratio(mss_to_pan: VectorField) -> float:
    """Return the number of PAN pixels along the side of an MSS pixel."""
    jacobians = np.stack(mss_to_pan.gradient(), axis=-1)
    return float(np.sqrt(np.median(np.abs(np.linalg.det(jacobians)))))


def _fit_shift_field(matches: Sequence[Match], image: Window) -> VectorField:
    """Fit a smooth shift to the tie points, and tabulate it over the image."""
    centers = np.array([match.center for match in matches])
    shifts = np.array([match.shift for match in matches])
    shift_at = fit_shift(centers, shifts, side=max(image.shape), smoothing=_SMOOTHING)
    return VectorField.tabulate(image, shift_at)


def _apply_shift(mss_to_pan: VectorField, shift: VectorField) -> VectorField:
    """Return `mss_to_pan` as it is, to first order, once the MSS model is corrected by `shift`."""
    along_y, along_x = mss_to_pan.gradient()
    shift_in_pan = along_x * shift.values[..., :1] + along_y * shift.values[..., 1:]
    return VectorField(mss_to_pan.nodes, mss_to_pan.values - shift_in_pan)
