"""`ArchSpec`, the stored description of a net that is not made of cells. Needs no torch."""

from typing import Literal, NamedTuple, get_args

from pydantic import Field, PositiveInt, field_validator

from rsnas.card import Document, Frozen
from rsnas.config.values import Attention, Grouping, Permutation
from rsnas.nets.genotype import OPERATIONS, Genotype, added_field

TaskName = Literal["segmentation", "classification"]
Dilation = Literal[1, 3, 6, 12, 18, 24]
# This allows no prefix such as hf-hub:, with which timm would fetch and trust a third party's
# configuration.
TIMM_NAME = r"^\w[\w.-]*$"


class Head(Frozen):
    """The design of a DenseASPP head. The defaults are those of Attention DenseASPP.

    Attributes:
        attention: The kinds of attention, in the order in which they are applied.
        attention_in_blocks: Apply attention in every block, rather than once before them.
        grouping: Which convolutions of a block are grouped. "pruned" learns the groups of the
            1x1 convolution.
        permutation: How channels are reordered between two grouped convolutions.
        dilations: The dilation rate of each block.
        inputs: The channels of the feature map that enters the head.
    """

    attention: Attention = "channel-spatial"
    attention_in_blocks: bool = False
    grouping: Grouping = "pruned"
    permutation: Permutation = "shuffle"
    dilations: tuple[Dilation, ...] = Field(default=get_args(Dilation), max_length=6)
    inputs: int = Field(default=256, ge=32, le=2048, multiple_of=32)


class ArchSpec(Document):
    """An architecture that is not made of cells.

    Attributes:
        family: The name of its entry in the registry.
        origin: The name by which the user chose it.
        backbone: The name of a timm net, which is the classifier or the encoder.
        head: The design of the head, for a DenseASPP.
        task: The task of a pruned net. Its layers have other names in a net for another task.
        removed: The residual blocks that pruning has removed, by their names in the checkpoint.
        widths: The output channels of a pruned net's layers, by the same names.
    """

    FORMAT = "rsnas blueprint"
    VERSION = 2

    family: str
    origin: str
    backbone: str | None = Field(default=None, pattern=TIMM_NAME)
    head: Head | None = None
    task: TaskName | None = added_field(None)
    removed: tuple[str, ...] = added_field(())
    widths: dict[str, PositiveInt] = added_field({})

    def version(self) -> int:
        """Return 2 for a pruned net, and else 1."""
        return 2 if self.is_pruned else 1

    @property
    def is_pruned(self) -> bool:
        """Whether it has blocks or widths of its own."""
        return bool(self.removed or self.widths)

    @field_validator("family")
    @classmethod
    def _check_registered(cls, family: str) -> str:
        from rsnas.nets.registry import FAMILIES  # the registry imports this module

        # The family of a search space is built from a genotype.
        known = [name for name in FAMILIES if name not in OPERATIONS]
        if family not in known:
            raise ValueError(f"the family is one of {', '.join(known)}")
        return family


Architecture = Genotype | ArchSpec


class BuildOptions(NamedTuple):
    """What a family's builder is told besides the architecture.

    Attributes:
        bands: The channels of the input.
        outputs: The number of logits, for each pixel or for the image.
        input_size: The side of a classifier's input in pixels. None asks for a segmenter.
        pretrained: Load the backbone's published weights.
    """

    bands: int
    outputs: int
    input_size: int | None = None
    pretrained: bool = False
