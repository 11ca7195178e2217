"""Geometry, colour, time and memory of raw GF-2 preparation, against GDAL's programs.

    RSNAS_DATA=... python -m benchmarks.gaofen --keep /tmp/standins [--scale 0.25]

Everything runs on stand-ins that use the real RPCs of a scene seen from 15 degrees aside, over
hills. At full size it needs about 35 GB of free disk. Prints one JSON object for each part.
"""

import argparse
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning
from scipy import ndimage

from benchmarks.common import RSNAS, data_folder, timed
from rsnas.config.groups import OrthoOptions
from rsnas.imagery.geotiff import BLOCK_SIZE, IMAGERY_DEFLATE_LEVEL
from rsnas.imagery.grid import Grid
from rsnas.imagery.open import open_scene
from rsnas.imagery.raster import grid_of
from tests.helpers import gaofen_standins as standins

FULL_SIZE = (29_200, 27_620)
SHIFTS = {
    "none": (0, 0),
    "8 px": (5.3, -6.0),
    "uneven, to 6 px": lambda u, v: (6 * u - 2 + 1.5 * np.sin(5 * v), 3 * np.cos(3 * u) * v - 2),
}
# Only the first has a real fourth band.
GROUNDS = (
    "rasters/4band_test.tif",
    "buildings/banepa/train.tif",
    "buildings/massachusetts/23429155_15.tif",
)

Command = list[Any]


def measure_geometry(data: Path, work: Path) -> dict[str, Any]:
    """The worst error of 36 markers in four bands, in PAN pixels, for each planted shift."""
    cameras = standins.Cameras.real(data / standins.GF2_FOLDER, 4096, corner=(20_000, 400))
    dem = standins.write_dem(work / "dem.tif", cameras, standins.hills)
    results = {}
    for name, shift in SHIFTS.items():
        markers = standins.marker_package(work / "markers", cameras, standins.hills, shift, 6)
        with open_scene(work / "markers", OrthoOptions(dem=dem)) as scene:
            results[name] = {
                "worst_marker_px": round(standins.marker_errors(scene, *markers).max(), 3),
                "measured_shift_px": scene.notes.facts["shift_pan_px"],
            }
    return results


def measure_color(data: Path, work: Path) -> dict[str, Any]:
    """ERGAS and spectral angle against the imagery that the pair was degraded from.

    No shift is planted, since GDAL would not remove it.
    """
    cameras = standins.Cameras.real(data / standins.GF2_FOLDER, 1024)
    dem = standins.write_dem(work / "dem.tif", cameras, standins.hills)
    results = {}
    for name in GROUNDS:
        ground = standins.real_ground(data / name)
        package = standins.imagery_package(work / "colour", cameras, standins.hills, ground)
        with open_scene(package, OrthoOptions(dem=dem)) as scene:
            grid, (ours, valid) = scene.grid, scene.read(scene.grid.window)
        cubic = _gdalwarp(_image(package, "MSS"), work / "cubic.tif", grid, dem)
        for command in (cubic, *_gdal_fusion(package, work, grid, dem)):
            _run(command)
        images = {"rsnas": ours}
        for method, file in (("brovey", "fused.tif"), ("cubic", "cubic.tif")):
            with rasterio.open(work / file) as raster:
                images[method] = raster.read()
        truth = standins.true_image(cameras, ground)
        inner = ndimage.binary_erosion(valid, iterations=16)
        truth = standins.warped_by_gdal(truth, cameras.pan, grid, dem)[:, inner]
        results[name] = {
            method: {
                "ergas": round(standins.ergas(image[:, inner], truth), 3),
                "angle_degrees": round(standins.spectral_angle(image[:, inner], truth), 3),
            }
            for method, image in images.items()
        }
    return results


