"""Measure the speed and memory of `rsnas segment`, and compare them with those of geoai.

It prints a line of JSON for each run, and then the ratios.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from torch import Tensor, nn

from benchmarks.common import RSNAS, argument_parser, time_command
from benchmarks.mosaics import make_mosaic
from rsnas.imagery.raster import RasterScene
from rsnas.inference.model import BUNDLED_MODEL, Model, predict_classes
from rsnas.training.onnx_weights import load_onnx
from rsnas.training.validation import Predictor

Row = dict[str, Any]

_RATES = ("mpx_per_s", "mpx_per_cpu_s")
_GEOAI_SCRIPT = Path(__file__).with_name("geoai_peer.py")
_GEOAI_BATCH_SHAPE = (4, 3, 512, 512)


def main() -> None:
    """Segment scenes of several sizes with the bundled model, and the first with geoai too."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the scenes are made and kept")
    parser.add_argument("--sides", type=int, nargs="+", default=[6144, 15_000], help="in pixels")
    parser.add_argument("--peer-python", type=Path, help="a Python that has geoai-py")
    parser.add_argument(
        "--peer-side", type=int, default=2048, help="the scene's side for geoai's default net"
    )
    arguments = parser.parse_args()
    folder = arguments.folder
    side = arguments.sides[0]

    ours, *_ = [_measure_rsnas(folder, each) for each in arguments.sides]
    ratios: Row = {"agreement_with_one_pass": _agreement_with_one_pass(folder, side)}
    if python := arguments.peer_python:
        peers = {
            "times_geoai_with_our_net": _measure_geoai(folder, python, side, has_our_net=True),
            "times_geoai_at_its_defaults": _measure_geoai(folder, python, arguments.peer_side),
        }
        for name, peer in peers.items():
            ratios[name] = {rate: ours[rate] / peer[rate] for rate in _RATES}
    print(json.dumps(ratios, indent=2))


def _measure_rsnas(folder: Path, side: int) -> Row:
    scene, truth = make_mosaic(folder, side, side)
    timing = time_command(*RSNAS, "segment", scene, "-o", folder / "out", "--overwrite")
    return _report(
        "rsnas",
        side,
        [timing.seconds, timing.cpu_seconds],
        peak_mb=timing.peak_mb,
        iou=_building_iou(Path(timing.record["mask"]), truth),
        polygons=timing.record["polygons"],
    )


def _measure_geoai(folder: Path, python: Path, side: int, *, has_our_net: bool = False) -> Row:
    """Run geoai with the bundled model's net, or else with its own default net.

    Its time leaves out its start-up, and it makes no polygons. Both favour it.
    """
    scene, truth = make_mosaic(folder, side, side)
    mask = folder / "geoai.tif"
    command = [python, _GEOAI_SCRIPT, scene, mask]
    if has_our_net:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(_GeoaiAdapter().eval(), torch.zeros(_GEOAI_BATCH_SHAPE))
            traced.save(str(folder / "net.pt"))
        command.append(folder / "net.pt")
    timing = time_command(*command)
    return _report(
        "geoai, our net" if has_our_net else "geoai, its default net, untrained",
        side,
        list(map(float, timing.stdout.split())),
        peak_mb=timing.peak_mb,
        iou=_building_iou(mask, truth) if has_our_net else None,
    )


def _report(tool: str, side: int, seconds: list[float], **figures: object) -> Row:
    """Print and return a row, from the wall-clock and the CPU `seconds`."""
    rates = {name: side**2 / 1e6 / each for name, each in zip(_RATES, seconds, strict=True)}
    row = {"tool": tool, "side": side, **rates, **figures}
    print(json.dumps(row), flush=True)
    return row


class _GeoaiAdapter(nn.Module):
    """The bundled net as geoai calls one: values in [0, 1] in, and a logit for each class out."""

    def __init__(self) -> None:
        super().__init__()
        net, _, card = load_onnx(BUNDLED_MODEL)
        self.predictor = Predictor(net, card)
        self.threshold_logit = torch.tensor(card.thresholds.building).logit().item()

    def forward(self, image: Tensor) -> Tensor:
        normalized = (image * 255 - self.predictor.mean) / self.predictor.std
        building = self.predictor.net(normalized)[:, :1]
        # geoai takes the argmax, so a constant background logit applies the threshold.
        background = torch.full_like(building, self.threshold_logit)
        return torch.cat([background, building], dim=1)


def _agreement_with_one_pass(folder: Path, side: int) -> float:
    """Return the fraction of a scene's mask that one pass of the net over all of it reproduces."""
    path = make_mosaic(folder, side, side).scene
    model = Model(BUNDLED_MODEL)
    with RasterScene(path) as scene:
        (probs,) = model.predict([scene.read(scene.grid.window)])
    with rasterio.open(folder / "out" / f"{path.stem}.mask.tif") as mask:
        return float((mask.read(1) == predict_classes(model.card, probs)).mean())


def _building_iou(mask: Path, truth: Path) -> float:
    intersection = 0
    union = 0
    with rasterio.open(mask) as predicted_raster, rasterio.open(truth) as true_raster:
        if predicted_raster.profile["tiled"]:
            windows = [window for _, window in predicted_raster.block_windows()]
        else:
            windows = [None]  # geoai's mask is in strips, and is read whole
        for window in windows:
            is_predicted = predicted_raster.read(1, window=window) == 1
            is_true = true_raster.read(1, window=window) == 1
            intersection += int(np.count_nonzero(is_predicted & is_true))
            union += int(np.count_nonzero(is_predicted | is_true))
    return intersection / union


if __name__ == "__main__":
    main()
