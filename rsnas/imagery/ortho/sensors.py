"""Sensor models: which pixel of a raw image shows a point on the ground."""

import threading
import warnings
from typing import Any, Protocol

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS, Transformer
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.errors import TransformWarning
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from rsnas.errors import RsnasError
from rsnas.imagery.grid import crs_transformer
from rsnas.utils.paths import Source

# The last axis is (x, y): longitude and latitude, or column and row from the image's corner.
Points = NDArray[np.float64]

DEGREES = CRS.from_epsg(4326)
_RPC_TERMS = 20


class SensorModel(Protocol):
    """Heights are metres above the ellipsoid. Both methods are safe in threads."""

    def to_image(self, ground: Points, heights: ArrayLike) -> Points: ...

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points: ...


def reproject(crs_transformer: Transformer, points: Points) -> Points:
    return np.stack(crs_transformer.transform(points[..., 0], points[..., 1]), axis=-1)


def apply_affine(transform: Affine, points: Points) -> Points:
    a, b, c, d, e, f = transform[:6]
    return points[..., :1] * (a, d) + points[..., 1:] * (b, e) + (c, f)


def near_meridian(ground: Points, longitude: float) -> Points:
    """The same places, with longitudes within half a turn of `longitude`."""
    turns = np.round((ground[..., :1] - longitude) / 360)
    return ground - turns * (360, 0)


class _GdalModel:
    def __init__(self, crs_transformer: Any) -> None:
        self._transformer = crs_transformer
        self._lock = threading.Lock()

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        with self._lock:
            rows, columns = self._transformer.rowcol(*_flat(ground, heights), op=np.positive)
        return np.stack([columns, rows], axis=-1).reshape(ground.shape)

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        columns, rows, zs = _flat(pixels, heights)
        with self._lock:
            xs, ys = self._transformer.xy(rows, columns, zs, offset="ul")
        return np.stack([xs, ys], axis=-1).reshape(pixels.shape)


class RpcModel(_GdalModel):
    """Rational polynomial coefficients."""

    def __init__(self, dataset: DatasetReader, source: Source) -> None:
        """`source` is the file that holds the coefficients, to blame if they are unusable."""
        rpcs = _usable_rpcs(dataset)
        if rpcs is None:
            raise RsnasError(
                f"{source}: the RPCs are empty, cut short or damaged; get the file again"
            )
        self.height_offset: float = rpcs.height_off
        # GDAL's own tolerance, a tenth of a pixel, would show between two images.
        super().__init__(
            RPCTransformer(rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.001, RPC_MAX_ITERATIONS=40)
        )
        corners = np.array([(0, 0), (dataset.width, dataset.height)], np.float64)
        with warnings.catch_warnings(action="ignore", category=TransformWarning):
            ground = self.to_ground(corners, self.height_offset)
        if not (np.isfinite(ground).all() and np.abs(ground[:, 1]).max() <= 90):
            raise RsnasError(
                f"{source}: the RPCs do not place the image on the Earth; get the file again"
            )


class GcpModel:
    """GDAL's polynomial through control points. It takes no account of heights."""

    def __init__(self, dataset: DatasetReader, source: Source) -> None:
        points, crs = dataset.gcps
        crs = CRS.from_user_input(crs).to_2d()
        self._from_degrees = crs_transformer(DEGREES, crs, source)
        self._to_degrees = crs_transformer(crs, DEGREES, source)
        pixels = np.array([(point.col, point.row) for point in points])
        places = np.array([(point.x, point.y) for point in points])
        self._meridian = None
        if crs.is_geographic:
            self._meridian = np.degrees(np.angle(np.exp(1j * np.radians(places[:, 0])).sum()))
        places = self._unwrapped(places)
        unusable = RsnasError(
            f"{source}: its {len(points)} control points do not place it; "
            "give it at least three that are not in a line"
        )
        if any(np.linalg.matrix_rank(part - part[0]) < 2 for part in (pixels, places)):
            raise unusable
        controls = [
            GroundControlPoint(row, column, x, y)
            for (column, row), (x, y) in zip(pixels, places, strict=True)
        ]
        try:
            self._fit = _GdalModel(GCPTransformer(controls))
        except CPLE_BaseError as error:
            raise unusable from error
        misses = np.linalg.norm(self._fit.to_image(places, 0) - pixels, axis=1)
        self.count, self.rms_error = len(points), float(np.sqrt(np.mean(misses**2)))

    def to_image(self, ground: Points, heights: ArrayLike) -> Points:
        return self._fit.to_image(self._unwrapped(reproject(self._from_degrees, ground)), 0)

    def to_ground(self, pixels: Points, heights: ArrayLike) -> Points:
        return reproject(self._to_degrees, self._fit.to_ground(pixels, 0))

    def _unwrapped(self, places: Points) -> Points:
        return places if self._meridian is None else near_meridian(places, self._meridian)


def _flat(points: Points, heights: ArrayLike) -> tuple[NDArray[np.float64], ...]:
    zs = np.broadcast_to(heights, points.shape[:-1])
    return tuple(np.array(part, np.float64).ravel() for part in (*np.moveaxis(points, -1, 0), zs))


def _usable_rpcs(dataset: DatasetReader) -> Any:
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
    is_whole = all(len(terms) == _RPC_TERMS and any(terms) for terms in polynomials)
    return rpcs if is_whole and all(scales) and np.isfinite(polynomials).all() else None
