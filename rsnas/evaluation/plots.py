"""The confusion matrix that `rsnas evaluate --map` draws for a classifier."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 120
_POINTS_PER_INCH = 72
_CELL_INCHES = 0.45
_MIN_FIGURE_INCHES = 3.5
_MAX_FIGURE_INCHES = 28
_COLORBAR_INCHES = 0.15
_MAX_FONT_POINTS = 9
_FONT_FRACTION_OF_CELL = 0.7
_MAX_NAME_LENGTH = 32
# With more classes than this, the cells are too small to hold their counts.
_MAX_ANNOTATED_CLASSES = 50
# These have the characters that the default font lacks. Those that are installed are used.
_CJK_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "SimHei"}


def draw_confusion(path: Path, matrix: NDArray[np.int64], class_names: Sequence[str]) -> None:
    """Write a confusion matrix, whose rows are the true classes, as a PNG.

    The numbers are counts. The colours are normalized by row, so that a rare class shows.
    """
    import matplotlib.font_manager  # slow to import, and needed only here

    cjk_fonts = sorted(_CJK_FONTS & set(matplotlib.font_manager.get_font_names()))
    style: Any = {"font.family": ["DejaVu Sans", *cjk_fonts], "text.parse_math": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = _confusion_figure(matrix, class_names)
        figure.savefig(path, format="png", dpi=_DPI, bbox_inches="tight")


def _confusion_figure(matrix: NDArray[np.int64], class_names: Sequence[str]) -> "Figure":
    from matplotlib.figure import Figure

    num_classes = len(class_names)
    inches = min(max(_CELL_INCHES * num_classes, _MIN_FIGURE_INCHES), _MAX_FIGURE_INCHES)
    cell_points = _POINTS_PER_INCH * inches / num_classes
    font_points = min(_MAX_FONT_POINTS, _FONT_FRACTION_OF_CELL * cell_points)
    figure = Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1))
    fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    colorbar_width = _COLORBAR_INCHES / inches
    colorbar_axes = figure.add_axes((1 + colorbar_width, 0, colorbar_width, 1))
    figure.colorbar(image, colorbar_axes).set_label("fraction of the true class")

    # The indices tell classes apart even where no font has the characters of their names.
    labels = [f"{_shorten(name)} ({index})" for index, name in enumerate(class_names)]
    axes.set_xticks(range(num_classes), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(num_classes), labels)
    axes.tick_params(labelsize=font_points)
    axes.set(xlabel="predicted", ylabel="true")
    accuracy = np.trace(matrix) / max(matrix.sum(), 1)
    axes.set_title(f"accuracy {accuracy:.1%} of {matrix.sum():,} images")

    if num_classes <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            count = str(matrix[row, column])
            axes.text(column, row, count, ha="center", va="center", color=color, size=font_points)
    return figure


def _shorten(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
