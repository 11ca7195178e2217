"""Inputs that are too large, corrupt or not what they claim to be."""

import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.helpers.builders import draw_houses, write_raster
from tests.helpers.processes import finish, start

GB = 10**9


def sparse_file(name, size):
    """A file of zeros that takes no room on the disk."""
    Path(name).touch()
    os.truncate(name, size)
    return name


def write_vrt(width, *types):
    bands = (f'<VRTRasterBand dataType="{t}" band="{n}"/>' for n, t in enumerate(types, 1))
    size = f'rasterXSize="{width}" rasterYSize="9"'
    Path("a.vrt").write_text(f"<VRTDataset {size}>{''.join(bands)}</VRTDataset>")
    return "a.vrt"


@pytest.mark.parametrize(
    ("width", "types", "cause"),
    [
        (1_000_001, ["Byte"], "1,000,000 a side"),
        (9, ["Byte"] * 513, "512 bands"),
        (9, ["CInt16"], "complex"),
        (9, ["Byte", "Float32"], "differ in type"),
    ],
)
def test_a_raster_of_an_unusable_size_or_type_is_refused(rsnas, width, types, cause):
    assert cause in rsnas("info", write_vrt(width, *types)).error


@pytest.mark.parametrize("name", ["a.vrt", "a.tif.aux.xml", "a.xml"])
def test_huge_xml_is_not_parsed(rsnas, name):
    write_raster(Path("a.tif"), draw_houses(9, 9, []))
    sparse_file(name, GB)
    error = rsnas("info", name if name == "a.vrt" else "a.tif").error
    assert error.startswith(f"{name}: is 1 GB, over the limit of 256 MB")


def test_huge_labels_class_files_models_and_documents_are_not_parsed(rsnas, town):
    def tile(*arguments):
        return rsnas("tile", town / "town.tif", "--labels", *arguments, "-o", "tiles").error

    assert "limit of 4 GB" in tile(sparse_file("a.geojson", 5 * GB))
    assert "limit of 1 MB" in tile(town / "houses.gpkg", "--classes", sparse_file("a.csv", GB))
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number in range(1001):
            archive.writestr(f"{number}.shp", "")
    assert "1000 members" in tile("a.zip")
    assert "limit of 2 GB" in rsnas("info", sparse_file("a.onnx", 3 * GB)).error
    assert "16 MB" in rsnas("info", sparse_file("a.json", GB)).error


def test_a_tiff_with_an_impossible_offset_gives_one_line_on_stderr():
    path = write_raster(Path("a.tif"), draw_houses(9, 9, []), bigtiff="yes")
    content = bytearray(path.read_bytes())
    content[8:16] = (2**62).to_bytes(8, "little")  # the offset of the first directory
    path.write_bytes(content)
    code, _, stderr = finish(start("info", path))
    assert (code, len(stderr.splitlines())) == (1, 1)


def _weight(model, name):
    return next(weight for weight in model.graph.initializer if weight.name == name)


def _weights_elsewhere(model, location="private.bin"):
    weight = _weight(model, "pick")
    Path("private.bin").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")


def _weights_at_an_absolute_path(model):
    _weights_elsewhere(model, str(Path("private.bin").absolute()))


def _constant_elsewhere(model):
    _weights_elsewhere(model)
    weight = _weight(model, "pick")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["pick"], value=weight))
    model.graph.initializer.remove(weight)


def _with_weight(name, value):
    def change(model):
        _weight(model, name).CopyFrom(numpy_helper.from_array(np.float32(value), name))

    return change


def _four_bands(model):
    _with_weight("pick", np.ones((2, 4, 1, 1)))(model)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 4


def _other_input(model):
    model.graph.input[0].name = model.graph.node[0].input[0] = "x"


def _no_sigmoid(model):
    model.graph.node[-1].op_type = "Identity"


def _foreign_operator(model):
    model.graph.node[-1].domain, model.graph.node[-1].op_type = "ai.onnx.contrib", "PyOp"
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))


def _fixed_size(model):
    for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_value = 16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_weights_elsewhere, "weights from other files"),
        (_weights_at_an_absolute_path, "weights from other files"),
        (_constant_elsewhere, "weights from other files"),
        (_four_bands, "takes 4 bands, not 3"),
        (_other_input, "does not turn 'image'"),
        (_with_weight("pick", np.ones((5, 3, 1, 1))), "shape (1, 5, 16, 16)"),
        (_with_weight("level", np.nan), "not probabilities"),
        (_no_sigmoid, "not probabilities"),
        (_foreign_operator, "PyOp"),
        (_fixed_size, "invalid dimensions"),
    ],
)
def test_a_model_that_is_not_what_its_card_says_is_refused(rsnas, stub, town, change, cause):
    model = onnx.load(stub)
    change(model)
    Path("m.onnx").write_bytes(model.SerializeToString())
    error = rsnas("segment", town / "town.tif", "-m", "m.onnx", "-o", "out").error
    assert error.startswith("m.onnx: ")
    assert cause in error
    assert not list(Path().glob("out/[!.]*"))


@pytest.mark.parametrize("name", ["m.onnx", "g.json"])
@pytest.mark.parametrize("content", [b"", b"\x80\x04cos\nsystem\n", b"[" * 100_000, None])
def test_a_corrupt_model_or_genotype_is_refused_by_name(rsnas, stub, name, content):
    Path(name).write_bytes(stub.read_bytes()[:500] if content is None else content)
    assert rsnas("info", name).error.startswith(f"{name}: not an ")
