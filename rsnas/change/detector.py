"""Stream two dates through the model, and compare their buildings as soon as they are complete.

Both dates are read on one grid, in the same sliding windows. Memory holds only the band of rows in
which buildings are still open, as it does for `segment`.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsnas.change.dates import Placed, PlacedMap, WarpedScene
from rsnas.change.evidence import Evidence, Summary
from rsnas.change.ground import Ground
from rsnas.change.matching import Comparison, Rules
from rsnas.change.preview import Preview
from rsnas.change.tables import NO_ROW, Changes, DateBuildings, label_groups, repair
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.scene import Patch
from rsnas.imagery.views import area_mask
from rsnas.inference.model import Model
from rsnas.inference.sliding_window import WINDOW_SIZE, Region, WindowSpec
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.records import Progress
from rsnas.utils.threads import map_ahead
from rsnas.vector.features import Footprints
from rsnas.vector.zonal_statistics import BuildingTally

# Squaring may move an outline by up to this many metres above the rows that are still open.
_MAX_OUTLINE_SHIFT = 10


class _Prediction(NamedTuple):
    """One window of both dates. The mappings have an entry for each date that is imagery.

    Attributes:
        core: The window.
        valid: Where both dates have data, within the ground that is judged.
        probs: The building and outline probabilities times 255, (2, H, W).
        patches: The imagery.
        summary: What `Evidence` holds.
    """

    core: Window
    valid: NDArray[np.bool_]
    probs: dict[int, NDArray[np.uint8]]
    patches: dict[int, Patch]
    summary: Summary


class Detector:
    """Finds the changes between two dates that lie on the grid of `ground`.

    Args:
        dates: The reference and the later date.
        ground: Where they are compared.
        model: A building model; None for two layers.
        options: How imagery is polygonized.
        threshold: The score from which a candidate is a change.

    Attributes:
        doubtful: The number of detections that were too doubtful to hold against a layer.
        judged_pixels: The area that both dates cover.
    """

    def __init__(
        self,
        dates: Sequence[Placed],
        ground: Ground,
        model: Model | None,
        *,
        options: PolygonOptions,
        threshold: float,
    ) -> None:
        self.doubtful = 0
        self.judged_pixels = 0.0
        self._dates = dates
        self._ground = ground
        self._model = model
        self._options = options
        self._scenes = {i: date for i, date in enumerate(dates) if isinstance(date, WarpedScene)}
        is_imagery = (0 in self._scenes, 1 in self._scenes)
        self._evidence = Evidence(WINDOW_SIZE, ground.pixel_size, is_imagery)
        score = self._evidence.score if self._scenes else self._score_of_layers
        self._rules = Rules(score, threshold, ground.pixel_size, is_imagery=is_imagery)
        self._pending = [DateBuildings.empty(), DateBuildings.empty()]
        self._frontier = 0.0

    def run(
        self,
        threads: int,
        progress: Progress,
        *,
        preview: Preview | None,
        tally: BuildingTally | None,
    ) -> Generator[Changes, None, None]:
        """Yield the buildings of the result, from the top of the grid down.

        The imagery goes to the `preview`, and the ground that is judged to the `tally`.
        """
        grid = self._ground.grid
        sources: list[_BuildingSource] = []
        for placed in self._dates:
            if isinstance(placed, PlacedMap):
                sources.append(_MappedBuildings(placed.buildings))
            else:
                assert self._model
                sources.append(
                    _DetectedBuildings(grid, self._model, self._options, threads=threads)
                )
        if self._model:
            windows = Region(grid, grid).windows(self._model.card, WINDOW_SIZE)
            with closing(map_ahead(self._predict, windows, threads)) as predictions:
                for done, prediction in enumerate(predictions):
                    progress("comparing", done / len(windows))
                    self._add(prediction, sources, preview)
                    if tally:
                        tally.add_ground(prediction.core, prediction.valid)
                    yield from self._compare_settled(sources)
        else:
            self.judged_pixels = self._ground.area.area
            if tally:
                tally.add_whole_area()
        for date, source in enumerate(sources):
            self._hold(date, source.finish())
        yield self._compare(*self._pending)

    def _predict(self, spec: WindowSpec) -> _Prediction:
        """Read and predict a window. The model is not run where only one date has data."""
        assert self._model
        core = spec.core
        inside = core.slices_in(spec.padded)
        area = self._ground.area
        valid = np.ones(core.shape, bool) if area.covers(core.box()) else area_mask(area, core)
        padded = {}
        for date, scene in self._scenes.items():
            padded[date] = scene.read(spec.padded) if valid.any() else scene.blank(spec.padded)
            valid &= padded[date].valid[inside]
        patches = {
            date: Patch(pixels[:, *inside], own[inside]) for date, (pixels, own) in padded.items()
        }
        probs = dict.fromkeys(padded, np.zeros((2, *core.shape), np.uint8))
        if valid.any():
            probs = {date: self._model.predict([padded[date]])[0][:, *inside] for date in padded}
        planes = []
        for date, placed in enumerate(self._dates):
            if isinstance(placed, PlacedMap):
                drawn = placed.draw(core)
                planes.append((drawn, drawn))
            else:
                planes.append((placed.brightness(patches[date]), probs[date][0]))
        return _Prediction(core, valid, probs, patches=patches, summary=Summary.of(planes, valid))

    def _add(
        self,
        prediction: _Prediction,
        sources: Sequence["_BuildingSource"],
        preview: Preview | None,
    ) -> None:
        self.judged_pixels += np.count_nonzero(prediction.valid)
        self._evidence.add(prediction.core, prediction.summary)
        for date, source in enumerate(sources):
            if isinstance(source, _DetectedBuildings):
                self._hold(date, source.add(prediction, date))
                if preview:
                    preview.add_imagery(date, prediction.core, prediction.patches[date])

    def _hold(self, date: int, buildings: DateBuildings) -> None:
        self._pending[date] = DateBuildings.concat([self._pending[date], buildings])

    def _compare_settled(self, sources: Sequence["_BuildingSource"]) -> Iterator[Changes]:
        """Compare the groups of overlapping buildings that no later window can add to."""
        rows = min(
            source.settled_rows for source in sources if isinstance(source, _DetectedBuildings)
        )
        frontier = rows - self._evidence.reach - _MAX_OUTLINE_SHIFT / self._ground.pixel_size
        if frontier <= self._frontier:
            return
        self._frontier = frontier
        for date, source in enumerate(sources):
            if isinstance(source, _MappedBuildings):
                self._hold(date, source.take(frontier))
        before, after = self._pending
        earlier, later = shapely.STRtree(after.geometry).query(before.geometry, "intersects")
        labels = np.concatenate(label_groups(earlier, later, (len(before), len(after))))
        _, tops, _, bottoms = shapely.bounds(np.concatenate([before.geometry, after.geometry])).T
        is_open = np.isin(labels, labels[bottoms >= frontier])
        is_open_before, is_open_after = np.split(is_open, [len(before)])
        self._pending = [before[is_open_before], after[is_open_after]]
        yield self._compare(before[~is_open_before], after[~is_open_after])
        self._evidence.forget(tops[is_open].min(initial=frontier))

    def _compare(self, before: DateBuildings, after: DateBuildings) -> Changes:
        comparison = Comparison(before, after, self._rules)
        changes = comparison.changes()
        self.doubtful += comparison.doubtful
        return changes

    def _score_of_layers(
        self, candidates: NDArray[Any], date: int, is_part: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Two layers are taken at their word, within the ground that is judged."""
        is_inside = shapely.intersects(self._ground.area, shapely.point_on_surface(candidates))
        return np.where(is_inside, 1, np.nan)


