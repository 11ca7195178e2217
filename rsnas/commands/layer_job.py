"""What `rsnas segment` and `rsnas polygonize` share: a layer, and its zones, for each input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from rsnas.batch.runner import SceneJob, run_scenes
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
from rsnas.errors import UsageError
from rsnas.records import Failure, Progress, Record
from rsnas.utils.paths import Source
from rsnas.vector.zones import ZONES_ENDING, PlaceZones, ZoneFile

ConfigT = TypeVar("ConfigT", SegmentConfig, PolygonizeConfig)
ResultT = TypeVar("ResultT", bound=Record)


@dataclass
class LayerJob(SceneJob[ConfigT, ResultT]):
    """A job whose config has `LayerOptions`."""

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


def run_layer_job(
    job: LayerJob[Any, ResultT], sources: Sequence[Source], layer: Path | None, progress: Progress
) -> Iterator[ResultT | Failure]:
    """Yield a record for each input. If `-o` names a `layer`, the files take its stem."""
    if layer and len(sources) > 1:
        remedy = ", or pass --mosaic" if isinstance(job.config, SegmentConfig) else ""
        raise UsageError(
            f"-o {layer}: names one layer, but there are {len(sources)} scenes; give -o a "
            f"folder{remedy}"
        )
    _ = job.zone_file  # a bad file fails the command at once, and not each input in turn
    return run_scenes(job, sources, progress, stems=[layer.stem] * len(sources) if layer else None)
