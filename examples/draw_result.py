"""Draw the README's figure: a corner of a scene, its mask and its footprints."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pyogrio.raw
import rasterio
import shapely
from matplotlib.colors import ListedColormap
from rasterio.plot import show

_SIDE = 96  # metres
_ORANGE = "#e6550d"


def main() -> None:
    """Plot the three panels side by side, and save them as one image."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path, help="the demo's test.tif")
    parser.add_argument("results", type=Path, help="the folder that segment wrote")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = arguments.results / arguments.scene.stem
    figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    with rasterio.open(arguments.scene) as scene, rasterio.open(f"{results}.mask.tif") as mask:
        show(scene.read(), transform=scene.transform, ax=panels[0])
        colors = ListedColormap(["#222222", _ORANGE])
        show(mask.read(1), transform=mask.transform, ax=panels[1], cmap=colors)
        show(scene.read(), transform=scene.transform, ax=panels[2], alpha=0.4)
        left, _, _, top = scene.bounds
    for footprint in shapely.get_parts(
        shapely.from_wkb(pyogrio.raw.read(f"{results}.gpkg", layer=0)[2])
    ):
        panels[2].fill(*footprint.exterior.xy, facecolor=_ORANGE + "66", edgecolor="#111111")
    for panel, name in zip(panels, ("town.tif", "town.mask.tif", "town.gpkg"), strict=True):
        panel.set(xlim=(left, left + _SIDE), ylim=(top - _SIDE, top))
        panel.set_title(name, family="monospace")
        panel.set_axis_off()
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
