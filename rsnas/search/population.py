"""The population of successive halving: variants of the proposed cells, in layouts that fit.

A design is a pair of cells. A layout is the stem and the stages around them.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from rsnas.card import ModelCard
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp, Genotype, Stage
from rsnas.nets.registry import STARTER
from rsnas.search.candidates import Candidate, Constraints, has_starter_cells


class _Layout(NamedTuple):
    stem: tuple[int, int]
    stem_blocks: int
    stages: tuple[tuple[int, int], ...]  # the width and the number of cells of each


# From the most promising down to the smallest. ONNX Runtime computes in blocks of 16 channels, so
# narrower layers save size but no time.
_LAYOUTS = (
    _Layout(stem=(16, 32), stem_blocks=1, stages=((32, 1), (48, 1))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((32, 1), (64, 1))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((32, 1), (32, 2))),
    _Layout(stem=(16, 32), stem_blocks=2, stages=((32, 1), (48, 1))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((32, 1), (32, 1), (48, 1))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((48, 1), (48, 1))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((32, 1), (32, 1))),
    _Layout(stem=(16, 32), stem_blocks=0, stages=((16, 2), (32, 2))),
    _Layout(stem=(16, 32), stem_blocks=1, stages=((16, 1), (32, 1), (32, 1))),
    _Layout(stem=(16, 32), stem_blocks=0, stages=((16, 1), (32, 2))),
    _Layout(stem=(16, 32), stem_blocks=0, stages=((16, 1), (32, 1))),
    _Layout(stem=(16, 32), stem_blocks=0, stages=((16, 2), (16, 2))),
    _Layout(stem=(16, 16), stem_blocks=0, stages=((16, 1), (16, 2))),
    _Layout(stem=(16, 16), stem_blocks=0, stages=((16, 1), (16, 1))),
    _Layout(stem=(8, 16), stem_blocks=0, stages=((8, 2), (16, 1))),
    _Layout(stem=(8, 8), stem_blocks=0, stages=((8, 1), (8, 1))),
)
# The plain convolution that replaces each depthwise separable one.
_PLAIN_CONVOLUTIONS = {"sep_conv_3x3": "conv_3x3", "dil_conv_3x3": "atrous_conv_3x3"}


def designs_from(proposals: Sequence[Genotype]) -> list[Genotype]:
    """Return the proposals, their variants and the starter, the most promising first.

    A short search ranks edges reliably but not operations, and it favours shallow cells, which
    learn first. So each proposal is also tried with plain convolutions, and with those in a chain.
    """
    variants = []
    for proposal in proposals:
        plain = _with_plain_convolutions(proposal)
        variants += [plain, _chained(plain)]
    first, second, *others = variants
    return [first, STARTER, second, proposals[0], *others, *proposals[1:]]


def feasible_candidates(
    designs: Sequence[Genotype],
    card: ModelCard,
    constraints: Constraints,
    *,
    exclude: Iterable[Genotype] = (),
) -> Iterator[Candidate]:
    """Yield each design in its first layout that fits, then each in its next, and so on.

    No net is yielded twice, and none of `exclude` at all. Each is measured only when it is needed.
    """
    seen = set(map(_net_key, exclude))

    def feasible_layouts(design: Genotype) -> Iterator[Candidate]:
        for genotype in _in_each_layout(design):
            if _net_key(genotype) in seen:
                continue
            seen.add(_net_key(genotype))
            if candidate := constraints.admit(genotype, card):
                yield candidate

    distinct = {(design.normal, design.reduction): design for design in designs}
    queues = [feasible_layouts(design) for design in distinct.values()]
    while queues:
        for queue in list(queues):
            if candidate := next(queue, None):
                yield candidate
            else:
                queues.remove(queue)


def _with_plain_convolutions(design: Genotype) -> Genotype:
    def plain(op: EdgeOp) -> EdgeOp:
        return op._replace(operation=_PLAIN_CONVOLUTIONS.get(op.operation, op.operation))

    cells = {kind: list(map(plain, design.edge_ops(kind))) for kind in CELL_KINDS}
    return design.with_cells(cells, f"{design.origin}, plain convolutions")


def _chained(design: Genotype) -> Genotype:
    """Rewire the last convolution of each node to read the node just before it."""
    cells = {kind: design.edge_ops(kind) for kind in CELL_KINDS}
    for cell, node in product(cells.values(), INNER_NODES):
        convolutions = [op for op in cell if op.node == node and op.is_learned]
        if convolutions:
            last = max(convolutions)
            cell[cell.index(last)] = last._replace(source=node - 1)
    return design.with_cells(cells, f"{design.origin}, chained")


def _in_each_layout(design: Genotype) -> Iterator[Genotype]:
    origin = design.origin
    if has_starter_cells(design):
        yield STARTER
        origin = f"{STARTER.origin}, resized"
    for layout in _LAYOUTS:
        stages = tuple(Stage(width=width, cells=cells) for width, cells in layout.stages)
        yield design.model_copy(update=layout._asdict() | {"stages": stages, "origin": origin})


def _net_key(genotype: Genotype) -> Hashable:
    """Return a key that is equal for genotypes with the same net. It ignores an unused cell."""
    cells = tuple(getattr(genotype, kind) for kind in genotype.cell_kinds)
    return genotype.stem, genotype.stem_blocks, genotype.stages, cells