def measure_speed(data: Path, work: Path, keep: Path, scale: float) -> dict[str, Any]:
    """From the unpacked package to a COG. Both sides use cubic resampling and every core."""
    width, height = (round(side * scale / standins.RATIO) * standins.RATIO for side in FULL_SIZE)
    package, dem = keep / f"GF2_{width}x{height}", keep / f"dem_{width}x{height}.tif"
    if not dem.exists():
        _build(data, package, dem, width, height)

    ours = _run([*RSNAS, "tile", package, "--dem", dem, "--whole", "-o", work / "ours"])
    with rasterio.open(cog := work / "ours" / f"{package.name}.tif") as raster:
        grid, ours["file_mb"] = grid_of(raster), cog.stat().st_size / 1e6
    shutil.rmtree(work / "ours")

    translate = ["gdal_translate", "-q", "-of", "COG", work / "fused.tif", work / "gdal.tif"]
    for option in (
        *("COMPRESS=DEFLATE", f"LEVEL={IMAGERY_DEFLATE_LEVEL}", "PREDICTOR=YES"),
        *(f"BLOCKSIZE={BLOCK_SIZE}", "RESAMPLING=AVERAGE", "BIGTIFF=IF_SAFER"),
        "NUM_THREADS=ALL_CPUS",
    ):
        translate += ["-co", option]
    steps = [_run(command) for command in (*_gdal_fusion(package, work, grid, dem), translate)]
    gdal = {key: sum(step[key] for step in steps) for key in ("seconds", "cpu_seconds")}
    gdal["peak_mb"] = max(step["peak_mb"] for step in steps)
    gdal["file_mb"] = (work / "gdal.tif").stat().st_size / 1e6
    return {
        "pan_size": [width, height],
        "rsnas": {key: round(value, 1) for key, value in ours.items()},
        "gdal": {key: round(value, 1) for key, value in gdal.items()},
        "gdal_step_seconds": [round(step["seconds"], 1) for step in steps],
        "times_faster": round(gdal["seconds"] / ours["seconds"], 2),
        "times_less_cpu": round(gdal["cpu_seconds"] / ours["cpu_seconds"], 2),
    }


def _build(data: Path, package: Path, dem: Path, width: int, height: int) -> None:
    cameras = standins.Cameras.real(data / standins.GF2_FOLDER, width, height)
    ground = standins.real_ground(data / GROUNDS[-1])
    standins.imagery_package(package, cameras, standins.hills, ground, SHIFTS["8 px"], noise=2)
    standins.write_dem(dem, cameras, standins.hills)  # last, to mark the stand-in as complete


def _image(package: Path, camera: str) -> Path:
    return next(package.glob(f"*-{camera}1.tiff"))


def _gdalwarp(source: Path, target: Path, grid: Grid, dem: Path, shrink: int = 1) -> Command:
    bounds = rasterio.transform.array_bounds(grid.height, grid.width, grid.transform)
    return [
        *("gdalwarp", "-q", "-overwrite", "-rpc", "-to", f"RPC_DEM={dem}", "-r", "cubic"),
        *("-t_srs", grid.crs, "-te", *bounds, "-tr", *[grid.transform.a * shrink] * 2),
        *("-srcnodata", 0, "-dstnodata", 0, "-multi", "-wo", "NUM_THREADS=ALL_CPUS", "-wm", 512),
        # With a DEM, gdalwarp would otherwise solve the RPCs at every pixel.
        *("-et", 0.125, "-co", "TILED=YES", "-co", "BIGTIFF=IF_SAFER", source, target),
    ]


def _gdal_fusion(package: Path, work: Path, grid: Grid, dem: Path) -> list[Command]:
    pan, mss = work / "pan.tif", work / "mss.tif"
    return [
        _gdalwarp(_image(package, "PAN"), pan, grid, dem),
        _gdalwarp(_image(package, "MSS"), mss, grid, dem, standins.RATIO),
        [
            *("gdal_pansharpen.py", "-q", pan, mss, work / "fused.tif", "-r", "cubic"),
            *("-threads", "ALL_CPUS", "-nodata", 0, "-co", "TILED=YES", "-co", "BIGTIFF=IF_SAFER"),
        ],
    ]


def _run(command: Command) -> dict[str, float]:
    run = timed(*command)
    return {"seconds": run.seconds, "cpu_seconds": run.cpu_seconds, "peak_mb": run.peak_megabytes}


def main() -> None:
    parts = ("speed", "geometry", "colour")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="of the timed stand-in's sides")
    parser.add_argument("--keep", type=Path, help="a folder that keeps it for the next run")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    data, keep = data_folder(), arguments.keep
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", NotGeoreferencedWarning)
    for part in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory(dir=keep) as folder:
            work = Path(folder)
            if part == "speed":
                results = measure_speed(data, work, keep or work, arguments.scale)
            else:
                results = (measure_geometry if part == "geometry" else measure_color)(data, work)
        print(json.dumps({part: results}), flush=True)


if __name__ == "__main__":
    main()
