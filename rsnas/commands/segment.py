"""`rsnas segment`: scenes to masks and polygons."""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from rsnas.batch.cache import OutputCache
from rsnas.batch.runner import SceneJob, run_scenes
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.groups import PolygonOptions
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.open import (
    MASK_ENDING,
    PREVIEW_ENDING,
    PROBABILITY_ENDING,
    iter_scenes,
    open_scene,
)
from rsnas.imagery.preprocess import declared_pixel_size, preprocess_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.model import BUNDLED_MODEL, Model, predict_classes, resolve_model
from rsnas.inference.outputs import crs_notes, write_outputs
from rsnas.inference.sliding_window import WINDOW_SIZE, Region, WindowPrediction, predict_windows
from rsnas.records import Failure, Progress
from rsnas.results.segment import SegmentResult
from rsnas.utils.paths import Source, absolute
from rsnas.utils.threads import available_cores
from rsnas.vector.reader import AreaOfInterest

_MOSAIC = Path("mosaic")

_log = logging.getLogger(__name__)


def segment(
    inputs: Iterable[Source], config: SegmentConfig, progress: Progress
) -> Iterator[SegmentResult | Failure]:
    """Segment each scene, and yield its record as its files appear in `config.output`."""
    model_path = resolve_model(config.model) if config.model else BUNDLED_MODEL
    layer = config.named_layer
    config = config.model_copy(update={"model": model_path})
    if layer:
        implied = {"output": layer.parent, "format": layer.suffix[1:], "polygons": True}
        config = config.model_copy(update=implied)
    sources = list(iter_scenes(inputs, config.output))
    if layer and len(sources) > 1 and not config.mosaic:
        raise UsageError(
            f"-o {layer}: names one layer, but there are {len(sources)} scenes; give -o a folder, "
            "or pass --mosaic"
        )
    job = SegmentJob(
        config,
        OutputCache.for_config(config, sources),
        mosaic_tiles=sources if config.mosaic else [],
    )
    job.check_model()
    scenes = [_MOSAIC] if job.mosaic_tiles else sources
    return run_scenes(job, scenes, progress, stems=[layer.stem] * len(scenes) if layer else None)


