"""Compare the latency of DenseASPP and of the pruned Attention DenseASPP in ONNX Runtime.

It times the heads alone and the whole nets, in milliseconds of one core for a 512 px image.
"""

import json
from collections.abc import Callable

import numpy as np
from torch import nn

from benchmarks.common import argument_parser
from rsnas.export.onnx import to_onnx
from rsnas.inference.session import Session
from rsnas.nets.denseaspp import DenseHead
from rsnas.nets.registry import NAMED, build_net
from rsnas.nets.spec import ArchSpec

_ARCHITECTURES = ("denseaspp", "attention-denseaspp")
_IMAGE_SIZE = 512
_BANDS = 3
_CLASSES = 5
# A head gets a feature map of this many channels, at 1/8 of the image's resolution.
_HEAD_CHANNELS = 512
_OUTPUT_STRIDE = 8
_ROUNDS = 7


def main() -> None:
    """Print both latencies and their ratio, for the head and for the whole net."""
    argument_parser(__doc__).parse_args()
    results = {
        "head": _compare(_pruned_head, _HEAD_CHANNELS, _IMAGE_SIZE // _OUTPUT_STRIDE),
        "whole": _compare(_pruned_net, _BANDS, _IMAGE_SIZE),
    }
    print(json.dumps(results, indent=2))


def _compare(build: Callable[[str], nn.Module], channels: int, side: int) -> dict[str, float]:
    graphs = [to_onnx(build(name), channels).SerializeToString() for name in _ARCHITECTURES]
    sessions = [Session(graph) for graph in graphs]
    ms_per_mpx = [[session.latency(channels, side) for session in sessions] for _ in range(_ROUNDS)]
    original, pruned = np.median(ms_per_mpx, axis=0) * side**2 / 1e6
    return {"original_ms": original, "pruned_ms": pruned, "ratio": original / pruned}


def _pruned_head(name: str) -> nn.Module:
    spec = NAMED[name]
    assert isinstance(spec, ArchSpec) and spec.head
    head = DenseHead(spec.head.model_copy(update={"inputs": _HEAD_CHANNELS}), _CLASSES)
    head.prune(1)
    return head.condensed()


def _pruned_net(name: str) -> nn.Module:
    net = build_net(NAMED[name], _BANDS, _CLASSES)
    net.set_progress(1)
    return net.for_inference().eval()


if __name__ == "__main__":
    main()
