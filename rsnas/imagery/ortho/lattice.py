"""Smooth functions of position, computed at sparse nodes and interpolated between them.

Node (i, j) lies at the centre of the square of `step` pixels in row i and column j. The nodes are
fixed to the grid, so a pixel gets the same value in whichever window it is read.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsnas.imagery.grid import Window
from rsnas.imagery.ortho.sensors import Points


def nodes_around(window: Window, step: int) -> Window:
    """The nodes from which every pixel of the window can be interpolated."""
    if step == 1:
        return window
    half = step // 2
    return Window.between(
        (window.left - half) // step,
        (window.top - half) // step,
        (window.right + half - 1) // step + 1,
        (window.bottom + half - 1) // step + 1,
    )


def node_positions(nodes: Window, step: int) -> Points:
    columns, rows = np.arange(nodes.left, nodes.right), np.arange(nodes.top, nodes.bottom)
    return (np.stack(np.meshgrid(columns, rows), axis=-1) + 0.5) * step


def interpolate(values: NDArray[Any], window: Window, step: int) -> NDArray[np.float32]:
    """Values at `nodes_around(window, step)`, as values at the window's pixels."""
    covered = Window(*(side * step for side in nodes_around(window, step)))
    dense: Any = cv2.resize(values.astype(np.float32, copy=False), (covered.width, covered.height))
    return np.ascontiguousarray(dense[window.within(covered)])
