"""Compare torch's tracing ONNX exporter, which rsnas uses, with the one built on `torch.export`.

It gives the CPU seconds of an export, and the milliseconds per Mpx of its graph in fp32 and in
int8. The newer exporter needs `pip install onnxscript`.
"""

import json
import time
from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks.common import argument_parser
from rsnas.export.onnx import to_onnx
from rsnas.export.quantize import to_int8
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME, Session
from rsnas.models import BUILDINGS
from rsnas.training.onnx_weights import load_onnx
from rsnas.training.validation import Predictor

_BANDS = 3
_SIDE = 128
_ROUNDS = 5

Exporter = Callable[[nn.Module, int], onnx.ModelProto]


def main() -> None:
    """Print a line for each exporter, on the default model's net."""
    argument_parser(__doc__).parse_args()
    net, _, card = load_onnx(BUILDINGS.path)
    predictor = Predictor(net.for_inference(), card)
    images = np.random.default_rng(0).uniform(0, 255, (1, _BANDS, _SIDE, _SIDE)).astype(np.float32)
    exporters: dict[str, Exporter] = {"tracing": to_onnx, "torch.export": _with_torch_export}
    for name, export in exporters.items():
        _, first = _timed(export, predictor)
        graph, again = _timed(export, predictor)
        figures = {
            "first_export_s": first,
            "next_export_s": again,
            "fp32_ms_per_mpx": _latency(graph),
            "int8_ms_per_mpx": _latency(to_int8(graph, card, images)),
        }
        print(json.dumps({"exporter": name} | {k: round(v, 2) for k, v in figures.items()}))


def _with_torch_export(net: nn.Module, bands: int) -> onnx.ModelProto:
    program = torch.onnx.export(
        net,
        (torch.zeros(2, bands, _SIDE, 2 * _SIDE),),
        input_names=[INPUT_NAME],
        output_names=[OUTPUT_NAME],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        verbose=False,
    )
    assert program
    return program.model_proto


def _timed(export: Exporter, net: nn.Module) -> tuple[onnx.ModelProto, float]:
    started = time.process_time()
    graph = export(net, _BANDS)
    return graph, time.process_time() - started


def _latency(graph: onnx.ModelProto) -> float:
    session = Session(graph.SerializeToString())
    return min(session.latency(_BANDS) for _ in range(_ROUNDS))


if __name__ == "__main__":
    main()
