"""What the name given to `-o` says about the kind of output."""

import os
from pathlib import Path

from rsnas.config.values import (
    VECTOR_FORMAT_SUFFIXES,
)
from rsnas.errors import UsageError

MAP_SUFFIXES = (".png", *VECTOR_FORMAT_SUFFIXES.values())
# Whoever ends -o in one of these expects a file.
_FILE_SUFFIXES = (*MAP_SUFFIXES, ".tif", ".tiff", ".jpg", ".json", ".csv", ".kml", ".onnx", ".zip")


def names_a_file(output: Path) -> bool:
    """Return whether `-o` is meant as a file, and not as a folder."""
    # Path.is_dir raises for a name that is too long.
    return output.suffix.lower() in _FILE_SUFFIXES and not os.path.isdir(output)  # noqa: PTH112


def require_folder(output: Path, remedy: str = "give -o FOLDER") -> None:
    """Refuse an `-o` that names a file, for a command that writes a folder."""
    if names_a_file(output):
        raise UsageError(f"-o {output}: names a file, but this command writes a folder; {remedy}")
