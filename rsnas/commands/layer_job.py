"""What `rsnas segment` and `rsnas polygonize` share: a layer, and its zones, for each input."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import cv2

from rsnas.batch.runner import SceneJob, run_scenes
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import MB, UsageError
from rsnas.imagery.open import IMAGE_SUFFIXES
from rsnas.records import Failure, Progress, Record
from rsnas.utils.paths import Source, absolute
from rsnas.utils.threads import available_cores
from rsnas.vector.zones import ZONES_ENDING, PlaceZones, ZoneFile

ConfigT = TypeVar("ConfigT", SegmentConfig, PolygonizeConfig)
ResultT = TypeVar("ResultT", bound=Record)

MOSAIC = Path("mosaic")

# A worker takes as long to start as a dozen chips do, and 200 MB.
_MIN_INPUTS_PER_WORKER = 16
_MAX_WORKERS = 8
_MAX_SMALL_BYTES = 4 * MB

_log = logging.getLogger(__name__)


@dataclass
class LayerJob(SceneJob[ConfigT, ResultT]):
    """A job whose config has `LayerOptions`.

    Attributes:
        mosaic_tiles: The inputs of `--mosaic`, which are one input named `MOSAIC`.
    """

    mosaic_tiles: Sequence[Source] = field(default=(), kw_only=True)

    def parts(self, source: Source) -> Sequence[Source]:
        """Return the tiles of a mosaic, or else the input itself."""
        return self.mosaic_tiles or [source]

    def for_workers(self) -> Self:
        """Return the job as a worker runs it, from another working directory."""
        return replace(super().for_workers(), mosaic_tiles=list(map(absolute, self.mosaic_tiles)))

    def run(self, sources: Iterable[Source], progress: Progress) -> Iterator[ResultT | Failure]:
        """Yield a record for each input, in order. Many small ones are shared among processes."""
        sources = list(sources)
        workers = min(self.usable_cores(), _MAX_WORKERS, len(sources) // _MIN_INPUTS_PER_WORKER)
        # A worker's log would be lost.
        if workers > 1 and all(map(_is_small, sources)) and not _log.isEnabledFor(logging.INFO):
            return self.run_in_processes(sources, progress, workers)
        return super().run(sources, progress)

    def process(self, source: Source, progress: Progress) -> ResultT:
        """Write an input's files. Threads keep every core busy, so OpenCV's own would only spin."""
        opencv_threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        try:
            return super().process(source, progress)
        finally:
            cv2.setNumThreads(opencv_threads)

    def usable_cores(self) -> int:
        """Return how many inputs may be processed at once."""
        return available_cores()

    @cached_property
    def zone_file(self) -> ZoneFile | None:
        """The zones, which are read once for all inputs."""
        return ZoneFile(self.config.zones, self.config.zone_field) if self.config.zones else None

    def zones_for(self, source: Source) -> PlaceZones | None:
        """Return what places the zones on an input's grid. In a batch, an input may have none."""
        if self.zone_file is None:
            return None
        return partial(self.zone_file.on, image=source, must_overlap=len(self.stems) == 1)

    def layer_endings(self, *, has_polygons: bool = True) -> dict[str, str]:
        """Return what follows an input's stem in the names of its polygons and of its zones."""
        suffix = VECTOR_FORMAT_SUFFIXES[self.config.format]
        endings = {"vectors": suffix} if has_polygons else {}
        return endings | ({"zones": ZONES_ENDING + suffix} if self.config.zones else {})


def _is_small(source: Source) -> bool:
    """Return whether an input is a small image file. A VRT's size says nothing."""
    if not isinstance(source, Path) or source.suffix.lower() not in {*IMAGE_SUFFIXES} - {".vrt"}:
        return False
    # Path.is_file raises for a name that is too long.
    return not os.path.isfile(source) or source.stat().st_size <= _MAX_SMALL_BYTES  # noqa: PTH113


def run_layer_job(
    job: LayerJob[Any, ResultT], sources: Sequence[Source], layer: Path | None, progress: Progress
) -> Iterator[ResultT | Failure]:
    """Yield a record for each input. If `-o` names a `layer`, the files take its stem."""
    if job.config.mosaic and sources:
        job.mosaic_tiles = sources
        sources = [MOSAIC]
    if layer and len(sources) > 1:
        raise UsageError(
            f"-o {layer}: names one layer, but there are {len(sources)} scenes; give -o a "
            "folder, or pass --mosaic"
        )
    _ = job.zone_file  # a bad file fails the command at once, and not each input in turn
    return run_scenes(job, sources, progress, stems=[layer.stem] * len(sources) if layer else None)
