"""Run geoai on one scene. This runs in geoai's own environment, and prints the seconds taken.

Usage: geoai_peer.py SCENE MASK [NET.pt]
"""

import contextlib
import sys
import time

import segmentation_models_pytorch
import torch
from geoai.train import semantic_inference_on_geotiff


def main(scene: str, mask: str, net: str | None = None) -> None:
    if net:
        model = torch.jit.load(net)
    else:
        # Its default architecture. Untrained weights take the same time as trained ones.
        model = segmentation_models_pytorch.Unet("resnet34", encoder_weights=None, classes=2)
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        semantic_inference_on_geotiff(model.eval(), scene, mask, quiet=True)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
