"""A model in the form that the QGIS plugin Deepness loads."""

import json
import math

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rsnas.card import ModelCard
from rsnas.inference.session import OUTPUT_NAME

_TILE, _MAX_OVERLAP = 512, 50


def for_deepness(graph: bytes, card: ModelCard) -> bytes:
    """Square tiles of one size in, a probability for each class out, and the plugin's own keys."""
    model, side = onnx.load_from_string(graph), card.window or _TILE
    if card.kind == "buildings":
        _add_background(model.graph, card.thresholds.building)
    for tensor in (model.graph.input[0], model.graph.output[0]):
        for dimension in tensor.type.tensor_type.shape.dim[2:]:
            dimension.dim_value = side
    bands = len(card.mean)
    keys = {
        "model_type": "Segmentor",
        "class_names": {number: label.name for number, label in enumerate(card.classes)},
        "tile_size": side,  # the plugin reads this one, and documents the next
        "tiles_size": side,
        "tiles_overlap": min(math.ceil(200 * card.halo / side), _MAX_OVERLAP),
        # The plugin divides by 255 first, and the graph wants raw values.
        "standardization_mean": [0] * bands,
        "standardization_std": [1 / 255] * bands,
    }
    if sizes := card.imagery.pixel_size:
        keys["resolution"] = round(100 * math.sqrt(sizes[0] * sizes[1]), 1)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in keys.items()})
    model.doc_string = card.description
    return model.SerializeToString()


def _add_background(graph: onnx.GraphProto, threshold: float) -> None:
    """Building and outline become background and building, which are equal at the threshold."""
    for node in graph.node:
        node.output[:] = ["own" if name == OUTPUT_NAME else name for name in node.output]
    constants: dict[str, NDArray[np.generic]] = {
        "odds_weights": np.array([-threshold, 0, 1 - threshold, 0], np.float32).reshape(2, 2, 1, 1),
        "odds_bias": np.array([threshold, 0], np.float32),
        "class_axis": np.array([1], np.int64),
    }
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    graph.node.extend(
        [
            helper.make_node("Conv", ["own", "odds_weights", "odds_bias"], ["odds"]),
            helper.make_node("ReduceSum", ["odds", "class_axis"], ["odds_total"]),
            helper.make_node("Div", ["odds", "odds_total"], [OUTPUT_NAME]),
        ]
    )
