"""`rsnas classify`, with and without `--grid`, and the evaluation of classifiers."""

import csv
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

from tests.helpers.builders import UTM, ground_box, north_up, read_band, write_raster
from tests.helpers.classifiers import (
    COLORS,
    expected_probs,
    painted,
    stub_classifier,
    write_picture,
)

NAMES = list(COLORS)
LAYOUT = [["red", "red", "blue"], ["green", "red", "blue"]]


@pytest.fixture(scope="module")
def colors(tmp_path_factory):
    return stub_classifier(tmp_path_factory.mktemp("colours") / "colours.onnx")


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def indices(layout):
    return [[NAMES.index(name) for name in row] for row in layout]


def test_an_image_gets_its_label_score_and_runners_up(rsnas, colors):
    write_picture(Path("a.png"), (190, 100, 40), (50, 20))
    record = rsnas("classify", "a.png", "-m", colors, "--top", 4).record
    expected = sorted(expected_probs((190, 100, 40)).items(), key=lambda pair: -pair[1])[:4]
    assert [entry["label"] for entry in record["top"]] == [name for name, _ in expected]
    assert [e["score"] for e in record["top"]] == pytest.approx([s for _, s in expected], rel=1e-4)
    assert (record["label"], record["score"]) == ("red", record["top"][0]["score"])
    assert len(rsnas("classify", "a.png", "-m", colors, "--top", 99).record["top"]) == 7


@pytest.mark.parametrize("threads", [1, 3])
def test_many_images_keep_their_order_and_bad_ones_fail_alone(rsnas, colors, threads):
    expected = {}
    for number in range(600):
        name = NAMES[number * 5 % 7]
        expected[write_picture(Path(f"in/{number // 250}/x/{number:03}.jpg"), name, (8, 8))] = name
    cut, text = list(expected)[255:257]
    cut.write_bytes(cut.read_bytes()[:-30])
    text.write_text("no image")
    Path("in/empty").mkdir()
    outcome = rsnas("classify", "in", "-", "-m", colors, "--threads", threads, stdin="in/empty\nno")
    expected |= {cut: None, text: None, "in/empty": None, "no": None}
    labels = [(record["input"], record.get("label")) for record in outcome.records]
    assert labels == [(str(path), name) for path, name in expected.items()]
    assert (outcome.code, len(outcome.stderr.splitlines())) == (1, 4)


def test_nodata_counts_as_the_mean_and_bands_can_be_chosen(rsnas, colors):
    pixels = painted([["red", "dark"]])
    write_raster(Path("half.tif"), pixels, nodata=20)
    record = rsnas("classify", "half.tif", "-m", colors).record
    assert record["score"] == pytest.approx(max(expected_probs((160, 75, 75)).values()), rel=1e-4)
    assert record["nodata_share"] == 0.5
    write_raster(Path("none.tif"), painted([["dark"]]), nodata=20)
    assert "nodata" in rsnas("classify", "none.tif", "-m", colors).error
    write_raster(Path("four.tif"), painted([["red"]])[[2, 1, 0, 0]].astype(np.uint16))
    assert "--bands" in rsnas("classify", "four.tif", "-m", colors).error
    assert rsnas("classify", "four.tif", "-m", colors, "--bands", "3,2,1").record["label"] == "red"


def test_a_12_bit_model_leaves_a_dark_image_dark_and_asks_about_an_8_bit_one(rsnas):
    model = stub_classifier(Path("deep.onnx"), scale=10, bits=12)
    write_raster(Path("dark.tif"), painted([["dark"]]).astype(np.uint16) * 10)
    write_picture(Path("bytes.png"), "red")
    dark, other = rsnas("classify", "dark.tif", "bytes.png", "-m", model).records
    assert dark["label"] == "dark"
    assert "--white-level" in other["error"]
    assert (
        rsnas("classify", "bytes.png", "-m", model, "--white-level", 255).record["label"] == "red"
    )


