"""The speed and memory of rsnas segment, beside geoai and beside ONNX Runtime alone."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from torch import Tensor, nn

from benchmarks.common import RSNAS, bare_rates, plain_net_graph, timed
from benchmarks.mosaics import mosaic
from rsnas.imagery.raster import RasterScene
from rsnas.inference.model import BUNDLED_MODEL, Model, predict_classes
from rsnas.training.checkpoint import load_checkpoint
from rsnas.training.validation import Predictor

PEER = Path(__file__).with_name("geoai_peer.py")
SIZES = [(5_000, 5_000), (10_000, 10_000), (20_000, 20_000), (30_000, 30_000), (100_000, 2_000)]
TENTH_OF_LARGEST = (9_487, 9_487)


def building_iou(mask: Path, truth: Path) -> float:
    both = either = 0
    with rasterio.open(mask) as found, rasterio.open(truth) as true:
        for _, window in found.block_windows() if found.profile["tiled"] else [(0, None)]:
            one, other = found.read(1, window=window) == 1, true.read(1, window=window) == 1
            both += np.count_nonzero(one & other)
            either += np.count_nonzero(one | other)
    return both / either


def measure(folder: Path, size: tuple[int, int], *options: str) -> dict[str, Any]:
    scene, truth = mosaic(folder, *size)
    run = timed(*RSNAS, "segment", scene, "-o", folder / "out", "--overwrite", *options)
    row = {
        "scene": " ".join([scene.stem, *options]),
        "seconds": run.seconds,
        "mpx_per_s": size[0] * size[1] / 1e6 / run.seconds,
        "peak_mb": run.peak_megabytes,
        "iou": building_iou(Path(run.record["mask"]), truth),
        "polygons": run.record.get("polygons"),
    }
    print(json.dumps(row), flush=True)
    return row


def agreement_with_one_pass(folder: Path) -> float:
    scene, _ = mosaic(folder, *SIZES[0])
    model = Model(BUNDLED_MODEL)
    with RasterScene(scene) as source:
        whole = predict_classes(model.card, model.predict([source.read(source.grid.window)])[0])
    with rasterio.open(folder / "out" / f"{scene.stem}.mask.tif") as windowed:
        return float((windowed.read(1) == whole).mean())


class ForGeoai(nn.Module):
    """Our net as geoai calls one: values from 0 to 1 in, a logit for each class out."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        net, _, card = load_checkpoint(run)
        self.predictor = Predictor(net, card)
        self.threshold = torch.tensor(card.thresholds.building).logit().item()

    def forward(self, image: Tensor) -> Tensor:
        predictor = self.predictor
        building = predictor.net((image * 255 - predictor.mean) / predictor.std)[:, :1]
        return torch.cat([torch.full_like(building, self.threshold), building], dim=1)


def measure_geoai(folder: Path, python: Path, side: int, run: Path | None) -> dict[str, Any]:
    """Its rate leaves out its start-up and makes no polygons, both of which favour it."""
    scene, truth = mosaic(folder, side, side)
    net, mask = [], folder / "geoai.tif"
    if run:
        net = [folder / "net.pt"]
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(ForGeoai(run).eval(), torch.zeros(4, 3, 512, 512)).save(str(net[0]))
    done = timed(python, PEER, scene, mask, *net)
    row = {
        "scene": f"{scene.stem} geoai, {'our net' if run else 'its default net, untrained'}",
        "mpx_per_s": side**2 / 1e6 / float(done.stdout),
        "peak_mb": done.peak_megabytes,
        "iou": building_iou(mask, truth) if run else None,
    }
    print(json.dumps(row), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the scenes (5 GB), which are kept")
    parser.add_argument("--peer-python", type=Path, help="of an environment with geoai-py")
    parser.add_argument("--run", type=Path, help="the bundled model's run, for geoai to run too")
    parser.add_argument("--peer-side", type=int, default=10_000, help="for geoai's default net")
    parser.add_argument("--quick", action="store_true", help="no scene over 20,000 px")
    arguments = parser.parse_args()
    folder, peer = arguments.folder, arguments.peer_python

    sizes = SIZES[:3] if arguments.quick else (*SIZES, TENTH_OF_LARGEST)
    rows = {size: measure(folder, size) for size in sizes}
    ours, plain = bare_rates(BUNDLED_MODEL.read_bytes(), plain_net_graph())
    mask_only = measure(folder, SIZES[2], "--no-polygons")
    one_tile = min(measure(folder, (512, 512))["seconds"] for _ in range(3))
    peaks = [row["peak_mb"] for row in rows.values()]
    ratios = {
        "bare_mpx_per_s": {"bundled": ours, "plain": plain},
        "share_of_bare_plain_with_polygons": rows[SIZES[2]]["mpx_per_s"] / plain,
        "share_of_bare_plain_mask_only": mask_only["mpx_per_s"] / plain,
        "largest_over_smallest_peak": max(peaks) / min(peaks),
        "agreement_with_one_pass": agreement_with_one_pass(folder),
    }
    if not arguments.quick:
        tenth, largest = (rows[size]["mpx_per_s"] for size in (TENTH_OF_LARGEST, SIZES[3]))
        ratios["time_per_pixel_at_ten_times"] = tenth / largest
    if peer:
        importing = min(timed(peer, "-c", "import geoai.train").seconds for _ in range(2))
        ratios |= {
            "geoai_import_seconds": importing,
            "tile_over_geoai_import": one_tile / importing,
        }
        rate = rows[SIZES[1]]["mpx_per_s"]
        if arguments.run:
            same_net = measure_geoai(folder, peer, SIZES[1][0], arguments.run)
            ratios["times_geoai_with_our_net"] = rate / same_net["mpx_per_s"]
        default_net = measure_geoai(folder, peer, arguments.peer_side, None)
        ratios["times_geoai_at_its_defaults"] = rate / default_net["mpx_per_s"]
    print(json.dumps(ratios, indent=2))


if __name__ == "__main__":
    main()
