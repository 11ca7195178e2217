"""Measure the bundled classifier on EuroSAT images that were changed in scale or in colour.

The changes are simulated, on the test split. A stretch takes the percentiles of all the
images of its row, as `classify --grid` takes those of a scene.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.common import argument_parser, data_folder
from rsnas.imagery.chips import open_image
from rsnas.imagery.scene import Patch
from rsnas.inference.classifier import Classifier
from rsnas.inference.model import Model
from rsnas.models import SCENES

# Of shape (images, height, width, 3).
Images = NDArray[Any]

# Roughly what the atmosphere adds to red, green and blue.
_HAZE = np.array([15.0, 30.0, 55.0])
_URBAN = ("Highway", "Industrial", "Residential")


def main() -> None:
    """Print the accuracy after each change."""
    argument_parser(__doc__).parse_args()
    classifier = Classifier(Model(SCENES.path))
    files = sorted((data_folder() / "scenes/eurosat/test").glob("*/*"))
    images = np.stack([_read(file) for file in files])
    names = np.array([file.parent.name for file in files])
    by_pillow = np.stack([np.asarray(Image.open(file)) for file in files])
    for change, changed in (*_changes(images, classifier), ("decoded by Pillow", by_pillow)):
        print(f"{change}: {np.mean(_classify(changed, classifier) == names):.3f}")
    is_urban = np.isin(names, _URBAN)
    urban = _classify(_stretch(images[is_urban], classifier), classifier)
    print(f"only urban ground, stretched: {np.mean(urban == names[is_urban]):.3f}")


def _read(file: Path) -> NDArray[np.uint8]:
    with open_image(file) as scene:
        return scene.read(scene.grid.window).pixels.transpose(1, 2, 0)


def _changes(images: Images, classifier: Classifier) -> Iterator[tuple[str, Images]]:
    yield "none", images
    for side in (58, 32):
        yield f"cut to {10 * side} m", images[:, :side, :side]
    coarse = [cv2.resize(image, (43, 43), interpolation=cv2.INTER_AREA) for image in images]
    yield "pixels of 15 m", np.stack(coarse)
    yield "grey", images.mean(axis=3, keepdims=True).repeat(3, axis=3)
    yield "without haze", images - _HAZE
    yield "without haze, stretched", _stretch(images - _HAZE, classifier)


def _stretch(images: Images, classifier: Classifier) -> Images:
    wanted = classifier.card.imagery.values
    low, high = np.percentile(images.reshape(-1, 3), (2, 98), axis=0)
    return (images - low) / (high - low) * np.subtract(wanted.high, wanted.low) + wanted.low


def _classify(images: Images, classifier: Classifier) -> NDArray[np.str_]:
    shape = (classifier.input_size, classifier.input_size)
    resized = (cv2.resize(image, shape) for image in images.clip(0, 255).astype(np.uint8))
    chips = [Patch(image.transpose(2, 0, 1), np.ones(shape, bool)) for image in resized]
    return np.array(classifier.card.outputs)[classifier.classify(chips).argmax(axis=1)]


if __name__ == "__main__":
    main()
