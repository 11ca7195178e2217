"""Attention DenseASPP against DenseASPP in ONNX Runtime: the heads alone, and the whole nets."""

import json

import numpy as np

from rsnas.export.onnx import to_onnx
from rsnas.inference.session import Session
from rsnas.nets.denseaspp import DenseHead
from rsnas.nets.factory import build_net
from rsnas.nets.registry import NAMED

_CHANNELS, _SIDE, _CLASSES, _ROUNDS = 512, 512, 5, 7


def head(name: str) -> Session:
    net = DenseHead(NAMED[name].head.model_copy(update={"inputs": _CHANNELS}), _CLASSES)
    net.prune(1)
    return Session(to_onnx(net.condensed(), _CHANNELS).SerializeToString())


def whole(name: str) -> Session:
    net = build_net(NAMED[name], 3, _CLASSES)
    net.set_progress(1)
    return Session(to_onnx(net.for_inference().eval(), 3).SerializeToString())


def main() -> None:
    results = {}
    for build, bands, side in ((head, _CHANNELS, _SIDE // 8), (whole, 3, _SIDE)):
        sessions = [build(name) for name in ("denseaspp", "attention-denseaspp")]
        rounds = [[session.latency(bands, side) for session in sessions] for _ in range(_ROUNDS)]
        original, pruned = np.median(rounds, axis=0) * side**2 / 1e6
        figures = {"original_ms": original, "pruned_ms": pruned, "ratio": original / pruned}
        results[build.__name__] = figures
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
