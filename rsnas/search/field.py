"""Who enters the contest: proposals and the starter, at sizes that keep to the budgets."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product

from rsnas.card import ModelCard
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, Genotype, Link, Stage
from rsnas.nets.named import STARTER
from rsnas.search.candidates import Candidate, Limits

# Without --max-latency, a candidate may be this much slower than the starter.
DEFAULT_SLOWDOWN = 1.5
# The stem's widths, its blocks, and each stage's width and cells, from the likeliest down to the
# smallest. ONNX Runtime computes in blocks of 16 channels, so narrower ones save size but no time.
_LAYOUTS = (
    ((16, 32), 1, ((32, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (64, 1))),
    ((16, 32), 1, ((32, 1), (32, 2))),
    ((16, 32), 2, ((32, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (32, 1), (48, 1))),
    ((16, 32), 1, ((48, 1), (48, 1))),
    ((16, 32), 1, ((32, 1), (32, 1))),
    ((16, 32), 0, ((16, 2), (32, 2))),
    ((16, 32), 1, ((16, 1), (32, 1), (32, 1))),
    ((16, 32), 0, ((16, 1), (32, 2))),
    ((16, 32), 0, ((16, 1), (32, 1))),
    ((16, 32), 0, ((16, 2), (16, 2))),
    ((16, 16), 0, ((16, 1), (16, 2))),
    ((16, 16), 0, ((16, 1), (16, 1))),
    ((8, 16), 0, ((8, 2), (16, 1))),
    ((8, 8), 0, ((8, 1), (8, 1))),
)
_PLAIN = {"sep_conv_3x3": "conv_3x3", "dil_conv_3x3": "atrous_conv_3x3"}


def designs_from(proposals: Sequence[Genotype]) -> list[Genotype]:
    """The likeliest first.

    A short search ranks edges reliably but not operations, and favours shallow wiring, which learns
    first. So each proposal is also tried with plain convolutions, and those in a chain.
    """
    plain = list(map(_with_plain_convolutions, proposals))
    first, second, *others = (variant for design in plain for variant in (design, _chained(design)))
    return [first, STARTER, second, proposals[0], *others, *proposals[1:]]


def entrants(
    designs: Sequence[Genotype], card: ModelCard, limits: Limits, taken: Iterable[Genotype] = ()
) -> Iterator[Candidate]:
    """Each design in its likeliest layout that fits, then each in its next, and so on."""
    seen = set(map(_as_built, taken))

    def layouts(design: Genotype) -> Iterator[Candidate]:
        for genotype in _in_each_layout(design):
            if _as_built(genotype) not in seen:
                seen.add(_as_built(genotype))
                if candidate := limits.admit(genotype, card):
                    yield candidate

    distinct = {(design.normal, design.reduction): design for design in designs}
    running = [layouts(design) for design in distinct.values()]
    while running:
        for source in list(running):
            if candidate := next(source, None):
                yield candidate
            else:
                running.remove(source)


def _as_built(genotype: Genotype) -> Hashable:
    cells = tuple(getattr(genotype, kind) for kind in genotype.kinds)
    return genotype.stem, genotype.stem_blocks, genotype.stages, cells


def _with_plain_convolutions(design: Genotype) -> Genotype:
    def plain(link: Link) -> Link:
        return link._replace(operation=_PLAIN.get(link.operation, link.operation))

    links = {kind: list(map(plain, design.links(kind))) for kind in CELL_KINDS}
    return design.with_links(links, f"{design.origin}, plain convolutions")


def _chained(design: Genotype) -> Genotype:
    """Each node's latest learned operation reads the node just before it."""
    links = {kind: design.links(kind) for kind in CELL_KINDS}
    for cell, node in product(links.values(), INNER_NODES):
        if latest := max((x for x in cell if x.node == node and x.is_learned), default=None):
            cell[cell.index(latest)] = latest._replace(source=node - 1)
    return design.with_links(links, f"{design.origin}, chained")


def _in_each_layout(design: Genotype) -> Iterator[Genotype]:
    origin = design.origin
    if origin.startswith(STARTER.origin):
        yield STARTER
        origin = f"{STARTER.origin}, resized"
    for stem, blocks, shapes in _LAYOUTS:
        stages = tuple(Stage(width=width, cells=cells) for width, cells in shapes)
        layout = {"stem": stem, "stem_blocks": blocks, "stages": stages, "origin": origin}
        yield design.model_copy(update=layout)
