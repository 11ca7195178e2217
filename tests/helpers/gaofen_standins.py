"""Stand-ins for raw Gaofen packages, whose truth is known.

The RPC arithmetic here is its own, from the RPC00B definition, so that it checks the product's.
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
RATIO = 4
BLACK_EDGE = 18  # MSS pixels
PAN_WEIGHTS = np.array([0.10, 0.22, 0.28, 0.40], np.float32)
MSS_BLUR = 2.0  # PAN pixels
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
_TERMS = "1 x y z xy xz yz xx yy zz xyz xxx xyy xzz xxy yyy yzz xxz yyz zzz"


def project(rpc, lon, lat, height):
    """Column and row, with pixel centres at whole numbers."""
    axes = {
        "1": 1.0,
        "x": (lon - rpc.long_off) / rpc.long_scale,
        "y": (lat - rpc.lat_off) / rpc.lat_scale,
        "z": (height - rpc.height_off) / rpc.height_scale,
    }
    terms = [
        np.prod(np.broadcast_arrays(*map(axes.get, t), lon * 0 + 1), 0) for t in _TERMS.split()
    ]

    def ratio(above, below):
        return np.tensordot(above, terms, 1) / np.tensordot(below, terms, 1)

    return (
        ratio(rpc.samp_num_coeff, rpc.samp_den_coeff) * rpc.samp_scale + rpc.samp_off,
        ratio(rpc.line_num_coeff, rpc.line_den_coeff) * rpc.line_scale + rpc.line_off,
    )


def locate(rpc, column, row, terrain):
    """The longitude and latitude that a pixel shows, by Newton's method."""
    target = np.array([column, row], float)
    lon, lat = np.full(target.shape[1:], rpc.long_off), np.full(target.shape[1:], rpc.lat_off)
    for _ in range(25):
        height = terrain(lon, lat)
        here, east, north = (
            np.array(project(rpc, lon + dx, lat + dy, height))
            for dx, dy in ((0, 0), (1e-5, 0), (0, 1e-5))
        )
        (a, c), (b, d), (u, v) = east - here, north - here, target - here
        lon = lon + 1e-5 * (d * u - b * v) / (a * d - b * c)
        lat = lat + 1e-5 * (a * v - c * u) / (a * d - b * c)
    return lon, lat


def flat(height):
    return lambda lon, lat: np.full(np.shape(lon), float(height))


def hills(lon, lat):
    """Ridges about 2 km apart, with slopes of up to 25 degrees."""
    return 600 + 110 * np.sin(lon * 330) + 70 * np.cos(lat * 410)