class _DetectedBuildings:
    """The buildings that the model finds in imagery, window by window."""

    def __init__(self, grid: Grid, model: Model, options: PolygonOptions, *, threads: int) -> None:
        # As in `segment`, a confidence threshold in the card is not applied.
        thresholds = model.card.thresholds.model_copy(update={"confidence": 0})
        self._grid = grid
        self._polygonizer = BuildingPolygonizer(grid, thresholds, options, threads=threads)

    @property
    def settled_rows(self) -> int:
        return self._polygonizer.settled_rows

    def add(self, prediction: _Prediction, date: int) -> DateBuildings:
        building, outline = prediction.probs[date]
        footprints = self._polygonizer.add(prediction.core, building, outline, prediction.valid)
        return self._in_pixels(footprints)

    def finish(self) -> DateBuildings:
        return self._in_pixels(self._polygonizer.finish())

    def _in_pixels(self, footprints: Footprints) -> DateBuildings:
        geometry = repair(self._grid.to_pixels(footprints.geometry))
        rows = np.full(len(footprints), NO_ROW)
        return DateBuildings(geometry, rows, confidence=footprints.confidence, cut=footprints.cut)


class _MappedBuildings:
    """The buildings of a layer, which are handed out from the top of the grid down."""

    def __init__(self, buildings: DateBuildings) -> None:
        tops = shapely.bounds(buildings.geometry)[:, 1]
        order = np.argsort(tops)
        self._buildings = buildings[order]
        self._tops = tops[order]
        self._taken = 0

    def take(self, rows: float) -> DateBuildings:
        """Return the buildings that start in the first `rows`, and were not taken before."""
        start = self._taken
        self._taken = int(np.searchsorted(self._tops, rows))
        return self._buildings[start : self._taken]

    def finish(self) -> DateBuildings:
        return self.take(math.inf)


_BuildingSource = _DetectedBuildings | _MappedBuildings
