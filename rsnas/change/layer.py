"""Write the result of a comparison as a layer, in the reference's CRS and with its fields."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from rsnas.change.dates import CHANGE_FIELDS, ZONE_FIELD, Date, Map, conversion
from rsnas.change.ground import Ground
from rsnas.change.preview import CHANGE_COLORS
from rsnas.change.tables import NO_ROW, Changes, DateBuildings, repair
from rsnas.vector.features import FeatureSink, Schema
from rsnas.vector.fields import Fields
from rsnas.vector.style import categorized_style
from rsnas.vector.writer import feature_writer
from rsnas.vector.zonal_statistics import BuildingTally

# It goes before the name of a reference's field that the result has too.
_FIELD_PREFIX = "ref_"
_NOT_COMPARED = "not compared"
_NOT_COMPARED_COLOR = (120, 120, 120)
_AREA_DECIMALS = 2
_SCORE_DECIMALS = 3


@contextmanager
def change_writer(
    path: Path, reference: Date, ground: Ground, tally: BuildingTally | None
) -> Iterator["ChangeWriter"]:
    """Yield the writer of a new layer, which is complete when the context ends."""
    types = CHANGE_FIELDS | ({ZONE_FIELD: tally.zones.file.name_type} if tally else {})
    if isinstance(reference, Map):
        # Even without zones, since the next comparison would take that field for this one's.
        fields = reference.fields.avoiding([*types, ZONE_FIELD], _FIELD_PREFIX)
        own_crs = reference.polygons.crs
    else:
        fields = Fields({}, {})
        own_crs = reference.scene.grid.crs
    crs = CRS.from_user_input(own_crs) if own_crs else ground.grid.crs
    style = categorized_style(
        "change", CHANGE_COLORS | {_NOT_COMPARED: _NOT_COMPARED_COLOR}, null_label=_NOT_COMPARED
    )
    with feature_writer(path, Schema(crs, types | fields.types, style=style)) as sink:
        yield ChangeWriter(sink, reference, ground, fields=fields, crs=crs, tally=tally)


class ChangeWriter:
    """Appends buildings to an open layer, and counts them. `change_writer` makes one.

    Attributes:
        counts: The number of buildings of each change. Those that were not judged are under None.
        hows: The number of changed buildings of each kind.
        areas: The built-up area that each change added, in square metres if they are known.
    """

    def __init__(
        self,
        sink: FeatureSink,
        reference: Date,
        ground: Ground,
        *,
        fields: Fields,
        crs: CRS | None,
        tally: BuildingTally | None,
    ) -> None:
        self.counts: Counter[str | None] = Counter()
        self.hows: Counter[str] = Counter()
        self.areas = dict.fromkeys(("new", "removed", "changed"), 0.0)
        self._sink = sink
        self._layer = reference.polygons if isinstance(reference, Map) else None
        self._fields = fields
        self._grid = reference.frame(ground.grid) if isinstance(reference, Map) else ground.grid
        self._tally = tally
        self._pixel_area = (ground.known_pixel_size or np.nan) ** 2
        self._to_output = conversion(ground.grid.crs, crs, reference.path)

    def write(self, changes: Changes) -> None:
        """Write buildings. Those of a layer that did not change get their own geometry back."""
        geometry = np.empty(len(changes), object)
        features = np.full(len(changes), NO_ROW)
        is_kept = (changes.row != NO_ROW) & (changes.change != "changed")
        if self._layer:
            assert self._layer.values is not None
            geometry[is_kept] = self._layer.geometry[changes.row[is_kept]]
            has_row = changes.row != NO_ROW
            features[has_row] = self._layer.values[changes.row[has_row]]
        on_map = self._grid.to_map(changes.geometry[~is_kept])
        geometry[~is_kept] = repair(shapely.transform(on_map, self._to_output))
        before = changes.before * self._pixel_area
        after = changes.after * self._pixel_area
        attributes: dict[str, NDArray[Any]] = {
            "change": changes.change,
            "how": changes.how,
            "score": changes.score.round(_SCORE_DECIMALS),
            "confidence": changes.confidence.round(_SCORE_DECIMALS),
            "before_m2": before.round(_AREA_DECIMALS),
            "after_m2": after.round(_AREA_DECIMALS),
            "iou": changes.iou.round(_SCORE_DECIMALS),
        }
        if self._tally:
            is_judged = changes.change.astype(bool)
            judged = self._tally.zones.grid.to_map(changes.geometry[is_judged])
            attributes[ZONE_FIELD] = np.full(len(changes), None)
            attributes[ZONE_FIELD][is_judged] = self._tally.add_buildings(
                judged, changes.change[is_judged]
            )
        self._sink(geometry, attributes | self._fields.take(features))
        self.counts.update(changes.change)
        self.hows.update(filter(None, changes.how))
        for change in self.areas:
            self.areas[change] += float((after - before)[changes.change == change].sum())

    def write_rest(self, placed_rows: NDArray[np.intp]) -> None:
        """Write the reference's polygons that lie far from the grid, so the map stays whole."""
        assert self._layer
        rows = np.setdiff1d(np.arange(len(self._layer.geometry)), placed_rows)
        self.write(Changes.of(DateBuildings.of_layer(self._layer.geometry[rows], rows), None))
