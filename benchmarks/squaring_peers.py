"""Run buildingregulariser and geoai's `orthogonalize`, and save their polygons and CPU times.

`benchmarks.squaring` runs this file in the peers' own environment, so it imports nothing of rsnas.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import geopandas
import shapely

# Each tool runs at its defaults, and at two coarser settings.
_SETTINGS: list[tuple[str, dict[str, Any]]] = [
    ("buildingregulariser", {}),
    ("buildingregulariser", {"simplify_tolerance": 0.75}),
    ("buildingregulariser", {"simplify_tolerance": 1.0, "allow_45_degree": False}),
    ("orthogonalize", {}),
    ("orthogonalize", {"epsilon": 1.0}),
    ("orthogonalize", {"epsilon": 2.0}),
]


def main() -> None:
    """Write each method's polygons, as hex WKB, and its best time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="a JSON file of raw, crs, raster and repeats")
    parser.add_argument("results", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()

    # These are imported late, so that --help works in any environment.
    from buildingregulariser import regularize_geodataframe
    from geoai.utils.geometry import orthogonalize

    job = json.loads(arguments.job.read_text())
    raw = geopandas.GeoDataFrame(geometry=shapely.from_wkb(job["raw"]), crs=job["crs"])
    tools = {
        "buildingregulariser": partial(regularize_geodataframe, raw, num_cores=1),
        "orthogonalize": partial(orthogonalize, job["raster"]),
    }
    results = {}
    for tool, settings in _SETTINGS:
        cpu_seconds = []
        for _ in range(job["repeats"]):
            started = time.process_time()
            frame = tools[tool](**settings)
            cpu_seconds.append(time.process_time() - started)
        method = " ".join([tool, *(f"{key}={value}" for key, value in settings.items())])
        results[method] = {
            "polygons": shapely.to_wkb(frame.geometry.to_numpy(), hex=True).tolist(),
            "cpu_seconds": min(cpu_seconds),
        }
    arguments.results.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
