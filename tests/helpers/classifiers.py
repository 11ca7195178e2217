"""A classifier with known answers, and images for it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from rsnas.card import ImagerySpec, ModelCard, ValueRange
from rsnas.datasets.classes import colored
from tests.helpers.builders import RGB

COLORS = {
    "blue": (30, 30, 200),
    "dark": (20, 20, 20),
    "green": (30, 200, 30),
    "grey": (120, 120, 120),
    "red": (200, 30, 30),
    "white": (240, 240, 240),
    "yellow": (200, 200, 30),
}
_SOFTNESS = 10_000


def chances_of(mean):
    """What `stub_classifier` says of an image with this mean colour."""
    weights = np.exp(-np.square(np.subtract(list(COLORS.values()), mean)).sum(1) / _SOFTNESS)
    return dict(zip(COLORS, weights / weights.sum(), strict=True))


def stub_classifier(path, names=tuple(COLORS), pixel_size=(0.5, 0.5), scale=1, bits=8):
    """The class of the colour nearest to the image's mean, both times `scale`. Nodata is grey."""
    values = ValueRange(bits=bits, low=(20 * scale,) * 3, high=(240 * scale,) * 3)
    card = ModelCard(
        task="classification",
        kind="cover",
        classes=colored(names),
        imagery=ImagerySpec(bands=RGB, values=values, pixel_size=pixel_size),
        mean=(120 * scale,) * 3,
        std=(1,) * 3,
        size_multiple=1,
        image_size=32,
        input_size=16,
        outputs=names,
        parameters=0,
    )
    colors = np.array(list(COLORS.values()), float)
    constants = {
        "weights": 2 * colors.T / scale / _SOFTNESS,
        "bias": -np.square(colors).sum(1) / _SOFTNESS,
    }
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["mean"]),
        helper.make_node("Gemm", ["mean", "weights", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    tensors = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("image", ["n", 3, 16, 16]), ("probabilities", ["n", len(names)]))
    ]
    weights = [numpy_helper.from_array(v.astype(np.float32), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "stub", *tensors, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"rsnas": card.to_json()})
    onnx.save(model, path)
    return path


def painted(names, side=32):
    """Bands by rows by columns: a square for each name in a list of rows."""
    squares = np.array([[COLORS[name] for name in row] for row in names], np.uint8)
    return squares.transpose(2, 0, 1).repeat(side, 1).repeat(side, 2)


def write_picture(path, color, size=(32, 32), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", size, COLORS.get(color, color))
    (image.quantize() if mode == "P" else image.convert(mode)).save(path)
    return path
