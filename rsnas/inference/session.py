"""ONNX Runtime sessions, the devices that they run on, and their latency."""

import contextlib
import ctypes
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike, NDArray

INPUT_NAME = "image"
OUTPUT_NAME = "probabilities"
# A graph can name other files to take its weights from. They are looked for in this folder, which
# cannot exist because its parent is a file.
EXTERNAL_DATA_FOLDER = Path(__file__, "no-outside-files")

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_LOG_FATAL_ONLY = 4
_LATENCY_SIDE = 512
_LATENCY_MAX_RUNS = 8
_LATENCY_MAX_SECONDS = 0.1


class Session:
    """An ONNX Runtime session. Each call uses one core, so callers run one window per thread.

    Args:
        graph: The serialized ONNX model.
        device: `cpu` or `cuda`.
        optimize: Whether to optimize the graph. That already runs its constant parts, so it is
            turned off for a file that has not been validated yet.

    Attributes:
        metadata: The model's custom metadata.
        inputs: The shape of each input, by name. A dynamic axis is a string or None.
        outputs: The same for each output.
    """

    def __init__(self, graph: bytes, device: str = "cpu", *, optimize: bool = True) -> None:
        onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)
        provider = _PROVIDERS[device]
        # ONNX Runtime reports with print, and stdout is for records.
        with contextlib.redirect_stdout(sys.stderr):
            if device == "cuda":
                onnxruntime.preload_dlls()
            self._session = onnxruntime.InferenceSession(
                graph, _session_options(optimize=optimize), [provider], enable_fallback=0
            )
        # ONNX Runtime lists CUDA as available even where it cannot load, and falls back silently.
        if provider not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not load the CUDA libraries")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.inputs = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self.outputs = {tensor.name: tensor.shape for tensor in self._session.get_outputs()}

    def run(self, images: NDArray[Any]) -> NDArray[Any]:
        """Return the probabilities for a batch of raw pixel values of shape (N, bands, H, W).

        They have the shape (N, outputs, H, W) for a segmenter, and (N, classes) for a classifier.
        Both are float32, except in a graph from `to_byte_graph`.
        """
        return self._session.run([OUTPUT_NAME], {INPUT_NAME: images})[0]

    def latency(
        self, bands: int, side: int = _LATENCY_SIDE, dtype: DTypeLike = np.float32
    ) -> float:
        """Return the best time of a few runs, in milliseconds of one core per megapixel.

        It is CPU time, which other work on the machine disturbs less than wall-clock time. Where
        the CPU clock only ticks now and then, as every 15.6 ms on Windows, it is wall-clock time.
        """
        is_fine_grained = time.thread_time() < time.thread_time()
        clock = time.thread_time if is_fine_grained else time.perf_counter
        image = np.zeros((1, bands, side, side), dtype)
        seconds: list[float] = []
        # The first run is a warm-up, and does not count towards the time limit.
        while len(seconds) < _LATENCY_MAX_RUNS and sum(seconds[1:]) < _LATENCY_MAX_SECONDS:
            started = clock()
            self.run(image)
            seconds.append(clock() - started)
        return min(seconds) * 1e9 / side**2


def has_nvidia_gpu() -> bool:
    """Return whether an NVIDIA driver finds a GPU.

    Asking the driver is much quicker than loading CUDA to see it fail.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0


def _session_options(*, optimize: bool) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Windows differ in shape, and a memory plan would be kept for each.
    options.enable_mem_pattern = False
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(EXTERNAL_DATA_FOLDER)
    )
    return options
