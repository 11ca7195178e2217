"""Rewrite an exported segmenter for Deepness, a QGIS plugin that runs ONNX models."""

import json
import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rsnas.card import ModelCard
from rsnas.inference.precision import to_fp32
from rsnas.inference.session import OUTPUT_NAME

_TILE_SIZE = 512
_MAX_OVERLAP_PERCENT = 50
# The name that the model's own output takes when nodes are added after it.
_INNER_OUTPUT = "own"


def for_deepness(graph: bytes, card: ModelCard) -> bytes:
    """Return the model as the plugin needs it.

    It takes square tiles of one size, gives a probability for each class, and has the plugin's
    metadata in place of the model card.
    """
    model = to_fp32(onnx.load_from_string(graph))
    tile_size = card.window or _TILE_SIZE
    if card.kind == "buildings":
        _add_background_class(model.graph, card.thresholds.building)
    for tensor in (model.graph.input[0], model.graph.output[0]):
        for dimension in tensor.type.tensor_type.shape.dim[2:]:
            dimension.dim_value = tile_size
    metadata = _plugin_metadata(card, tile_size)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    model.doc_string = card.description
    return model.SerializeToString()


def _plugin_metadata(card: ModelCard, tile_size: int) -> dict[str, Any]:
    bands = len(card.mean)
    overlap_percent = math.ceil(100 * 2 * card.halo / tile_size)
    metadata = {
        "model_type": "Segmentor",
        "class_names": {index: label.name for index, label in enumerate(card.classes)},
        # The plugin reads the first of these keys, and documents the second.
        "tile_size": tile_size,
        "tiles_size": tile_size,
        "tiles_overlap": min(overlap_percent, _MAX_OVERLAP_PERCENT),
        # By default the plugin zeroes unsure pixels, and blurs the mask over 9 pixels.
        "seg_thresh": 0,
        "seg_small_segment": 0,
        # The plugin divides by 255 first, and the graph wants raw values.
        "standardization_mean": [0] * bands,
        "standardization_std": [1 / 255] * bands,
    }
    if card.imagery.pixel_size:
        finest, coarsest = card.imagery.pixel_size
        centimeters = 100 * math.sqrt(finest * coarsest)
        metadata["resolution"] = round(centimeters, 1)
    return metadata


def _add_background_class(graph: onnx.GraphProto, threshold: float) -> None:
    """Turn the outputs (building, outline) into (background, building).

    The plugin takes the argmax, so the two must be equal at the threshold t. For a building
    probability p they are t (1 - p) and (1 - t) p, divided by their sum.
    """
    for node in graph.node:
        node.output[:] = [_INNER_OUTPUT if name == OUTPUT_NAME else name for name in node.output]
    weights = np.array([[-threshold, 0], [1 - threshold, 0]], np.float32)
    constants: dict[str, NDArray[np.generic]] = {
        "odds_weights": weights.reshape(2, 2, 1, 1),
        "odds_bias": np.array([threshold, 0], np.float32),
        "class_axis": np.array([1], np.int64),
    }
    for name, array in constants.items():
        graph.initializer.append(numpy_helper.from_array(array, name))
    graph.node.extend(
        [
            helper.make_node("Conv", [_INNER_OUTPUT, "odds_weights", "odds_bias"], ["odds"]),
            helper.make_node("ReduceSum", ["odds", "class_axis"], ["odds_total"]),
            helper.make_node("Div", ["odds", "odds_total"], [OUTPUT_NAME]),
        ]
    )
