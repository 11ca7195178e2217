"""Pair images with their labels by name."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.files import stem
from rsnas.imagery.opening import scenes_in

_LABEL_ENDINGS = ("", "_label", "_labels", "_mask", ".mask", "_gt")


class LabelFolder:
    """`labels` are the files to choose from: by default, the images in the folder."""

    def __init__(self, path: Path, labels: Iterable[Path] | None = None) -> None:
        self.path = path
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for label in scenes_in(path) if labels is None else labels:
            self._by_stem[_folded(stem(label))].append(label)

    def candidates(self, image: Path) -> list[Path]:
        """The files that could equally be the image's label."""
        for name in (stem(image) + ending for ending in _LABEL_ENDINGS):
            named = self._by_stem.get(_folded(name), [])
            if found := [path for path in named if not _is_same_file(path, image)]:
                found = [path for path in found if stem(path) == name] or found
                # Nested folders may repeat names; the label then lies in the like-named folder.
                return [path for path in found if path.parent.name == image.parent.name] or found
        return []

    def find(self, image: Path) -> Path | None:
        found = self.candidates(image)
        if len(found) > 1:
            raise RsnasError(f"{image}: both {found[0]} and {found[1]} label it; remove one")
        return found[0] if found else None

    def require(self, image: Path) -> Path:
        label = self.find(image)
        if label is None:
            raise RsnasError(
                f"{image}: has no label in {self.path}; add one named {stem(image)} or "
                f"{stem(image)}_label there, or remove this image"
            )
        return label


def without_labels(images: list[Path]) -> list[Path]:
    """Leave out the label images that lie beside their scenes."""
    keys = [(image.parent, _folded(stem(image))) for image in images]
    labels = {(folder, name + ending) for folder, name in keys for ending in _LABEL_ENDINGS[1:]}
    return [image for image, key in zip(images, keys, strict=True) if key not in labels]


def _folded(name: str) -> str:
    """Windows ignores case, and macOS spells an accent as a letter of its own."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_same_file(one: Path, other: Path) -> bool:
    return one.name == other.name and one.parent.resolve() == other.parent.resolve()
