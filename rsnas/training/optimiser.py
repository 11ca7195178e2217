"""Muon for the hidden convolutions and AdamW for the rest, on one schedule."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_WARM_UP, _HOLD_UNTIL = 0.02, 0.3
_MOMENTUM = 0.9
# Below this many rows or columns a weight is not a matrix worth orthogonalising.
_MIN_MATRIX_SIDE = 16


def schedule(spent: float) -> float:
    """The share of the full learning rate: a short rise, a hold, then a straight fall."""
    return max(min(0.05 + spent / _WARM_UP, 1, (1 - spent) / (1 - _HOLD_UNTIL)), 0.01)


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates (Jordan et al., 2024), sized to share AdamW's rate.

    It learns far more than AdamW in the few thousand steps that a CPU budget allows.
    torch's own takes only 2-D weights, one at a time; here like-shaped kernels go as one batch.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            updates = _orthogonalise(torch.stack(list(map(self._momentum, weights))).flatten(2))
            size = 0.2 * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.view(shape), alpha=-group["lr"] * size)

    def _momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)  # type: ignore[union-attr]


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT.contiguous()
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def make_optimisers(net: nn.Module, rate: float, decay: float) -> list[torch.optim.Optimizer]:
    kernels = [layer.weight for layer in net.modules() if isinstance(layer, nn.Conv2d)]
    # The first and the last layer face the data, and depthwise kernels are not matrices.
    hidden = [kernel for kernel in kernels[1:-1] if min(kernel.shape[:2]) >= _MIN_MATRIX_SIDE]
    taken = set(map(id, hidden))
    others = [weight for weight in net.parameters() if id(weight) not in taken]
    groups = [
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, rate, betas=(0.9, 0.99), fused=True)
    return [adam, Muon(hidden, rate, decay)] if hidden else [adam]
