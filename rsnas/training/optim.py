"""A recipe's optimisers and schedule. By default, Muon for hidden layers and AdamW for the rest.

A running average of a net's weights, which generalises better than any single step's.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import update_bn

from rsnas.nets.base import Net, weighted_layers
from rsnas.training.recipes import Recipe

_WARM_UP, _HOLD_UNTIL = 0.02, 0.3
# Dense MobileNetV2's rates, as shares of the first. Its authors stepped down by hand.
_STAIRS = (1, 1 / 2, 5 / 18, 1 / 9)
_MOMENTUM = 0.9
_MIN_MATRIX_SIDE, _MAX_MATRIX_WORK = 16, 2**25


def follow_schedule(optimiser: Optimizer, recipe: Recipe, spent: float, worn: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = _rate(recipe, spent) * group["share"]
        group["weight_decay"] = recipe.decay_at(worn) * group["is_decayed"]


def _rate(recipe: Recipe, spent: float) -> float:
    """Linear is a short rise, a hold, then a straight fall."""
    if recipe.schedule == "stairs":
        share = _STAIRS[min(int(spent * len(_STAIRS)), len(_STAIRS) - 1)]
    elif recipe.schedule == "cosine":
        share = 1 - (1 - recipe.final_rate) * math.sin(spent * math.pi / 2) ** 2
    else:
        fall = (1 - spent) / (1 - _HOLD_UNTIL)
        share = max(min(0.05 + spent / _WARM_UP, 1, fall), recipe.final_rate)
    return share * recipe.learning_rate


class Muon(Optimizer):
    """Momentum with orthogonalised updates (Jordan et al., 2024), sized to share AdamW's rate.

    It learns far more than AdamW in the few thousand steps that a CPU budget allows.
    torch's own takes only 2-D weights, one at a time; here like-shaped kernels go as one batch.
    """

    def __init__(self, groups: list[dict[str, Any]], precision: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0})
        self._precision = precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._move(weights, group["lr"], group["weight_decay"])

    def _move(self, weights: list[Tensor], rate: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        # With channels last, as kernels lie in memory. The order of columns does not matter.
        stacked = torch.stack([gradient.movedim(1, -1) for gradient in gradients])
        updates = _orthogonalise(stacked.flatten(2), self._precision)
        size = 0.2 * max(updates.shape[1:]) ** 0.5
        moves = updates.float().reshape(stacked.shape).movedim(-1, 2).unbind()
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_add_(weights, moves, alpha=-rate * size)


def _orthogonalise(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT, precision).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(precision)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def make_optimisers(net: nn.Module, recipe: Recipe, precision: torch.dtype) -> list[Optimizer]:
    """Their rates and decays are for `follow_schedule` to set."""
    weights = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    if recipe.optimiser == "sgd":
        groups = _groups(weights, recipe)
        return [torch.optim.SGD(groups, momentum=_MOMENTUM)]
    if recipe.optimiser == "rmsprop":
        from timm.optim.rmsprop_tf import RMSpropTF  # the paper's rate presumes its arithmetic

        return [RMSpropTF(_groups(weights, recipe), alpha=0.9, eps=1.0, momentum=_MOMENTUM)]
    layers = weighted_layers(net)
    # The first and the last layer face the data.
    hidden = {
        name: weights.pop(name)
        for name in (f"{layer}.weight" for layer in layers[1:-1])
        if _suits_muon(weights[name])
    }
    adam = torch.optim.AdamW(_groups(weights, recipe), betas=(0.9, 0.99), fused=True)
    return [adam, Muon(_groups(hidden, recipe), precision)] if hidden else [adam]


def _suits_muon(weight: Tensor) -> bool:
    """Depthwise kernels are not matrices, and a large matrix would cost more than the step."""
    short, long = sorted(weight.flatten(1).shape)
    return min(weight.shape[:2]) >= _MIN_MATRIX_SIDE and short**2 * long <= _MAX_MATRIX_WORK


def _groups(weights: dict[str, nn.Parameter], recipe: Recipe) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for name, weight in weights.items():
        share = recipe.backbone_rate if "backbone." in name else 1
        is_decayed = weight.ndim > 1 or recipe.optimiser == "sgd"
        alike[share, is_decayed].append(weight)
    return [
        {"params": members, "share": share, "is_decayed": is_decayed}
        for (share, is_decayed), members in alike.items()
    ]


_EVERY = 8
# The average reaches back over about this share of the steps so far, so it suits any budget.
_SHARE = 0.1


class WeightAverage:
    def __init__(self, net: Net) -> None:
        self._source, self.net = net, copy.deepcopy(net)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if step % _EVERY and step > _EVERY / _SHARE:
            return
        weight = min(_EVERY / (_SHARE * step), 1)
        for mean, now in zip(self.net.parameters(), self._source.parameters(), strict=True):
            mean.lerp_(now, weight)

    def ready(self, images: Iterable[Tensor]) -> Net:
        """The averaged net. Its batch statistics are measured afresh: those of the steps misfit."""
        for own, source in zip(self.net.buffers(), self._source.buffers(), strict=True):
            own.copy_(source)  # pruning masks are among them
        update_bn(images, self.net)
        return self.net
