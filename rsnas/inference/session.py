"""ONNX Runtime sessions, the devices that they run on, and their speed."""

import contextlib
import ctypes
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

INPUT_NAME, OUTPUT_NAME = "image", "probabilities"
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL_ONLY = 4
_NO_FOLDER = str(Path(__file__, "no-outside-files"))
_TIMED_SIDE, _TIMED_RUNS, _TIMED_SECONDS = 512, 8, 0.1


class Session:
    """Each call uses one core, so callers run a window per thread."""

    def __init__(self, graph: bytes, device: str = "cpu", is_optimised: bool = True) -> None:
        """Vetting does not optimise, because that already runs the constant parts of a graph."""
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Windows differ in shape, and a memory plan would be kept for each.
        options.enable_mem_pattern = False
        if not is_optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A graph can name other files to take weights from. None can lie below this.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", _NO_FOLDER
        )
        # ONNX Runtime reports with print, and stdout is for records.
        with contextlib.redirect_stdout(sys.stderr):
            if device == "cuda":
                onnxruntime.preload_dlls()
            self._session = onnxruntime.InferenceSession(
                graph, options, [_PROVIDERS[device]], enable_fallback=0
            )
        # It lists CUDA as available, and falls back in silence, even where CUDA cannot load.
        if _PROVIDERS[device] not in self._session.get_providers():
            raise RuntimeError("ONNX Runtime could not load the CUDA libraries")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.inputs = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self.outputs = {tensor.name: tensor.shape for tensor in self._session.get_outputs()}

    def run(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._session.run([OUTPUT_NAME], {INPUT_NAME: images})[0]

    def latency(self, bands: int, side: int = _TIMED_SIDE) -> float:
        """Milliseconds of one core per megapixel. Processor time, so other work matters less."""
        image = np.zeros((1, bands, side, side), np.float32)
        times: list[float] = []
        while len(times) < _TIMED_RUNS and sum(times[1:]) < _TIMED_SECONDS:
            started = time.thread_time()
            self.run(image)
            times.append(time.thread_time() - started)
        return min(times) * 1e9 / side**2


def has_nvidia_gpu() -> bool:
    """Asks the driver, which is much quicker than loading CUDA to see it fail."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0
