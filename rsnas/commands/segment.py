"""`rsnas segment`: scenes to masks and polygons."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import shapely

from rsnas.batch.cache import OutputCache
from rsnas.commands.aoi import AoiMixin
from rsnas.commands.layer_job import MOSAIC, LayerJob, run_layer_job
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.groups import PolygonOptions
from rsnas.errors import MAX_SEGMENTED_PIXELS, RsnasError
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
from rsnas.imagery.views import window_around
from rsnas.inference.mask_check import require_imagery
from rsnas.inference.model import BUNDLED_MODEL, Model, OutputSpec, predict_classes, resolve_model
from rsnas.inference.outputs import OutputWriter
from rsnas.inference.preview import Preview
from rsnas.inference.sliding_window import WINDOW_SIZE, Region, WindowPrediction, predict_windows
from rsnas.records import Failure, Progress
from rsnas.results.segment import SegmentResult
from rsnas.utils.extras import require_training
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores

_log = logging.getLogger(__name__)


def segment(
    inputs: Iterable[Source], config: SegmentConfig, progress: Progress
) -> Iterator[SegmentResult | Failure]:
    """Segment each scene, and yield its record as its files appear in `config.output`."""
    model_path, graph = find_model(config.model)
    layer = config.named_layer
    implied = {"polygons": True} if layer else {}
    config = config.with_output_folder().model_copy(update={"model": model_path, **implied})
    sources = list(iter_scenes(inputs, config.output))
    job = SegmentJob(config, OutputCache.for_config(config, sources), graph=graph)
    job.check_model()
    return run_layer_job(job, sources, layer, progress)


def find_model(model: Path | None) -> tuple[Path, bytes | None]:
    """Return the file that `--model` stands for and, if that is a run's checkpoint, its export."""
    path = resolve_model(model) if model else BUNDLED_MODEL
    # Path.is_dir raises for a name that is too long.
    if not os.path.isdir(path) and path.suffix != ".safetensors":  # noqa: PTH112
        return path, None
    require_training(f"{path}: running a run folder, and not an ONNX model,")
    from rsnas.export.onnx import export_in_fp32
    from rsnas.training.checkpoint import checkpoint_path

    return checkpoint_path(path), export_in_fp32(path)


def _require_bounded(scene: Scene, aoi: shapely.Geometry | None) -> None:
    """Refuse a scene that would take hours, before any pixel is read."""
    window = scene.extent if aoi is None else scene.extent.intersection(window_around(aoi))
    if window.width * window.height > MAX_SEGMENTED_PIXELS:
        raise RsnasError(
            f"{scene.path}: its imagery spans {window.width:,} x {window.height:,} pixels, over "
            f"the limit of {MAX_SEGMENTED_PIXELS:,}; give its sheets one by one, or a part as --aoi"
        )


@dataclass
class SegmentJob(LayerJob[SegmentConfig, SegmentResult], AoiMixin):
    """Segments a scene or, if there are `mosaic_tiles`, the mosaic of them.

    Attributes:
        graph: The export of a run that was given as the model. A cluster's workers get it too.
    """

    graph: bytes | None = field(default=None, repr=False)

    RESULT = SegmentResult

    @cached_property
    def stored_model(self) -> Model:
        """The model as its file has it, which is loaded once for all scenes."""
        assert self.config.model
        device = self.local_device(self.config.device)
        return Model(self.config.model, device, tta=self.config.tta, graph=self.graph)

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
        if self.writes_polygons:
            if self.model.card.kind == "cover":
                self.config.refuse(["tolerance"], "to land cover")
            return
        unused = ["min_confidence", *PolygonOptions.model_fields]
        # The zones of land cover are counted from the mask, and take the format.
        if self.model.card.kind == "buildings" or not self.config.zones:
            unused += ["format", "zones"]
        self.config.refuse(unused, "without --polygons")

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the names of the mask and of each optional file."""
        endings = {"mask": MASK_ENDING} | self.layer_endings(has_polygons=self.writes_polygons)
        if self.config.probabilities:
            endings["probabilities"] = PROBABILITY_ENDING
        if self.config.preview:
            endings["preview"] = PREVIEW_ENDING
        return {name: scene_stem + ending for name, ending in endings.items()}

    def usable_cores(self) -> int:
        """Return 1 for a GPU, which one process keeps busy, and else `--threads` or the cores."""
        return 1 if self.model.device == "cuda" else self.config.threads or available_cores()

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> SegmentResult:
        """Open a scene and segment it."""
        open_tile = partial(open_scene, options=self.config, scratch=files["mask"].parent)
        if self.mosaic_tiles:
            scene: Scene = MosaicScene(MOSAIC, self.mosaic_tiles, open_tile)
        else:
            scene = open_tile(source)
        with scene:
            aoi = self.aoi_on(scene)
            _require_bounded(scene, aoi)
            if not self.config.bands:
                require_imagery(scene)
            return self.segment_scene(scene, files, progress, aoi=aoi)

    def segment_scene(
        self,
        scene: Scene,
        files: dict[str, Path],
        progress: Progress,
        *,
        aoi: shapely.Geometry | None = None,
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
        region = Region(scene.grid, model_input.grid, aoi, extent=scene.extent)
        window_size = region.native_window_size(card)
        windows = region.windows(card, window_size)
        _log.info("%s: %d sliding windows on %d threads", scene.path, len(windows), threads)

        below_threshold = 0
        predictions = predict_windows(
            self.model,
            scene,
            model_input,
            region=region,
            windows=windows,
            threads=threads,
            native_outline="probabilities" in files,
            with_pixels="preview" in files,
        )
        preview = None
        if "preview" in files:
            preview = Preview(region.model_grid, card, has_polygons="vectors" in files)
        with (
            limit_gdal_cache(scene, window_size + window_size // 2),
            ExitStack() as open_files,
            closing(predictions),
        ):
            outputs = OutputWriter(
                files,
                region,
                OutputSpec(card.kind, card.classes, card.thresholds),
                options=config,
                open_files=open_files,
                resolution=config.resolution,
                place_zones=self.zones_for(scene.path),
                preview=preview,
                threads=threads,
            )
            for done, prediction in enumerate(predictions):
                progress(f"segmenting {scene.path.name}", done / len(windows))
                if config.threshold:
                    below_threshold += self._count_below_threshold(prediction)
                outputs.add(prediction)
            outputs.finish()
        return SegmentResult(
            input=str(scene.path),
            mask=files["mask"].name,
            pixel_size=pixel_size,
            notes=outputs.notes.merge(scene.notes, model_input.notes, self.model.notes),
            **outputs.totals(below_threshold if config.threshold else None),
        )

    def _count_below_threshold(self, prediction: WindowPrediction) -> int:
        """Count the pixels that are buildings by the model's threshold but not by `--threshold`."""
        by_default = predict_classes(self.stored_model.card, prediction.native_probs)
        return int(np.count_nonzero(by_default[prediction.mask == 0]))
