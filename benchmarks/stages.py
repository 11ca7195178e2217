"""Time each stage of `rsnas segment` beside its floor, in milliseconds of one core per megapixel.

A stage's floor is the one library call that it cannot do without. The stages run one after the
other, and each time is CPU time, divided by the valid pixels of the scene's own grid.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray

from benchmarks.common import argument_parser
from benchmarks.gaofen import make_package
from benchmarks.mosaics import make_mosaic, make_town
from rsnas.card import IGNORE_INDEX
from rsnas.config.groups import OrthoOptions, PolygonOptions
from rsnas.imagery.geotiff import BLOCK_SIZE, CLASS_DEFLATE_LEVEL
from rsnas.imagery.open import open_scene
from rsnas.imagery.preprocess import preprocess_scene
from rsnas.imagery.raster import limit_gdal_cache, open_raster
from rsnas.imagery.scene import Patch, Scene
from rsnas.inference.byte_graph import to_byte_graph
from rsnas.inference.model import BUNDLED_MODEL, Model, OutputSpec
from rsnas.inference.outputs import OutputWriter
from rsnas.inference.session import Session
from rsnas.inference.sliding_window import WINDOW_SIZE, Region, WindowPrediction, predict_windows
from rsnas.polygonize.labeling import label_components

# CPU seconds, by the name of a stage or of a floor.
Costs = dict[str, float]

_READING = "Reading, preprocessing and resampling"
_MODEL = "The model, with halos"
_STAGES = {
    _READING: "Decoding",
    _MODEL: "The net",
    "Polygons": "Labelling components",
    "The mask": "Compressing",
}
_SCENE_SIDE = 6_144
_TOWN_SIDE = 3_072
_PACKAGE_SCALE = 0.25


class _TimedModel(Model):
    """A model that adds up the CPU seconds of its predictions."""

    seconds = 0.0

    def predict(self, patches: Sequence[Patch], batch_size: int = 1) -> list[NDArray[np.uint8]]:
        started = time.thread_time()
        predictions = super().predict(patches, batch_size)
        self.seconds += time.thread_time() - started
        return predictions


def main() -> None:
    """Print a Markdown table, in which each cell has a stage's time and then its floor."""
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where the inputs are made and kept")
    parser.add_argument("--scale", type=float, default=1.0, help="scale the inputs' sides")
    arguments = parser.parse_args()
    folder = arguments.folder
    side = round(_SCENE_SIDE * arguments.scale)
    scene = make_mosaic(folder, side, side).scene
    town = make_town(folder, round(_TOWN_SIDE * arguments.scale))
    package, dem = make_package(folder, _PACKAGE_SCALE * arguments.scale)
    cv2.setNumThreads(1)
    columns = {
        "A scene": _measure(scene, [scene]),
        "A dense town": _measure(town, [town]),
        "Raw GF-2": _measure(package, list(package.glob("*.tiff")), dem=dem),
    }
    print(f"| Stage | Floor | {' | '.join(columns)} |")
    print("|---" * (2 + len(columns)) + "|")
    for stage, floor in _STAGES.items():
        cells = [f"{costs[stage]:.1f} / {costs[floor]:.1f}" for costs in columns.values()]
        print(f"| {stage} | {floor} | {' | '.join(cells)} |")


def _measure(path: Path, rasters: Sequence[Path], dem: Path | None = None) -> Costs:
    """Return the milliseconds per megapixel of each stage and floor."""
    costs: Costs = {}
    model = _TimedModel(BUNDLED_MODEL)
    card = model.card
    with open_scene(path, OrthoOptions(dem=dem)) as scene, limit_gdal_cache(scene, 2 * WINDOW_SIZE):
        model_input = preprocess_scene(scene, card.imagery)
        region = Region(scene.grid, model_input.grid)
        windows = region.windows(card, region.native_window_size(card))
        model.predict([model_input.blank(windows[0].padded)])  # a warm-up
        model.seconds = 0
        with _timed(costs, _READING):
            predictions = list(
                predict_windows(
                    model, scene, model_input, region=region, windows=windows, threads=1
                )
            )
        costs[_MODEL] = model.seconds
        costs[_READING] -= model.seconds
        _measure_outputs(costs, model, region, predictions)
        _measure_floors(costs, scene, rasters, predictions)
    pixels = sum(np.count_nonzero(each.mask != IGNORE_INDEX) for each in predictions)
    return {name: float(seconds * 1e9 / pixels) for name, seconds in costs.items()}


def _measure_outputs(
    costs: Costs, model: Model, region: Region, predictions: Sequence[WindowPrediction]
) -> None:
    spec = OutputSpec(model.card.kind, model.card.classes, model.card.thresholds)
    for stage, field, name in (("Polygons", "vectors", "a.gpkg"), ("The mask", "mask", "a.tif")):
        with tempfile.TemporaryDirectory() as folder, _timed(costs, stage), ExitStack() as files:
            outputs = OutputWriter(
                {field: Path(folder, name)},
                region,
                spec,
                options=PolygonOptions(),
                open_files=files,
                resolution=None,
                place_zones=None,
            )
            for prediction in predictions:
                outputs.add(prediction)
            outputs.finish()


def _measure_floors(
    costs: Costs, scene: Scene, rasters: Sequence[Path], predictions: Sequence[WindowPrediction]
) -> None:
    with _timed(costs, "Decoding"):
        for path in rasters:
            with open_raster(path) as raster:
                for top in range(0, raster.height, BLOCK_SIZE):
                    raster.read(window=((top, top + BLOCK_SIZE), (0, raster.width)))

    graph = to_byte_graph(BUNDLED_MODEL.read_bytes())
    assert graph
    model_pixels = sum(np.count_nonzero(each.patch.valid) for each in predictions)
    costs["The net"] = Session(graph).latency(3, WINDOW_SIZE, np.uint8) * model_pixels / 1e9

    with _timed(costs, "Labelling components"):
        for prediction in predictions:
            label_components(prediction.probs[0] > 127)

    grid = scene.grid
    profile = {"width": grid.width, "height": grid.height, "transform": grid.transform}
    profile |= {"tiled": True, "blockxsize": BLOCK_SIZE, "blockysize": BLOCK_SIZE}
    profile |= {"compress": "deflate", "zlevel": CLASS_DEFLATE_LEVEL}
    with (
        _timed(costs, "Compressing"),
        rasterio.MemoryFile() as memory,
        memory.open("GTiff", count=1, dtype="uint8", **profile) as mask,
    ):
        for prediction in predictions:
            mask.write(prediction.mask, 1, window=prediction.native.for_rasterio())


@contextmanager
def _timed(costs: Costs, name: str) -> Iterator[None]:
    started = time.process_time()
    yield
    costs[name] = time.process_time() - started


if __name__ == "__main__":
    main()
