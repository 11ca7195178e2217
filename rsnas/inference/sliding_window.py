"""Sliding-window inference: a whole scene through a model, on several threads, in bounded memory.

There are two grids. The *native grid* is the scene's own, on which the mask is written. The *model
grid* is the scene as resampled to the model's pixel size. Often they are the same.

Each window is read with a *halo*: an overlap with its neighbours, of `card.halo` pixels on every
side. The model sees the halo as context, and only the prediction for the window's core is kept, so
the result has no seams.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from rsnas.card import IGNORE_INDEX, ModelCard
from rsnas.imagery.geotiff import BLOCK_SIZE
from rsnas.imagery.grid import Grid, Window, transform_geometries
from rsnas.imagery.scene import Patch, Scene
from rsnas.imagery.views import GridResampler, ResampledScene, area_mask, window_around
from rsnas.inference.model import Model, predict_classes
from rsnas.utils.threads import in_batches, map_ahead

# The usual side of a window's core, in pixels of the model grid.
WINDOW_SIZE = 1024

# A small int8 net needs so little memory that it can have larger windows, and so less halo.
_INT8_WINDOW_SIZE = 1536
_MAX_SMALL_NET_PARAMETERS = 4_000_000
_MAX_NATIVE_WINDOW_SIZE = 4096
# Resampling a prediction back to the native grid takes a few pixels from beyond the core.
_MIN_RESAMPLING_HALO = 8
_BATCH_SIZES = {"cpu": 1, "cuda": 4}


class WindowSpec(NamedTuple):
    """Where one sliding window lies.

    Attributes:
        native: The window on the native grid. These windows partition the region.
        core: The same area on the model grid. The cores also partition the region.
        padded: The core with its halo, aligned to the model's stride. The model is run on this.
        in_aoi: False if the window lies wholly outside the area of interest.
    """

    native: Window
    core: Window
    padded: Window
    in_aoi: bool


class WindowPrediction(NamedTuple):
    """The prediction for one window. Its windows count from the corner of the region.

    Attributes:
        native: The window on the native grid.
        mask: The class indices over `native`, of shape (H, W), with `IGNORE_INDEX` for nodata.
        native_probs: The probabilities times 255 over `native`, of shape (outputs, H, W). They may
            leave out the outline, unless `predict_windows` is asked for it.
        core: The window on the model grid.
        patch: The model's input over `core`.
        probs: The probabilities times 255 over `core`, of shape (outputs, h, w).
        instances: The instance IDs over `core`, if they were read from a mask.
    """

    native: Window
    mask: NDArray[np.uint8]
    native_probs: NDArray[np.uint8]
    core: Window
    patch: Patch
    probs: NDArray[np.uint8]
    instances: NDArray[np.uint32] | None = None


class Region:
    """The part of a scene to predict: all of it, or the bounding box of an area of interest.

    What lies outside the scene's extent is left out, though the output rasters cover it.

    The model still sees the imagery around an area of interest, so the prediction within it is the
    same as for the whole scene.

    Args:
        native_grid: The whole scene's native grid.
        model_grid: The whole scene's model grid.
        aoi: The area of interest, in native pixels.
        extent: The scene's extent.

    Attributes:
        raster_grid: The grid of the output rasters: the native one, cropped to an area of interest.
        native_grid: The native grid, cropped to the region.
        model_grid: The model grid, cropped to the region.
    """

    def __init__(
        self,
        native_grid: Grid,
        model_grid: Grid,
        aoi: shapely.Geometry | None = None,
        extent: Window | None = None,
    ) -> None:
        self._aoi = aoi
        self._whole_model_window = model_grid.window
        self._native_to_model = Affine.scale(
            model_grid.width / native_grid.width, model_grid.height / native_grid.height
        )
        rasters = native_grid.window
        if aoi is not None:
            rasters = window_around(aoi).intersection(rasters)
        self._native_window = rasters
        if extent and min((stored := extent.intersection(rasters)).shape):
            # Windows that are aligned to the rasters' blocks are compressed only once.
            aligned = _align(stored.relative_to(rasters), BLOCK_SIZE)
            moved_back = aligned.relative_to(native_grid.window.relative_to(rasters))
            self._native_window = moved_back.intersection(rasters)
        self._rasters_in_region = rasters.relative_to(self._native_window)
        self.raster_grid = native_grid.cropped(rasters)
        self._model_window = self._on_model_grid(self._native_window)
        self.native_grid = native_grid.cropped(self._native_window)
        self.model_grid = model_grid.cropped(self._model_window)

    def in_rasters(self, native: Window) -> Window:
        """Return where a window of the region lies on `raster_grid`."""
        return native.relative_to(self._rasters_in_region)

    def native_window_size(self, card: ModelCard) -> int:
        """Return the side in native pixels that gives a model windows of about its best size.

        It is a multiple of the output's block size or, if that is too large, of an eighth of it.
        """
        is_light = card.precision == "int8" and card.parameters <= _MAX_SMALL_NET_PARAMETERS
        size = _INT8_WINDOW_SIZE if is_light else WINDOW_SIZE
        ideal = min(size / self._native_to_model.a, _MAX_NATIVE_WINDOW_SIZE)
        multiple = BLOCK_SIZE if ideal >= BLOCK_SIZE else BLOCK_SIZE // 8
        return max(round(ideal / multiple), 1) * multiple

    def windows(self, card: ModelCard, native_size: int) -> list[WindowSpec]:
        """Divide the region, row by row, into windows of `native_size` native pixels a side."""
        halo = card.halo
        if not self._native_to_model.is_identity:
            halo = max(halo, _MIN_RESAMPLING_HALO)
        specs = []
        for native in self._native_window.blocks(native_size):
            core = self._on_model_grid(native)
            padded = _align(core.pad(halo), card.stride).intersection(self._whole_model_window)
            in_aoi = self._aoi is None or self._aoi.intersects(native.box())
            specs.append(WindowSpec(native, core, padded, in_aoi=in_aoi))
        return specs

    def clip(self, prediction: WindowPrediction) -> WindowPrediction:
        """Make nodata of what lies outside the area of interest, and shift to the region's corner.

        The prediction's arrays are changed in place.
        """
        native = prediction.native
        core = prediction.core
        if self._aoi is not None:
            prediction.mask[~area_mask(self._aoi, native)] = IGNORE_INDEX
        if self._aoi is not None and core.width and core.height:
            surroundings = native.pad(_MAX_NATIVE_WINDOW_SIZE).box()
            nearby_aoi = shapely.clip_by_rect(self._aoi, *surroundings.bounds)
            model_aoi = transform_geometries(nearby_aoi, self._native_to_model)
            prediction.patch.valid[~area_mask(model_aoi, core)] = False
        return prediction._replace(
            native=native.relative_to(self._native_window),
            core=core.relative_to(self._model_window),
        )

    def _on_model_grid(self, native: Window) -> Window:
        left, top = self._native_to_model @ (native.left, native.top)
        right, bottom = self._native_to_model @ (native.right, native.bottom)
        return Window.between(round(left), round(top), round(right), round(bottom))


def predict_windows(
    model: Model,
    scene: Scene,
    model_input: Scene,
    *,
    region: Region,
    windows: Sequence[WindowSpec],
    threads: int,
    native_outline: bool = False,
    with_pixels: bool = True,
) -> Generator[WindowPrediction, None, None]:
    """Yield the prediction for each window in order, while threads read and run the next few.

    Args:
        model: A segmentation model.
        scene: The scene on its native grid.
        model_input: The same scene, preprocessed for the model.
        region: The part of the scene to predict.
        windows: The region's windows.
        threads: The number of threads.
        native_outline: Whether to resample a building model's outline to the native grid too.
        with_pixels: Whether each `patch` keeps its bands, and not only its validity mask.
    """
    batch_size = min(_BATCH_SIZES[model.device], len(windows))
    if model.device == "cuda":
        # ONNX Runtime plans its cuDNN calls again whenever the input's shape changes.
        windows = _in_one_shape(windows, model.card.stride, model_input.grid.window)
    predictor = _WindowPredictor(
        model,
        scene,
        model_input,
        batch_size=batch_size,
        native_outline=native_outline,
        with_pixels=with_pixels,
    )
    batches = list(in_batches(windows, batch_size))
    with closing(map_ahead(predictor.predict_batch, batches, threads)) as predicted_batches:
        for predictions in predicted_batches:
            yield from map(region.clip, predictions)


class _WindowPredictor:
    """Reads windows, runs the model on them, and resamples the results to the native grid."""

    def __init__(
        self,
        model: Model,
        scene: Scene,
        model_input: Scene,
        *,
        batch_size: int,
        native_outline: bool,
        with_pixels: bool,
    ) -> None:
        self._model = model
        self._model_input = model_input
        self._batch_size = batch_size
        self._with_pixels = with_pixels
        self._is_resampled = scene.grid != model_input.grid
        self._native_outputs = None if native_outline or model.card.kind == "cover" else 1
        self._to_native = GridResampler(model_input.grid, scene.grid, is_smooth=True)

    def predict_batch(self, batch: Sequence[WindowSpec]) -> list[WindowPrediction]:
        """Predict a batch of windows. The model is not run on those that are all nodata."""
        patches, native_masks = zip(*map(self._read, batch), strict=True)
        outputs = self._predict([patch for patch in patches if patch.valid.any()])
        predictions = []
        for spec, padded, valid in zip(batch, patches, native_masks, strict=True):
            rows, columns = spec.core.slices_in(spec.padded)
            pixels = padded.pixels if self._with_pixels else padded.pixels[:0].copy()
            core_patch = Patch(pixels[:, rows, columns], padded.valid[rows, columns])
            if padded.valid.any():
                predictions.append(self._prediction(spec, core_patch, next(outputs), valid=valid))
            else:
                predictions.append(self._nodata_prediction(spec, core_patch))
        return predictions

    def _predict(self, patches: Sequence[Patch]) -> Iterator[NDArray[np.uint8]]:
        """Yield each patch's probabilities. They are 0 further than the halo from its imagery."""
        parts = [self._part_to_predict(patch.valid) for patch in patches]
        crops = [
            Patch(pixels[:, *part], valid[part])
            for (pixels, valid), part in zip(patches, parts, strict=True)
        ]
        outputs = self._model.predict(crops, self._batch_size)
        for patch, part, probs in zip(patches, parts, outputs, strict=True):
            if probs.shape[1:] == patch.valid.shape:
                yield probs
            else:
                whole = np.zeros((len(probs), *patch.valid.shape), np.uint8)
                whole[:, *part] = probs
                yield whole

    def _part_to_predict(self, valid: NDArray[np.bool_]) -> tuple[slice, slice]:
        """Return the rows and columns of a patch's imagery with a halo or, on a GPU, all."""
        card = self._model.card
        whole = Window(0, 0, *valid.shape[::-1])
        imagery = whole
        if self._model.device == "cpu":
            imagery = Window(*cv2.boundingRect(valid.view(np.uint8)))
        padded = imagery.pad(max(card.halo, _MIN_RESAMPLING_HALO))
        return _align(padded, card.stride).intersection(whole).slices_in(whole)

    def _read(self, spec: WindowSpec) -> tuple[Patch, NDArray[np.bool_]]:
        """Return the model's input over `padded`, and the validity mask over `native`."""
        if not spec.in_aoi:
            return self._model_input.blank(spec.padded), np.zeros(spec.native.shape, bool)
        if self._is_resampled:
            assert isinstance(self._model_input, ResampledScene)
            return self._model_input.read_with_mask(spec.padded, spec.native)
        patch = self._model_input.read(spec.padded)
        return patch, patch.valid[spec.core.slices_in(spec.padded)]

    def _prediction(
        self,
        spec: WindowSpec,
        core_patch: Patch,
        padded_probs: NDArray[np.uint8],
        *,
        valid: NDArray[np.bool_],
    ) -> WindowPrediction:
        probs = padded_probs[:, *spec.core.slices_in(spec.padded)]
        native_probs = probs
        if self._is_resampled:
            planes = padded_probs[: self._native_outputs]
            native_probs = np.stack(
                [self._to_native.apply(plane, spec.padded, spec.native) for plane in planes]
            )
        mask = predict_classes(self._model.card, native_probs)
        if not valid.all():
            mask[~valid] = IGNORE_INDEX
        return WindowPrediction(
            native=spec.native,
            mask=mask,
            native_probs=native_probs,
            core=spec.core,
            patch=core_patch,
            probs=probs,
        )

    def _nodata_prediction(self, spec: WindowSpec, core_patch: Patch) -> WindowPrediction:
        channels = len(self._model.card.outputs)
        return WindowPrediction(
            native=spec.native,
            mask=np.full(spec.native.shape, IGNORE_INDEX, np.uint8),
            native_probs=np.zeros((channels, *spec.native.shape), np.uint8),
            core=spec.core,
            patch=core_patch,
            probs=np.zeros((channels, *spec.core.shape), np.uint8),
        )


def _in_one_shape(windows: Sequence[WindowSpec], stride: int, scene: Window) -> list[WindowSpec]:
    """Widen the halos, towards the inside of the `scene`, until all windows pad to one shape."""
    limit = _align(scene, stride)
    height, width = np.max([_align(spec.padded, stride).shape for spec in windows], axis=0).tolist()
    specs = []
    for spec in windows:
        left = min(spec.padded.left, limit.right - width)
        top = min(spec.padded.top, limit.bottom - height)
        specs.append(spec._replace(padded=Window(left, top, width, height).intersection(scene)))
    return specs


def _align(window: Window, stride: int) -> Window:
    """Return the smallest window around `window` whose edges are multiples of `stride`."""
    return Window.between(
        left=window.left - window.left % stride,
        top=window.top - window.top % stride,
        right=window.right + -window.right % stride,
        bottom=window.bottom + -window.bottom % stride,
    )
