"""Short real trainings that halve the field until one candidate is left."""

import math
from collections.abc import Callable, Sequence

import torch

from rsnas.search.field import Candidate
from rsnas.training.budget import Budget
from rsnas.training.checkpoint import build_net
from rsnas.training.loop import Trainer
from rsnas.training.task import Segmentation

MAX_FIELD = 8
# Less training than this for each candidate's first round would rank them by chance.
_MIN_SECONDS = 6


def field_size(budget: Budget) -> int:
    size = MAX_FIELD
    while budget.seconds is not None and size > 2:
        if budget.seconds / (size * math.log2(size)) >= _MIN_SECONDS:
            break
        size //= 2
    return size


def run_contest(
    candidates: Sequence[Candidate],
    task: Segmentation,
    budget: Budget,
    device: torch.device,
    seed: int,
    report: Callable[[float], None],
) -> Candidate:
    """Rounds cost the same. Survivors train on from where they were, on the same crops."""
    field = [(c, Trainer(build_net(c.genotype, task.card), task, device, seed)) for c in candidates]
    rounds = max(math.ceil(math.log2(len(field))), 1)
    handed_out = 0.0
    for _ in range(rounds):
        share = 1 / rounds / len(field)
        for candidate, trainer in field:
            for spent, _ in trainer.run(budget.share_of_rest(share / (1 - handed_out), handed_out)):
                report(handed_out + share * spent)
            handed_out += share
            candidate.scores.append(task.validate(trainer.net)["score"])
        field.sort(key=lambda entry: -entry[0].scores[-1])
        del field[math.ceil(len(field) / 2) :]
    return field[0][0]
