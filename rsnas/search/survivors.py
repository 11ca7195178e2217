"""The result of a search in the paper's space: what survived pruning, and which of it to use."""

import math
from collections.abc import Iterator

from rsnas.card import ModelCard
from rsnas.nets.costs import count_parameters
from rsnas.nets.factory import build_for
from rsnas.nets.genotype import INNER_NODES, Genotype
from rsnas.nets.named import NAS_HRIS
from rsnas.search.candidates import Candidate, Limits, measure
from rsnas.search.judging import score_crops
from rsnas.search.mixing import Gates
from rsnas.search.proposing import Proposing
from rsnas.search.pruning import remove_weakest

STABLE_ROUNDS = 3
_NARROWER, _CHEAPER = (12, 10, 8, 6, 4), 0.9


def ranked_survivors(proposing: Proposing, limits: Limits) -> list[Candidate]:
    """First the longest survivor within the budgets, or else a net that was forced to fit."""
    card, survivors = proposing.trainer.task.card, []
    for proposal in proposing.proposals:
        if proposal.score is not None:
            candidate = measure(proposal.genotype, card)
            candidate.scores, candidate.survived = [proposal.score], proposal.survived
            survivors.append(candidate)
    survivors.sort(key=lambda c: (limits.allow(c), c.survived, c.scores), reverse=True)
    if limits.allow(survivors[0]):
        return survivors
    forced = next(filter(None, (limits.admit(cells, card) for cells in _smaller(proposing))), None)
    if forced is None:
        raise limits.nothing_fits()
    forced.scores = [score_crops(proposing.trainer.task, proposing.trainer.net)]
    return [forced, *survivors]


def can_fit(card: ModelCard, limits: Limits) -> bool:
    """Whether a narrow net with one separable convolution for each node does."""
    cell = tuple(f"{node} = sep_conv_5x5({node - 2})" for node in INNER_NODES)
    sparse = NAS_HRIS.model_copy(update={"normal": cell, "reduction": cell})
    smallest = _narrowed(sparse, _NARROWER[-1])
    if limits.latency == math.inf:
        return count_parameters(build_for(smallest, card)) <= limits.parameters
    return limits.admit(smallest, card) is not None


def _smaller(proposing: Proposing) -> Iterator[Genotype]:
    """Timing a net takes seconds, so each is within the parameters, and cheaper than the last."""
    mixer, costs, most_macs = proposing.trainer.net.mixer, proposing.costs, math.inf
    while isinstance(mixer, Gates) and remove_weakest(mixer):
        cells = proposing.current("supernet, forced")
        is_small = costs.total_parameters(cells) <= proposing.plan.parameters
        if is_small and costs.total_macs(cells) <= most_macs:
            most_macs = _CHEAPER * costs.total_macs(cells)
            yield cells
    for width in _NARROWER:
        yield _narrowed(proposing.current(f"supernet, forced, {width} wide"), width)


def _narrowed(genotype: Genotype, width: int) -> Genotype:
    stages = tuple(
        stage.model_copy(update={"width": width * 2**number})
        for number, stage in enumerate(genotype.stages)
    )
    return genotype.model_copy(update={"stem": (3 * width,), "stages": stages})
