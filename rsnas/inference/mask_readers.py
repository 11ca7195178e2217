"""Read a finished mask in windows, as if a model had just predicted them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsnas.card import BUILDING_CLASSES, IGNORE_INDEX, Thresholds
from rsnas.config.commands.polygonize import MaskType
from rsnas.datasets.label_encoding import LabelEncoding
from rsnas.datasets.label_raster import COLOR_FLAG, Codes, LabelRaster
from rsnas.errors import RsnasError
from rsnas.imagery.grid import Grid, Window
from rsnas.imagery.raster import RasterScene
from rsnas.imagery.scene import Patch
from rsnas.inference.model import OutputSpec, predict_classes, quantize
from rsnas.inference.sliding_window import WindowPrediction

_CERTAIN = np.uint8(255)
_MAX_ID = 2**32 - 1


@dataclass
class MaskReader(ABC):
    """An open mask. `rsnas.inference.mask_types.open_mask` makes one.

    Attributes:
        scene: The file, with its grid and notes.
        mask_type: What its pixels hold.
        spec: What the windows that `read` returns stand for.
    """

    scene: RasterScene
    mask_type: MaskType
    spec: OutputSpec

    @abstractmethod
    def read(self, window: Window) -> WindowPrediction:
        """Read one window, on one thread at a time."""


class CodedMask(MaskReader):
    """A binary or class mask: each of its values or colours stands for a class."""

    def __init__(self, scene: RasterScene, raster: LabelRaster, encoding: LabelEncoding) -> None:
        spec = OutputSpec(encoding.kind, encoding.classes, Thresholds(), has_probabilities=False)
        super().__init__(scene, "binary" if encoding.kind == "buildings" else "classes", spec)
        self.encoding = encoding
        self._raster = raster

    def read(self, window: Window) -> WindowPrediction:
        """Read one window."""
        classes = self.encoding.decode(read_codes(self._raster, window))
        valid = classes != IGNORE_INDEX
        is_certain = classes == 1 if self.spec.kind == "buildings" else valid
        return _prediction(window, classes, (is_certain * _CERTAIN)[None], valid)


class InstanceMask(MaskReader):
    """A mask with an ID from 0 up, or a colour, for each building.

    Args:
        scene: The file.
        raster: The same file.
        background: The code of the ground between the buildings.
        nodata: The codes that are neither. Any other negative code is nodata too.
    """

    def __init__(
        self, scene: RasterScene, raster: LabelRaster, background: int, nodata: Collection[int]
    ) -> None:
        spec = OutputSpec(
            "buildings", BUILDING_CLASSES, Thresholds(), has_probabilities=False, has_ids=True
        )
        super().__init__(scene, "instances", spec)
        self._raster = raster
        self._background = background
        self._nodata = list(nodata)

    def read(self, window: Window) -> WindowPrediction:
        """Read one window."""
        codes = read_codes(self._raster, window)
        is_building = (codes >= 0) & (codes != self._background)
        for code in self._nodata:
            is_building &= codes != code
        if _MAX_ID < int(codes.max(initial=0, where=is_building)) < COLOR_FLAG:
            raise RsnasError(
                f"{self.scene.path}: its IDs pass the limit of {_MAX_ID:,}; number the buildings "
                "from 1"
            )
        valid = is_building | (codes == self._background)
        classes = is_building.astype(np.uint8)
        prediction = _prediction(window, classes, (is_building * _CERTAIN)[None], valid)
        return prediction._replace(instances=codes.astype(np.uint32))


class ProbabilityMask(MaskReader):
    """A mask of the probabilities of buildings, with or without outlines, or of classes.

    Args:
        scene: The file.
        spec: What its bands stand for.
        read_probs: Reads a window as float32 of shape (outputs, H, W), from about 0 to 1.
    """

    def __init__(
        self, scene: RasterScene, spec: OutputSpec, read_probs: Callable[[Window], Patch]
    ) -> None:
        super().__init__(scene, "probability", spec)
        self._read_probs = read_probs

    def read(self, window: Window) -> WindowPrediction:
        """Read one window."""
        pixels, valid = self._read_probs(window)
        probs = quantize(pixels.clip(0, 1))
        # Bytes would tie classes whose probabilities are close.
        classes = predict_classes(self.spec, probs if self.spec.kind == "buildings" else pixels)
        return _prediction(window, classes, probs, valid)


def read_codes(raster: LabelRaster, window: Window) -> Codes:
    """Read a window of a raster's own grid."""
    pixels = Grid(raster.grid.width, raster.grid.height)
    return raster.read(pixels, pixels.cropped(window))


def _prediction(
    window: Window, classes: NDArray[np.uint8], probs: NDArray[Any], valid: NDArray[np.bool_]
) -> WindowPrediction:
    classes[~valid] = IGNORE_INDEX
    return WindowPrediction(
        native=window,
        mask=classes,
        native_probs=probs,
        core=window,
        patch=Patch(probs, valid),
        probs=probs,
    )
