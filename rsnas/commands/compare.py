"""`rsnas compare`: two dates or maps to the buildings that are new, removed or changed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rsnas.change.alignment import MAX_SHIFT, Alignment, align
from rsnas.change.dates import Date, Imagery, Map, PlacedMap, no_shift
from rsnas.change.detector import Detector
from rsnas.change.ground import Ground, common_ground
from rsnas.change.layer import change_writer
from rsnas.change.preview import CHANGE_COLORS, Preview
from rsnas.commands.segment import find_model
from rsnas.config.commands.compare import CompareConfig
from rsnas.config.groups import OrthoOptions, PolygonOptions
from rsnas.errors import RsnasError, UnpackError, WriteError
from rsnas.imagery.open import PREVIEW_ENDING, open_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.imagery.sheets import open_sheets
from rsnas.inference.model import Model
from rsnas.inference.outputs import crs_notes
from rsnas.inference.sliding_window import WINDOW_SIZE
from rsnas.records import Notes, Progress
from rsnas.results.compare import CompareResult
from rsnas.utils.atomic import OutputGuard, removed_if_unused, staged_files
from rsnas.utils.paths import Source
from rsnas.utils.threads import available_cores
from rsnas.vector.reader import is_vector
from rsnas.vector.writer import layer_files
from rsnas.vector.zonal_statistics import BuildingTally
from rsnas.vector.zones import ZoneFile, zones_of

# Without co-registration, two dates are taken not to line up if each has this many buildings, and
# they share less than this fraction of them.
_MIN_BUILDINGS_TO_CHECK = 20
_MIN_SHARED_FRACTION = 0.3


def compare(
    before: Source, after: Source, config: CompareConfig, progress: Progress
) -> CompareResult:
    """Compare a reference with a later date, and write a polygon for each building."""
    started = time.monotonic()
    sources = (before, after)
    _check_options(before, after, config)
    model = None if all(map(_is_layer, sources)) else _load_model(config)
    with _staged_outputs(sources, config) as staging, ExitStack() as resources:
        progress("opening", 0)
        scenes = _open_scenes(sources, config, staging, resources=resources)
        dates: list[Date] = []
        bands = (config.before_bands or config.bands, config.bands)
        for index, source in enumerate(sources):
            if model and index in scenes:
                dates.append(Imagery(scenes[index], model.card, bands[index], config.resolution))
            else:
                assert isinstance(source, Path)
                dates.append(Map(source))
        result = _compare(dates, model, config, staging=staging, progress=progress)
    return replace(result, seconds=round(time.monotonic() - started, 2))


def _is_layer(source: Source) -> bool:
    return isinstance(source, Path) and is_vector(source)


def _check_options(before: Source, after: Source, config: CompareConfig) -> None:
    if _is_layer(before):
        config.refuse(["before_bands"], "to a reference that is a layer")
    if _is_layer(after) and config.before_bands:
        config.refuse(["bands"], "beside --before-bands when the later date is a layer")
    if _is_layer(before) and _is_layer(after):
        imagery_options = ["model", "min_score", "bands", "resolution", "device"]
        imagery_options += [*PolygonOptions.model_fields, *OrthoOptions.model_fields]
        config.refuse(imagery_options, "to two layers")


def _load_model(config: CompareConfig) -> Model:
    path, graph = find_model(config.model)
    model = Model(path, config.device, graph=graph)
    if model.card.task != "segmentation" or model.card.kind != "buildings":
        raise RsnasError(f"{model.path}: does not find buildings; give -m a building model")
    return model


def _outputs(config: CompareConfig) -> dict[str, Path]:
    """Return the files to write, by their fields in the record."""
    layer = config.output
    outputs = {"vectors": layer}
    if config.zones:
        outputs["zones"] = zones_of(layer)
    if config.preview:
        outputs["preview"] = layer.with_suffix(PREVIEW_ENDING)
    return outputs


@contextmanager
def _staged_outputs(sources: Sequence[Source], config: CompareConfig) -> Iterator[Path]:
    """Yield the folder from which the outputs are committed together."""
    files = [file for path in _outputs(config).values() for file in layer_files(path)]
    options = [path for name, path in config.paths().items() if name != "output"]
    inputs = [source for source in sources if isinstance(source, Path)] + options
    guard = OutputGuard(overwrite=config.overwrite, inputs=inputs)

    def check() -> None:
        for file in files:
            guard.check(file)

    folder = config.output.parent
    try:
        with (
            removed_if_unused(folder),
            staged_files(folder, [file.name for file in files], check) as staging,
        ):
            yield staging
    except UnpackError:
        raise
    except WriteError as error:
        raise WriteError(config.output, error.cause) from None


def _open_scenes(
    sources: Sequence[Source], config: CompareConfig, scratch: Path, *, resources: ExitStack
) -> dict[int, Scene]:
    """Open the dates that are imagery. The options for raw imagery go to those that are raw."""
    scenes = {}
    refusals = []
    for index, source in enumerate(sources):
        if _is_layer(source):
            continue
        try:
            scenes[index] = resources.enter_context(_open_date(source, config, scratch))
        except RsnasError as refusal:
            if not config.given_flags(OrthoOptions.model_fields):
                raise
            scenes[index] = resources.enter_context(_open_date(source, OrthoOptions(), scratch))
            refusals.append(refusal)
            if "height_source" in scenes[index].notes.facts:  # raw, so the options are at fault
                raise
    if refusals and len(refusals) == len(scenes):
        raise refusals[0]
    if scenes:
        # GDAL has one cache, which both scenes share.
        widest = max(scenes.values(), key=lambda scene: scene.strip_bytes)
        resources.enter_context(limit_gdal_cache(widest, len(scenes) * 2 * WINDOW_SIZE))
    return scenes


def _open_date(source: Source, options: OrthoOptions, scratch: Path) -> Scene:
    return open_sheets(source, partial(open_scene, options=options, scratch=scratch))


def _compare(
    dates: Sequence[Date],
    model: Model | None,
    config: CompareConfig,
    *,
    staging: Path,
    progress: Progress,
) -> CompareResult:
    """Co-register the dates, and stream their comparison to the files in `staging`."""
    before, after = dates
    threads = config.threads or available_cores()
    ground = common_ground(before, after, config.aoi)
    progress("co-registering", 0)
    alignment = align(dates, ground, model, threads) if config.coregister else None
    if alignment:
        ground = common_ground(before, after, config.aoi, alignment.shift)
    shift = alignment.shift if alignment else no_shift
    placed = [before.on(ground.grid, no_shift), after.on(ground.grid, shift)]

    detector = Detector(placed, ground, model, options=config, threshold=config.min_score)
    preview = Preview(placed, ground.grid) if config.preview else None
    tally = _tally(config, ground, after)
    outputs = _outputs(config)
    with (
        change_writer(staging / config.output.name, before, ground, tally) as layer,
        closing(detector.run(threads, progress, preview=preview, tally=tally)) as batches,
    ):
        for changes in batches:
            layer.write(changes)
            if preview:
                preview.add_changes(changes)
        if isinstance(placed[0], PlacedMap):
            layer.write_rest(placed[0].buildings.row)
    if not detector.judged_pixels:
        raise RsnasError(
            f"{after.path}: has no ground in common with {before.path} that is not nodata; check "
            "that both show the same place"
        )
    counts = {change: layer.counts[change] for change in CHANGE_COLORS}
    if preview:
        preview.save(staging / outputs["preview"].name, counts)

    notes = Notes(warnings=list(before.notes.warnings)).merge(after.notes, ground.notes)
    if tally:
        tally.write(staging / outputs["zones"].name)
        notes = notes.merge(tally.zones.notes)
    if config.coregister and not alignment:
        _require_lined_up(before, after, counts)
        notes.warn("found no tie points, so the two were compared as they lie")
    has_scale = ground.known_pixel_size is not None
    measured = _describe_shift(alignment, ground)
    return CompareResult(
        input=str(after.path),
        reference=str(before.path),
        vectors=str(config.output),
        zones=str(outputs["zones"]) if tally else None,
        preview=str(outputs["preview"]) if preview else None,
        new=counts["new"],
        removed=counts["removed"],
        changed=counts["changed"],
        unchanged=counts["unchanged"],
        changed_how=dict(layer.hows) or None,
        not_compared=layer.counts[None] or None,
        doubtful=detector.doubtful or None,
        outside_zones=tally.outside if tally else None,
        growth_m2={name: round(area, 1) for name, area in layer.areas.items()}
        if has_scale
        else None,
        compared_m2=round(detector.judged_pixels * ground.pixel_size**2) if has_scale else None,
        shift_m=measured if has_scale else None,
        shift_px=None if has_scale else measured,
        tie_points=len(alignment.measured) if alignment else 0,
        reference_facts=before.notes.facts or None,
        seconds=0,
        notes=notes.merge(crs_notes(ground.grid), model.notes) if model else notes,
    )


def _tally(config: CompareConfig, ground: Ground, after: Date) -> BuildingTally | None:
    """Return the tally of `--zones`, for the parts of the zones that are judged."""
    if not config.zones:
        return None
    zones = ZoneFile(config.zones, config.zone_field).on(ground.grid, after.path)
    return BuildingTally(zones, list(CHANGE_COLORS), absent_kinds=["removed"], area=ground.area)


def _require_lined_up(before: Date, after: Date, counts: dict[str, int]) -> None:
    """Refuse a result in which nearly every building was replaced by another."""
    shared = counts["unchanged"] + counts["changed"]
    fewer = shared + min(counts["new"], counts["removed"])
    if fewer >= _MIN_BUILDINGS_TO_CHECK and shared < _MIN_SHARED_FRACTION * fewer:
        raise RsnasError(
            f"{after.path}: its buildings do not line up with those of {before.path} at any shift "
            f"up to {MAX_SHIFT} m; check the georeferencing or, if it is right, pass "
            "--no-coregister"
        )


def _describe_shift(alignment: Alignment | None, ground: Ground) -> list[float] | None:
    """Return the median shift, east and north in metres, or else right and up in map units."""
    if alignment is None:
        return None
    grid = ground.grid
    x, y = np.median(alignment.measured, axis=0)
    if grid.to_meters:
        shift = grid.to_meters @ (x, y)
    else:
        scale = ground.known_pixel_size or abs(grid.transform.determinant) ** 0.5
        shift = (x * scale, -y * scale)
    return [round(float(length), 2) + 0.0 for length in shift]
