"""A searched architecture as a short, readable document. Needs no torch."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rsnas.card import Document, Frozen

Space = Literal["fast", "paper"]
OPERATIONS: dict[Space, tuple[str, ...]] = {
    "fast": ("skip_connect", "conv_3x3", "atrous_conv_3x3", "sep_conv_3x3", "dil_conv_3x3"),
    "paper": (
        "max_pool_3x3",
        "avg_pool_3x3",
        "skip_connect",
        "sep_conv_3x3",
        "sep_conv_5x5",
        "dil_conv_3x3",
        "dil_conv_5x5",
    ),
}
# Nodes 0 and 1 are the outputs of the two preceding cells.
INNER_NODES = (2, 3, 4, 5)
EDGES = tuple((node, source) for node in INNER_NODES for source in range(node))
CELL_KINDS = ("normal", "reduction")

Width = Annotated[int, Field(ge=4, le=512)]


class EdgeOp(NamedTuple):
    """One operation that feeds a node from an earlier one."""

    node: int
    source: int
    operation: str

    @property
    def is_learned(self) -> bool:
        return "conv" in self.operation


class Stage(Frozen):
    """A reduction cell, which halves the resolution, then normal cells; `cells` counts them all.

    The first stage of the paper's space has no reduction cell.
    """

    width: Width
    cells: int = Field(ge=1, le=8)


class Genotype(Document):
    FORMAT = "rsnas genotype"
    VERSION = 2

    space: Space = "fast"
    origin: str = ""
    stem: tuple[Width, ...] = (16, 32)
    stem_blocks: int = Field(default=0, ge=0, le=4)  # residual convolutions after the stem
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=3)
    # A line per inner node, as "3 = skip_connect(1) + conv_3x3(2)".
    normal: tuple[str, ...]
    reduction: tuple[str, ...]

    @field_validator(*CELL_KINDS)
    @classmethod
    def _tidy(cls, lines: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return write_cell(read_cell(lines, info.data.get("space", "fast")))

    @model_validator(mode="after")
    def _suits_its_space(self) -> Self:
        if self.space == "fast" and len(self.stem) != 2:
            raise ValueError("the stem has two widths")
        if self.space == "paper" and (len(self.stem) != 1 or self.stem_blocks):
            raise ValueError("the stem has one width, and no blocks")
        if self.space == "paper" and any(stage.width % 2 for stage in self.stages):
            raise ValueError("a stage's width is even")
        return self

    @property
    def family(self) -> str:
        """The name of its entry in the registry, which has one for each search space."""
        return self.space

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the cells that the net has: stages of one cell need no normal cell."""
        has_normal = self.space == "paper" or any(stage.cells > 1 for stage in self.stages)
        return CELL_KINDS if has_normal else CELL_KINDS[1:]

    def links(self, kind: str) -> list[EdgeOp]:
        return read_cell(getattr(self, kind), self.space)

    def with_links(self, links: dict[str, list[EdgeOp]], origin: str) -> Self:
        cells = {kind: write_cell(links[kind]) for kind in CELL_KINDS}
        return self.model_copy(update=cells | {"origin": origin})


def write_cell(links: list[EdgeOp]) -> tuple[str, ...]:
    def terms(node: int) -> str:
        own = sorted({link for link in links if link.node == node})
        return " + ".join(f"{link.operation}({link.source})" for link in own)

    return tuple(f"{node} = {terms(node)}" for node in INNER_NODES)


def read_cell(lines: tuple[str, ...], space: Space) -> list[EdgeOp]:
    if len(lines) != len(INNER_NODES):
        raise ValueError(f"a cell has a line for each of the nodes {INNER_NODES}")
    links, operations = [], OPERATIONS[space]
    for node, line in zip(INNER_NODES, lines, strict=True):
        for term in line.replace(" ", "").removeprefix(f"{node}=").split("+"):
            match = re.fullmatch(r"(\w+)\((\d)\)", term)
            if not match or match[1] not in operations or int(match[2]) >= node:
                raise ValueError(
                    f"'{term[:40]}' is not one of {', '.join(operations)} on a node before {node}"
                )
            links.append(EdgeOp(node, int(match[2]), match[1]))
    return links
