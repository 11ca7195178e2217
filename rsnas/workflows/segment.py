"""Scenes to masks and polygons."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rsnas.batch import Record, run_batch
from rsnas.files import OutputGuard, stem
from rsnas.footprints.layers import layer_files
from rsnas.footprints.style import FORMATS, FootprintStyle
from rsnas.imagery.fitting import BandChoice, fit_scene
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.options import SceneOptions
from rsnas.imagery.raster import bounded_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.model import BUNDLED_MODEL, Model
from rsnas.inference.outputs import write_outputs
from rsnas.inference.region import WINDOW_SIZE, Region
from rsnas.inference.windows import predict_windows
from rsnas.parallel import available_cores
from rsnas.progress import Progress, silent
from rsnas.workflows.scenes import (
    MASK_ENDING,
    PREVIEW_ENDING,
    PROBABILITY_ENDING,
    AreaOfInterest,
    find_scenes,
    open_input,
)

MOSAIC = Path("mosaic")


@dataclass(frozen=True)
class SegmentOptions:
    scene: SceneOptions = field(default_factory=SceneOptions)
    bands: BandChoice | None = None
    resolution: float | None = None  # of images without georeferencing
    area: Path | None = None
    mosaic: bool = False
    polygons: bool | None = None  # None: for building models only
    vector_format: str = "gpkg"
    style: FootprintStyle = field(default_factory=FootprintStyle)
    probabilities: bool = False
    preview: bool = False
    turns: bool = False
    device: str = "auto"
    threads: int | None = None


def segment(
    inputs: Iterable[Path],
    output: Path,
    model: Path | None = None,
    options: SegmentOptions = SegmentOptions(),
    overwrite: bool = False,
    progress: Progress = silent,
) -> Iterator[Record]:
    """Yield a record as each scene's files appear in `output`. No model means the bundled one."""
    loaded = Model(model or BUNDLED_MODEL, options.device, options.turns)
    paths = list(find_scenes(inputs, output))
    guard = OutputGuard(overwrite, [*paths, loaded.path, *filter(None, [options.area])])
    area = AreaOfInterest(options.area) if options.area else None
    open_sheet = partial(open_input, options=replace(options.scene, scratch=output))

    def segment_one(path: Path) -> Record:
        started = time.monotonic()
        targets = _targets(output, stem(path), loaded, options)
        for target in targets.values():
            for file in layer_files(target):
                guard.check(file)
        output.mkdir(parents=True, exist_ok=True)
        with MosaicScene(path, paths, open_sheet) if options.mosaic else open_sheet(path) as scene:
            record = _segment_scene(scene, area, loaded, targets, options, progress)
        files = {name: str(target) for name, target in targets.items()}
        return files | record | scene.notes | {"seconds": round(time.monotonic() - started, 2)}

    return run_batch([MOSAIC] if options.mosaic and paths else paths, segment_one)


def _targets(folder: Path, name: str, model: Model, options: SegmentOptions) -> dict[str, Path]:
    has_polygons = model.card.kind == "buildings" if options.polygons is None else options.polygons
    wanted = {
        "mask": (True, MASK_ENDING),
        "vectors": (has_polygons, FORMATS[options.vector_format]),
        "probabilities": (options.probabilities, PROBABILITY_ENDING),
        "preview": (options.preview, PREVIEW_ENDING),
    }
    return {key: folder / f"{name}{end}" for key, (is_on, end) in wanted.items() if is_on}


def _segment_scene(
    scene: Scene,
    area: AreaOfInterest | None,
    model: Model,
    targets: dict[str, Path],
    options: SegmentOptions,
    progress: Progress,
) -> Record:
    threads, card = options.threads or available_cores(), model.card
    with bounded_cache(scene, WINDOW_SIZE):
        fitted = fit_scene(scene, card.imagery, options.bands, options.resolution)
    region = Region(scene.grid, fitted.grid, area.on(scene) if area else None)
    size = region.native_size()
    plans = region.plans(card, size)
    with ExitStack() as stack:
        stack.enter_context(bounded_cache(scene, size + size // 2))
        outputs = stack.enter_context(write_outputs(targets, region, card, options.style, threads))
        predictions = predict_windows(model, scene, fitted, region, plans, threads)
        for done, prediction in enumerate(stack.enter_context(closing(predictions))):
            progress(f"segmenting {scene.path.name}", done / len(plans))
            outputs.add(prediction)
    return outputs.summary() | fitted.notes | model.notes
