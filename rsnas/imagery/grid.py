"""A raster's pixel grid and its georeferencing, and the windows that divide it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import rasterio.windows
import shapely
from affine import Affine
from numpy.typing import ArrayLike, NDArray
from pyproj import Geod, Transformer
from pyproj.exceptions import ProjError
from rasterio.crs import CRS

from rsnas.errors import RsnasError
from rsnas.utils.paths import Source

# Without a CRS, metres are converted to pixels as if a pixel were this many metres wide.
ASSUMED_PIXEL_SIZE = 0.3
# A projection whose scale factor is this close to 1 is measured in its own units, as in a GIS.
_TRUE_SCALE_TOLERANCE = 0.01


class Window(NamedTuple):
    """A rectangle of whole pixels. Unlike rasterio's `Window`, it holds only integers."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def between(cls, left: int, top: int, right: int, bottom: int) -> "Window":
        """Make a window from its edges. It is empty if they cross."""
        return cls(left, top, max(right - left, 0), max(bottom - top, 0))

    @property
    def right(self) -> int:
        """The first column after the window."""
        return self.left + self.width

    @property
    def bottom(self) -> int:
        """The first row after the window."""
        return self.top + self.height

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width."""
        return self.height, self.width

    def pad(self, margin: int) -> "Window":
        """Return the window with `margin` more pixels on every side."""
        return Window.between(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def intersection(self, limit: "Window") -> "Window":
        """Return the part of the window inside `limit`, which may be empty."""
        return Window.between(
            max(self.left, limit.left),
            max(self.top, limit.top),
            min(self.right, limit.right),
            min(self.bottom, limit.bottom),
        )

    def relative_to(self, outer: "Window") -> "Window":
        """Return the window with its offsets counted from the top left corner of `outer`."""
        return self._replace(left=self.left - outer.left, top=self.top - outer.top)

    def slices_in(self, outer: "Window") -> tuple[slice, slice]:
        """Return the rows and columns of the window in an array that covers `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def blocks(self, size: int) -> Iterator["Window"]:
        """Yield the squares that cover the window, row by row, clipped at its edges."""
        for top in range(self.top, self.bottom, size):
            for left in range(self.left, self.right, size):
                yield Window(left, top, size, size).intersection(self)

    def box(self) -> shapely.Polygon:
        """Return the window as a polygon in pixel coordinates."""
        return shapely.box(self.left, self.top, self.right, self.bottom)

    def for_rasterio(self) -> rasterio.windows.Window:
        """Return the same window in rasterio's type."""
        return rasterio.windows.Window(*self)


@dataclass(frozen=True)
class Grid:
    """A raster's size and georeferencing.

    Attributes:
        width: The number of columns.
        height: The number of rows.
        transform: From pixel to map coordinates. Without georeferencing, the two are the same.
        crs: The CRS of the map coordinates; None if it is unknown.
    """

    width: int
    height: int
    transform: Affine = Affine.identity()  # noqa: RUF009 (immutable)
    crs: CRS | None = None

    @property
    def window(self) -> Window:
        """The window of all pixels."""
        return Window(0, 0, self.width, self.height)

    @cached_property
    def to_meters(self) -> Affine | None:
        """The linear map from pixels to ground metres, at the grid's centre; None if unknown.

        It is measured on the ellipsoid if the CRS is geographic or far from true scale, as Web
        Mercator is at most latitudes.
        """
        if self.crs is None:
            return None
        if self.crs.is_geographic:
            return self._geodesic_to_meters()
        a, b, _, d, e, _ = self.transform[:6]
        meters_per_unit = self.crs.units_factor[1]
        nominal = Affine.scale(meters_per_unit) @ Affine(a, b, 0, d, e, 0)
        measured = self._geodesic_to_meters() if self.crs.is_projected else None
        if measured is None:
            return nominal
        is_true_scale = np.allclose(
            _pixel_sides(measured), _pixel_sides(nominal), rtol=_TRUE_SCALE_TOLERANCE, atol=0
        )
        return nominal if is_true_scale else measured

    @property
    def metric_transform(self) -> Affine:
        """`to_meters` or, if that is unknown, a scaling by `ASSUMED_PIXEL_SIZE`."""
        return Affine.scale(ASSUMED_PIXEL_SIZE) if self.to_meters is None else self.to_meters

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """The ground sample distance: a pixel's width and height in metres; None if unknown."""
        return None if self.to_meters is None else _pixel_sides(self.to_meters)

    @property
    def pixel_area(self) -> float | None:
        """The area of a pixel in square metres; None if unknown."""
        return None if self.to_meters is None else abs(self.to_meters.determinant)

    def cropped(self, window: Window) -> "Grid":
        """Return the grid of a window."""
        if window == self.window:
            return self  # which may have measured its pixels already
        transform = self.transform @ Affine.translation(window.left, window.top)
        return Grid(window.width, window.height, transform, crs=self.crs)

    def resized(self, width: int, height: int) -> "Grid":
        """Return a grid of the same extent with another number of pixels."""
        transform = self.transform @ Affine.scale(self.width / width, self.height / height)
        return replace(self, width=width, height=height, transform=transform)

    def to_map(self, geometries: Any) -> Any:
        """Convert a geometry, or an array of them, from pixel to map coordinates."""
        return transform_geometries(geometries, self.transform)

    def to_pixels(self, geometries: Any) -> Any:
        """Convert a geometry, or an array of them, from map to pixel coordinates."""
        return transform_geometries(geometries, ~self.transform)

    def _geodesic_to_meters(self) -> Affine | None:
        """Measure the geodesics from the centre to the next column and to the next row."""
        column, row = self.width / 2, self.height / 2
        points = [self.transform @ (column + x, row + y) for x, y in ((0, 0), (1, 0), (0, 1))]
        assert self.crs
        transformer = lon_lat_transformer(self.crs.to_wkt())
        if transformer is None:
            return None
        lon, lat = transformer.transform(*np.transpose(points))
        azimuth, _, length = Geod(ellps="WGS84").inv(lon[[0, 0]], lat[[0, 0]], lon[1:], lat[1:])
        if not (np.isfinite(length).all() and length.all()):
            return None
        east = length * np.sin(np.radians(azimuth))
        north = length * np.cos(np.radians(azimuth))
        return Affine(east[0], east[1], 0, north[0], north[1], 0)


@lru_cache(maxsize=64)
def lon_lat_transformer(wkt: str) -> Transformer | None:
    """Return the transformer from a CRS to WGS 84, with x first.

    There is none for a local site grid, another planet, or a projection that PROJ lacks.
    """
    try:
        return Transformer.from_crs(wkt, "EPSG:4326", always_xy=True)
    except ProjError:
        return None


def transform_geometries(geometries: Any, transform: Affine) -> Any:
    """Apply an affine transform to a geometry or an array of them."""
    matrix = np.reshape(transform[:6], (2, 3))

    def apply(points: NDArray[np.float64]) -> NDArray[np.float64]:
        return points[:, :1] * matrix[:, 0] + points[:, 1:] * matrix[:, 1] + matrix[:, 2]

    return shapely.transform(geometries, apply)


def crs_transformer(source: Any, target: Any, file: Source) -> Transformer:
    """Return the transformer between two CRSs, with x first.

    Raises:
        RsnasError: If there is none. It names `file`, which has one of the two CRSs.
    """
    try:
        return Transformer.from_crs(source, target, always_xy=True)
    except ProjError as error:
        raise RsnasError(
            f"{file}: its CRS cannot be related to the other file's, as when one is a local site "
            "grid; give both a map's CRS"
        ) from error


def wrap_longitude(longitudes: ArrayLike, center: float) -> NDArray[np.float64]:
    """Shift longitudes by multiples of 360 degrees to within 180 degrees of `center`.

    This keeps coordinates continuous across the antimeridian. The shape is unchanged.
    """
    degrees = np.asarray(longitudes, np.float64)
    return degrees - 360 * np.round((degrees - center) / 360)


def _pixel_sides(to_meters: Affine) -> tuple[float, float]:
    return math.hypot(to_meters.a, to_meters.d), math.hypot(to_meters.b, to_meters.e)
