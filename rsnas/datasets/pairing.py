"""Pair images with their label files by name.

The label of `a.tif` has the stem `a`, or `a` with a usual ending such as `_label`. Case and Unicode
normalisation do not matter.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urljoin

from rsnas.errors import RsnasError
from rsnas.imagery.open import scenes_in
from rsnas.utils.paths import Source, Url, stem

# What may follow an image's stem in that of its label, in order of preference.
_LABEL_ENDINGS = ("_label", "_labels", "_mask", ".mask", "_gt")


class NoLabelsError(RsnasError):
    """A scene has no labels. That is a fault only if no other scene has any."""


class LabelFolder:
    """The label files below a folder, indexed by stem.

    Args:
        path: The folder.
        labels: The files to choose from. The default is every raster below the folder.
    """

    def __init__(self, path: Path, labels: Iterable[Path] | None = None) -> None:
        self.path = path
        if labels is None:
            labels = scenes_in(path)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for label in labels:
            self._by_stem[_normalize(stem(label))].append(label)

    def candidates(self, image: Source) -> list[Path]:
        """Return the files that match an image's name equally well."""
        for ending in ("", *_LABEL_ENDINGS):
            name = stem(image) + ending
            named = self._by_stem.get(_normalize(name), [])
            found = [path for path in named if not _is_same_file(path, image)]
            if found:
                return _best_matches(found, name, image)
        return []

    def find(self, image: Source) -> Path | None:
        """Return an image's label file if it has one, and refuse an image that has several."""
        found = self.candidates(image)
        if len(found) > 1:
            raise RsnasError(f"{image}: both {found[0]} and {found[1]} label it; remove one")
        return found[0] if found else None

    def require(self, image: Source) -> Path:
        """Return an image's label file, and refuse an image that has none or several."""
        label = self.find(image)
        if label is None:
            raise NoLabelsError(
                f"{image}: has no label in {self.path}; add one named {stem(image)} or "
                f"{stem(image)}_label there, or remove this image"
            )
        return label


def exclude_label_images(images: Sequence[Source]) -> list[Source]:
    """Return the images that are not named as the label of another image in their folder."""
    keys = [(_parent(image), _normalize(stem(image))) for image in images]
    label_keys = {(folder, name + ending) for folder, name in keys for ending in _LABEL_ENDINGS}
    return [image for image, key in zip(images, keys, strict=True) if key not in label_keys]


def _best_matches(labels: list[Path], name: str, image: Source) -> list[Path]:
    """Prefer the exact spelling of `name`, and then a folder that is named as the image's.

    The second matters where nested folders repeat file names.
    """
    if same_spelling := [path for path in labels if stem(path) == name]:
        labels = same_spelling
    folder_name = _parent(image).name
    if same_folder_name := [path for path in labels if path.parent.name == folder_name]:
        labels = same_folder_name
    return labels


def _parent(image: Source) -> Source:
    """Return the folder of an image. That of a URL has no query, which may differ for each file."""
    if isinstance(image, Url):
        return Url(urljoin(str(image), "."))
    return image.parent


def _normalize(name: str) -> str:
    """Fold case and compose accents, because Windows ignores case and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_same_file(label: Path, image: Source) -> bool:
    return (
        isinstance(image, Path)
        and label.name == image.name
        and label.parent.resolve() == image.parent.resolve()
    )
