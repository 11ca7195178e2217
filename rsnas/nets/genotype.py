"""A searched architecture as a short, readable document. Needs no torch."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, field_validator

from rsnas.files import Document, Frozen

OPERATIONS = (
    "skip_connect",
    "conv_3x3",
    "sep_conv_3x3",
    "dil_conv_3x3",
)
# Nodes 0 and 1 are the outputs of the two preceding cells.
INNER_NODES = (2, 3, 4, 5)
CELL_KINDS = ("normal", "reduction")

Width = Annotated[int, Field(ge=4, le=512)]


class Link(NamedTuple):
    """One operation that feeds a node from an earlier one."""

    node: int
    source: int
    operation: str


class Stage(Frozen):
    """A reduction cell, which halves the resolution, then normal cells; `cells` counts them all."""

    width: Width
    cells: int = Field(ge=1, le=8)


class Genotype(Document):
    FORMAT = "rsnas genotype"
    VERSION = 1

    space: Literal["fast"] = "fast"
    origin: str = ""
    stem: tuple[Width, Width] = (16, 32)
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=3)
    # A line per inner node, as "3 = skip_connect(1) + conv_3x3(2)".
    normal: tuple[str, ...]
    reduction: tuple[str, ...]

    @field_validator(*CELL_KINDS)
    @classmethod
    def _tidy(cls, lines: tuple[str, ...]) -> tuple[str, ...]:
        return write_cell(read_cell(lines))

    def links(self, kind: str) -> list[Link]:
        return read_cell(getattr(self, kind))


def write_cell(links: list[Link]) -> tuple[str, ...]:
    def terms(node: int) -> str:
        own = sorted({link for link in links if link.node == node})
        return " + ".join(f"{link.operation}({link.source})" for link in own)

    return tuple(f"{node} = {terms(node)}" for node in INNER_NODES)


def read_cell(lines: tuple[str, ...]) -> list[Link]:
    if len(lines) != len(INNER_NODES):
        raise ValueError(f"a cell has a line for each of the nodes {INNER_NODES}")
    links = []
    for node, line in zip(INNER_NODES, lines, strict=True):
        for term in line.replace(" ", "").removeprefix(f"{node}=").split("+"):
            match = re.fullmatch(r"(\w+)\((\d)\)", term)
            if not match or match[1] not in OPERATIONS or int(match[2]) >= node:
                raise ValueError(
                    f"'{term[:40]}' is not one of {', '.join(OPERATIONS)} on a node before {node}"
                )
            links.append(Link(node, int(match[2]), match[1]))
    return links
