"""Who enters the contest: proposals, the starter and their variants, all within the budgets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rsnas.card import ModelCard
from rsnas.inference.session import Session
from rsnas.nets.costs import count_macs, count_parameters
from rsnas.nets.genotype import CELL_KINDS, Genotype, Stage, write_cell
from rsnas.nets.named import STARTER
from rsnas.training.checkpoint import build_net
from rsnas.training.export import Predictor, to_onnx

# Without --max-latency, a candidate may be this much slower than the starter.
DEFAULT_SLOWDOWN = 1.25
# The stem's widths and each stage's width and cells, from the likeliest down to the smallest.
# ONNX Runtime computes in blocks of 16 channels, so narrower ones save size but no time.
_LAYOUTS = (
    ((16, 32), ((16, 2), (32, 2))),
    ((16, 32), ((16, 2), (32, 3))),
    ((16, 32), ((16, 1), (32, 3))),
    ((16, 32), ((16, 2), (32, 1), (32, 1))),
    ((16, 32), ((16, 1), (32, 2))),
    ((16, 32), ((16, 2), (16, 2))),
    ((16, 16), ((16, 1), (16, 2))),
    ((8, 16), ((8, 2), (16, 1))),
    ((8, 8), ((8, 1), (8, 1))),
)


@dataclass
class Candidate:
    genotype: Genotype
    parameters: int
    macs_per_pixel: float
    latency: float  # milliseconds of one core per megapixel
    scores: list[float] = field(default_factory=list)  # on validation, after each round it ran in


@dataclass(frozen=True)
class Limits:
    parameters: int
    latency: float

    def admit(self, genotype: Genotype, card: ModelCard) -> Candidate | None:
        if count_parameters(build_net(genotype, card)) > self.parameters:
            return None
        candidate = measure(genotype, card)
        return candidate if candidate.latency <= self.latency else None


def measure(genotype: Genotype, card: ModelCard) -> Candidate:
    net, bands = build_net(genotype, card), len(card.imagery.bands)
    latency = Session(to_onnx(Predictor(net, card), bands).SerializeToString()).latency(bands)
    return Candidate(genotype, count_parameters(net), count_macs(net, bands), latency)


def entrants(designs: Sequence[Genotype], card: ModelCard, limits: Limits) -> Iterator[Candidate]:
    """Each design in its likeliest layout that fits, then each in its next, and so on."""
    seen = set()

    def layouts(design: Genotype) -> Iterator[Candidate]:
        for genotype in _in_each_layout(design):
            shape = genotype.model_copy(update={"origin": ""})
            if shape not in seen:
                seen.add(shape)
                if candidate := limits.admit(genotype, card):
                    yield candidate

    running = [layouts(design) for design in designs]
    while running:
        for source in list(running):
            if candidate := next(source, None):
                yield candidate
            else:
                running.remove(source)


def with_plain_convolutions(design: Genotype) -> Genotype:
    """A short search ranks edges reliably but not operations, so its wiring is also tried alone."""

    def cell(kind: str) -> tuple[str, ...]:
        links = design.links(kind)
        return write_cell(
            [
                link if link.operation == "skip_connect" else link._replace(operation="conv_3x3")
                for link in links
            ]
        )

    cells = {kind: cell(kind) for kind in CELL_KINDS}
    return design.model_copy(update=cells | {"origin": f"{design.origin}, plain convolutions"})


def _in_each_layout(design: Genotype) -> Iterator[Genotype]:
    for stem, shapes in _LAYOUTS:
        stages = tuple(Stage(width=width, cells=cells) for width, cells in shapes)
        is_resized = (stem, stages) != (STARTER.stem, STARTER.stages)
        origin = f"{design.origin}, resized" if is_resized else design.origin
        yield design.model_copy(update={"stem": stem, "stages": stages, "origin": origin})
