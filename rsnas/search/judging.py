"""Quick verdicts on a net, from the same held-out crops for every net."""

import math
from statistics import fmean

import torch

from rsnas.inference.model import quantise
from rsnas.inference.tally import Tally
from rsnas.nets.base import Net
from rsnas.training.predictor import probabilities
from rsnas.training.segmentation import Segmentation
from rsnas.training.store import UNLABELLED

_SCORED_BATCHES, _LOSS_BATCHES = 16, 64


@torch.no_grad()
def held_out_loss(task: Segmentation, net: Net) -> float:
    batches = (task.batch(0, number, "val") for number in _batches(task, _LOSS_BATCHES))
    device = next(net.eval().parameters()).device
    return fmean(task.loss(net(x.to(device)), y.to(device)).item() for x, y in batches)


@torch.no_grad()
def score_crops(task: Segmentation, net: Net) -> float:
    """The IoU, for a net that normalises by the batch."""
    tally, device = Tally(task.card), next(net.eval().parameters()).device
    for number in _batches(task, _SCORED_BATCHES):
        images, targets, *_ = task.samplers["val"].draw(task.recipe.batch_size, 0, number)
        logits = net(torch.from_numpy(images).permute(0, 3, 1, 2).to(device))
        answers = quantise(probabilities(logits, task.card.kind).contiguous().cpu().numpy())
        for target, answer in zip(targets, answers, strict=True):
            tally.add(target, target < UNLABELLED, answer)
    return next(iter(tally.headline().values()))


def _batches(task: Segmentation, limit: int) -> range:
    """As many as cover the held-out ground twice, since crops fall at random."""
    covering = 2 * task.samplers["val"].crops_per_epoch() / task.recipe.batch_size
    return range(min(math.ceil(covering), limit))
