"""The labels that results are scored against."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from rsnas.card import Kind, LabelClass
from rsnas.datasets.classes import LabelOptions
from rsnas.datasets.labels import PlacedLabels, open_labels
from rsnas.errors import RsnasError
from rsnas.imagery.vectors import read_polygons
from rsnas.workflows.predicted import Predicted


class Truth:
    """Labels that are read once, however many results they score."""

    def __init__(
        self, path: Path, options: LabelOptions, area: Path | None, results: Sequence[Path]
    ) -> None:
        self.path, self.options = path, options
        self._area = read_polygons(area) if area else None
        self._open = cache(partial(open_labels, path, images=list(map(_scene_of, results))))

    def place(self, result: Path, predicted: Predicted) -> AbstractContextManager[PlacedLabels]:
        options = self.options
        if predicted.kind == "cover":
            options = replace(options, kind="cover", classes=options.classes or predicted.classes)
        source = self._open(options)
        check_same_classes(self.path, source, result, predicted)
        name = _scene_of(result) if self.path.is_dir() else result
        return source.place(name, predicted.grid, predicted.grid, self._area)


def _scene_of(result: Path) -> Path:
    """A result under the stem of its scene, by which it pairs with a label image."""
    return result.parent / (result.stem.removesuffix(".mask") + result.suffix)


class _Classified(Protocol):
    @property
    def kind(self) -> Kind: ...

    @property
    def classes(self) -> tuple[LabelClass, ...]: ...


def check_same_classes(truth: Path, true: _Classified, result: Path, found: _Classified) -> None:
    if (true.kind, len(true.classes)) != (found.kind, len(found.classes)):
        own, other = (", ".join(label.name for label in side.classes[:6]) for side in (true, found))
        raise RsnasError(
            f"{truth}: holds {own}, but {result} has {other}; check the paths, or pass "
            "--kind buildings if each value is one building"
        )
