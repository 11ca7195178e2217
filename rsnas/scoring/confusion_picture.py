"""A confusion matrix as a picture."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rsnas.files import atomic_file

_MAX_NAME = 32
_MAX_NUMBERED_CLASSES = 50
_CELL_INCHES, _MAX_INCHES = 0.45, 28
# For the letters that the default font lacks, where one of them is installed.
_CJK_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "SimHei"}


def draw_confusion(path: Path, matrix: NDArray[np.int64], names: Sequence[str]) -> None:
    """Colours are shares of each true class, so that a rare class shows. Numbers are counts."""
    installed = _CJK_FONTS & set(font_manager.get_font_names())
    style: Any = {"font.family": ["DejaVu Sans", *sorted(installed)], "text.parse_math": False}
    with rc_context(style), warnings.catch_warnings(), atomic_file(path) as draft:
        warnings.filterwarnings("ignore", "Glyph")
        _figure(matrix, names).savefig(draft, format="png", dpi=120, bbox_inches="tight")


def _figure(matrix: NDArray[np.int64], names: Sequence[str]) -> Figure:
    count = len(names)
    side = min(max(_CELL_INCHES * count, 3.5), _MAX_INCHES)
    points = min(9, 0.7 * 72 * side / count)
    figure = Figure(figsize=(side, side))
    axes = figure.add_axes((0, 0, 1, 1))
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, figure.add_axes((1 + 0.15 / side, 0, 0.15 / side, 1))).set_label(
        "share of the true class"
    )
    # The numbers tell classes apart even where no font has the letters of their names.
    labels = [f"{_shortened(name)} ({number})" for number, name in enumerate(names)]
    axes.set_xticks(range(count), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(count), labels)
    axes.tick_params(labelsize=points)
    accuracy = np.trace(matrix) / max(matrix.sum(), 1)
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"accuracy {accuracy:.1%} of {matrix.sum():,} images")
    for row, column in np.argwhere(matrix) if count <= _MAX_NUMBERED_CLASSES else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        text = str(matrix[row, column])
        axes.text(column, row, text, ha="center", va="center", color=colour, size=points)
    return figure


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"
