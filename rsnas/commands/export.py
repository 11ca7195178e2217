"""A run or a model to one self-contained ONNX file, for rsnas or for another tool."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rsnas.card import Precision
from rsnas.errors import RsnasError, UsageError
from rsnas.export.deepness import for_deepness
from rsnas.export.stac import stac_item
from rsnas.inference.model import open_model, resolve_model
from rsnas.records import Record, succeeded
from rsnas.utils.atomic import OutputGuard, staged_files


@dataclass(frozen=True)
class ExportOptions:
    precision: Precision = "fp32"
    description: str = ""
    tool: Literal["rsnas", "deepness"] = "rsnas"
    stac: bool = False  # also write <stem>.stac.json
    compact: bool = False  # store the kernels in 16 bits

    def __post_init__(self) -> None:
        if self.compact and self.precision != "fp32":
            raise UsageError(f"--precision {self.precision} is compact already; drop --compact")
        if self.tool == "deepness" and (self.stac or self.precision != "fp32"):
            raise UsageError("--for deepness takes neither --stac nor --precision")


def export(
    source: Path, output: Path, options: ExportOptions = ExportOptions(), overwrite: bool = False
) -> Record:
    """`source` is a run, an exported model, or "buildings" for the bundled one."""
    if output.suffix.lower() != ".onnx":
        raise UsageError(f"-o {output}: name the file to write, ending in .onnx")
    path, item = resolve_model(source), output.with_suffix(".stac.json")
    outputs = [output, item] if options.stac else [output]
    guard = OutputGuard(overwrite, [path])

    def check() -> None:
        for file in outputs:
            guard.check(file)

    check()
    record: Record = {}
    if path.suffix.lower() != ".onnx":
        from rsnas.export.onnx import convert  # imports torch

        graph, card, record = convert(path, options.precision, options.compact, options.description)
    elif options.precision != "fp32" or options.compact or options.description:
        raise UsageError("--precision, --compact and --description need the run, not its model")
    else:
        graph, card, _ = open_model(path)
    if options.tool == "deepness":
        if card.task != "segmentation" or card.precision != "fp32":
            raise RsnasError(f"{source}: Deepness takes fp32 models that segment; export one")
        graph = for_deepness(graph, card)
    with staged_files(output.parent, [file.name for file in outputs], check) as folder:
        (folder / output.name).write_bytes(graph)
        if options.stac:
            (folder / item.name).write_text(json.dumps(stac_item(output, card), indent=2) + "\n")
            record["stac"] = str(item)
    sizes = {"input_size"} if card.input_size else {"size_multiple", "halo"}
    described = card.model_dump(include={"parameters", "precision", *sizes})
    return succeeded(source, {"output": str(output), "bytes": len(graph)} | described | record)
