"""Scenes to masks and polygons."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from rsnas.batch.fingerprint import content_digest
from rsnas.batch.runner import Batching, SceneJob, result_folder, run_scenes
from rsnas.card import Device
from rsnas.config import FORMATS, OrthoOptions, PolygonOptions, VectorFormat
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.open import (
    MASK_ENDING,
    PREVIEW_ENDING,
    PROBABILITY_ENDING,
    find_scenes,
    open_input,
)
from rsnas.imagery.preprocess import BandChoice, preprocess_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.model import BUNDLED_MODEL, Model, resolve_model
from rsnas.inference.outputs import write_outputs
from rsnas.inference.sliding_window import WINDOW_SIZE, Region, predict_windows
from rsnas.records import Progress, Record, silent
from rsnas.utils.paths import stem
from rsnas.utils.threads import available_cores
from rsnas.vector.reader import AreaOfInterest
from rsnas.vector.writer import layer_files

MOSAIC = Path("mosaic")


@dataclass(frozen=True)
class SegmentOptions:
    scene: OrthoOptions = field(default_factory=OrthoOptions)
    bands: BandChoice | None = None
    resolution: PositiveFloat | None = None  # of images without georeferencing
    area: Path | None = None
    mosaic: bool = False
    polygons: bool | None = None  # None: for building models only
    vector_format: VectorFormat = "gpkg"
    style: PolygonOptions = field(default_factory=PolygonOptions)
    probabilities: bool = False
    preview: bool = False
    turns: bool = False
    device: Device = "auto"
    threads: PositiveInt | None = None


def segment(
    inputs: Iterable[Path],
    output: Path,
    model: Path | None = None,
    options: SegmentOptions = SegmentOptions(),
    overwrite: bool = False,
    progress: Progress = silent,
    batching: Batching = Batching(),
) -> Iterator[Record]:
    """Yield a record as each scene's files appear in `output`. No model means the bundled one."""
    if options.mosaic and batching.shard:
        raise UsageError("--mosaic makes one result, which cannot be divided; drop --shard")
    model = resolve_model(model) if model else BUNDLED_MODEL
    loaded = Model(model, "cpu" if batching.scheduler else options.device, options.turns)
    if loaded.card.task != "segmentation":
        raise RsnasError(f"{model}: is a classifier, which draws no masks; run rsnas classify")
    paths = list(find_scenes(inputs, output))
    settings = ("segment", model, replace(options, device="auto", threads=None))
    results = result_folder(output, paths, settings, overwrite, batching)
    job = _Segmenting(results, model, options, tuple(paths) if options.mosaic else ())
    job.loaded = loaded
    return run_scenes(job, [MOSAIC] if options.mosaic and paths else paths, batching, progress)


@dataclass
class _Segmenting(SceneJob):
    model: Path
    options: SegmentOptions
    sheets: tuple[Path, ...]  # of a mosaic

    @cached_property
    def loaded(self) -> Model:
        return Model(self.model, self.options.device, self.options.turns)

    @cached_property
    def area(self) -> AreaOfInterest | None:
        return AreaOfInterest(self.options.area) if self.options.area else None

    def __call__(self, path: Path, progress: Progress) -> Record:
        started, options = time.monotonic(), self.options
        targets = _targets(self.results.path, stem(path), self.loaded, options)

        def make(draft: Path) -> Record:
            staged_files = {key: draft / target.name for key, target in targets.items()}
            opening = partial(open_input, options=replace(options.scene, scratch=draft))
            with MosaicScene(path, self.sheets, opening) if self.sheets else opening(path) as scene:
                record = _segment_scene(
                    scene, self.area, self.loaded, staged_files, options, progress
                )
            return record | scene.notes

        names = [file.name for target in targets.values() for file in layer_files(target)]
        content = content_digest(self.sheets or [path])
        record = self.results.produce(None if self.sheets else path, content, names, make)
        files = {key: str(target) for key, target in targets.items()}
        return files | record | {"seconds": round(time.monotonic() - started, 2)}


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
    with limit_gdal_cache(scene, WINDOW_SIZE):
        fitted = preprocess_scene(scene, card.imagery, options.bands, options.resolution)
    region = Region(scene.grid, fitted.grid, area.on(scene) if area else None)
    size = region.native_size()
    pieces = region.pieces(card, size)
    with ExitStack() as stack:
        stack.enter_context(limit_gdal_cache(scene, size + size // 2))
        outputs = stack.enter_context(write_outputs(targets, region, card, options.style, threads))
        predictions = predict_windows(model, scene, fitted, region, pieces, threads)
        for done, prediction in enumerate(stack.enter_context(closing(predictions))):
            progress(f"segmenting {scene.path.name}", done / len(pieces))
            outputs.add(prediction)
    return outputs.summary() | fitted.notes | model.notes
