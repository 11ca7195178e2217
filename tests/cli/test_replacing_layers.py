"""Replacing an earlier vector layer, in each format."""

from pathlib import Path

import geopandas
import pytest

from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from tests.helpers.builders import draw_houses, street_plan, write_raster

PIXELS = draw_houses(128, 128, street_plan(128, 128))


@pytest.mark.parametrize("layer", ["gpkg", "fgb", "shp", "parquet"])
def test_a_replaced_layer_does_not_keep_the_earlier_crs(rsnas, stub, layer):
    command = ("segment", "a.tif", "-m", stub, "-f", layer, "-o", "out", "--overwrite")
    write_raster(Path("a.tif"), PIXELS)
    assert rsnas(*command).record
    write_raster(Path("a.tif"), PIXELS, crs=None)
    assert rsnas(*command).record
    read = geopandas.read_parquet if layer == "parquet" else geopandas.read_file
    assert read(f"out/a.{layer}").crs is None


@pytest.mark.parametrize("layer", VECTOR_FORMAT_SUFFIXES)
@pytest.mark.parametrize("command", ["segment", "evaluate"])
def test_an_interrupted_command_leaves_the_earlier_layer(
    rsnas, stub, town, monkeypatch, command, layer
):
    truth = town / "houses.gpkg"
    arguments = {
        "segment": (town / "town.tif", "-m", stub, "-f", layer, "-o", "out"),
        "evaluate": (truth, "--truth", truth, "--map", f"out/errors.{layer}"),
    }[command]
    assert rsnas(command, *arguments).record
    before = {file: file.read_bytes() for file in Path("out").iterdir()}

    def interrupt(polygons):
        raise KeyboardInterrupt

    # Every layer's writer calls this, once its file is open.
    monkeypatch.setattr("shapely.orient_polygons", interrupt)
    assert rsnas(command, *arguments, "--overwrite").code == 130
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before
