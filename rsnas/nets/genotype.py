"""`Genotype`, a searched architecture as a short, readable document. Needs no torch.

As in DARTS, a cell is a directed acyclic graph. Nodes 0 and 1 are the outputs of the two preceding
cells. Each of the inner nodes 2 to 5 sums operations on earlier nodes, and the cell's output
concatenates the inner nodes. All normal cells of a net share one graph, and all reduction cells
another, until pruning gives each cell its own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from rsnas.card import Document, Frozen

Space = Literal["fast", "paper"]
Width = Annotated[int, Field(ge=4, le=512)]

# The candidate operations of each search space. A supernet's logits follow this order.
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
INNER_NODES = (2, 3, 4, 5)
# The 14 edges of a cell, each as (node, source).
EDGES = tuple((node, source) for node in INNER_NODES for source in range(node))
CELL_KINDS = ("normal", "reduction")

_TERM = re.compile(r"(?P<operation>\w+)\((?P<source>\d)\)")
_MAX_QUOTED_CHARACTERS = 40


def added_field(default: Any, **limits: Any) -> Any:
    """Declare a field that is stored only if it is in use, as earlier releases do not know it."""
    return Field(default=default, exclude_if=lambda value: not value, **limits)


class EdgeOp(NamedTuple):
    """An operation on the edge from the node `source` to the later `node`."""

    node: int
    source: int
    operation: str

    @property
    def is_learned(self) -> bool:
        """Whether it is a convolution, rather than a pooling or a skip connection."""
        return "conv" in self.operation


class Stage(Frozen):
    """A reduction cell, which halves the resolution, and the normal cells after it.

    The first stage of the paper space has no reduction cell.

    Attributes:
        width: The channels of each node.
        cells: The number of cells of both kinds.
    """

    width: Width
    cells: int = Field(ge=1, le=8)


class Genotype(Document):
    """An architecture that is made of cells.

    Attributes:
        space: The search space, which fixes the operations, the stem and the decoder.
        origin: Its name, or how a search derived it.
        stem: The width of each convolution of the stem. In the fast space, two widths are 3x3
            convolutions of stride 2, and one width is a patch stem: a 4x4 convolution of stride 4,
            which is several times faster in int8.
        stem_blocks: The number of residual convolutions after the stem.
        stages: The stages of cells, from the finest resolution to the coarsest.
        normal: The normal cell, with a line for each inner node, such as
            "3 = skip_connect(1) + conv_3x3(2)".
        reduction: The reduction cell, in the same notation.
        cells: In place of those two, each cell from the first to the last. It may lack nodes.
        decoder_blocks: The number of convolutions at the coarsest level of the decoder. One is
            left there when the stage below it is pruned.
        widths: The output channels of layers, by their names in the checkpoint. They are at most
            those that `stem` and `stages` give.
    """

    FORMAT = "rsnas genotype"
    VERSION = 4

    space: Space = "fast"
    origin: str = ""
    stem: tuple[Width, ...] = (16, 32)
    stem_blocks: int = Field(default=0, ge=0, le=4)
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=3)
    normal: tuple[str, ...] = added_field(())
    reduction: tuple[str, ...] = added_field(())
    cells: tuple[tuple[str, ...], ...] = added_field(())
    decoder_blocks: int = added_field(0, ge=0, le=1)
    widths: dict[str, PositiveInt] = added_field({})

    def version(self) -> int:
        """Return 4 for a pruned net, 3 for another with a patch stem, and else 2."""
        if self.is_pruned:
            return 4
        return 3 if self.space == "fast" and len(self.stem) == 1 else 2

    @property
    def family(self) -> str:
        """The name of its entry in the registry, which has one for each search space."""
        return self.space

    @property
    def is_pruned(self) -> bool:
        """Whether it has cells or widths of its own."""
        return bool(self.cells or self.decoder_blocks or self.widths)

    def edge_ops(self, kind: str) -> list[EdgeOp]:
        """Return the operations of the "normal" or the "reduction" cell."""
        return _parse_cell(getattr(self, kind), self.space)

    def cell_ops(self, index: int, kind: str) -> list[EdgeOp]:
        """Return the operations of the cell at `index`, which is of this kind."""
        return _parse_cell(self.cells[index], self.space) if self.cells else self.edge_ops(kind)

    def with_cells(self, edge_ops: Mapping[str, Sequence[EdgeOp]], origin: str) -> Self:
        """Return a genotype with the same stem and stages, and these cells, given by kind."""
        cells = {kind: format_cell(edge_ops[kind]) for kind in CELL_KINDS}
        return self.model_copy(update=cells | {"origin": origin})

    @field_validator(*CELL_KINDS)
    @classmethod
    def _normalize_cell(cls, lines: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if len(lines) != len(INNER_NODES):
            raise ValueError(f"a cell has a line for each of the nodes {INNER_NODES}")
        return format_cell(_parse_cell(lines, info.data.get("space", "fast")))

    @field_validator("cells")
    @classmethod
    def _normalize_cells(
        cls, cells: tuple[tuple[str, ...], ...], info: ValidationInfo
    ) -> tuple[tuple[str, ...], ...]:
        space = info.data.get("space", "fast")
        return tuple(format_cell(_parse_cell(lines, space)) for lines in cells)

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if {bool(self.normal), bool(self.reduction)} != {not self.cells}:
            raise ValueError("it has either normal and reduction, or cells")
        if self.cells and len(self.cells) != sum(stage.cells for stage in self.stages):
            raise ValueError("cells has an entry for each cell of the stages")
        if self.space == "fast" and len(self.stem) not in (1, 2):
            raise ValueError("the stem has one or two widths")
        if self.space == "paper" and (
            len(self.stem) != 1 or self.stem_blocks or self.decoder_blocks
        ):
            raise ValueError("the stem has one width, and there are no blocks")
        if self.space == "paper" and any(stage.width % 2 for stage in self.stages):
            raise ValueError("a stage's width is even")
        return self


def format_cell(edge_ops: Sequence[EdgeOp]) -> tuple[str, ...]:
    """Return a line for each inner node. Terms are sorted, so that equal cells have equal text."""
    lines = []
    for node in sorted({op.node for op in edge_ops}):
        incoming = sorted({op for op in edge_ops if op.node == node})
        terms = " + ".join(f"{op.operation}({op.source})" for op in incoming)
        lines.append(f"{node} = {terms}")
    return tuple(lines)


def _parse_cell(lines: tuple[str, ...], space: Space) -> list[EdgeOp]:
    edge_ops: list[EdgeOp] = []
    for line in lines:
        node, _, terms = line.replace(" ", "").partition("=")
        if node not in map(str, INNER_NODES):
            raise ValueError(f"a line starts with one of the nodes {INNER_NODES}, and =")
        edge_ops.extend(_parse_term(term, int(node), space) for term in terms.split("+"))
    nodes = {op.node for op in edge_ops}
    sources = {op.source for op in edge_ops if op.source in INNER_NODES}
    if not nodes or len(nodes) != len(lines) or not sources <= nodes:
        raise ValueError("a cell has one line for each node that it has or reads")
    return edge_ops


def _parse_term(term: str, node: int, space: Space) -> EdgeOp:
    operations = OPERATIONS[space]
    match = _TERM.fullmatch(term)
    if not match or match["operation"] not in operations or int(match["source"]) >= node:
        raise ValueError(
            f"'{term[:_MAX_QUOTED_CHARACTERS]}' is not one of {', '.join(operations)} on a node "
            f"before {node}"
        )
    return EdgeOp(node, int(match["source"]), match["operation"])
