"""Sensor models, which map between ground coordinates and the pixels of a raw image.

GDAL evaluates both kinds: rational polynomial coefficients (RPCs), and a polynomial fitted to
ground control points (GCPs).
"""

import threading
import warnings
from typing import Any, Protocol

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS, Transformer
from rasterio.control import GroundControlPoint
from rasterio.errors import TransformWarning
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from rsnas.errors import RsnasError
from rsnas.imagery.gdal import RawGdalError
from rsnas.imagery.grid import crs_transformer, wrap_longitude
from rsnas.utils.paths import Source

# Shape (..., 2). The last axis is (x, y): longitude and latitude, map coordinates, or column and
# row measured from the corner of an image.
Points = NDArray[np.float64]

WGS84 = CRS.from_epsg(4326)

_RPC_TERMS = 20
# In pixels. GDAL's own tolerance, a tenth of a pixel, would show between two images.
_RPC_TOLERANCE = 0.001
_RPC_MAX_ITERATIONS = 40


class SensorModel(Protocol):
    """The geometry of a raw image. Both methods are thread-safe.

    Heights are in metres above the WGS 84 ellipsoid: one for all points, or one for each.
    """

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        """Return the column and row that show each longitude and latitude."""

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        """Return the longitude and latitude that each column and row show."""


class GdalModel:
    """A `SensorModel` around one of rasterio's transformers, which are not thread-safe."""

    def __init__(self, transformer: RPCTransformer | GCPTransformer) -> None:
        self._transformer = transformer
        self._lock = threading.Lock()

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        """Return the column and row that show each ground point."""
        xs, ys, zs = _flatten(ground, heights)
        with self._lock:
            # The identity as `op` keeps fractions of a pixel.
            rows, columns = self._transformer.rowcol(xs, ys, zs, op=np.positive)
        return np.stack([columns, rows], axis=-1).reshape(ground.shape)

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        """Return the ground point that each column and row show."""
        columns, rows, zs = _flatten(pixels, heights)
        with self._lock:
            xs, ys = self._transformer.xy(rows, columns, zs, offset="ul")
        return np.stack([xs, ys], axis=-1).reshape(pixels.shape)


class RpcModel(GdalModel):
    """The sensor model of an image with rational polynomial coefficients.

    Args:
        dataset: The image.
        source: The file that holds the coefficients, which is named if they are unusable.

    Attributes:
        height_offset: The height, in metres, that the coefficients are centred on.
    """

    def __init__(self, dataset: DatasetReader, source: Source) -> None:
        rpcs = _usable_rpcs(dataset)
        if rpcs is None:
            raise RsnasError(
                f"{source}: the RPCs are empty, cut short or damaged; get the file again"
            )
        transformer = RPCTransformer(
            rpcs, RPC_PIXEL_ERROR_THRESHOLD=_RPC_TOLERANCE, RPC_MAX_ITERATIONS=_RPC_MAX_ITERATIONS
        )
        super().__init__(transformer)
        self.height_offset: float = rpcs.height_off

        corners = np.array([(0, 0), (dataset.width, dataset.height)], np.float64)
        with warnings.catch_warnings(action="ignore", category=TransformWarning):
            ground = self.to_ground(corners, self.height_offset)
        latitudes = ground[:, 1]
        if not np.isfinite(ground).all() or np.abs(latitudes).max() > 90:
            raise RsnasError(
                f"{source}: the RPCs give no valid position on the Earth; get the file again"
            )


