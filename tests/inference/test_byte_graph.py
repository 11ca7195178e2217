"""The graph that is rewritten for bytes gives exactly what the stored one does."""

import numpy as np
import onnx

from rsnas.imagery.scene import Patch
from rsnas.inference import model as model_module
from rsnas.inference.byte_graph import to_byte_graph
from rsnas.inference.model import BUNDLED_MODEL, Model, fill_and_pad, quantize
from tests.helpers.builders import draw_houses, street_plan, stub_model


def test_the_default_model_predicts_the_same_bytes(monkeypatch):
    monkeypatch.setattr(model_module, "_MIN_BYTE_GRAPH_PIXELS", 0)
    random = np.random.default_rng(0)
    pixels = draw_houses(150, 203, street_plan(150, 203)) // 2
    valid = np.ones((150, 203), bool)
    valid[20:60, :50] = False
    patches = [
        Patch(pixels + random.integers(0, noise, pixels.shape, np.uint8), valid)
        for noise in (9, 99)
    ]
    model = Model(BUNDLED_MODEL)
    expected = quantize(model.run(fill_and_pad(patches, model.card)))[..., :150, :203]
    monkeypatch.setattr(model._session, "run", None)

    assert np.array_equal(model.predict(patches), expected)
    assert len(np.unique(expected)) > 10


def test_the_default_model_matches_every_pattern():
    graph = onnx.load_from_string(to_byte_graph(BUNDLED_MODEL.read_bytes())).graph
    assert "Resize" not in {node.op_type for node in graph.node}
    assert not any(tensor.dims[1:] == [3, 4, 4] for tensor in graph.initializer)
    assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8


def test_a_float_model_is_left_alone(tmp_path):
    assert to_byte_graph(stub_model(tmp_path / "stub.onnx").read_bytes()) is None
