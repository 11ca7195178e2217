"""Compare the orthorectification and pansharpening of raw GF-2 with GDAL's programs.

It runs on synthetic packages that have the real RPCs of a scene taken 15 degrees off nadir, over
hilly terrain. At full size it needs about 35 GB of free disk. It prints a line of JSON for each
part: speed, geometry and colour.
"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.errors import NotGeoreferencedWarning
from scipy import ndimage

from benchmarks.common import RSNAS, Timing, argument_parser, data_folder, time_command
from rsnas.config.groups import OrthoOptions
from rsnas.imagery.geotiff import BLOCK_SIZE, IMAGERY_DEFLATE_LEVEL
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import open_scene
from rsnas.imagery.raster import grid_of
from tests.helpers import gaofen_standins as standins

Command = list[object]

_PARTS = ("speed", "geometry", "colour")
# The width and height of a real scene's PAN image.
_FULL_SIZE = (29_200, 27_620)
# Misregistrations of MSS against PAN, in PAN pixels: constant, or a function of the position.
_SHIFTS = {
    "none": (0, 0),
    "8 px": (5.3, -6.0),
    "uneven, to 6 px": lambda u, v: (6 * u - 2 + 1.5 * np.sin(5 * v), 3 * np.cos(3 * u) * v - 2),
}
# What the packages show. Only the first image has a real fourth band.
_SOURCE_IMAGES = (
    "rasters/4band_test.tif",
    "buildings/banepa/train.tif",
    "buildings/massachusetts/23429155_15.tif",
)
# Colour is not compared within this many pixels of nodata.
_EDGE_PIXELS = 16
_GTIFF_OPTIONS = ("-co", "TILED=YES", "-co", "BIGTIFF=IF_SAFER")
# These are the options that rsnas writes imagery with.
_COG_OPTIONS = (
    "COMPRESS=DEFLATE",
    f"LEVEL={IMAGERY_DEFLATE_LEVEL}",
    "PREDICTOR=YES",
    f"BLOCKSIZE={BLOCK_SIZE}",
    "RESAMPLING=AVERAGE",
    "BIGTIFF=IF_SAFER",
    "NUM_THREADS=ALL_CPUS",
)


def main() -> None:
    """Run each part in a temporary folder of its own."""
    parser = argument_parser(__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="scale the timed package's sides")
    parser.add_argument("--keep", type=Path, help="a folder that keeps that package between runs")
    parser.add_argument("--only", choices=_PARTS, help="run only this part")
    arguments = parser.parse_args()
    data = data_folder()
    keep = arguments.keep
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", NotGeoreferencedWarning)

    parts = [arguments.only] if arguments.only else _PARTS
    for part in parts:
        with tempfile.TemporaryDirectory(dir=keep) as folder:
            work = Path(folder)
            if part == "speed":
                results = measure_speed(work, keep=keep or work, scale=arguments.scale)
            elif part == "geometry":
                results = measure_geometry(data, work)
            else:
                results = measure_color(data, work)
        print(json.dumps({part: results}), flush=True)


def make_package(folder: Path, scale: float) -> tuple[Path, Path]:
    """Write a package of `scale` times the real sides and its DEM, unless they are there."""
    data = data_folder()
    width, height = (round(side * scale / standins.RATIO) * standins.RATIO for side in _FULL_SIZE)
    package = folder / f"GF2_{width}x{height}"
    dem = folder / f"dem_{width}x{height}.tif"
    if not dem.exists():
        cameras = standins.Cameras.real(data / standins.GF2_FOLDER, width, height)
        imagery = standins.real_imagery(data / _SOURCE_IMAGES[-1])
        standins.imagery_package(
            package, cameras, standins.hills, imagery, shift=_SHIFTS["8 px"], noise=2
        )
        # The DEM is written last, so it shows that the package is complete.
        standins.write_dem(dem, cameras, standins.hills)
    return package, dem


def measure_speed(work: Path, *, keep: Path, scale: float) -> dict[str, Any]:
    """Time both tools from an unpacked package to a COG, with cubic resampling on every core."""
    package, dem = make_package(keep, scale)
    ours = time_command(*RSNAS, "tile", package, "--dem", dem, "--whole", "-o", work / "ours")
    our_cog = work / "ours" / f"{package.name}.tif"
    our_costs = _total_costs([ours], our_cog)
    with rasterio.open(our_cog) as raster:
        grid = grid_of(raster)
    shutil.rmtree(work / "ours")

    fused = work / "fused.tif"
    gdal_cog = work / "gdal.tif"
    commands = _gdal_pansharpen(package, fused, grid=grid, dem=dem)
    commands.append(_gdal_translate(fused, gdal_cog))
    steps = [time_command(*command) for command in commands]
    return {
        "package": package.name,
        "rsnas": our_costs,
        "gdal": _total_costs(steps, gdal_cog),
        "gdal_step_seconds": [round(step.seconds, 1) for step in steps],
        "times_faster": round(sum(step.seconds for step in steps) / ours.seconds, 2),
        "times_less_cpu": round(sum(step.cpu_seconds for step in steps) / ours.cpu_seconds, 2),
    }


def measure_geometry(data: Path, work: Path) -> dict[str, Any]:
    """Return the largest error of 36 markers in four bands, in PAN pixels, for each shift."""
    cameras = standins.Cameras.real(data / standins.GF2_FOLDER, 4096, corner=(20_000, 400))
    dem = standins.write_dem(work / "dem.tif", cameras, standins.hills)
    package = work / "markers"
    results = {}
    for name, shift in _SHIFTS.items():
        markers = standins.marker_package(package, cameras, standins.hills, shift=shift, count=6)
        with open_scene(package, OrthoOptions(dem=dem)) as scene:
            results[name] = {
                "worst_marker_px": round(standins.marker_errors(scene, *markers).max(), 3),
                "measured_shift_px": scene.notes.facts["shift_pan_px"],
            }
    return results


def measure_color(data: Path, work: Path) -> dict[str, Any]:
    """Return each method's ERGAS and spectral angle at reduced resolution (Wald's protocol).

    The reference is the image that PAN and MSS were degraded from. MSS is not shifted, because
    GDAL would not co-register it.
    """
    cameras = standins.Cameras.real(data / standins.GF2_FOLDER, 1024)
    dem = standins.write_dem(work / "dem.tif", cameras, standins.hills)
    brovey = work / "brovey.tif"
    cubic = work / "cubic.tif"
    results = {}
    for name in _SOURCE_IMAGES:
        imagery = standins.real_imagery(data / name)
        package = standins.imagery_package(work / "package", cameras, standins.hills, imagery)
        with open_scene(package, OrthoOptions(dem=dem)) as scene:
            grid = scene.grid
            ours, valid = scene.read(grid.window)
        time_command(*_gdalwarp(_raw_image(package, "MSS"), cubic, grid=grid, dem=dem))
        for command in _gdal_pansharpen(package, brovey, grid=grid, dem=dem):
            time_command(*command)
        images = {"rsnas": ours, "brovey": _read(brovey), "cubic": _read(cubic)}

        is_inner = ndimage.binary_erosion(valid, iterations=_EDGE_PIXELS)
        raw_reference = standins.true_image(cameras, imagery)
        reference = standins.warped_by_gdal(raw_reference, cameras.pan, grid, dem=dem)[:, is_inner]
        results[name] = {
            method: {
                "ergas": round(standins.ergas(image[:, is_inner], reference), 3),
                "angle_degrees": round(standins.spectral_angle(image[:, is_inner], reference), 3),
            }
            for method, image in images.items()
        }
    return results


def _total_costs(steps: list[Timing], output: Path) -> dict[str, float]:
    return {
        "seconds": round(sum(step.seconds for step in steps), 1),
        "cpu_seconds": round(sum(step.cpu_seconds for step in steps), 1),
        "peak_mb": round(max(step.peak_mb for step in steps), 1),
        "file_mb": round(output.stat().st_size / 1e6, 1),
    }


def _gdal_pansharpen(package: Path, target: Path, *, grid: Grid, dem: Path) -> list[Command]:
    """Return the commands that orthorectify PAN and MSS, and fuse them by the Brovey transform."""
    pan = target.with_name("pan.tif")
    mss = target.with_name("mss.tif")
    pansharpen: Command = ["gdal_pansharpen.py", "-q", pan, mss, target, *_GTIFF_OPTIONS]
    pansharpen += ["-r", "cubic", "-threads", "ALL_CPUS", "-nodata", 0]
    return [
        _gdalwarp(_raw_image(package, "PAN"), pan, grid=grid, dem=dem),
        _gdalwarp(_raw_image(package, "MSS"), mss, grid=grid, dem=dem, shrink=standins.RATIO),
        pansharpen,
    ]


def _gdalwarp(source: Path, target: Path, *, grid: Grid, dem: Path, shrink: int = 1) -> Command:
    """Return the command that orthorectifies onto `grid`, with pixels `shrink` times as wide."""
    bounds = rasterio.transform.array_bounds(grid.height, grid.width, grid.transform)
    pixel_size = grid.transform.a * shrink
    command: Command = ["gdalwarp", "-q", "-overwrite", "-rpc", "-to", f"RPC_DEM={dem}"]
    command += ["-t_srs", grid.crs, "-te", *bounds, "-tr", pixel_size, pixel_size, "-r", "cubic"]
    command += ["-srcnodata", 0, "-dstnodata", 0]
    command += ["-multi", "-wo", "NUM_THREADS=ALL_CPUS", "-wm", 512]
    # With a DEM, gdalwarp would otherwise solve the RPCs at every pixel.
    command += ["-et", 0.125]
    return [*command, *_GTIFF_OPTIONS, source, target]


def _gdal_translate(source: Path, cog: Path) -> Command:
    command: Command = ["gdal_translate", "-q", "-of", "COG", source, cog]
    for option in _COG_OPTIONS:
        command += ["-co", option]
    return command


def _raw_image(package: Path, camera: str) -> Path:
    return next(package.glob(f"*-{camera}1.tiff"))


def _read(path: Path) -> NDArray[Any]:
    with rasterio.open(path) as raster:
        return np.asarray(raster.read())


if __name__ == "__main__":
    main()
