"""`rsnas export`: a run or a model to one self-contained ONNX file."""

import json
from pathlib import Path

from rsnas.config.commands.export import ExportConfig
from rsnas.errors import RsnasError
from rsnas.export.checks import Measurements
from rsnas.export.deepness import for_deepness
from rsnas.export.stac import stac_item
from rsnas.inference.model import open_model, resolve_model
from rsnas.records import Notes
from rsnas.results.export import ExportResult
from rsnas.utils.atomic import OutputGuard, staged_files
from rsnas.utils.extras import require_training
from rsnas.utils.paths import require_file


def export(source: Path, config: ExportConfig) -> ExportResult:
    """Export a run folder, or rewrite an exported or bundled model for another tool."""
    path = resolve_model(source)
    output = config.output
    stac_file = output.with_suffix(".stac.json")
    outputs = [output, stac_file] if config.stac else [output]
    guard = OutputGuard(overwrite=config.overwrite, inputs=[path])

    def check() -> None:
        for file in outputs:
            guard.check(file)

    check()
    notes = Notes()
    if path.suffix.lower() == ".onnx":
        run_options = ["precision", "compact", "upsample_to", "halo", "description"]
        config.refuse(run_options, "to a model, only to its run folder")
        graph, card, _ = open_model(path)
        measured = Measurements()
    else:
        require_training(f"{require_file(path)}: exporting a run")
        from rsnas.export.onnx import export_run

        graph, card, measured = export_run(path, config, notes)
    if config.for_ == "deepness":
        if card.task != "segmentation" or card.precision == "fp16":
            raise RsnasError(f"{source}: Deepness takes fp32 segmentation models; export one")
        graph = for_deepness(graph, card)
        card = card.model_copy(update={"precision": "fp32"})

    with staged_files(output.parent, [file.name for file in outputs], check) as staging:
        (staging / output.name).write_bytes(graph)
        if config.stac:
            item = json.dumps(stac_item(output, card), indent=2)
            (staging / stac_file.name).write_text(item + "\n")
    is_segmenter = card.task == "segmentation"
    return ExportResult(
        input=str(source),
        output=str(output),
        bytes=len(graph),
        size_multiple=card.size_multiple if is_segmenter else None,
        halo=card.halo if is_segmenter else None,
        input_size=card.input_size,
        precision=card.precision,
        parameters=card.parameters,
        largest_difference=measured.largest_difference,
        latency_ms_per_mpx=measured.latency_ms_per_mpx,
        latency_ms_per_image=measured.latency_ms_per_image,
        cpu_speed_against_fp32=measured.cpu_speed_against_fp32,
        score_change=measured.score_change,
        mean_probability_change=measured.mean_probability_change,
        stac=str(stac_file) if config.stac else None,
        notes=notes,
    )