@pytest.mark.parametrize(
    ("scale", "dtype", "options"),
    [(257, "uint16", []), (1 / 255, "float32", []), (20, "uint16", ["--white-level", 5100])],
)
def test_images_of_another_type_keep_their_brightness(rsnas, colors, scale, dtype, options):
    names = ["dark", "grey", "white"]
    files = [
        write_raster(Path(f"{name}.tif"), (painted([[name]]) * float(scale)).astype(dtype))
        for name in names
    ]
    records = rsnas("classify", *files, "-m", colors, *options).records
    assert [record["label"] for record in records] == names
    if options:
        assert "--white-level" in rsnas("classify", "dark.tif", "-m", colors).error
        record = rsnas("classify", "dark.tif", "-m", colors, "--grid", "-o", "out", *options).record
        assert record["cells"]["dark"] == 1


def test_an_image_of_another_extent_than_the_training_images_is_refused(rsnas, colors):
    write_raster(Path("wide.tif"), painted([["green"]], 200))
    write_raster(Path("close.tif"), painted([["green"]]), transform=north_up(0.05))
    assert (
        "16 m wide, and cannot classify 100 m" in rsnas("classify", "wide.tif", "-m", colors).error
    )
    assert "cannot classify 1.6 m" in rsnas("classify", "close.tif", "-m", colors).error


def test_a_large_image_of_unknown_extent_gets_a_warning_that_suggests_grid(rsnas, colors):
    write_raster(Path("big.tif"), painted([["green"]], 2100), crs=None, compress="zstd")
    record = rsnas("classify", "big.tif", "-m", colors).record
    assert record["label"] == "green"
    assert "--grid" in record["warning"]


def test_a_csv_escapes_names_that_look_like_formulas(rsnas):
    model = stub_classifier(Path("m.onnx"), ("=1+1", "b", "农田", "d", "@x", "f", "g"))
    files = [write_picture(Path(n), c) for n, c in [("=cmd.png", "blue"), ('城,"a".png', "green")]]
    outcome = rsnas("classify", *files, "+gone.png", "-m", model, "--top", 2, "-o", "out/a.csv")
    assert Path("out/a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    rows = rows_of("out/a.csv")
    assert list(rows[0]) == ["input", "status", "label", "score", "label_2", "score_2", "message"]
    assert [(row["input"], row["status"], row["label"]) for row in rows] == [
        ("'=cmd.png", "ok", "'=1+1"),
        ('城,"a".png', "ok", "农田"),
        ("'+gone.png", "failed", ""),
    ]
    assert float(rows[0]["score"]) == pytest.approx(outcome.records[0]["score"], abs=1e-6)
    assert rows[2]["message"].startswith("'+gone.png: no such file")


def test_an_earlier_csv_is_replaced_only_when_asked_and_only_by_labels(rsnas, colors):
    write_picture(Path("a.png"), "red")
    Path("a.csv").write_text("mine")
    command = ("-m", colors, "-o", "a.csv")
    assert "--overwrite" in rsnas("classify", "a.png", *command).error
    assert rsnas("classify", "gone.png", *command, "--overwrite").error
    assert rsnas("classify", "a.png", "a.csv", *command, "--overwrite").code == 1
    assert Path("a.csv").read_text() == "mine"
    assert rsnas("classify", "a.png", *command, "--overwrite").record
    assert rows_of("a.csv")[0]["label"] == "red"


def test_a_model_of_the_wrong_task_is_refused_with_the_right_command(rsnas, colors, stub, town):
    scene = town / "town.tif"
    assert "run rsnas classify" in rsnas("segment", scene, "-m", colors, "-o", "out").error
    assert "run rsnas segment" in rsnas("classify", scene, "-m", stub).error
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "extra",
    [["-o", "out"], ["--grid"], ["--grid", "-o", "a.csv"], ["--cell", "5"], ["--skip-existing"]],
)
def test_classify_refuses_options_that_do_not_go_together(rsnas, colors, extra):
    assert rsnas("classify", "a.png", "-m", colors, *extra).code == 2


