"""The JSON that users keep, with its format and version.

The model card: all that travels from a dataset, through a checkpoint, into an ONNX file.
"""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from rsnas.errors import MAX_DOCUMENT_BYTES, RsnasError, first_line, require_size
from rsnas.utils.atomic import atomic_file
from rsnas.utils.paths import require_file

# Fields whose key in stored JSON, which cannot change, differs from their name in Python.
_STORED_KEYS = {"color": "colour", "std": "deviation"}


class Frozen(BaseModel):
    """An immutable part of a stored document."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Document(Frozen):
    """JSON that users keep. It names its format and version, so that later releases can open it.

    So far each version has only added fields and values, so earlier ones need no migration.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_json(self) -> str:
        header = {"format": self.FORMAT, "version": self.VERSION}
        return json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n"

    def save(self, path: Path) -> None:
        with atomic_file(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        require_file(path)
        require_size(path, MAX_DOCUMENT_BYTES, f"check that it is an {cls.FORMAT}")
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RsnasError(
                f"{source}: not an {cls.FORMAT} ({first_line(error)}); check the path"
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise RsnasError(f"{source}: not an {cls.FORMAT}; check the path")
        version = fields.pop("version", None)
        if version not in range(1, cls.VERSION + 1):
            raise RsnasError(
                f"{source}: {cls.FORMAT} version {version}, but this release reads up to "
                f"{cls.VERSION}; upgrade rsnas"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "content"
            raise RsnasError(
                f"{source}: bad {cls.FORMAT} ({where}: {fault['msg']}); mend or rebuild it"
            ) from error


Kind = Literal["buildings", "cover"]
Precision = Literal["fp32", "fp16", "int8"]
Device = Literal["auto", "cpu", "cuda"]
Color = Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")]

# In a label tile or a mask: ground that is unlabelled, or has no imagery.
IGNORE_INDEX = 255
ONNX_CARD_KEY = "rsnas"
MAX_CLASSIFIED_SIDE = 1024


class LabelClass(Frozen):
    name: str
    color: Color
    value: int | None = None  # in the user's label images, where that is not its place in the list

    @property
    def rgb(self) -> tuple[int, int, int]:
        red, green, blue = bytes.fromhex(self.color[1:])
        return red, green, blue


BUILDING_CLASSES = (
    LabelClass(name="background", color="#000000"),
    LabelClass(name="building", color="#e6550d"),
)


class ValueRange(Frozen):
    """The bits in use (None for floats), and each band's 2nd and 98th percentile."""

    bits: int | None
    low: tuple[float, ...]
    high: tuple[float, ...]


class ImagerySpec(Frozen):
    """The imagery that a dataset holds or a model expects."""

    bands: tuple[str | None, ...]
    values: ValueRange
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None  # finest and coarsest, in metres


class Thresholds(Frozen):
    """Probabilities from which a pixel is a building, and a wall parts two buildings."""

    building: float = Field(default=0.5, gt=0, lt=1)
    outline: float = Field(default=0.5, gt=0, lt=1)
    confidence: float = Field(default=0, ge=0, lt=1)  # a building less sure on average is dropped


class ModelCard(Document):
    FORMAT = "rsnas model card"
    VERSION = 2

    task: Literal["segmentation", "classification"] = "segmentation"
    description: str = ""
    kind: Kind
    classes: tuple[LabelClass, ...] = Field(min_length=2, max_length=IGNORE_INDEX)
    imagery: ImagerySpec
    # The graph normalises with these. Nodata is filled with the mean, so the net sees zero there.
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    size_multiple: int = Field(ge=1, le=256)
    # Measured at export: the pixels of context that a window needs. A net that looks at its whole
    # input, as through global pooling, gets the window that it was trained on instead.
    halo: int = Field(default=0, ge=0, le=1024)
    window: int | None = Field(default=None, ge=2, le=2048, multiple_of=2)
    # Of a classifier: the usual side of its training images, and the side that it resizes them to.
    image_size: int | None = Field(default=None, ge=1)
    input_size: int | None = Field(default=None, ge=8, le=MAX_CLASSIFIED_SIDE)
    precision: Precision = "fp32"
    outputs: tuple[str, ...]  # what each output channel is the probability of
    thresholds: Thresholds = Thresholds()
    parameters: int
    scores: dict[str, float] = Field(default_factory=dict)
    provenance: dict[str, Any] = Field(default_factory=dict)

    @property
    def stride(self) -> int:
        """Windows whose edges lie on multiples of this see the ground as one whole pass would."""
        return self.window // 2 if self.window else self.size_multiple

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        values = self.imagery.values
        per_band = (self.imagery.bands, self.mean, self.std, values.low, values.high)
        if len({len(entries) for entries in per_band}) != 1:
            raise ValueError("the lists with an entry per band differ in length")
        if self.outputs != output_names(self.kind, self.classes):
            raise ValueError("the outputs do not suit the kind and classes")
        is_sized = self.image_size is not None and self.input_size is not None
        if self.task == "classification" and not (is_sized and self.kind == "cover"):
            raise ValueError("a classifier is of the kind cover, and has an image and input size")
        return self


def output_names(kind: Kind, classes: tuple[LabelClass, ...]) -> tuple[str, ...]:
    if kind == "buildings":
        return ("building", "outline")
    return tuple(label.name for label in classes)


ONNX_GENOTYPE_KEY = "rsnas genotype"
MAX_DIFFERENCE = 1e-3
