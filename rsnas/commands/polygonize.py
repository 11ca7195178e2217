"""`rsnas polygonize`: any tool's masks to footprints or land-cover polygons."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from rsnas.batch.cache import OutputCache
from rsnas.commands.layer_job import MOSAIC, LayerJob, run_layer_job
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.datasets.classes import LabelSpec
from rsnas.errors import RsnasError
from rsnas.imagery.open import PREVIEW_ENDING, scenes_in
from rsnas.imagery.preprocess import declared_pixel_size
from rsnas.imagery.vrt import write_mosaic_vrt
from rsnas.inference.mask_types import BatchSample, open_mask
from rsnas.inference.outputs import OutputWriter
from rsnas.inference.sliding_window import WINDOW_SIZE, Region
from rsnas.records import Failure, Progress
from rsnas.results.polygonize import PolygonizeResult
from rsnas.utils.atomic import scratch_folder
from rsnas.utils.paths import Source, Url, absolute
from rsnas.utils.threads import available_cores, map_ahead


def polygonize(
    inputs: Iterable[Source], config: PolygonizeConfig, progress: Progress
) -> Iterator[PolygonizeResult | Failure]:
    """Polygonize each mask, and yield its record as its files appear in `config.output`."""
    layer = config.named_layer
    config = config.with_output_folder()
    sources = [mask for source in inputs for mask in _masks_in(source)]
    labels = LabelSpec.parse(classes=config.classes)
    # The classes may come from a file, which can change between runs.
    cache = OutputCache.for_config(config, sources, extra=labels.classes)
    job = PolygonizeJob(config, cache, labels, batch=[] if config.mosaic else sources)
    return run_layer_job(job, sources, layer, progress)


@dataclass
class PolygonizeJob(LayerJob[PolygonizeConfig, PolygonizeResult]):
    """Polygonizes a mask.

    Attributes:
        labels: The classes of `--classes`.
        batch: All the masks, of every shard, since some tell how to read the others.
    """

    labels: LabelSpec
    batch: Sequence[Source]

    RESULT = PolygonizeResult

    @cached_property
    def batch_sample(self) -> BatchSample:
        """A few masks of the batch, which are scanned at most once."""
        return BatchSample(self.batch)

    def outputs(self, scene_stem: str) -> dict[str, str]:
        """Return the names of the layer and of any zones."""
        return {field: scene_stem + ending for field, ending in self.layer_endings().items()}

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        return replace(super().for_workers(), batch=list(map(absolute, self.batch)))

    def write(self, source: Source, files: dict[str, Path], progress: Progress) -> PolygonizeResult:
        """Polygonize a mask, or the mosaic of the masks."""
        for part in self.parts(source):
            if isinstance(part, Path) and part.is_dir():
                raise RsnasError(f"{part}: the folder holds no masks; check the path")
        if not self.mosaic_tiles:
            return self._polygonize(source, files, progress)
        with scratch_folder(files["vectors"]) as scratch:
            vrt = scratch / "mosaic.vrt"
            write_mosaic_vrt(vrt, self.mosaic_tiles)
            try:
                return self._polygonize(vrt, files, progress)
            except RsnasError as error:
                error.args = (str(error).replace(str(vrt), str(MOSAIC)),)
                raise

    def _polygonize(
        self, source: Source, files: dict[str, Path], progress: Progress
    ) -> PolygonizeResult:
        """Read a mask in windows, and stream its polygons to `files`."""
        config = self.config
        progress(f"reading {source.name}", 0)
        with ExitStack() as open_files:
            mask = open_files.enter_context(
                open_mask(
                    source, config, self.labels, batch=self.batch_sample, tiles=self.mosaic_tiles
                )
            )
            pixel_size = declared_pixel_size(mask.scene, config.resolution)
            grid = mask.scene.grid
            outputs = OutputWriter(
                files,
                Region(grid, grid),
                mask.spec,
                options=config,
                open_files=open_files,
                resolution=config.resolution,
                place_zones=self.zones_for(source),
                threads=available_cores(),
            )
            windows = list(grid.window.blocks(WINDOW_SIZE))
            # One thread reads ahead. More would have to share the file's handle.
            predictions = open_files.enter_context(closing(map_ahead(mask.read, windows, 1)))
            for done, prediction in enumerate(predictions):
                progress(f"polygonizing {source.name}", done / len(windows))
                outputs.add(prediction)
            outputs.finish()
        return PolygonizeResult(
            input=str(source),
            mask_type=mask.mask_type,
            pixel_size=pixel_size,
            notes=outputs.notes.merge(mask.scene.notes),
            **outputs.totals(),
        )


def _masks_in(source: Source) -> Sequence[Source]:
    """Return a file, or the rasters below a folder. An empty folder fails as one input."""
    # Path.is_dir raises for a name that is too long.
    if isinstance(source, Url) or not os.path.isdir(source):  # noqa: PTH112
        return [source]
    masks = [path for path in scenes_in(source) if not path.name.endswith(PREVIEW_ENDING)]
    return masks or [source]
