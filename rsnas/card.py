"""The model card, and the versioned JSON documents of which it is one.

A card holds all that travels from a dataset, through a checkpoint, into an ONNX file: the classes,
the imagery that the model expects, its normalization and its thresholds.
"""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from rsnas.errors import MAX_DOCUMENT_BYTES, RsnasError, first_line, require_size
from rsnas.utils.atomic import atomic_file
from rsnas.utils.paths import require_file

Kind = Literal["buildings", "cover"]
Precision = Literal["fp32", "fp16", "int8"]
Device = Literal["auto", "cpu", "cuda"]
Color = Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")]

# In a label tile or a mask, this marks pixels that are unlabelled or have no imagery.
IGNORE_INDEX = 255
# The largest input size of a classifier, in pixels.
MAX_CLASSIFIER_INPUT_SIZE = 1024
# The most by which the probabilities of an fp32 ONNX model may differ from those of torch.
MAX_ONNX_DIFFERENCE = 1e-3
# In an ONNX file's metadata, the key of the card, and the prefix of the architecture's key.
ONNX_CARD_KEY = "rsnas"
ONNX_KEY_PREFIX = "rsnas "

# Fields whose key in stored JSON, which cannot change, differs from their name in Python.
_STORED_KEYS = {"color": "colour", "std": "deviation"}


def check_version(source: Path, format_name: str, version: object, latest: int) -> None:
    """Refuse a stored file whose format version this release cannot read.

    Args:
        source: The file, for the message.
        format_name: The name of its format, such as "rsnas model card".
        version: The version that the file states. Convert text to an integer first.
        latest: The version that this release writes. Every version from 1 up to it is read.

    Raises:
        RsnasError: If `version` is anything else.
    """
    if version not in range(1, latest + 1):
        raise RsnasError(
            f"{source}: {format_name} version {version}, but this release reads up to "
            f"{latest}; upgrade rsnas"
        )