def test_a_grid_becomes_a_raster_and_polygons(rsnas, colors):
    layout = [[*row, "white"] for row in LAYOUT] + [["dark", "yellow", "yellow", "white"]]
    # The last column of cells is only five pixels wide.
    write_raster(Path("in/a.tif"), painted(layout)[:, :, :101], nodata=20)
    record = rsnas("classify", "in", "-m", colors, "--grid", "-o", "in").record
    assert (record["cell_m"], record["nodata_cells"], record["cells"]["red"]) == (16, 1, 3)
    assert record["area_m2"]["white"] == 2.5 * 48
    with rasterio.open("in/a.classes.tif") as raster:
        assert (raster.crs, raster.transform, raster.nodata) == (UTM, north_up(16), 255)
        assert raster.read(1).tolist() == [*indices(layout[:2]), [255, 6, 6, 5]]
        assert raster.tags()["CLASS_4"] == "red"
        assert len(set(raster.colormap(1).values())) > 7
    layer = geopandas.read_file(record["vectors"]).set_index("class")
    assert sorted(layer.index) == ["blue", "green", "red", "white", "yellow"]
    red = shapely.union(ground_box(0, 0, 64, 32), ground_box(32, 32, 64, 64))
    assert layer.geometry["red"].equals(red)
    assert layer.geometry["white"].equals(ground_box(96, 0, 101, 96))
    assert layer["area_m2"]["white"] == 2.5 * 48
    # The edge cells are padded by reflection, and not with the mean.
    assert layer["confidence"]["white"] == pytest.approx(
        expected_probs((240,) * 3)["white"], abs=0.003
    )
    again = rsnas("classify", "in", "-m", colors, "--grid", "-o", "in", "--skip-existing")
    assert again.record["status"] == "skipped"


def test_cells_join_across_blocks_and_may_have_a_fractional_size(rsnas):
    model = stub_classifier(Path("m.onnx"), pixel_size=(2, 2))
    layout = np.random.default_rng(0).choice(["red", "blue", "green"], (70, 90))
    pixels = painted(layout, 25)[:, ::2, ::2]  # cells of 12.5 pixels
    write_raster(Path("a.tif"), pixels, transform=north_up(2))
    record = rsnas("classify", "a.tif", "-m", model, "--grid", "--cell", 25, "-o", ".").record
    assert read_band(record["raster"]).tolist() == indices(layout)
    layer = geopandas.read_file(record["vectors"])
    assert layer.is_valid.all()
    assert layer.area.groupby(layer["class"]).sum()["red"] == (layout == "red").sum() * 25**2


@pytest.mark.parametrize(
    ("side", "pixel", "trained", "extra"),
    [
        (64, 0.25, (0.5, 0.5), []),
        (32, 7, None, []),
        (32, None, (0.5, 0.5), []),
        (16, None, (0.5, 0.5), ["--resolution", 1]),
    ],
)
def test_a_cell_has_the_extent_of_a_training_image_by_default(rsnas, side, pixel, trained, extra):
    model = stub_classifier(Path("m.onnx"), pixel_size=trained)
    crs = UTM if pixel else None
    write_raster(Path("a.tif"), painted(LAYOUT, side), crs=crs, transform=north_up(pixel or 1))
    record = rsnas("classify", "a.tif", "-m", model, "--grid", "-o", "out", *extra).record
    assert read_band(record["raster"]).tolist() == indices(LAYOUT)


def test_cells_that_cannot_be_laid_out_are_refused(rsnas, colors):
    write_picture(Path("a.png"), "red")
    write_raster(Path("b.tif"), painted(LAYOUT), transform=north_up(30))
    command = ("-m", colors, "--grid", "-o", "out")
    assert "--resolution" in rsnas("classify", "a.png", "--cell", 9, *command).error
    assert "too coarse" in rsnas("classify", "b.tif", *command).error
    assert "too coarse" in rsnas("classify", "b.tif", "--cell", 60, *command).error
    write_raster(Path("c.tif"), painted(LAYOUT))
    assert "raise --cell" in rsnas("classify", "c.tif", "--cell", 0.4, *command).error


