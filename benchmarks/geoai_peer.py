"""Segment one scene with geoai, and print its wall-clock and CPU seconds after start-up.

`benchmarks.segment` runs this file in geoai's own environment, so it imports nothing of rsnas.
"""

import argparse
import contextlib
import sys
import time


def main() -> None:
    """Run geoai's sliding-window inference at its default settings."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", help="the image to segment")
    parser.add_argument("mask", help="the GeoTIFF to write")
    parser.add_argument("net", nargs="?", help="a TorchScript net, instead of geoai's default")
    arguments = parser.parse_args()

    # These are imported late, so that --help works in any environment.
    import segmentation_models_pytorch
    import torch
    from geoai.train import semantic_inference_on_geotiff

    if arguments.net:
        net = torch.jit.load(arguments.net)
    else:
        # This is geoai's default architecture. Untrained weights take as long as trained ones.
        net = segmentation_models_pytorch.Unet("resnet34", encoder_weights=None, classes=2)
    started = time.perf_counter()
    cpu_started = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        semantic_inference_on_geotiff(net.eval(), arguments.scene, arguments.mask, quiet=True)
    print(time.perf_counter() - started, time.process_time() - cpu_started)


if __name__ == "__main__":
    main()
