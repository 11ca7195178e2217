"""What a bug report needs to say of the installation. It names no path, user or host."""

import platform
import re
from importlib.metadata import distributions, requires

import pyproj
import rasterio
import shapely

from rsnas import __version__
from rsnas.batch import Record, succeeded
from rsnas.inference.session import has_nvidia_gpu
from rsnas.parallel import available_cores


def describe_system() -> Record:
    wanted = {re.split(r"[^\w-]", line)[0] for line in requires("rsnas") or ()}
    installed = {package.name.lower(): package.version for package in distributions()}
    packages = {name: installed[name] for name in sorted(wanted - {"rsnas"}) if name in installed}
    record = {
        "rsnas": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": available_cores(),
        "nvidia_gpu": has_nvidia_gpu(),
        "gdal": rasterio.__gdal_version__,
        "proj": pyproj.proj_version_str,
        "geos": shapely.geos_version_string,
        "packages": packages,
    }
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        record["warning"] = "onnxruntime and onnxruntime-gpu clash; remove both, and install one"
    return succeeded("system", record)
