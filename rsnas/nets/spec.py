"""A net that is not made of cells, as a document. Needs no torch."""

from typing import Literal, get_args

from pydantic import Field

from rsnas.card import Document, Frozen
from rsnas.config.values import Attention, Grouping, Permutation
from rsnas.nets.genotype import Genotype

Dilation = Literal[1, 3, 6, 12, 18, 24]
# No prefix such as hf-hub:, with which timm would fetch and trust a stranger's configuration.
TIMM_NAME = r"^\w[\w.-]*$"


class Head(Frozen):
    """The dense dilated blocks of DenseASPP. The defaults are Attention DenseASPP's."""

    attention: Attention = "channel-spatial"
    attention_in_blocks: bool = False  # in every block, rather than once before them
    grouping: Grouping = "pruned"
    permutation: Permutation = "shuffle"
    dilations: tuple[Dilation, ...] = Field(default=get_args(Dilation), max_length=6)
    inputs: int = Field(default=256, ge=32, le=2048, multiple_of=32)


class ArchSpec(Document):
    FORMAT = "rsnas blueprint"
    VERSION = 1

    # A timm net is a classifier, or for segmentation the encoder of a U-Net.
    family: Literal["timm", "denseaspp", "dense-mobilenet"]
    origin: str
    backbone: str | None = Field(default=None, pattern=TIMM_NAME)
    head: Head | None = None


Architecture = Genotype | ArchSpec
