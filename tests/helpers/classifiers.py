"""A stub classifier with known predictions, and images for it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from rsnas.card import ImagerySpec, ModelCard, ValueRange
from rsnas.datasets.classes import classes_from_names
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
# The softmax temperature, in squared distance between colours.
_TEMPERATURE = 10_000


def expected_probs(mean):
    """Return the probabilities, by class name, that `stub_classifier` gives a mean colour."""
    squared_distances = np.square(np.subtract(list(COLORS.values()), mean)).sum(axis=1)
    weights = np.exp(-squared_distances / _TEMPERATURE)
    return dict(zip(COLORS, weights / weights.sum(), strict=True))


def stub_classifier(path, names=tuple(COLORS), pixel_size=(0.5, 0.5), scale=1, bits=8):
    """Write a model that predicts the one of `COLORS` that is nearest to an image's mean.

    The colours are multiplied by `scale`. Nodata counts as grey.
    """
    values = ValueRange(bits=bits, low=(20 * scale,) * 3, high=(240 * scale,) * 3)
    card = ModelCard(
        task="classification",
        kind="cover",
        classes=classes_from_names(names),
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
        "weights": 2 * colors.T / scale / _TEMPERATURE,
        "bias": -np.square(colors).sum(1) / _TEMPERATURE,
    }
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["mean"]),
        helper.make_node("Gemm", ["mean", "weights", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 3, 16, 16])
    probs = helper.make_tensor_value_info(
        "probabilities", onnx.TensorProto.FLOAT, ["n", len(names)]
    )
    weights = [numpy_helper.from_array(v.astype(np.float32), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "stub", inputs=[image], outputs=[probs], initializer=weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"rsnas": card.to_json()})
    onnx.save(model, path)
    return path


def painted(names, side=32):
    """Return pixels of shape (3, H, W), with a square for each colour name in a list of rows."""
    squares = np.array([[COLORS[name] for name in row] for row in names], np.uint8)
    return squares.transpose(2, 0, 1).repeat(side, 1).repeat(side, 2)


def write_picture(path, color, size=(32, 32), mode="RGB"):
    """Write an image of one colour, which is a name from `COLORS` or an RGB tuple."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", size, COLORS.get(color, color))
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(path)
    return path
