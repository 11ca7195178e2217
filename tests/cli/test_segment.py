"""`rsnas segment`, with stub models whose predictions are known."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import geopandas
import numpy as np
import onnx
import pytest
import rasterio
import shapely
from PIL import Image

from rsnas.card import LabelClass
from tests.helpers.builders import (
    LEFT,
    TOP,
    UTM,
    draw_houses,
    ground_box,
    north_up,
    read_band,
    street_plan,
    stub_model,
    write_polygons,
    write_raster,
)

HOUSES = street_plan(200, 300)
PIXELS = draw_houses(200, 300, HOUSES)
TRUTH = PIXELS[0] > 120


@pytest.fixture
def segment(rsnas, stub):
    def run(*arguments, model=stub):
        return rsnas("segment", *arguments, "-m", model, "-o", "out")

    return run


def test_mask_is_a_colored_cog_on_the_input_grid(segment, tmp_path):
    jpeg = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 100, "tiled": True}
    record = segment(write_raster(tmp_path / "a.b.tif", PIXELS, **jpeg)).record
    with rasterio.open("out/a.b.mask.tif") as mask:
        assert (mask.crs, mask.transform, mask.nodata) == (UTM, north_up(), 255)
        assert mask.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert mask.colormap(1)[1] != mask.colormap(1)[0]
        assert (mask.read(1) == TRUTH).all()
    assert record["area_m2"]["building"] == len(HOUSES) * 80
    predicted = geopandas.read_file("out/a.b.gpkg")
    assert (predicted.crs, len(predicted), record["polygons"]) == (UTM, len(HOUSES), len(HOUSES))
    true = shapely.union_all([ground_box(*box) for box in HOUSES])
    assert predicted.union_all().symmetric_difference(true).area < 0.02 * true.area


@pytest.mark.parametrize("shape", [(56, 67), (1, 1), (600, 600), (1100, 2100)])
def test_every_pixel_is_predicted(segment, tmp_path, shape):
    pixels = np.random.default_rng(0).choice(np.array([20, 220], np.uint8), (3, *shape))
    assert segment(write_raster(tmp_path / "a.tif", pixels), "--no-polygons").record
    assert (read_band("out/a.mask.tif") == (pixels[0] > 120)).all()


def test_the_halo_hides_errors_at_window_edges(segment, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_houses(2100, 2100, []))
    assert segment(scene, model=stub_model(tmp_path / "edgy.onnx", edge=8)).record
    mask = read_band("out/a.mask.tif")
    assert mask[:8].all()
    assert not mask[8:-8, 8:-8].any()


def test_a_courtyard_over_four_windows_is_one_polygon_with_its_hole(segment, tmp_path):
    pixels = draw_houses(2200, 2200, [(980, 980, 2100, 2100)])
    pixels[0, 1000:2060, 1000:2060] = 20
    assert segment(write_raster(tmp_path / "a.tif", pixels)).record
    (polygon,) = geopandas.read_file("out/a.gpkg").geometry
    assert len(polygon.interiors) == 1
    assert polygon.area == pytest.approx((1120**2 - 1060**2) / 4, rel=0.01)


def test_a_terrace_is_split_along_its_outlines(segment, tmp_path):
    terrace = [(left, 30, left + 24, 60) for left in (20, 44, 68)]
    assert segment(
        write_raster(tmp_path / "a.tif", draw_houses(99, 128, terrace, outlines=True))
    ).record
    houses = geopandas.read_file("out/a.gpkg")
    assert houses.area_m2.tolist() == pytest.approx([180] * 3, rel=0.02)
    assert houses.union_all().geom_type == "Polygon"
    assert not houses.cut.any()


def _with_collar(path, how):
    valid = np.ones((200, 300), bool)
    valid[:, :112] = False
    # Bright, so that a collar taken for imagery would turn into a building.
    pixels = np.where(valid, PIXELS, np.uint8(255))
    if how == "value":
        write_raster(path, pixels, nodata=255)
    elif how == "nan":
        write_raster(path, np.where(valid, PIXELS, np.float32("nan")))
    elif how == "alpha":
        write_raster(path, np.concatenate([pixels, valid[None] * np.uint8(255)]))
    else:
        write_raster(path, pixels, mask=valid)
    return valid


@pytest.mark.parametrize("how", ["value", "nan", "alpha", "mask"])
def test_nodata_stays_nodata_in_every_output(segment, tmp_path, how):
    valid = _with_collar(tmp_path / "a.tif", how)
    assert segment("a.tif", "--probabilities").record
    assert (read_band("out/a.mask.tif") == np.where(valid, TRUTH, 255)).all()
    probs = read_band("out/a.probability.tif")
    np.testing.assert_array_equal(probs, np.where(valid, TRUTH, np.nan))
    predicted = geopandas.read_file("out/a.gpkg")
    assert predicted.total_bounds[0] == pytest.approx(LEFT + 56, abs=0.01)
    assert predicted.cut.sum() == 6


@pytest.mark.parametrize(
    ("pixels", "profile", "arguments", "note"),
    [
        (PIXELS[::-1], {"names": ("Blue", "Green", "Red")}, [], "bands_used"),
        (PIXELS[[2, 1, 0, 0]], {"photometric": "minisblack"}, ["--bands", "3,2,1"], None),
        (
            PIXELS[[0, 0, 1, 2]],
            {"photometric": "minisblack"},
            ["--bands", "nir,red,green,blue"],
            "bands_used",
        ),
        (PIXELS.astype(np.uint16), {}, [], None),
        (PIXELS.astype(np.uint16) * 40, {}, [], "stretched"),
        (PIXELS / np.float32(255), {}, [], "stretched"),
    ],
)
def test_bands_and_values_are_preprocessed_for_the_model(
    segment, tmp_path, pixels, profile, arguments, note
):
    record = segment(write_raster(tmp_path / "a.tif", pixels, **profile), *arguments).record
    assert (read_band("out/a.mask.tif") == TRUTH).all()
    assert {"bands_used", "stretched", "resampled"} & record.keys() == {note} - {None}


def test_four_untagged_bands_are_not_guessed(segment, tmp_path):
    scene = write_raster(tmp_path / "a.tif", PIXELS[[0, 1, 2, 2]], photometric="minisblack")
    error = segment(scene).error
    assert all(part in error for part in ("a.tif", "4 bands", "3 bands", "--bands"))


def test_finer_imagery_is_resampled_and_the_mask_comes_back_on_its_grid(segment, tmp_path):
    fine = np.kron(PIXELS, np.ones((5, 5), np.uint8))
    record = segment(write_raster(tmp_path / "a.tif", fine, transform=north_up(0.1))).record
    assert (record["resampled"], record["polygons"]) == ("0.1 m to 0.4 m", len(HOUSES))
    assert (read_band("out/a.mask.tif") == (fine[0] > 120)).mean() > 0.975


def test_far_too_coarse_imagery_is_refused(segment, tmp_path):
    scene = write_raster(tmp_path / "a.tif", PIXELS, transform=north_up(10))
    assert "too coarse" in segment(scene).error


def test_a_plain_png_gets_pixel_coordinates_and_no_crs(segment):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save("a.png")
    record = segment("a.png", "--shape", "raw").record
    predicted = geopandas.read_file("out/a.gpkg")
    assert predicted.crs is None
    assert predicted.total_bounds.tolist() == [6, 6, 282, 182]
    assert "no CRS" in record["warning"]
    assert record["pixel_size"] is None
    assert "unknown" in record["not_resampled"]


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--resolution", 0.5), ("--crs", "EPSG:32634"), ("--crs", UTM), ("--dem", "dem.tif")],
)
def test_options_for_raw_imagery_are_refused_for_a_georeferenced_scene(segment, flag, value):
    write_raster(Path("a.tif"), PIXELS)
    write_raster(Path("dem.tif"), np.zeros((200, 300), np.float32))
    error = segment("a.tif", flag, value).error
    assert error.startswith("a.tif: ")
    assert f"{flag} does not apply" in error
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("kind", ["buildings", "cover"])
@pytest.mark.parametrize(
    ("flag", "value"),
    [("--format", "fgb"), ("--shape", "raw"), ("--min-area", 9), ("--tolerance", 1)],
)
def test_polygon_options_are_refused_without_polygons(segment, kind, flag, value):
    model = stub_model(Path("m.onnx"), kind=kind)
    # A land-cover model writes no polygons unless it is asked to.
    no_polygons = ["--no-polygons"] if kind == "buildings" else []
    scene = write_raster(Path("a.tif"), PIXELS)
    outcome = segment(scene, *no_polygons, flag, value, model=model)
    assert outcome.code == 2
    assert f"{flag} does not apply without --polygons" in outcome.stderr
    assert not Path("out").exists()


def test_verbose_logs_the_model_and_its_device(segment, stub):
    scene = write_raster(Path("a.tif"), PIXELS)
    assert segment(scene, "--device", "cpu").stderr == ""
    log = segment(scene, "--device", "cpu", "--overwrite", "-v").stderr
    (line,) = [line for line in log.splitlines() if "loaded" in line]
    assert str(stub) in line
    assert "cpu" in line


@pytest.mark.parametrize("name", ["gpkg", "geojson", "fgb", "shp", "parquet"])
def test_every_vector_format_holds_the_same_buildings_or_none(segment, tmp_path, name):
    write_raster(tmp_path / "in/full.tif", PIXELS)
    write_raster(tmp_path / "in/empty.tif", draw_houses(64, 64, []))
    assert [r["polygons"] for r in segment("in", "--format", name).records] == [0, len(HOUSES)]
    read = geopandas.read_parquet if name == "parquet" else geopandas.read_file
    assert len(read(f"out/empty.{name}")) == 0
    predicted = read(f"out/full.{name}")
    assert predicted.crs.to_epsg() == (4326 if name == "geojson" else 32633)
    assert predicted.to_crs(UTM).area.tolist() == pytest.approx([80] * len(HOUSES), rel=0.02)


def test_mosaic_joins_buildings_across_tiles(segment, tmp_path):
    write_raster(tmp_path / "in/east.tif", PIXELS[:, :, 112:], transform=north_up(0.5, LEFT + 56))
    write_raster(tmp_path / "in/west.tif", PIXELS[:, :, :112])
    assert segment("in", "--mosaic").record["polygons"] == len(HOUSES)
    with rasterio.open("out/mosaic.mask.tif") as mask:
        assert mask.transform == north_up()
        assert (mask.read(1) == TRUTH).all()
    write_raster(tmp_path / "in/other.tif", PIXELS, transform=north_up(0.6))
    assert "other.tif" in segment("in", "--mosaic", "--overwrite").error


def test_aoi_limits_the_result(segment, tmp_path):
    area = write_polygons(tmp_path / "aoi.geojson", [ground_box(32, 32, 96, 128)])
    assert segment(write_raster(tmp_path / "a.tif", PIXELS), "--aoi", area).record["polygons"] == 6
    with rasterio.open("out/a.mask.tif") as mask:
        assert mask.transform == north_up(0.5, LEFT + 16, TOP - 16)
        assert (mask.read(1) == TRUTH[32:128, 32:96]).all()


def test_tta_undoes_its_flips_and_rotations(segment, tmp_path):
    assert segment(write_raster(tmp_path / "a.tif", PIXELS), "--tta", "--probabilities").record
    assert (read_band("out/a.probability.tif") == TRUTH).all()


@pytest.mark.parametrize("polygons", ["--polygons", "--no-polygons"])
def test_preview_outlines_buildings_in_a_bright_line_with_a_dark_casing(segment, polygons):
    assert segment(write_raster(Path("a.tif"), PIXELS), "--preview", polygons).record
    preview = np.array(Image.open("out/a.preview.png"))
    assert preview.shape == (200, 300, 3)
    assert preview[30, 30].tolist() == [0, 0, 0]
    assert preview[14, 5:9].tolist() == [[0, 0, 0], [0, 229, 255], [63, 0, 0], [254, 0, 0]]


def test_review_ranks_large_unsure_and_ragged_buildings_first(segment):
    # A shed and a house, a house with a wing, and the three again at a probability of 0.73.
    sure = draw_houses(
        64, 160, [(8, 8, 16, 16), (30, 8, 60, 38), (80, 8, 110, 23), (80, 8, 95, 53)]
    )
    pixels = np.concatenate([sure, sure.clip(max=121)], axis=1)
    assert segment(write_raster(Path("a.tif"), pixels)).record
    found = geopandas.read_file("out/a.gpkg").sort_values("review")
    assert found.review.between(0, 1).all()
    assert (found.confidence > 0.9).tolist() == [True] * 3 + [False] * 3
    assert (found.bounds.minx - LEFT).round().tolist() == [4, 15, 40] * 2
    (qml,) = geopandas.read_file("out/a.gpkg", layer="layer_styles").styleQML
    assert ElementTree.fromstring(qml).find("renderer-v2").get("attr") == "review"


def test_sizes_are_in_metres_for_an_image_whose_resolution_is_declared(segment):
    # The shed has 6.25 m², but would have under 4 at the 0.3 m that is otherwise assumed.
    image = write_raster(Path("a.png"), draw_houses(64, 64, [(8, 8, 13, 13)]), None)
    assert segment(image, "--resolution", 0.5).record
    assert geopandas.read_file("out/a.gpkg").area_m2.tolist() == [6.25]


def test_a_run_folder_gives_the_result_of_its_export(rsnas, town, run, model):
    for source, folder in ((run, "run"), (model, "model")):
        assert rsnas("segment", town / "town.tif", "-m", source, "-o", folder).record["polygons"]
    assert (read_band("run/town.mask.tif") == read_band("model/town.mask.tif")).all()
    assert "rsnas train" in rsnas("segment", town / "town.tif", "-m", town, "-o", "out").error


def test_land_cover_gives_areas_and_polygons_on_request(segment, tmp_path):
    classes = tuple(LabelClass(name=n, color="#00ff00") for n in ("rock", "wood", "lake"))
    model = stub_model(tmp_path / "cover.onnx", kind="cover", classes=classes)
    pixels = np.full((3, 100, 2500), 20, np.uint8)
    pixels[0, :40] = 220
    pixels[1, 40:70] = 220
    pixels[2, 70:] = 220
    scene = write_raster(tmp_path / "a.tif", pixels)
    areas = {"rock": 25_000, "wood": 18_750, "lake": 18_750}
    assert segment(scene, model=model).record["area_m2"] == areas
    assert not Path("out/a.gpkg").exists()
    assert segment(scene, "--polygons", "--overwrite", model=model).record["polygons"] == 3
    assert geopandas.read_file("out/a.gpkg").set_index("class").area.to_dict() == areas


def test_outputs_are_never_replaced_unasked(segment, tmp_path):
    write_raster(tmp_path / "a.tif", PIXELS)
    write_raster(tmp_path / "b/a.tif", draw_houses(64, 64, []))
    write_raster(tmp_path / "a.tiff", draw_houses(64, 64, []))
    assert "same name" in segment("a.tif", "a.tiff", "--overwrite").error
    assert "--overwrite" in segment("b/a.tif").error
    assert (read_band("out/a.mask.tif") == TRUTH).all()


def test_a_truncated_scene_leaves_no_outputs(segment, tmp_path):
    scene = write_raster(tmp_path / "a.tif", draw_houses(3000, 300, []))
    scene.write_bytes(scene.read_bytes()[:2_000_000])
    assert "a.tif" in segment(scene).error
    assert not Path("out").exists()


def test_cuda_without_a_gpu_fails_before_any_work(segment, tmp_path):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    scene = write_raster(tmp_path / "a.tif", PIXELS)
    assert "--device cuda" in segment(scene, "--device", "cuda").error
    assert not Path("out").exists()
    assert segment(scene).record["device"] == "cpu"


def test_foreign_and_newer_models_are_refused_by_name(segment, stub, tmp_path):
    scene = write_raster(tmp_path / "a.tif", PIXELS)
    graph = onnx.load(stub)
    Path("junk.onnx").write_text("junk")
    assert "junk.onnx: not an ONNX model" in segment(scene, model="junk.onnx").error
    graph.metadata_props[0].value = graph.metadata_props[0].value.replace(
        '"version": 2', '"version": 9'
    )
    onnx.save(graph, "newer.onnx")
    assert "version 9" in segment(scene, model="newer.onnx").error
    del graph.metadata_props[:]
    onnx.save(graph, "foreign.onnx")
    assert "foreign.onnx: has no rsnas model card" in segment(scene, model="foreign.onnx").error


@pytest.mark.parametrize("pixel", [0.5, 0.3])
def test_the_prediction_within_an_aoi_is_that_of_the_whole_scene(rsnas, tmp_path, pixel):
    model = stub_model(tmp_path / "edgy.onnx", edge=8)
    high_depth = PIXELS * np.linspace(10, 60, 300).astype(np.uint16)
    scene = write_raster(tmp_path / "a.tif", high_depth, transform=north_up(pixel))
    area = write_polygons(
        tmp_path / "aoi.gpkg", [ground_box(50, 50, 150, 150, pixel).centroid.buffer(50 * pixel)]
    )
    # Without this minimum, the slivers that the area cuts from buildings would be dropped.
    command = ("segment", scene, "-m", model, "--min-area", 0)
    assert rsnas(*command, "-o", "whole").record
    assert rsnas(*command, "--aoi", area, "-o", "part").record
    whole = read_band("whole/a.mask.tif")[50:150, 50:150]
    part = read_band("part/a.mask.tif")
    assert (part != 255).mean() == pytest.approx(np.pi / 4, abs=0.01)
    assert (part == whole)[part != 255].all()
    outside = geopandas.read_file("part/a.gpkg").difference(geopandas.read_file(area).buffer(1)[0])
    assert len(outside) > 4
    assert outside.is_empty.all()


def test_a_shapefile_does_not_replace_a_sidecar_unasked(segment, tmp_path):
    scene = write_raster(tmp_path / "out/a.tif", PIXELS)
    Path("out/a.prj").write_text("mine")
    assert "a.prj" in segment(scene, "--format", "shp").error
    assert Path("out/a.prj").read_text() == "mine"