class Frozen(BaseModel):
    """The base class of every immutable part of a stored document.

    Attributes:
        model_config: Refuses unknown keys and non-finite numbers, and maps fields to stored keys.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Document(Frozen):
    """A JSON file that users keep. It names its format and version, for later releases to read.

    Each version only adds fields and values to the one before, so none needs a migration.

    Attributes:
        FORMAT: The name of the format, stored under the key "format".
        VERSION: The latest version that this release reads.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def version(self) -> int:
        """Return the version to store under the key "version".

        A subclass gives an earlier one where it uses nothing of the latest, so that earlier
        releases go on reading the documents that they can.
        """
        return self.VERSION

    def to_json(self) -> str:
        """Return the document as indented JSON, with its format and version first."""
        header = {"format": self.FORMAT, "version": self.version()}
        return json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n"

    def save(self, path: Path) -> None:
        """Write the document atomically."""
        with atomic_file(path) as staged:
            staged.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate a document."""
        require_file(path)
        require_size(path, MAX_DOCUMENT_BYTES, f"check that it is an {cls.FORMAT}")
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        """Parse and validate a document.

        Args:
            text: The JSON.
            source: The file that held it, for messages.

        Raises:
            RsnasError: If the text is of another format or a later version, or is not valid.
        """
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RsnasError(
                f"{source}: not an {cls.FORMAT} ({first_line(error)}); check the path"
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise RsnasError(f"{source}: not an {cls.FORMAT}; check the path")
        check_version(source, cls.FORMAT, fields.pop("version", None), latest=cls.VERSION)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"])) or "content"
            raise RsnasError(
                f"{source}: bad {cls.FORMAT} ({location}: {first['msg']}); fix or rebuild it"
            ) from error


class LabelClass(Frozen):
    """One class of a dataset or a model.

    Attributes:
        name: The name of the class.
        color: Its colour in masks and previews, as "#rrggbb". Stored as "colour".
        value: Its value in the user's label images, if that is not its index among the classes.
    """

    name: str
    color: Color
    value: int | None = None

    @property
    def rgb(self) -> tuple[int, int, int]:
        """The colour as red, green and blue, each from 0 to 255."""
        red, green, blue = bytes.fromhex(self.color[1:])
        return red, green, blue


BUILDING_CLASSES = (
    LabelClass(name="background", color="#000000"),
    LabelClass(name="building", color="#e6550d"),
)


class ValueRange(Frozen):
    """The range of the pixel values of some imagery.

    Attributes:
        bits: The bit depth in use, whatever the dtype; None for floating-point values.
        low: The 2nd percentile of each band.
        high: The 98th percentile of each band.
    """

    bits: int | None
    low: tuple[float, ...]
    high: tuple[float, ...]


class ImagerySpec(Frozen):
    """The imagery that a dataset holds or a model expects.

    Attributes:
        bands: The name of each band, such as "red" or "nir"; None for a band without one.
        values: The range of the pixel values.
        pixel_size: The finest and the coarsest pixel size (GSD) in metres; None if unknown.
        accepts_gray: Whether an RGB model was also trained on grey imagery, so that one
            panchromatic band may stand for all three. It is stored only if true.
        upsample_to: The pixel size in metres to which coarser imagery is upsampled, even within
            the range. It is stored only if set.
    """

    bands: tuple[str | None, ...]
    values: ValueRange
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None
    accepts_gray: bool = Field(default=False, exclude_if=lambda accepts: not accepts)
    upsample_to: PositiveFloat | None = Field(default=None, exclude_if=lambda size: size is None)


class Thresholds(Frozen):
    """The probability thresholds of a building model.

    Attributes:
        building: From this probability, a pixel belongs to a building.
        outline: From this probability, a pixel is an outline that separates two buildings.
        confidence: A building whose mean probability is lower than this is dropped. `segment`
            takes it from `--min-confidence`, and does not apply a stored value.
    """

    building: float = Field(default=0.5, gt=0, lt=1)
    outline: float = Field(default=0.5, gt=0, lt=1)
    confidence: float = Field(default=0, ge=0, lt=1)


class ModelCard(Document):
    """All that is needed to run a model on new imagery, besides its weights.

    Attributes:
        task: Whether the model labels each pixel or each image.
        description: Free text about the model.
        kind: `buildings` for a model that predicts buildings and their outlines, and `cover` for
            one that predicts classes, as land-cover models and classifiers do.
        classes: The classes, in the order of their indices in a mask.
        imagery: The imagery that the model was trained on.
        mean: The mean of each band, which the graph subtracts. Nodata is filled with the mean, so
            the net sees zero there.
        std: The standard deviation of each band, which the graph divides by. Stored as "deviation".
        size_multiple: The height and width of an input must be multiples of this.
        halo: The overlap, in pixels, that a sliding window needs on each side for context. It is
            measured at export.
        window: The window size in pixels that the net was trained on, if it must be run on that.
            It replaces the halo for a net that sees its whole input, as through global pooling.
        image_size: Of a classifier, the median side of its training images in pixels.
        input_size: Of a classifier, the side in pixels that images are resized to.
        precision: The number format of the weights.
        outputs: What each output channel is the probability of.
        thresholds: How the probabilities of a building model become buildings.
        parameters: The number of parameters.
        scores: The validation metrics, by name.
        provenance: How the model was made.
    """

    FORMAT = "rsnas model card"
    VERSION = 3

    task: Literal["segmentation", "classification"] = "segmentation"
    description: str = ""
    kind: Kind
    classes: tuple[LabelClass, ...] = Field(min_length=2, max_length=IGNORE_INDEX)
    imagery: ImagerySpec
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    size_multiple: int = Field(ge=1, le=256)
    halo: int = Field(default=0, ge=0, le=1024)
    window: int | None = Field(default=None, ge=2, le=2048, multiple_of=2)
    image_size: int | None = Field(default=None, ge=1)
    input_size: int | None = Field(default=None, ge=8, le=MAX_CLASSIFIER_INPUT_SIZE)
    precision: Precision = "fp32"
    outputs: tuple[str, ...]
    thresholds: Thresholds = Thresholds()
    parameters: int
    scores: dict[str, float] = Field(default_factory=dict)
    provenance: dict[str, Any] = Field(default_factory=dict)

    def version(self) -> int:
        """Return 3 for a model that accepts grey imagery or upsamples, and else 2."""
        return 3 if self.imagery.accepts_gray or self.imagery.upsample_to else 2

    @property
    def stride(self) -> int:
        """The alignment, in pixels, at which sliding windows predict what one whole pass would."""
        return self.window // 2 if self.window else self.size_multiple

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        values = self.imagery.values
        per_band = (self.imagery.bands, self.mean, self.std, values.low, values.high)
        if len({len(entries) for entries in per_band}) != 1:
            raise ValueError("the lists with an entry per band differ in length")
        if self.outputs != output_names(self.kind, self.classes):
            raise ValueError("the outputs do not suit the kind and classes")
        has_sizes = self.image_size is not None and self.input_size is not None
        if self.task == "classification" and not (has_sizes and self.kind == "cover"):
            raise ValueError("a classifier is of the kind cover, and has an image and input size")
        return self


def output_names(kind: Kind, classes: tuple[LabelClass, ...]) -> tuple[str, ...]:
    """Return what each output channel of a model is the probability of."""
    if kind == "buildings":
        return ("building", "outline")
    return tuple(label.name for label in classes)