@dataclass
class SegmentJob(SceneJob[SegmentConfig, SegmentResult]):
    """Segments a scene or, if there are `mosaic_tiles`, the mosaic of them."""

    mosaic_tiles: Sequence[Source]

    RESULT = SegmentResult

    @cached_property
    def stored_model(self) -> Model:
        """The model as its file has it, which is loaded once for all scenes."""
        assert self.config.model
        return Model(self.config.model, self.local_device(self.config.device), tta=self.config.tta)

    @cached_property
    def model(self) -> Model:
        """The model with the thresholds that the options give.

        A confidence threshold in the card is not applied. It was tuned on the training data, and
        elsewhere the model is less sure of true buildings.
        """
        model = copy.copy(self.stored_model)
        stored = model.card.thresholds
        building = self.config.threshold or stored.building
        thresholds = stored.model_copy(
            update={"building": building, "confidence": self.config.min_confidence}
        )
        model.card = model.card.model_copy(update={"thresholds": thresholds})
        return model

    @cached_property
    def aoi(self) -> AreaOfInterest | None:
        """The area of interest, which is read once for all scenes."""
        return AreaOfInterest(self.config.aoi) if self.config.aoi else None

    @property
    def writes_polygons(self) -> bool:
        """Whether the mask is polygonized."""
        if self.config.polygons is None:
            return self.model.card.kind == "buildings"
        return self.config.polygons

    def check_model(self) -> None:
        """Refuse a model that cannot segment, and options that it has no use for."""
        if self.model.card.task != "segmentation":
            raise RsnasError(
                f"{self.model.path}: is a classifier, which makes no masks; run rsnas classify"
            )
        if self.model.card.kind == "cover":
            self.config.refuse(["threshold", "min_confidence"], "to land cover")
        if not self.writes_polygons:
            polygon_options = ["format", "min_confidence", *PolygonOptions.model_fields]
            self.config.refuse(polygon_options, "without --polygons")
        elif self.model.card.kind == "cover":
            self.config.refuse(["tolerance"], "to land cover")

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the names of the mask and of each optional file."""
        endings = {"mask": MASK_ENDING}
        if self.writes_polygons:
            endings["vectors"] = VECTOR_FORMAT_SUFFIXES[self.config.format]
        if self.config.probabilities:
            endings["probabilities"] = PROBABILITY_ENDING
        if self.config.preview:
            endings["preview"] = PREVIEW_ENDING
        return {field: scene_stem + ending for field, ending in endings.items()}

    def parts(self, source: Source) -> Sequence[Source]:
        """Return the tiles of a mosaic, or else the scene itself."""
        return self.mosaic_tiles or [source]

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        return replace(super().for_workers(), mosaic_tiles=list(map(absolute, self.mosaic_tiles)))

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> SegmentResult:
        """Open a scene and segment it."""
        open_tile = partial(open_scene, options=self.config, scratch=files["mask"].parent)
        if self.mosaic_tiles:
            scene: Scene = MosaicScene(_MOSAIC, self.mosaic_tiles, open_tile)
        else:
            scene = open_tile(source)
        with scene:
            return self.segment_scene(scene, files, progress)

    def segment_scene(
        self, scene: Scene, files: dict[str, Path], progress: Progress
    ) -> SegmentResult:
        """Run the model over a scene in sliding windows, and stream the predictions to `files`."""
        config = self.config
        card = self.model.card
        threads = config.threads or available_cores()
        pixel_size = declared_pixel_size(scene, config.resolution)
        with limit_gdal_cache(scene, WINDOW_SIZE):
            model_input = preprocess_scene(
                scene,
                card.imagery,
                config.bands,
                config.resolution,
                correct_exposure=card.kind == "buildings",
            )
        region = Region(scene.grid, model_input.grid, self.aoi.on(scene) if self.aoi else None)
        window_size = region.native_window_size()
        windows = region.windows(card, window_size)
        _log.info("%s: %d sliding windows on %d threads", scene.path, len(windows), threads)

        below_threshold = 0
        predictions = predict_windows(
            self.model, scene, model_input, region=region, windows=windows, threads=threads
        )
        with (
            limit_gdal_cache(scene, window_size + window_size // 2),
            write_outputs(files, region, card, options=config, threads=threads) as outputs,
            closing(predictions),
        ):
            for done, prediction in enumerate(predictions):
                progress(f"segmenting {scene.path.name}", done / len(windows))
                if config.threshold:
                    below_threshold += self._count_below_threshold(prediction)
                outputs.add(prediction)

        dropped = outputs.dropped_areas()
        if config.threshold:
            dropped["threshold"] = outputs.area_of(below_threshold)
        has_pixel_area = scene.grid.pixel_area is not None
        return SegmentResult(
            input=str(scene.path),
            mask=files["mask"].name,
            polygons=outputs.polygon_count,
            area_m2=outputs.class_areas() if has_pixel_area else None,
            area_px=None if has_pixel_area else outputs.class_areas(),
            dropped_buildings=outputs.dropped_buildings,
            dropped_m2=dropped if dropped and has_pixel_area else None,
            dropped_px=dropped if dropped and not has_pixel_area else None,
            nodata_share=outputs.nodata_fraction(),
            pixel_size=pixel_size,
            notes=crs_notes(scene.grid).merge(scene.notes, model_input.notes, self.model.notes),
        )

    def _count_below_threshold(self, prediction: WindowPrediction) -> int:
        """Count the pixels that are buildings by the model's threshold but not by `--threshold`."""
        by_default = predict_classes(self.stored_model.card, prediction.native_probs)
        return int(np.count_nonzero(by_default[prediction.mask == 0]))
