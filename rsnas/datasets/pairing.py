"""Pair images with label images by name."""

from collections import defaultdict
from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.files import stem
from rsnas.imagery.opening import scenes_in

_LABEL_ENDINGS = ("", "_label", "_labels", "_mask", ".mask", "_gt")


class LabelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for label in scenes_in(path):
            self._by_stem[stem(label)].append(label)

    def find(self, image: Path) -> Path | None:
        for ending in _LABEL_ENDINGS:
            found = [path for path in self._by_stem.get(stem(image) + ending, []) if path != image]
            if len(found) > 1:
                # Nested folders may repeat names; the label then lies in the like-named folder.
                found = [path for path in found if path.parent.name == image.parent.name] or found
            if len(found) > 1:
                raise RsnasError(f"{image}: both {found[0]} and {found[1]} label it; remove one")
            if found:
                return found[0]
        return None

    def require(self, image: Path) -> Path:
        label = self.find(image)
        if label is None:
            raise RsnasError(
                f"{image}: has no label in {self.path}; add an image named {stem(image)} or "
                f"{stem(image)}_label there, or remove this one"
            )
        return label


def without_labels(images: list[Path]) -> list[Path]:
    """Leave out the label images that lie beside their scenes."""
    labels = {image.with_name(stem(image) + end) for image in images for end in _LABEL_ENDINGS[1:]}
    return [image for image in images if image.with_name(stem(image)) not in labels]