def test_cells_at_another_scale_than_the_models_are_refused(rsnas):
    write_raster(Path("a.tif"), painted(LAYOUT), transform=north_up(0.15))
    known = ("-m", stub_classifier(Path("10m.onnx"), pixel_size=(10, 10)), "--grid", "-o", "out")
    unknown = ("-m", stub_classifier(Path("m.onnx"), pixel_size=None), "--grid", "-o", "out")
    too_fine = rsnas("classify", "a.tif", *known).error
    assert "0.15 m are far too fine for a model of 10 m" in too_fine
    assert "give --cell 320 " in too_fine
    assert "320 m wide" in rsnas("classify", "a.tif", *known, "--cell", 4.8).error
    assert "as --cell" in rsnas("classify", "a.tif", *unknown).error
    record = rsnas("classify", "a.tif", *unknown, "--cell", 4.8).record
    assert read_band(record["raster"]).tolist() == indices(LAYOUT)
    assert rsnas("classify", "a.tif", *known, "--cell", 320, "--overwrite").record["cell_m"] == 320


@pytest.fixture
def truth():
    """Of four red images one looks blue, and of two white ones one looks dark."""
    looks = {"red": ["red"] * 3 + ["blue"], "blue": ["blue"] * 2, "white": ["white", "dark"]}
    for name, shades in looks.items():
        for number, shade in enumerate(shades):
            write_picture(Path(f"set/test/{name}/{number}.png"), shade)
            write_picture(Path(f"set/train/{name}/{number}.png"), name)
    return Path("set")


def test_evaluate_gives_a_classifier_per_class_metrics(rsnas, colors, truth):
    record = rsnas("evaluate", colors, "--truth", truth, "--map", "confusion.png").record
    assert (record["split"], record["images"], record["accuracy"]) == ("test", 8, 0.75)
    # To a dark image, white is the least likely of the seven.
    assert record["top5_accuracy"] == 7 / 8
    assert record["classes"]["red"] == pytest.approx(
        {"precision": 1, "recall": 0.75, "f1": 6 / 7, "count": 4}, rel=1e-5
    )
    assert record["classes"]["blue"]["precision"] == pytest.approx(2 / 3, rel=1e-5)
    assert record["classes"]["dark"] == {"precision": 0, "recall": None, "f1": 0, "count": 0}
    assert min(Image.open("confusion.png").size) > 400
    held_out = rsnas("evaluate", colors, "--truth", truth, "--split", "val").record
    assert (held_out["images"], held_out["accuracy"]) == (3, 1)
    assert rsnas("evaluate", colors, "--truth", "set/test").record["split"] == "all"


def test_evaluate_refuses_a_dataset_that_a_classifier_cannot_use_in_full(
    rsnas, colors, truth, tiles
):
    assert "folder of images for each" in rsnas("evaluate", colors, "--truth", tiles).error
    Path("set/test/red/0.png").write_text("no image")
    assert "0.png" in rsnas("evaluate", colors, "--truth", truth).error
    write_picture(Path("set/test/pink/0.png"), "red")
    assert "'pink'" in rsnas("evaluate", colors, "--truth", truth).error


@pytest.mark.parametrize(
    ("flag", "value"), [("--resolution", 0.5), ("--kind", "cover"), ("--classes", "red,blue")]
)
def test_evaluate_refuses_segmentation_options_for_a_classifier(rsnas, colors, truth, flag, value):
    outcome = rsnas("evaluate", colors, "--truth", truth, flag, value)
    assert outcome.code == 2
    assert f"{flag} does not apply to a classifier" in outcome.stderr


def test_info_takes_folders_for_classes_only_under_train(rsnas, truth):
    record = rsnas("info", truth).record
    assert (record["type"], record["task"]) == ("dataset", "classification")
    assert record["image_size"] == 32
    assert record["splits"]["test"] == {"images": 8, "by_class": {"blue": 2, "red": 4, "white": 2}}
    assert [record["type"] for record in rsnas("info", "set/test").records] == ["scene"] * 8
