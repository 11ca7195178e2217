"""Every kind of net goes through the same train, export and evaluate."""

import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image
from torch import nn

from rsnas.nets import registry
from rsnas.nets.base import Net
from tests.helpers.builders import write_raster

TINY = "test_efficientnet"  # of timm's nets, one of the smallest
QUICK = ("--epochs", 1, "--crop-size", 64, "--no-pretrained")


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("nas-hris", 2, 186_806),
        ("dense-mobilenet", 45, 1_654_077),
        ("timm:mobilenetv2_100", 45, 2_281_517),
    ],
)
def test_info_counts_the_parameters_of_a_named_net(rsnas, name, classes, parameters):
    assert rsnas("info", name, "--classes", classes).record["parameters"] == parameters


@pytest.mark.parametrize(
    "options",
    [
        ("--arch", f"timm:{TINY}"),
        ("--arch", "denseaspp", "--backbone", TINY, "--attention", "parallel", "--grouping", "all"),
        ("--arch", "fpn", "--backbone", TINY),
        ("--arch", "wide"),
    ],
)
def test_a_segmenter_exports_to_a_model_that_scores_as_it_validated(rsnas, tiles, options):
    trained = rsnas("train", tiles, *QUICK, "--epochs", 3, *options, "-o", "run").record
    exported = rsnas("export", "run", "--precision", "fp32", "-o", "m.onnx").record
    assert exported["parameters"] == trained["parameters"]
    scores = rsnas("evaluate", "m.onnx", "--truth", tiles, "--no-polygons").record
    assert scores["iou"]["building"] == pytest.approx(
        trained["validation"]["building_iou"], abs=0.01
    )


class PointwiseNet(Net):
    def __init__(self, spec, options):
        super().__init__()
        assert options.input_size is None, "a segmenter was asked to classify"
        self.stem = nn.Conv2d(options.bands, 8, 1)
        self.head = nn.Conv2d(8, options.outputs, 1)

    def forward(self, image):
        return self.head(self.stem(image).relu())


@pytest.fixture
def pointwise(monkeypatch):
    """A new segmenter, which is only a module and an entry in the registry."""
    monkeypatch.setitem(sys.modules, "pointwise_net", SimpleNamespace(build=PointwiseNet))
    defaults = registry.TrainingDefaults(crop_size=48, batch_size=5, learning_rate=0.01)
    registry.register(
        registry.Family(
            name="pointwise",
            builder="pointwise_net:build",
            tasks={"segmentation": defaults},
            named={"pointwise": {}},
        )
    )
    yield "pointwise"
    del registry.FAMILIES["pointwise"], registry.NAMED["pointwise"]


def test_a_new_segmenter_needs_one_registry_entry_to_train_export_and_be_described(
    rsnas, few_tiles, pointwise
):
    described = rsnas("info", pointwise).record
    assert described["family"] == pointwise
    assert described["macs_per_pixel"] == 3 * 8 + 8 * 2
    trained = rsnas("train", few_tiles, "--arch", pointwise, "--epochs", 2, "-o", "run").record
    exported = rsnas("export", "run", "-o", "m.onnx").record
    assert described["parameters"] == trained["parameters"] == exported["parameters"]
    model = rsnas("info", "m.onnx").record
    assert model["task"] == "segmentation"
    recipe = model["provenance"]["recipe"]
    assert (recipe["crop_size"], recipe["batch_size"], recipe["learning_rate"]) == (48, 5, 0.01)


def test_attention_denseaspp_learns_land_cover_and_exports_pruned(rsnas, tmp_path):
    colors = np.uint8([(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)])
    for index in range(12):
        classes = np.random.default_rng(index).integers(3, size=(2, 2)).repeat(32, 0).repeat(32, 1)
        bands = np.stack([classes == band for band in (0, 1, 2, 2)]).astype(np.uint16) * 900 + 100
        write_raster(tmp_path / f"gid/images/{index}.tif", bands, None)
        classes[:4] = 3
        labels = colors[classes].transpose(2, 0, 1)
        write_raster(tmp_path / f"gid/labels/{index}_label.png", labels, None)
    options = ("--classes", "gid5", "--arch", "attention-denseaspp", "--backbone", TINY)
    assert rsnas("train", "gid", *options, *QUICK, "--epochs", 60, "-o", "run").record
    assert rsnas("export", "run", "-o", "m.onnx").record
    shapes = [tuple(tensor.dims) for tensor in onnx.load("m.onnx").graph.initializer]
    assert all((128, (256 + 64 * block) // 8, 1, 1) in shapes for block in range(6))
    assert rsnas("info", "m.onnx").record["window"] == 64
    assert rsnas("evaluate", "m.onnx", "--truth", "gid").record["mean_iou"] > 0.8
    record = rsnas("segment", "gid/images/0.tif", "-m", "m.onnx", "-o", "out").record
    assert "water" in str(record)


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Images of mixed sizes and formats, flat or striped."""
    folder, random = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for index in range(60):
        name, side = ("flat", "striped")[index % 2], random.integers(28, 40)
        pixels = random.integers(60, 120) + random.integers(0, 30, (side, side + 3, 3))
        pixels[np.arange(side) % 8 < 4 * (index % 2)] += 100
        (folder / name).mkdir(exist_ok=True)
        suffix = ("png", "JPG", "tif")[index % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.{suffix}")
    return folder


def test_a_classifier_trains_exports_and_distils_into_another(rsnas, stripes, few_tiles):
    options = ("--no-pretrained", "--epochs", 16, "--batch-size", 16)
    assert rsnas("train", stripes, "--arch", f"timm:{TINY}", *options, "-o", "run").record
    assert rsnas("export", "run", "-o", "m.onnx").record["latency_ms_per_image"] > 0
    records = rsnas("classify", stripes, "-m", "m.onnx").records
    assert np.mean([f"/{record['label']}/" in record["input"] for record in records]) > 0.95
    student = ("--arch", "dense-mobilenet", "--recipe", "paper", "--crop-size", 32, "--epochs", 1)
    assert rsnas("train", stripes, *student, "--teacher", "m.onnx", "-o", "small").record
    assert rsnas("export", "small", "-o", "small.onnx").record["input_size"] == 32
    assert "is for classification" in rsnas("train", few_tiles, "--init", "run", "-o", "no").stderr


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        ("stripes", ("--arch", "starter"), "folder per class"),
        ("stripes", ("--arch", "timm:inception_v3", "--crop-size", 32), "raise --crop-size"),
        ("tiles", ("--arch", "dense-mobilenet"), "folder per class"),
        ("tiles", ("--attention", "none"), "--attention does not apply"),
        ("tiles", ("--arch", "timm:hf-hub:someone/net"), "plain name"),
        ("tiles", ("--arch", "timm:no_such_net"), "cannot be built"),
        ("tiles", ("--arch", "timm:test_vit"), "no pyramid"),
    ],
)
def test_a_net_that_does_not_suit_the_data_is_refused(
    rsnas, request, tmp_path, dataset, options, cause
):
    outcome = rsnas("train", request.getfixturevalue(dataset), *QUICK, *options, "-o", "run")
    assert outcome.code
    assert cause in outcome.stderr
    assert not (tmp_path / "run").exists()