@dataclass(frozen=True)
class Cameras:
    mss: RPC
    pan: RPC
    width: int  # of PAN
    height: int
    name: str = NAME
    xml: str | None = None

    @classmethod
    def synthetic(cls, size=768, lon=116.4, lat=39.9):
        """A path 12 degrees off north, seen from 15 degrees aside."""

        def camera(meters, height_off, off_center, lean):
            scale, degrees = 4000 / meters, 4000 / 111_200
            cos, sin = np.cos(np.radians(12)), np.sin(np.radians(12))
            samp, line, one = np.zeros((3, 20))
            samp[[0, 1, 2, 3, 7, 9]] = lean * height_off / 2000, cos, -sin, lean, 0.002, 1e-4
            line[[1, 2, 4]], one[0] = (-sin, -cos, 0.001), 1
            middle = size * 0.8 / meters / 2
            return RPC(
                height_off=height_off, height_scale=2000, lat_off=lat, lat_scale=degrees,
                long_off=lon, long_scale=degrees / np.cos(np.radians(lat)),
                line_off=middle - off_center, line_scale=scale,
                samp_off=middle + off_center / 3, samp_scale=scale,
                line_num_coeff=list(line), line_den_coeff=list(one),
                samp_num_coeff=list(samp), samp_den_coeff=list(one),
            )  # fmt: skip

        return cls(camera(3.2, 64, 2.3, 0.134), camera(0.8, 0, 0, 0.1336), size, size)

    @classmethod
    def real(cls, folder, width=768, height=None, corner=(0, 0)):
        """The real RPCs in a folder, cropped from `corner`, in PAN pixels."""
        mss, pan = (next(folder.glob(f"*-{camera}?.rpb")) for camera in ("MSS", "PAN"))
        return cls(
            _cropped(_read_rpb(mss), np.array(corner) // RATIO),
            _cropped(_read_rpb(pan), corner),
            width,
            height or width,
            name=mss.name.rsplit("-", 1)[0],
            xml=mss.with_suffix(".xml").read_text(),
        )

    def lattice(self, count, terrain, inset=0.0):
        """Longitudes and latitudes under a square lattice of PAN pixels."""
        shares = np.linspace(inset, 1 - inset, count)
        columns, rows = np.meshgrid(shares * self.width, shares * self.height)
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
    lines = ['satId = "XXX";', 'bandId = "XXX";', 'SpecId = "XXX";', "BEGIN_GROUP = IMAGE"]
    lines += ["errBias = 1.0;", "errRand = 0.0;"]
    for key, field in _RPB_FIELDS.items():
        numbers = ",\n".join(f"{number:+.15E}" for number in np.atleast_1d(getattr(rpc, field)))
        lines.append(f"{key} = (\n{numbers});" if "Coef" in key else f"{key} = {numbers};")
    path.write_text("\n".join([*lines, "END_GROUP = IMAGE", "END;", ""]))


def xml_text(**changes):
    fields = {
        "SatelliteID": "GF2",
        "SensorID": "PMS1",
        "CenterTime": "2020-05-10 11:20:00",
        "SolarZenith": "24.9",
    } | changes
    body = "".join(f"<{key}>{value}</{key}>\n" for key, value in fields.items())
    return f'<?xml version="1.0" encoding="UTF-8" ?>\n<ProductMetaData>\n{body}</ProductMetaData>\n'


def write_raw(path, rpc, width, height, draw, black_edge=0):
    """A striped 10-bit TIFF and its RPB; `draw(window)` gives rows by columns by bands."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = draw(Window(0, 0, 8, 8)).shape[2]
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype="uint16", photometric="minisblack"
    ) as tiff:
        for top in range(0, height, 256):
            strip = Window(0, top, width, min(256, height - top))
            counts = np.rint(draw(strip)).clip(1, 1023).astype(np.uint16)
            counts[:, :black_edge] = 0
            tiff.write(np.moveaxis(counts, -1, 0), window=strip.for_rasterio())
    write_rpb(path.with_suffix(".rpb"), rpc)
    return path


def write_package(folder, cameras, draw_mss, draw_pan):
    for camera, rpc, shrink, draw in (
        ("MSS", cameras.mss, RATIO, draw_mss),
        ("PAN", cameras.pan, 1, draw_pan),
    ):
        path = folder / f"{cameras.name}-{camera}1.tiff"
        width, height = cameras.width // shrink, cameras.height // shrink
        write_raw(path, rpc, width, height, draw, BLACK_EDGE * RATIO // shrink)
        path.with_suffix(".xml").write_text(cameras.xml or xml_text())
        cv2.imwrite(str(path.with_suffix(".jpg")), np.zeros((8, 8), np.uint8))
    return folder


def write_dem(path, cameras, terrain, margin=0.01):
    """One arc second, as SRTM is."""
    lon, lat = cameras.lattice(5, terrain)
    cell = 1 / 3600
    lons = np.arange(lon.min() - margin, lon.max() + margin, cell)
    lats = np.arange(lat.max() + margin, lat.min() - margin, -cell)
    transform = Affine(cell, 0, lons[0] - cell / 2, 0, -cell, lats[0] + cell / 2)
    with rasterio.open(
        path, "w", "GTiff", len(lons), len(lats), 1, "EPSG:4326", transform, "float32"
    ) as dem:
        dem.write(terrain(*np.meshgrid(lons, lats)).astype(np.float32), 1)
    return path


def pack(folder, archive, prefix=""):
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for file in sorted(folder.iterdir()):
            tar.add(file, prefix + file.name)
    return archive


def _shift_at(shift, cameras, columns, rows):
    """A planted shift in MSS pixels. It is given in PAN pixels: a pair, or a function of place."""
    if callable(shift):
        shift = shift(columns * RATIO / cameras.width, rows * RATIO / cameras.height)
    return shift[0] / RATIO, shift[1] / RATIO


def marker_package(folder, cameras, terrain, shift=(0, 0), count=4):
    """Round spots of several colours on plain ground. Returns their longitudes and latitudes."""
    lon, lat = cameras.lattice(count, terrain, inset=max(0.06, 130 / cameras.width))
    ground = np.array([210, 240, 190, 330], np.float32)
    colors = np.random.default_rng(0).uniform(300, 600, (len(lon), 4)).astype(np.float32)
    in_pan = project(cameras.pan, lon, lat, terrain(lon, lat))
    in_mss = project(cameras.mss, lon, lat, terrain(lon, lat))
    in_mss = np.add(in_mss, np.broadcast_arrays(*_shift_at(shift, cameras, *in_mss), lon)[:2])

    def spots(window, places, sigma, strength):
        image = np.tile(ground, (*window.shape, 1))
        for x, y, color in zip(*places, colors, strict=True):
            near = Window(int(x), int(y), 1, 1).pad(int(5 * sigma)).intersection(window)
            if near.width and near.height:
                rows, columns = np.mgrid[near.top : near.bottom, near.left : near.right]
                spot = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
                image[near.slices_in(window)] += strength * spot[..., None] * color
        return image

    sigma = np.hypot(3, MSS_BLUR)
    write_package(
        folder,
        cameras,
        lambda window: spots(window, in_mss, sigma / RATIO, (3 / sigma) ** 2),
        lambda window: spots(window, in_pan, 3, 1) @ PAN_WEIGHTS[:, None],
    )
    return lon, lat


def marker_errors(scene, lon, lat):
    """Markers by bands: how far each spot's centroid lies from its true place, in pixels."""
    places = Transformer.from_crs(4326, scene.grid.crs, always_xy=True).transform(lon, lat)
    errors = []
    for x, y in zip(*~scene.grid.transform @ places, strict=True):
        near = Window(int(x), int(y), 1, 1).pad(22)
        pixels, valid = scene.read_padded(near)
        pixels = pixels.astype(float) - np.median(pixels[:, valid], axis=1)[:, None, None]
        pixels *= valid
        mass = (pixels - 0.1 * pixels.max(axis=(1, 2), keepdims=True)).clip(0)
        rows, columns = np.mgrid[near.top : near.bottom, near.left : near.right] + 0.5
        misses = [(mass * miss).sum((1, 2)) / mass.sum((1, 2)) for miss in (columns - x, rows - y)]
        errors.append(np.hypot(*misses))
    return np.array(errors)


def invented_ground(size=512):
    """Rectangles of four kinds of cover under uneven light: rows by columns by four bands."""
    random = np.random.default_rng(1)
    covers = [(150, 210, 130, 620), (420, 440, 470, 500), (230, 200, 140, 70), (260, 330, 520, 450)]
    image = np.full((size, size, 4), 250, np.float32)
    for _ in range(size * size // 120):
        (x, y), (w, h) = random.integers(0, size, 2), random.integers(3, 28, 2)
        image[y : y + h, x : x + w] = random.choice(covers) * random.uniform(0.8, 1.2, 4)
    light = cv2.GaussianBlur(random.normal(1, 0.25, (size, size)).astype(np.float32), (0, 0), 1)
    return cv2.GaussianBlur(image * light[..., None], (0, 0), 0.7)


def real_ground(path):
    """Real imagery as 10-bit counts. Where it has no fourth band, greenness makes one."""
    with rasterio.open(path) as raster:
        image = np.moveaxis(raster.read(window=((0, 2048), (0, 2048))), 0, -1).astype(np.float32)
    if image.shape[2] == 3:
        red, green, blue = np.moveaxis(image, -1, 0)
        image = np.dstack([blue, green, red, (2.4 * green - 0.7 * red - 0.6 * blue).clip(0)])
    return np.ascontiguousarray(60 + (image * 800 / np.percentile(image, 99.9)).clip(0, 950))


def mirrored(image, window):
    """A window of the plane that an image and its mirror images fill."""

    def fold(start, stop, length):
        index = np.arange(start, stop) % (2 * length)
        return np.minimum(index, 2 * length - 1 - index)

    rows = fold(window.top, window.bottom, image.shape[0])
    return image[rows][:, fold(window.left, window.right, image.shape[1])]


def imagery_package(folder, cameras, terrain, ground, shift=(0, 0), noise=1.0):
    """Lay `ground` out on the PAN pixels, and degrade it into a PAN and a shifted MSS image."""
    random = np.random.default_rng(2)
    soft = cv2.GaussianBlur(ground, (0, 0), MSS_BLUR, borderType=cv2.BORDER_REFLECT)
    intensity = ground @ PAN_WEIGHTS[:, None]

    def noisy(pixels):
        return pixels + noise * random.standard_normal(pixels.shape, np.float32)

    def draw_mss(window):
        # Exact at every eighth pixel, and linear between.
        nodes = np.mgrid[window.top - 8 : window.bottom + 16 : 8, -8 : window.width + 16 : 8] + 3.5
        rows, columns = nodes
        dx, dy = _shift_at(shift, cameras, columns, rows)
        lon, lat = locate(cameras.mss, columns - dx, rows - dy, terrain)
        x, y = (
            cv2.resize(axis, None, fx=8, fy=8)[8 : 8 + window.height, 8 : 8 + window.width]
            for axis in project(cameras.pan, lon, lat, terrain(lon, lat))
        )
        x, y = x % (2 * soft.shape[1]), y % (2 * soft.shape[0])
        maps = x.astype(np.float32), y.astype(np.float32)
        return noisy(cv2.remap(soft, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))

    return write_package(folder, cameras, draw_mss, lambda w: noisy(mirrored(intensity, w)))


def warped_by_gdal(bands, rpc, grid, dem):
    """GDAL's cubic orthorectification of bands by rows by columns; 0 outside the image."""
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
    """What a perfect sensor with the PAN geometry would record, as bands by rows by columns."""
    return np.moveaxis(mirrored(ground, Window(0, 0, cameras.width, cameras.height)), -1, 0)


def ergas(image, truth):
    """Both are bands by pixels."""
    errors = np.mean((image - truth.astype(float)) ** 2, axis=1) / truth.mean(axis=1) ** 2
    return 100 / RATIO * np.sqrt(errors.mean())


def spectral_angle(image, truth):
    """The mean angle in degrees; both are bands by pixels."""
    image, truth = image.astype(float), truth.astype(float)
    lengths = np.linalg.norm(image, axis=0) * np.linalg.norm(truth, axis=0)
    return np.degrees(np.arccos(((image * truth).sum(axis=0) / lengths).clip(-1, 1))).mean()
