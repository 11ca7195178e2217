"""Compare the speed and memory of `rsnas segment` with geoai, and with ONNX Runtime alone.

It prints a line of JSON for each scene, and then the ratios.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from torch import Tensor, nn

from benchmarks.common import RSNAS, argument_parser, net_throughputs, time_command
from benchmarks.mosaics import make_mosaic
from benchmarks.plain_net import plain_net_graph
from rsnas.imagery.raster import RasterScene
from rsnas.inference.model import BUNDLED_MODEL, Model, predict_classes
from rsnas.training.checkpoint import load_checkpoint
from rsnas.training.validation import Predictor

Size = tuple[int, int]
Row = dict[str, Any]

# The width and height of each scene in pixels.
_ONE_TILE = (512, 512)
_SMALL = (5_000, 5_000)
_MEDIUM = (10_000, 10_000)
_LARGE = (20_000, 20_000)
_LARGEST = (30_000, 30_000)
_STRIP = (100_000, 2_000)
_TENTH_OF_LARGEST = (9_487, 9_487)

_GEOAI_SCRIPT = Path(__file__).with_name("geoai_peer.py")
_GEOAI_BATCH_SHAPE = (4, 3, 512, 512)


def main() -> None:
    """Segment scenes of several sizes with the bundled model."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the scenes (5 GB) are made and kept")
    parser.add_argument("--peer-python", type=Path, help="a Python that has geoai-py")
    parser.add_argument("--run", type=Path, help="the bundled model's run, for geoai to use too")
    parser.add_argument(
        "--peer-side", type=int, default=10_000, help="the scene's side for geoai's default net"
    )
    parser.add_argument("--quick", action="store_true", help="skip the scenes over 20,000 px")
    arguments = parser.parse_args()
    folder = arguments.folder

    sizes = [_SMALL, _MEDIUM, _LARGE]
    if not arguments.quick:
        sizes += [_LARGEST, _STRIP, _TENTH_OF_LARGEST]
    rows = {size: _measure_rsnas(folder, size) for size in sizes}
    rates = {size: row["mpx_per_s"] for size, row in rows.items()}
    peaks = [row["peak_mb"] for row in rows.values()]
    bundled_rate, plain_rate = net_throughputs(BUNDLED_MODEL.read_bytes(), plain_net_graph())
    mask_only_rate = _measure_rsnas(folder, _LARGE, "--no-polygons")["mpx_per_s"]
    tile_seconds = min(_measure_rsnas(folder, _ONE_TILE)["seconds"] for _ in range(3))

    ratios = {
        "net_alone_mpx_per_s": {"bundled": bundled_rate, "plain": plain_rate},
        "with_polygons_over_plain_net": rates[_LARGE] / plain_rate,
        "mask_only_over_plain_net": mask_only_rate / plain_rate,
        "largest_over_smallest_peak": max(peaks) / min(peaks),
        "agreement_with_one_pass": _agreement_with_one_pass(folder, _SMALL),
    }
    if not arguments.quick:
        ratios["time_per_pixel_at_ten_times"] = rates[_TENTH_OF_LARGEST] / rates[_LARGEST]
    if python := arguments.peer_python:
        imports = [time_command(python, "-c", "import geoai.train") for _ in range(2)]
        import_seconds = min(timing.seconds for timing in imports)
        ratios["geoai_import_seconds"] = import_seconds
        ratios["tile_over_geoai_import"] = tile_seconds / import_seconds
        if arguments.run:
            row = _measure_geoai(folder, python, _MEDIUM, run=arguments.run)
            ratios["times_geoai_with_our_net"] = rates[_MEDIUM] / row["mpx_per_s"]
        row = _measure_geoai(folder, python, (arguments.peer_side, arguments.peer_side), run=None)
        ratios["times_geoai_at_its_defaults"] = rates[_MEDIUM] / row["mpx_per_s"]
    print(json.dumps(ratios, indent=2))


def _measure_rsnas(folder: Path, size: Size, *options: str) -> Row:
    scene, truth = make_mosaic(folder, *size)
    timing = time_command(*RSNAS, "segment", scene, "-o", folder / "out", "--overwrite", *options)
    row = {
        "scene": " ".join([scene.stem, *options]),
        "seconds": timing.seconds,
        "mpx_per_s": _megapixels(size) / timing.seconds,
        "peak_mb": timing.peak_mb,
        "iou": _building_iou(Path(timing.record["mask"]), truth),
        "polygons": timing.record.get("polygons"),
    }
    print(json.dumps(row), flush=True)
    return row


def _measure_geoai(folder: Path, python: Path, size: Size, *, run: Path | None) -> Row:
    """Run geoai with the net of `run`, or else with its own default net.

    Its time leaves out its start-up, and it makes no polygons. Both favour it.
    """
    scene, truth = make_mosaic(folder, *size)
    mask = folder / "geoai.tif"
    command = [python, _GEOAI_SCRIPT, scene, mask]
    if run:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(_GeoaiAdapter(run).eval(), torch.zeros(_GEOAI_BATCH_SHAPE))
            traced.save(str(folder / "net.pt"))
        command.append(folder / "net.pt")
    timing = time_command(*command)
    net = "our net" if run else "its default net, untrained"
    row = {
        "scene": f"{scene.stem} geoai, {net}",
        "mpx_per_s": _megapixels(size) / float(timing.stdout),
        "peak_mb": timing.peak_mb,
        "iou": _building_iou(mask, truth) if run else None,
    }
    print(json.dumps(row), flush=True)
    return row


class _GeoaiAdapter(nn.Module):
    """A trained net as geoai calls one: values in [0, 1] in, and a logit for each class out."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        net, _, card = load_checkpoint(run)
        self.predictor = Predictor(net, card)
        self.threshold_logit = torch.tensor(card.thresholds.building).logit().item()

    def forward(self, image: Tensor) -> Tensor:
        normalized = (image * 255 - self.predictor.mean) / self.predictor.std
        building = self.predictor.net(normalized)[:, :1]
        # geoai takes the argmax, so a constant background logit applies the threshold.
        background = torch.full_like(building, self.threshold_logit)
        return torch.cat([background, building], dim=1)


def _agreement_with_one_pass(folder: Path, size: Size) -> float:
    """Return the fraction of a scene's mask that one pass of the net over all of it reproduces."""
    path = make_mosaic(folder, *size).scene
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


def _megapixels(size: Size) -> float:
    width, height = size
    return width * height / 1e6


if __name__ == "__main__":
    main()
