"""A model as a STAC item with the Machine Learning Model extension."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rsnas.card import ModelCard
from rsnas.inference.session import INPUT_NAME, OUTPUT_NAME

_EXTENSIONS = (
    "https://stac-extensions.github.io/mlm/v1.5.2/schema.json",
    "https://stac-extensions.github.io/classification/v1.1.0/schema.json",
)


def stac_item(model: Path, card: ModelCard) -> dict[str, Any]:
    """For a file beside the model. The graph takes raw values, so the item names no scaling."""
    classifies, side = card.task == "classification", card.input_size or card.window or -1
    tasks = ["scene-classification" if classifies else "semantic-segmentation"]
    bands = [name or f"band_{number}" for number, name in enumerate(card.imagery.bands, start=1)]
    ground = {"height": side, "width": side}
    taken = _array({"bands": len(bands)} | ground)
    given = _array({"class": len(card.outputs)} | ({} if classifies else ground))
    classes = [
        {"value": channel, "name": _plain(name, f"class_{channel}"), "description": name}
        for channel, name in enumerate(card.outputs)
    ]
    output: dict[str, Any] = {"name": OUTPUT_NAME, "tasks": tasks, "result": given}
    properties: dict[str, Any] = {
        "datetime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "bands": [{"name": name} for name in bands],
        "mlm:name": f"rsnas {_plain(model.stem, 'model')}",
        "mlm:architecture": str(card.provenance.get("architecture") or "rsnas"),
        "mlm:tasks": tasks,
        "mlm:framework": "ONNX",
        "mlm:total_parameters": card.parameters,
        "mlm:input": [{"name": INPUT_NAME, "bands": bands, "input": taken, "value_scaling": None}],
        "mlm:output": [output | {"classification:classes": classes}],
    }
    if card.description:
        properties["description"] = card.description
    if sizes := card.imagery.pixel_size:
        properties["gsd"] = round((sizes[0] * sizes[1]) ** 0.5, 3)
    asset = {
        "href": f"./{quote(model.name)}",
        "type": "application/octet-stream",
        "roles": ["mlm:model"],
        "mlm:artifact_type": "onnx",
    }
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "stac_extensions": _EXTENSIONS,
        "id": model.stem,
        "geometry": None,  # the card does not say where the training imagery lay
        "properties": properties,
        "links": [],
        "assets": {"model": asset},
    }


def _array(sizes: dict[str, int]) -> dict[str, Any]:
    return {"shape": [-1, *sizes.values()], "dim_order": ["batch", *sizes], "data_type": "float32"}


def _plain(name: str, otherwise: str) -> str:
    """The schemas allow only a few characters in names."""
    return re.sub(r"[^0-9A-Za-z-]+", "_", name).strip("_-") or otherwise
