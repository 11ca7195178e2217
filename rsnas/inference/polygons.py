"""Stream the windows of a mask into a layer of polygons, with their scores, zones and style."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import BUILDING_CLASSES
from rsnas.config.groups import PolygonOptions
from rsnas.imagery.grid import Grid
from rsnas.inference.mask import MaskEditor, MaskWindow
from rsnas.inference.model import OutputSpec
from rsnas.inference.preview import Preview
from rsnas.inference.sliding_window import Region, WindowPrediction
from rsnas.polygonize.buildings import BuildingPolygonizer
from rsnas.polygonize.landcover import LandCoverPolygonizer
from rsnas.polygonize.review import REVIEW_INTERVALS, review_scores
from rsnas.vector.features import Buildings, FieldType, Footprints
from rsnas.vector.style import categorized_style, graduated_style
from rsnas.vector.writer import layer_writer
from rsnas.vector.zonal_statistics import BuildingTally


class PolygonOutput:
    """Polygonizes windows on the model grid, into a layer and onto any preview.

    `add` and `finish` return the windows of the mask that are now final.

    Args:
        path: The layer's file.
        region: The part of the scene that is predicted.
        grid: Its model grid, with any pixel size that the user declared.
        spec: What the predictions stand for.
        options: How the mask is polygonized.
        tally: Gives each building its zone.
        preview: Gets the polygons.
        open_files: Closes the layer.
        threads: The number of threads that make buildings.
    """

    def __init__(
        self,
        path: Path,
        region: Region,
        grid: Grid,
        *,
        spec: OutputSpec,
        options: PolygonOptions,
        tally: BuildingTally | None,
        preview: Preview | None,
        open_files: ExitStack,
        threads: int,
    ) -> None:
        self._grid = grid
        self._spec = spec
        self._tally = tally
        self._preview = preview
        self._editor = MaskEditor(region)
        on_edits = self._editor.edit
        names = [label.name for label in spec.classes]
        self.polygonizer: BuildingPolygonizer | LandCoverPolygonizer
        if spec.kind == "buildings":
            self.polygonizer = BuildingPolygonizer(
                grid,
                spec.thresholds,
                options,
                on_edits=on_edits,
                has_ids=spec.has_ids,
                threads=threads,
            )
        else:
            name = BUILDING_CLASSES[0].name
            background = names.index(name) if name in names else None
            self.polygonizer = LandCoverPolygonizer(grid, options, background, on_edits=on_edits)

        self._fields: dict[str, FieldType] = {}
        if spec.kind == "buildings" and spec.has_probabilities:
            self._fields["review"] = "real"
        if spec.has_ids:
            self._fields["instance"] = "integer"
        if tally:
            self._fields["zone"] = tally.zones.file.name_type
        self.layer = open_files.enter_context(
            layer_writer(path, grid, names, more_fields=self._fields, style=self._style())
        )

    def add(self, prediction: WindowPrediction, window: MaskWindow) -> Iterable[MaskWindow]:
        """Take the next window. The windows must come row by row."""
        core = prediction.core
        # At the edge of a downsampled scene, a window can be narrower than one model pixel.
        if not core.width or not core.height:
            return [window]
        self._editor.hold(window)
        probs = prediction.probs
        valid = prediction.patch.valid
        if self._tally:
            self._tally.add_ground(core, valid)
        if isinstance(self.polygonizer, BuildingPolygonizer):
            outline = probs[1] if len(probs) > 1 else prediction.instances
            self._write(self.polygonizer.add(core, probs[0], outline, valid=valid))
        else:
            self._write(self.polygonizer.add(core, window.classes, probs.max(axis=0)))
        return self._editor.release(self.polygonizer.settled_rows)

    def finish(self) -> Iterable[MaskWindow]:
        """Write the polygons that remain after the last window."""
        self._write(self.polygonizer.finish())
        return self._editor.release(self.polygonizer.settled_rows)

    def _style(self) -> str:
        if "review" in self._fields:
            return graduated_style("review", REVIEW_INTERVALS)
        if self._spec.kind == "buildings":
            return categorized_style("class", {BUILDING_CLASSES[1].name: REVIEW_INTERVALS[0].color})
        colors = {label.name: label.rgb for label in self._spec.classes}
        colors.pop(BUILDING_CLASSES[0].name, None)
        return categorized_style("class", colors, filled=True)

    def _write(self, footprints: Footprints) -> None:
        if not len(footprints):
            return
        fields: dict[str, NDArray[Any]] = {}
        if not self._spec.has_probabilities:
            footprints.confidence[:] = np.nan
        if "review" in self._fields:
            fields["review"] = review_scores(footprints, self._grid)
        if self._spec.has_ids and isinstance(footprints, Buildings):
            fields["instance"] = footprints.instance
        if self._tally:
            fields["zone"] = self._tally.add_buildings(footprints.geometry)
        self.layer.write(footprints, **fields)
        if self._preview:
            self._preview.add_polygons(footprints.geometry, fields.get("review"))
