"""Synthetic raw Gaofen packages, whose ground truth is known.

A marker package has Gaussian spots at known coordinates, to measure geometric error. An imagery
package is an image degraded into MSS and PAN (Wald's protocol), to measure pansharpening. The RPC
arithmetic here is written from the RPC00B definition, so that it checks the product's.

A `terrain` is a function from longitudes and latitudes to heights in metres.
"""

import re
import tarfile
from dataclasses import dataclass

import cv2
import numpy as np
import rasterio
import rasterio.warp
from affine import Affine
from pyproj import Transformer
from rasterio.rpc import RPC

from rsnas.imagery.grid import Window

NAME = "GF2_PMS1_E116.4_N39.9_20200510_L1A0000000001"
RATIO = 4  # PAN pixels along the side of an MSS pixel
BLACK_EDGE = 18  # the width of the nodata down the left edge, in MSS pixels
PAN_WEIGHTS = np.array([0.10, 0.22, 0.28, 0.40], np.float32)
MSS_BLUR = 2.0  # a Gaussian's sigma, in PAN pixels
# Real RPCs and metadata, relative to the data folder.
GF2_FOLDER = "gf2/GF2PMS4793969"
GF1_FOLDER = "gf2/GF1_PMS1_E69.4_N33.3_20220624_L1A0006547030"

_RPB_FIELDS = {
    "lineOffset": "line_off",
    "sampOffset": "samp_off",
    "latOffset": "lat_off",
    "longOffset": "long_off",
    "heightOffset": "height_off",
    "lineScale": "line_scale",
    "sampScale": "samp_scale",
    "latScale": "lat_scale",
    "longScale": "long_scale",
    "heightScale": "height_scale",
    "lineNumCoef": "line_num_coeff",
    "lineDenCoef": "line_den_coeff",
    "sampNumCoef": "samp_num_coeff",
    "sampDenCoef": "samp_den_coeff",
}
# The monomials of an RPC00B polynomial, in order.
_TERMS = "1 x y z xy xz yz xx yy zz xyz xxx xyy xzz xxy yyy yzz xxz yyz zzz"
_PAN_MARKER_SIGMA = 3
# `imagery_package` maps MSS to PAN exactly at every this many pixels, and linearly between.
_NODE_STEP = 8


def project(rpc, lon, lat, height):
    """Return the column and row that show a ground point, with pixel centres at integers."""
    axes = {
        "1": 1.0,
        "x": (lon - rpc.long_off) / rpc.long_scale,
        "y": (lat - rpc.lat_off) / rpc.lat_scale,
        "z": (height - rpc.height_off) / rpc.height_scale,
    }
    ones = np.ones(np.shape(lon))
    terms = [
        np.prod(np.broadcast_arrays(*map(axes.get, term), ones), axis=0) for term in _TERMS.split()
    ]

    def ratio(numerator, denominator):
        return np.tensordot(numerator, terms, 1) / np.tensordot(denominator, terms, 1)

    return (
        ratio(rpc.samp_num_coeff, rpc.samp_den_coeff) * rpc.samp_scale + rpc.samp_off,
        ratio(rpc.line_num_coeff, rpc.line_den_coeff) * rpc.line_scale + rpc.line_off,
    )


def locate(rpc, column, row, terrain):
    """Return the longitude and latitude that a pixel shows, by Newton's method."""
    target = np.array([column, row], float)
    lon = np.full(target.shape[1:], rpc.long_off)
    lat = np.full(target.shape[1:], rpc.lat_off)
    step = 1e-5  # degrees
    for _ in range(25):
        height = terrain(lon, lat)
        here, east, north = (
            np.array(project(rpc, lon + dx, lat + dy, height))
            for dx, dy in ((0, 0), (step, 0), (0, step))
        )
        # Solve [[a, b], [c, d]] @ update = (u, v) by Cramer's rule.
        a, c = east - here
        b, d = north - here
        u, v = target - here
        determinant = a * d - b * c
        lon = lon + step * (d * u - b * v) / determinant
        lat = lat + step * (a * v - c * u) / determinant
    return lon, lat