class GcpModel:
    """The sensor model of an image with ground control points. It ignores heights.

    Args:
        dataset: The image.
        source: Its name, for messages.

    Attributes:
        count: The number of control points.
        rms_error: The RMS residual of the polynomial at the control points, in pixels.
    """

    def __init__(self, dataset: DatasetReader, source: Source) -> None:
        gcps, gcp_crs = dataset.gcps
        crs = CRS.from_user_input(gcp_crs).to_2d()
        self._from_wgs84 = crs_transformer(WGS84, crs, source)
        self._to_wgs84 = crs_transformer(crs, WGS84, source)

        pixels = np.array([(gcp.col, gcp.row) for gcp in gcps])
        coords = np.array([(gcp.x, gcp.y) for gcp in gcps])
        # Longitudes are kept continuous around this one, for an image on the antimeridian.
        self._meridian = _circular_mean(coords[:, 0]) if crs.is_geographic else None
        coords = self._continuous(coords)
        self._polynomial = _fit_polynomial(pixels, coords, source)

        residuals = np.linalg.norm(self._polynomial.to_image(coords, 0) - pixels, axis=1)
        self.count = len(gcps)
        self.rms_error = float(np.sqrt(np.mean(residuals**2)))

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        """Return the column and row that show each longitude and latitude."""
        coords = self._continuous(reproject(self._from_wgs84, ground))
        return self._polynomial.to_image(coords, 0)

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        """Return the longitude and latitude that each column and row show."""
        return reproject(self._to_wgs84, self._polynomial.to_ground(pixels, 0))

    def _continuous(self, coords: Points) -> Points:
        return coords if self._meridian is None else wrap_points(coords, self._meridian)


def reproject(transformer: Transformer, points: Points) -> Points:
    """Transform points from one CRS to another."""
    return np.stack(transformer.transform(points[..., 0], points[..., 1]), axis=-1)


def apply_affine(transform: Affine, points: Points) -> Points:
    """Apply an affine transform to points."""
    a, b, c, d, e, f = transform[:6]
    return points[..., :1] * (a, d) + points[..., 1:] * (b, e) + (c, f)


def wrap_points(ground: Points, meridian: float) -> Points:
    """Return the same ground points, with longitudes within 180 degrees of `meridian`."""
    return np.stack([wrap_longitude(ground[..., 0], meridian), ground[..., 1]], axis=-1)


def _flatten(points: Points, heights: ArrayLike) -> tuple[NDArray[np.float64], ...]:
    """Return x, y and z as the 1-D arrays that rasterio's transformers take."""
    zs = np.broadcast_to(heights, points.shape[:-1])
    axes = (points[..., 0], points[..., 1], zs)
    return tuple(np.array(axis, np.float64).ravel() for axis in axes)


def _usable_rpcs(dataset: DatasetReader) -> Any:
    """Return rasterio's `RPC` of a dataset, or None if it is missing, incomplete or degenerate."""
    try:
        rpcs = dataset.rpcs
    except (KeyError, IndexError, ValueError):
        return None
    if rpcs is None:
        return None
    polynomials = (
        rpcs.line_num_coeff,
        rpcs.line_den_coeff,
        rpcs.samp_num_coeff,
        rpcs.samp_den_coeff,
    )
    scales = (rpcs.line_scale, rpcs.samp_scale, rpcs.lat_scale, rpcs.long_scale, rpcs.height_scale)
    is_complete = all(len(terms) == _RPC_TERMS and any(terms) for terms in polynomials)
    if is_complete and all(scales) and np.isfinite(polynomials).all():
        return rpcs
    return None


def _fit_polynomial(pixels: Points, coords: Points, source: Source) -> GdalModel:
    """Fit GDAL's polynomial between (N, 2) pixel positions and their (N, 2) map coordinates."""
    degenerate = RsnasError(
        f"{source}: its {len(pixels)} control points cannot georeference it; "
        "give it at least three that are not in a line"
    )
    if any(np.linalg.matrix_rank(points - points[0]) < 2 for points in (pixels, coords)):
        raise degenerate
    gcps = [
        GroundControlPoint(row=row, col=column, x=x, y=y)
        for (column, row), (x, y) in zip(pixels, coords, strict=True)
    ]
    try:
        return GdalModel(GCPTransformer(gcps))
    except RawGdalError as error:
        raise degenerate from error


def _circular_mean(degrees: NDArray[np.float64]) -> float:
    return float(np.degrees(np.angle(np.exp(1j * np.radians(degrees)).sum())))
