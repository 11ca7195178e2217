"""Describe a model as a STAC item with the Machine Learning Model (MLM) extension."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rsnas.card import ModelCard
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME

_STAC_VERSION = "1.1.0"
_EXTENSIONS = (
    "https://stac-extensions.github.io/mlm/v1.5.2/schema.json",
    "https://stac-extensions.github.io/classification/v1.1.0/schema.json",
)
_MLM_TASKS = {"segmentation": "semantic-segmentation", "classification": "scene-classification"}
# In a shape, this marks an axis of any length.
_ANY_SIZE = -1


def stac_item(model: Path, card: ModelCard) -> dict[str, Any]:
    """Return the item of a model, to be saved in the model's folder."""
    properties = _properties(model, card)
    asset = {
        "href": f"./{quote(model.name)}",
        "type": "application/octet-stream",
        "roles": ["mlm:model"],
        "mlm:artifact_type": "onnx",
        "bands": properties["bands"],  # the core schema wants them on an asset too
    }
    return {
        "type": "Feature",
        "stac_version": _STAC_VERSION,
        "stac_extensions": _EXTENSIONS,
        "id": model.stem,
        "geometry": None,  # the card does not say where the training imagery lay
        "properties": properties,
        "links": [],
        "assets": {"model": asset},
    }


def _properties(model: Path, card: ModelCard) -> dict[str, Any]:
    bands = [name or f"band_{number}" for number, name in enumerate(card.imagery.bands, start=1)]
    properties: dict[str, Any] = {
        "datetime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "bands": [{"name": name} for name in bands],
        "mlm:name": f"rsnas {_schema_name(model.stem, default='model')}",
        "mlm:architecture": str(card.provenance.get("architecture") or "rsnas"),
        "mlm:tasks": [_MLM_TASKS[card.task]],
        "mlm:framework": "ONNX",
        "mlm:total_parameters": card.parameters,
        "mlm:input": [_model_input(card, bands)],
        "mlm:output": [_model_output(card)],
    }
    if card.description:
        properties["description"] = card.description
    if card.imagery.pixel_size:
        finest, coarsest = card.imagery.pixel_size
        properties["gsd"] = round((finest * coarsest) ** 0.5, 3)
    return properties


def _model_input(card: ModelCard, bands: list[str]) -> dict[str, Any]:
    return {
        "name": INPUT_NAME,
        "bands": bands,
        "input": _tensor({"bands": len(bands)} | _spatial_axes(card)),
        "value_scaling": None,  # the graph takes raw values
    }


def _model_output(card: ModelCard) -> dict[str, Any]:
    axes = {"class": len(card.outputs)}
    if card.task == "segmentation":
        axes |= _spatial_axes(card)
    classes = [
        {"value": index, "name": _schema_name(name, default=f"class_{index}"), "description": name}
        for index, name in enumerate(card.outputs)
    ]
    return {
        "name": OUTPUT_NAME,
        "tasks": [_MLM_TASKS[card.task]],
        "result": _tensor(axes),
        "classification:classes": classes,
    }


def _spatial_axes(card: ModelCard) -> dict[str, int]:
    side = card.input_size or card.window or _ANY_SIZE
    return {"height": side, "width": side}


def _tensor(axes: dict[str, int]) -> dict[str, Any]:
    """Describe a float32 tensor that has a batch axis before these."""
    return {
        "shape": [_ANY_SIZE, *axes.values()],
        "dim_order": ["batch", *axes],
        "data_type": "float32",
    }


def _schema_name(name: str, default: str) -> str:
    """Reduce a name to the few characters that the schemas allow."""
    return re.sub(r"[^0-9A-Za-z-]+", "_", name).strip("_-") or default
