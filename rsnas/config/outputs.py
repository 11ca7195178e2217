"""What the name given to `-o` says about the kind of output, and the options of a layer."""

import os
from pathlib import Path
from typing import Self

from pydantic import model_validator

from rsnas.config.base import option
from rsnas.config.groups import FormatOptions, OutputFolderOptions, PolygonOptions, ZoneOptions
from rsnas.config.values import VECTOR_FORMAT_SUFFIXES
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


class LayerOptions(OutputFolderOptions, FormatOptions, PolygonOptions, ZoneOptions):
    """The options of a command that turns the probabilities of each input into a layer."""

    HEADING = "Options"

    output: Path = option(
        ...,
        "The folder to write into or, for one input, the polygons' file, such as buildings.gpkg.",
        metavar="PATH",
        aliases=("-o",),
    )
    min_confidence: float = option(
        0.0, "Drop buildings whose mean probability is lower.", metavar="PROBABILITY", ge=0, le=1
    )

    @property
    def named_layer(self) -> Path | None:
        """`output` if it names the polygons' file, and not a folder."""
        is_layer = self.output.suffix in VECTOR_FORMAT_SUFFIXES.values()
        return self.output if is_layer and names_a_file(self.output) else None

    def with_output_folder(self) -> Self:
        """Return the options with the folder and the format that a `named_layer` implies."""
        layer = self.named_layer
        if layer is None:
            return self
        return self.model_copy(update={"output": layer.parent, "format": layer.suffix[1:]})

    @model_validator(mode="after")
    def _check_layer_options(self) -> Self:
        if self.named_layer is None:
            suffixes = ", ".join(VECTOR_FORMAT_SUFFIXES.values())
            require_folder(self.output, f"give -o FOLDER, or a name that ends in {suffixes}")
        elif "format" in self.model_fields_set and f".{self.format}" != self.output.suffix:
            raise UsageError(f"--format {self.format} contradicts -o {self.output}; drop it")
        if self.shape == "raw":
            self.refuse(["tolerance"], "to --shape raw")
        return self
