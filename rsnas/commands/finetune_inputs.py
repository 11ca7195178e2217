"""Open the scenes, labels and corrections of `rsnas finetune`."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rsnas.card import ModelCard
from rsnas.commands.layer_job import MOSAIC
from rsnas.commands.segment import segment
from rsnas.config.commands.finetune import FinetuneConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.groups import OrthoOptions
from rsnas.datasets.classes import LabelSpec
from rsnas.datasets.edited_layer import Edits, find_edits
from rsnas.datasets.label_files import open_labels
from rsnas.datasets.pairing import LabelFolder
from rsnas.datasets.user_labels import ClassLabels, CorrectionFile, UserLabels
from rsnas.errors import RsnasError
from rsnas.evaluation.inputs import GroundTruth, mask_of
from rsnas.imagery.mosaic import MosaicScene
from rsnas.imagery.open import open_scene
from rsnas.imagery.preprocess import declared_pixel_size, preprocess_scene
from rsnas.imagery.raster import limit_gdal_cache
from rsnas.imagery.scene import Scene
from rsnas.inference.mask_check import require_imagery
from rsnas.inference.sliding_window import WINDOW_SIZE
from rsnas.records import Failure, Notes, Progress
from rsnas.training.data.scene_tiles import ModelInput
from rsnas.utils.paths import Source, require_file
from rsnas.vector.reader import read_polygons, vectors_in
from rsnas.vector.zones import without_zone_results


@dataclass(frozen=True, kw_only=True)
class FinetuneInputs:
    """The inputs of one command.

    Attributes:
        sources: The scenes or, with `--mosaic`, the tiles of the one scene.
        config: The command's options.
        model: The starting model's file.
        card: Its card.
        scratch: A folder for temporary files.
        notes: Gets what was done to the scenes and the files.
        progress: Is told how much has been read.
    """

    sources: Sequence[Source]
    config: FinetuneConfig
    model: Path
    card: ModelCard
    scratch: Path
    notes: Notes
    progress: Progress

    @property
    def scenes(self) -> Sequence[Source]:
        """The names of the scenes."""
        return [MOSAIC] if self.config.mosaic else self.sources

    def open_scenes(self) -> Iterator[ModelInput]:
        """Yield each scene as `rsnas segment` would give it to the model, and then close it."""
        config = self.config
        open_tile = partial(open_scene, options=config, scratch=self.scratch)
        for source in self.scenes:
            scene: Scene = (
                MosaicScene(source, self.sources, open_tile)
                if source is MOSAIC
                else open_tile(source)
            )
            with scene:
                if not config.bands:
                    require_imagery(scene)
                declared_pixel_size(scene, config.resolution)
                with limit_gdal_cache(scene, WINDOW_SIZE):
                    model_input = preprocess_scene(
                        scene,
                        self.card.imagery,
                        config.bands,
                        config.resolution,
                        correct_exposure=self.card.kind == "buildings",
                    )
                yield ModelInput(source, scene.grid, model_input)
                for warning in scene.notes.merge(model_input.notes).warnings:
                    self.notes.warn(warning)
                if len(self.scenes) == 1:
                    self.notes.add(**model_input.notes.facts)

    def open_labels(self) -> UserLabels:
        """Read the files of labels and corrections, and find the edits of each edited layer."""
        config = self.config
        area = read_polygons(config.labelled_area) if config.labelled_area else None
        return UserLabels(
            kind=self.card.kind,
            labels=[self._open_class_labels(path) for path in config.labels],
            labelled_area=area,
            corrections=list(self._read_corrections()),
            scene_count=len(self.scenes),
        )

    def _open_class_labels(self, path: Path) -> ClassLabels:
        config = self.config
        spec = LabelSpec.parse(config.kind, config.classes, config.label_field, config.encoding)
        truth = GroundTruth(path, spec, labelled_area=None, predictions=[])
        labels = open_labels(path, truth.spec_for(self.model, self.card), self.scenes)
        return ClassLabels(labels, truth.match_classes(labels, self.model, self.card))

    def _read_corrections(self) -> Iterator[CorrectionFile]:
        for given, path, scenes in self._files(self.config.add):
            file = read_polygons(path, may_be_empty=True)
            if len(file.traces) and not len(file.geometry):
                raise RsnasError(f"{path}: holds no polygons; draw each missed building's outline")
            if len(file.traces):
                self.notes.warn(f"{path}: its {len(file.traces)} points and lines were left out")
            yield CorrectionFile(given, file, adds=True, scenes=scenes)
        for given, path, scenes in self._files(self.config.remove):
            file = read_polygons(path, may_be_empty=True)
            yield CorrectionFile(given, file, adds=False, scenes=scenes)
        for given, path, scenes in self._files(self.config.edited):
            self.progress(f"finding the edits of {path.name}", 0)
            added, removed, slivers = self._find_edits(path, scenes)
            yield CorrectionFile(given, added, adds=True, scenes=scenes)
            yield CorrectionFile(given, removed, adds=False, scenes=scenes)
            yield CorrectionFile(given, slivers, adds=False, scenes=scenes, is_counted=False)

    def _files(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Path, list[Source]]]:
        """Yield each path with each of its vector files, and the scenes that this is named after.

        If some files of a folder are named after scenes, the others belong to other scenes.
        """
        for given in map(require_file, paths):
            files = vectors_in(given) if given.is_dir() and given.suffix != ".gdb" else [given]
            if not files:
                raise RsnasError(f"{given}: holds no vector files; check the path")
            files = without_zone_results(files)
            folder = LabelFolder(given, files)
            named: dict[Path, list[Source]] = {}
            for scene in self.scenes:
                if file := folder.find(scene):
                    named.setdefault(file, []).append(scene)
            for file in named or files:
                yield given, file, named.get(file, [])

    def _find_edits(self, layer: Path, scenes: Sequence[Source]) -> Edits:
        mask = mask_of(layer)
        if mask.exists():
            return find_edits(layer, mask)
        if len(scenes or self.scenes) > 1:
            raise RsnasError(
                f"{layer}: its mask is not beside it, and its scene is not known; put its mask "
                f"there as {mask.name}, or name it after its scene"
            )
        sources = self.sources if self.config.mosaic else scenes or self.sources
        return find_edits(layer, self._segment_again(sources), is_own_mask=False)

    def _segment_again(self, sources: Sequence[Source]) -> Path:
        """Return the mask that the starting model gives for one scene, by default."""
        shared = {"bands", "resolution", "mosaic", *OrthoOptions.model_fields}
        options = self.config.model_dump(include=shared, exclude_defaults=True)
        folder = self.scratch / uuid.uuid4().hex
        config = SegmentConfig(output=folder, model=self.model, **options)
        (record,) = segment(sources, config, self.progress)
        if isinstance(record, Failure):
            raise RsnasError(record.error)
        return Path(record.mask)
