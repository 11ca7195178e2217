"""Where pixels lie on the ground, and the windows that divide them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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

# Without a CRS, metres are turned into pixels as if a pixel were this wide.
ASSUMED_PIXEL_SIZE = 0.3
# A projection this close to true scale is taken at its word, as a GIS would take it.
_TRUE_SCALE_TOLERANCE = 0.01


class Window(NamedTuple):
    """A rectangle of whole pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @classmethod
    def between(cls, left: int, top: int, right: int, bottom: int) -> "Window":
        return cls(left, top, max(right - left, 0), max(bottom - top, 0))

    def pad(self, margin: int) -> "Window":
        return Window.between(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def intersection(self, limit: "Window") -> "Window":
        return Window.between(
            max(self.left, limit.left),
            max(self.top, limit.top),
            min(self.right, limit.right),
            min(self.bottom, limit.bottom),
        )

    def relative_to(self, outer: "Window") -> "Window":
        """This window, counted from the corner of `outer`."""
        return self._replace(left=self.left - outer.left, top=self.top - outer.top)

    def slices_in(self, outer: "Window") -> tuple[slice, slice]:
        """The rows and columns of this window in an array that covers `outer`."""
        top, left = self.top - outer.top, self.left - outer.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def blocks(self, size: int) -> Iterator["Window"]:
        """Squares that cover the window row by row; the last of each row and column is cut."""
        for top in range(self.top, self.bottom, size):
            for left in range(self.left, self.right, size):
                yield Window(left, top, size, size).intersection(self)

    def box(self) -> shapely.Polygon:
        return shapely.box(self.left, self.top, self.right, self.bottom)

    def for_rasterio(self) -> rasterio.windows.Window:
        return rasterio.windows.Window(*self)


@dataclass(frozen=True)
class Grid:
    """A raster's size and place. Without georeferencing, map coordinates are pixel coordinates."""

    width: int
    height: int
    transform: Affine = Affine.identity()  # noqa: RUF009 (immutable)
    crs: CRS | None = None

    @property
    def window(self) -> Window:
        return Window(0, 0, self.width, self.height)

    def cropped(self, window: Window) -> "Grid":
        transform = self.transform @ Affine.translation(window.left, window.top)
        return Grid(window.width, window.height, transform, self.crs)

    def resized(self, width: int, height: int) -> "Grid":
        """The same ground in another number of pixels."""
        transform = self.transform @ Affine.scale(self.width / width, self.height / height)
        return replace(self, width=width, height=height, transform=transform)

    @cached_property
    def to_meters(self) -> Affine | None:
        """Turns a step in pixels into a step on the ground, at the centre; None if unknown."""
        if self.crs is None:
            return None
        a, b, _, d, e, _ = self.transform[:6]
        if self.crs.is_geographic:
            return self._measured_steps()
        nominal = Affine.scale(self.crs.units_factor[1]) @ Affine(a, b, 0, d, e, 0)
        measured = self._measured_steps() if self.crs.is_projected else None
        if measured is None or np.allclose(
            _step_lengths(measured), _step_lengths(nominal), rtol=_TRUE_SCALE_TOLERANCE, atol=0
        ):
            return nominal
        return measured

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """The ground width and height of a pixel in metres; None if unknown."""
        return None if self.to_meters is None else _step_lengths(self.to_meters)

    @property
    def pixel_area(self) -> float | None:
        return None if self.to_meters is None else abs(self.to_meters.determinant)

    def to_map(self, geometries: Any) -> Any:
        return transform_geometries(geometries, self.transform)

    def to_pixels(self, geometries: Any) -> Any:
        return transform_geometries(geometries, ~self.transform)

    @property
    def metric_transform(self) -> Affine:
        """Turns pixels into metres, by assumption if the grid does not say."""
        return Affine.scale(ASSUMED_PIXEL_SIZE) if self.to_meters is None else self.to_meters

    def _measured_steps(self) -> Affine | None:
        column, row = self.width / 2, self.height / 2
        points = [self.transform @ (column + x, row + y) for x, y in ((0, 0), (1, 0), (0, 1))]
        to_degrees = Transformer.from_crs(self.crs, "EPSG:4326", always_xy=True)
        lon, lat = to_degrees.transform(*np.transpose(points))
        azimuth, _, length = Geod(ellps="WGS84").inv(lon[[0, 0]], lat[[0, 0]], lon[1:], lat[1:])
        if not (np.isfinite(length).all() and length.all()):
            return None
        east, north = length * np.sin(np.radians(azimuth)), length * np.cos(np.radians(azimuth))
        return Affine(east[0], east[1], 0, north[0], north[1], 0)


def transform_geometries(geometries: Any, transform: Affine) -> Any:
    """Apply an affine transform to a geometry or an array of them."""
    matrix = np.reshape(transform[:6], (2, 3))

    def apply(points: NDArray[np.float64]) -> NDArray[np.float64]:
        return points[:, :1] * matrix[:, 0] + points[:, 1:] * matrix[:, 1] + matrix[:, 2]

    return shapely.transform(geometries, apply)


def wrap_longitude(longitudes: ArrayLike, center: float) -> NDArray[np.float64]:
    """Shift longitudes by multiples of 360 degrees to within 180 degrees of `center`.

    This keeps coordinates continuous across the antimeridian. The shape is unchanged.
    """
    degrees = np.asarray(longitudes, np.float64)
    wrapped: NDArray[np.float64] = degrees - 360 * np.round((degrees - center) / 360)
    return wrapped


def _step_lengths(steps: Affine) -> tuple[float, float]:
    return math.hypot(steps.a, steps.d), math.hypot(steps.b, steps.e)


def crs_transformer(source: Any, target: Any, file: Source) -> Transformer:
    """Between two CRSs, x first. One of them is that of `file`."""
    try:
        return Transformer.from_crs(source, target, always_xy=True)
    except ProjError as error:
        raise RsnasError(
            f"{file}: its CRS cannot be related to the other file's, as when one is a local site "
            "grid; give both a map's CRS"
        ) from error