def flat(height):
    """Return a terrain with one height."""
    return lambda lon, lat: np.full(np.shape(lon), float(height))


def hills(lon, lat):
    """Return the heights of ridges about 2 km apart, with slopes of up to 25 degrees."""
    return 600 + 110 * np.sin(lon * 330) + 70 * np.cos(lat * 410)


@dataclass(frozen=True)
class Cameras:
    """The RPCs of both images of a package, and the size of PAN in pixels."""

    mss: RPC
    pan: RPC
    width: int
    height: int
    name: str = NAME
    xml: str | None = None

    @classmethod
    def synthetic(cls, size=768, lon=116.4, lat=39.9):
        """Make RPCs for a ground track 12 degrees off north, seen 15 degrees off nadir."""

        def camera(meters, height_off, off_center, lean):
            scale = 4000 / meters
            degrees = 4000 / 111_200
            cos, sin = np.cos(np.radians(12)), np.sin(np.radians(12))
            samp, line, one = np.zeros((3, 20))
            samp[[0, 1, 2, 3, 7, 9]] = lean * height_off / 2000, cos, -sin, lean, 0.002, 1e-4
            line[[1, 2, 4]] = -sin, -cos, 0.001
            one[0] = 1
            middle = size * 0.8 / meters / 2
            return RPC(
                height_off=height_off, height_scale=2000, lat_off=lat, lat_scale=degrees,
                long_off=lon, long_scale=degrees / np.cos(np.radians(lat)),
                line_off=middle - off_center, line_scale=scale,
                samp_off=middle + off_center / 3, samp_scale=scale,
                line_num_coeff=list(line), line_den_coeff=list(one),
                samp_num_coeff=list(samp), samp_den_coeff=list(one),
            )  # fmt: skip

        mss = camera(3.2, height_off=64, off_center=2.3, lean=0.134)
        pan = camera(0.8, height_off=0, off_center=0, lean=0.1336)
        return cls(mss, pan, width=size, height=size)

    @classmethod
    def real(cls, folder, width=768, height=None, corner=(0, 0)):
        """Read the real RPCs in a folder, cropped from `corner`. Sizes are in PAN pixels."""
        mss, pan = (next(folder.glob(f"*-{camera}?.rpb")) for camera in ("MSS", "PAN"))
        return cls(
            _cropped(_read_rpb(mss), np.array(corner) // RATIO),
            _cropped(_read_rpb(pan), corner),
            width=width,
            height=height or width,
            name=mss.name.rsplit("-", 1)[0],
            xml=mss.with_suffix(".xml").read_text(),
        )

    def sample_points(self, count, terrain, inset=0.0):
        """Return the longitudes and latitudes under `count` x `count` evenly spaced PAN pixels."""
        fractions = np.linspace(inset, 1 - inset, count)
        columns, rows = np.meshgrid(fractions * self.width, fractions * self.height)
        return locate(self.pan, columns.ravel(), rows.ravel(), terrain)


def _read_rpb(path):
    text = path.read_text()
    values = {
        field: [float(n) for n in re.search(rf"{key} =([^;]*)", text)[1].strip("( )\n").split(",")]
        for key, field in _RPB_FIELDS.items()
    }
    return RPC(**{field: value if value[1:] else value[0] for field, value in values.items()})


def _cropped(rpc, corner):
    moved = {"samp_off": rpc.samp_off - corner[0], "line_off": rpc.line_off - corner[1]}
    return RPC(**rpc.to_dict() | moved)


def write_rpb(path, rpc):
    """Write RPCs in the RPB format."""
    lines = ['satId = "XXX";', 'bandId = "XXX";', 'SpecId = "XXX";', "BEGIN_GROUP = IMAGE"]
    lines += ["errBias = 1.0;", "errRand = 0.0;"]
    for key, field in _RPB_FIELDS.items():
        numbers = ",\n".join(f"{number:+.15E}" for number in np.atleast_1d(getattr(rpc, field)))
        lines.append(f"{key} = (\n{numbers});" if "Coef" in key else f"{key} = {numbers};")
    path.write_text("\n".join([*lines, "END_GROUP = IMAGE", "END;", ""]))


def xml_text(**changes):
    """Return the XML metadata of an image, with some fields changed or added."""
    fields = {
        "SatelliteID": "GF2",
        "SensorID": "PMS1",
        "CenterTime": "2020-05-10 11:20:00",
        "SolarZenith": "24.9",
    } | changes
    body = "".join(f"<{key}>{value}</{key}>\n" for key, value in fields.items())
    return f'<?xml version="1.0" encoding="UTF-8" ?>\n<ProductMetaData>\n{body}</ProductMetaData>\n'


def write_raw(path, rpc, *, width, height, draw, black_edge=0):
    """Write a striped 10-bit TIFF and its RPB. `draw(window)` returns (rows, columns, bands)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = draw(Window(0, 0, 8, 8)).shape[2]
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width=width,
        height=height,
        count=count,
        dtype="uint16",
        photometric="minisblack",
    ) as tiff:
        for top in range(0, height, 256):
            strip = Window(0, top, width, min(256, height - top))
            digital_numbers = np.rint(draw(strip)).clip(1, 1023).astype(np.uint16)
            digital_numbers[:, :black_edge] = 0
            tiff.write(np.moveaxis(digital_numbers, -1, 0), window=strip.for_rasterio())
    write_rpb(path.with_suffix(".rpb"), rpc)
    return path


def write_package(folder, cameras, *, draw_mss, draw_pan):
    """Write the TIFF, RPB, XML and browse image of both cameras."""
    for camera, rpc, shrink, draw in (
        ("MSS", cameras.mss, RATIO, draw_mss),
        ("PAN", cameras.pan, 1, draw_pan),
    ):
        path = folder / f"{cameras.name}-{camera}1.tiff"
        width, height = cameras.width // shrink, cameras.height // shrink
        black_edge = BLACK_EDGE * RATIO // shrink
        write_raw(path, rpc, width=width, height=height, draw=draw, black_edge=black_edge)
        path.with_suffix(".xml").write_text(cameras.xml or xml_text())
        cv2.imwrite(str(path.with_suffix(".jpg")), np.zeros((8, 8), np.uint8))
    return folder


def write_dem(path, cameras, terrain, margin=0.01):
    """Write a DEM with cells of one arc second, as SRTM has. `margin` is in degrees."""
    lon, lat = cameras.sample_points(5, terrain)
    cell = 1 / 3600
    lons = np.arange(lon.min() - margin, lon.max() + margin, cell)
    lats = np.arange(lat.max() + margin, lat.min() - margin, -cell)
    transform = Affine(cell, 0, lons[0] - cell / 2, 0, -cell, lats[0] + cell / 2)
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width=len(lons),
        height=len(lats),
        count=1,
        crs="EPSG:4326",
        transform=transform,
        dtype="float32",
    ) as dem:
        dem.write(terrain(*np.meshgrid(lons, lats)).astype(np.float32), 1)
    return path


def pack(folder, archive, prefix=""):
    """Pack the files of a folder into a .tar.gz, with `prefix` before each name."""
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for file in sorted(folder.iterdir()):
            tar.add(file, prefix + file.name)
    return archive


def _shift_at(shift, cameras, columns, rows):
    """Convert a planted shift from PAN to MSS pixels. It is a pair, or a function of position."""
    if callable(shift):
        shift = shift(columns * RATIO / cameras.width, rows * RATIO / cameras.height)
    return shift[0] / RATIO, shift[1] / RATIO


def marker_package(folder, cameras, terrain, shift=(0, 0), count=4):
    """Write a package of coloured spots on a plain background. Return their coordinates."""
    lon, lat = cameras.sample_points(count, terrain, inset=max(0.06, 130 / cameras.width))
    background = np.array([210, 240, 190, 330], np.float32)
    colors = np.random.default_rng(0).uniform(300, 600, (len(lon), 4)).astype(np.float32)
    in_pan = project(cameras.pan, lon, lat, terrain(lon, lat))
    in_mss = project(cameras.mss, lon, lat, terrain(lon, lat))
    dx, dy = _shift_at(shift, cameras, *in_mss)
    in_mss = in_mss[0] + dx, in_mss[1] + dy

    def spots(window, centers, sigma, *, strength):
        image = np.tile(background, (*window.shape, 1))
        for x, y, color in zip(*centers, colors, strict=True):
            near = Window(int(x), int(y), 1, 1).pad(int(5 * sigma)).intersection(window)
            if near.width and near.height:
                rows, columns = np.mgrid[near.top : near.bottom, near.left : near.right]
                spot = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
                image[near.slices_in(window)] += strength * spot[..., None] * color
        return image

    # In MSS a spot is wider and fainter, with the same total.
    mss_sigma = np.hypot(_PAN_MARKER_SIGMA, MSS_BLUR)
    mss_strength = (_PAN_MARKER_SIGMA / mss_sigma) ** 2
    write_package(
        folder,
        cameras,
        draw_mss=lambda window: spots(window, in_mss, mss_sigma / RATIO, strength=mss_strength),
        draw_pan=lambda window: (
            spots(window, in_pan, _PAN_MARKER_SIGMA, strength=1) @ PAN_WEIGHTS[:, None]
        ),
    )
    return lon, lat


def marker_errors(scene, lon, lat):
    """Return the (markers, bands) distances in pixels from each centroid to its true position."""
    coords = Transformer.from_crs(4326, scene.grid.crs, always_xy=True).transform(lon, lat)
    errors = []
    for x, y in zip(*~scene.grid.transform @ coords, strict=True):
        near = Window(int(x), int(y), 1, 1).pad(22)
        pixels, valid = scene.read_padded(near)
        pixels = pixels.astype(float) - np.median(pixels[:, valid], axis=1)[:, None, None]
        pixels *= valid
        mass = (pixels - 0.1 * pixels.max(axis=(1, 2), keepdims=True)).clip(0)
        rows, columns = np.mgrid[near.top : near.bottom, near.left : near.right] + 0.5
        total = mass.sum(axis=(1, 2))
        dx = (mass * (columns - x)).sum(axis=(1, 2)) / total
        dy = (mass * (rows - y)).sum(axis=(1, 2)) / total
        errors.append(np.hypot(dx, dy))
    return np.array(errors)


def synthetic_imagery(size=512):
    """Return (size, size, 4) imagery of rectangles of four land covers under uneven light."""
    random = np.random.default_rng(1)
    covers = [(150, 210, 130, 620), (420, 440, 470, 500), (230, 200, 140, 70), (260, 330, 520, 450)]
    image = np.full((size, size, 4), 250, np.float32)
    for _ in range(size * size // 120):
        x, y = random.integers(0, size, 2)
        w, h = random.integers(3, 28, 2)
        image[y : y + h, x : x + w] = random.choice(covers) * random.uniform(0.8, 1.2, 4)
    light = cv2.GaussianBlur(random.normal(1, 0.25, (size, size)).astype(np.float32), (0, 0), 1)
    return cv2.GaussianBlur(image * light[..., None], (0, 0), 0.7)


def real_imagery(path):
    """Read real imagery as 10-bit digital numbers. A missing NIR band is made from greenness."""
    with rasterio.open(path) as raster:
        image = np.moveaxis(raster.read(window=((0, 2048), (0, 2048))), 0, -1).astype(np.float32)
    if image.shape[2] == 3:
        red, green, blue = np.moveaxis(image, -1, 0)
        image = np.dstack([blue, green, red, (2.4 * green - 0.7 * red - 0.6 * blue).clip(0)])
    return np.ascontiguousarray(60 + (image * 800 / np.percentile(image, 99.9)).clip(0, 950))


def mirrored(image, window):
    """Return any window of an image that is extended by reflection."""

    def fold(start, stop, length):
        index = np.arange(start, stop) % (2 * length)
        return np.minimum(index, 2 * length - 1 - index)

    rows = fold(window.top, window.bottom, image.shape[0])
    return image[rows][:, fold(window.left, window.right, image.shape[1])]


def imagery_package(folder, cameras, terrain, ground, shift=(0, 0), noise=1.0):
    """Write a package of `ground`, laid on the PAN pixels and degraded into PAN and shifted MSS."""
    random = np.random.default_rng(2)
    soft = cv2.GaussianBlur(ground, (0, 0), MSS_BLUR, borderType=cv2.BORDER_REFLECT)
    intensity = ground @ PAN_WEIGHTS[:, None]

    def noisy(pixels):
        return pixels + noise * random.standard_normal(pixels.shape, np.float32)

    def draw_mss(window):
        step = _NODE_STEP
        node_rows = slice(window.top - step, window.bottom + 2 * step, step)
        node_columns = slice(-step, window.width + 2 * step, step)
        rows, columns = np.mgrid[node_rows, node_columns] + (step - 1) / 2
        inside = np.s_[step : step + window.height, step : step + window.width]
        dx, dy = _shift_at(shift, cameras, columns, rows)
        lon, lat = locate(cameras.mss, columns - dx, rows - dy, terrain)
        x, y = (
            cv2.resize(axis, None, fx=step, fy=step)[inside]
            for axis in project(cameras.pan, lon, lat, terrain(lon, lat))
        )
        x, y = x % (2 * soft.shape[1]), y % (2 * soft.shape[0])
        maps = x.astype(np.float32), y.astype(np.float32)
        return noisy(cv2.remap(soft, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))

    def draw_pan(window):
        return noisy(mirrored(intensity, window))

    return write_package(folder, cameras, draw_mss=draw_mss, draw_pan=draw_pan)


def warped_by_gdal(bands, rpc, grid, dem):
    """Orthorectify (bands, rows, columns) with GDAL's cubic kernel; 0 outside the image."""
    warped = np.zeros((len(bands), grid.height, grid.width), np.float32)
    rasterio.warp.reproject(
        np.ascontiguousarray(bands, np.float32),
        warped,
        rpcs=rpc,
        src_crs="EPSG:4326",
        dst_transform=grid.transform,
        dst_crs=grid.crs,
        resampling=rasterio.warp.Resampling.cubic,
        RPC_DEM=str(dem),
    )
    return warped


def true_image(cameras, ground):
    """Return the (bands, rows, columns) that a perfect sensor with PAN's geometry would record."""
    return np.moveaxis(mirrored(ground, Window(0, 0, cameras.width, cameras.height)), -1, 0)


def ergas(image, truth):
    """Return the ERGAS error of pansharpening. Both arrays are (bands, pixels)."""
    errors = np.mean((image - truth.astype(float)) ** 2, axis=1) / truth.mean(axis=1) ** 2
    return 100 / RATIO * np.sqrt(errors.mean())


def spectral_angle(image, truth):
    """Return the mean spectral angle (SAM) in degrees. Both arrays are (bands, pixels)."""
    image = image.astype(float)
    truth = truth.astype(float)
    lengths = np.linalg.norm(image, axis=0) * np.linalg.norm(truth, axis=0)
    return np.degrees(np.arccos(((image * truth).sum(axis=0) / lengths).clip(-1, 1))).mean()
