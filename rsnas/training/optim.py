"""Optimizers, learning-rate schedules, and the exponential moving average (EMA) of the weights.

By default Muon trains the hidden layers, and AdamW the rest. The first convolution takes its steps
as if its input were whitened.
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
from rsnas.training.recipes import Recipe, Schedule

# Warmup-stable-decay. The first two are fractions of the training, the last of the peak rate.
_WARMUP_FRACTION = 0.02
_DECAY_START = 0.3
_INITIAL_LR_FRACTION = 0.05
# Dense MobileNetV2's learning rates, as fractions of the first. Its authors stepped down by hand.
_STEP_DECAY_FRACTIONS = (1, 1 / 2, 5 / 18, 1 / 9)

_MOMENTUM = 0.9
_ADAMW_BETAS = (0.9, 0.99)

# Our own keys of a parameter group. They are stored in resume.pt.
_LR_SCALE_KEY = "share"
_IS_DECAYED_KEY = "is_decayed"

_MUON_MIN_SIDE = 16
_MUON_MAX_MACS = 2**25  # of one matrix product in the orthogonalization
# The root mean square of a typical AdamW update, to which Muon's updates are scaled.
_ADAMW_UPDATE_RMS = 0.2
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NORM_EPSILON = 1e-7

# The correlation of adjacent pixels and of two bands in typical normalised imagery.
_PIXEL_CORRELATION = 0.92
_BAND_CORRELATION = 0.95
# Patterns whose variance is below this are mostly noise, and are not amplified further.
_WHITENING_EPSILON = 0.01

_EMA_INTERVAL_STEPS = 8
# The EMA reaches back over about this fraction of the steps so far, so it suits any budget.
_EMA_HORIZON_FRACTION = 0.1


def make_optimizers(net: nn.Module, recipe: Recipe, dtype: torch.dtype) -> list[Optimizer]:
    """Return the recipe's optimizers. `apply_schedule` sets their rates and weight decays.

    Args:
        net: The module to train. Frozen parameters are left out.
        recipe: The settings of the training.
        dtype: The type in which Muon orthogonalizes its updates.
    """
    weights = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    if recipe.optimizer == "sgd":
        return [torch.optim.SGD(_param_groups(weights, recipe), momentum=_MOMENTUM)]
    if recipe.optimizer == "rmsprop":
        # The paper's learning rate presumes TensorFlow's arithmetic. timm is slow to import.
        from timm.optim.rmsprop_tf import RMSpropTF

        return [RMSpropTF(_param_groups(weights, recipe), alpha=0.9, eps=1.0, momentum=_MOMENTUM)]

    # Muon is for hidden layers only, so the input and output layers stay with AdamW.
    first_name, *hidden_names, _ = (f"{layer}.weight" for layer in weighted_layers(net))
    muon_weights = {name: weights[name] for name in hidden_names if _suits_muon(weights[name])}
    adamw_weights = {name: weights[name] for name in weights if name not in muon_weights}
    adamw = torch.optim.AdamW(_param_groups(adamw_weights, recipe), betas=_ADAMW_BETAS, fused=True)
    if first_name in weights and "backbone." not in first_name:
        _step_in_whitened_space(adamw, weights[first_name])
    if not muon_weights:
        return [adamw]
    return [adamw, Muon(_param_groups(muon_weights, recipe), dtype)]


def apply_schedule(
    optimizer: Optimizer, recipe: Recipe, *, progress: float, reg_strength: float
) -> None:
    """Set the learning rate and weight decay of each parameter group for the next step.

    Args:
        optimizer: One of `make_optimizers`.
        recipe: The settings of the training.
        progress: The fraction of the training that is done.
        reg_strength: The regularization strength, in [0, 1].
    """
    learning_rate = _lr_fraction(recipe, progress) * recipe.learning_rate
    weight_decay = recipe.weight_decay_at(reg_strength)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group[_LR_SCALE_KEY]
        group["weight_decay"] = weight_decay if group[_IS_DECAYED_KEY] else 0.0


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates (Jordan et al., 2024).

    It learns far more than AdamW in the few thousand steps that a CPU budget allows. The updates
    are scaled so that it can share AdamW's learning rate.

    torch's Muon takes only 2-D weights, and timm's takes kernels one at a time. This one
    orthogonalizes all kernels of one shape as a batch. For the default net on one CPU thread, that
    takes 3.5 ms against timm's 5.4 ms, and a whole step 33 ms against 35 ms
    (`benchmarks/muon.py`).

    Args:
        groups: Parameter groups, whose `lr` and `weight_decay` must be set before a step.
        dtype: The type in which to orthogonalize.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight that has a gradient. This overwrites the gradients."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        """Update weights of one shape as a batch."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        # Kernels are flattened with channels last, as they lie in memory. The order of a matrix's
        # columns does not matter to the orthogonalization.
        stacked = torch.stack([gradient.movedim(1, -1) for gradient in gradients])
        matrices = _orthogonalize(stacked.flatten(2), self._dtype)
        scale = _ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        updates = matrices.float().reshape(stacked.shape).movedim(-1, 2).unbind()
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates, alpha=-lr * scale)


class ModelEma:
    """An exponential moving average of a net's weights, which generalises better than one step's.

    Attributes:
        net: A copy of the net, which holds the averaged weights.
    """

    def __init__(self, net: Net) -> None:
        self._source = net
        self.net = copy.deepcopy(net)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Blend in the weights after a step, counted from 1.

        While the horizon is shorter than the interval between updates, it copies every step's.
        """
        is_averaging = step > _EMA_INTERVAL_STEPS / _EMA_HORIZON_FRACTION
        if is_averaging and step % _EMA_INTERVAL_STEPS:
            return
        weight = min(_EMA_INTERVAL_STEPS / (_EMA_HORIZON_FRACTION * step), 1)
        for average, current in zip(self.net.parameters(), self._source.parameters(), strict=True):
            average.lerp_(current, weight)

    def for_validation(self, images: Iterable[Tensor]) -> Net:
        """Return the averaged net, with BatchNorm statistics recomputed from batches of images.

        The statistics that training gathered belong to other weights.
        """
        # Pruning masks are among the buffers.
        for own, source in zip(self.net.buffers(), self._source.buffers(), strict=True):
            own.copy_(source)
        update_bn(images, self.net)
        return self.net


def _lr_fraction(recipe: Recipe, progress: float) -> float:
    """Return the learning rate as a fraction of its peak."""
    if recipe.schedule == Schedule.STEP_DECAY:
        stages = len(_STEP_DECAY_FRACTIONS)
        return _STEP_DECAY_FRACTIONS[min(int(progress * stages), stages - 1)]
    if recipe.schedule == Schedule.COSINE:
        return 1 - (1 - recipe.final_lr_fraction) * math.sin(progress * math.pi / 2) ** 2
    warmup = _INITIAL_LR_FRACTION + progress / _WARMUP_FRACTION
    decay = (1 - progress) / (1 - _DECAY_START)
    return max(min(warmup, 1, decay), recipe.final_lr_fraction)


def _param_groups(weights: dict[str, nn.Parameter], recipe: Recipe) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for name, weight in weights.items():
        lr_scale = recipe.backbone_lr_scale if "backbone." in name else 1
        is_decayed = weight.ndim > 1 or recipe.optimizer == "sgd"
        groups[lr_scale, is_decayed].append(weight)
    return [
        {"params": members, _LR_SCALE_KEY: lr_scale, _IS_DECAYED_KEY: is_decayed}
        for (lr_scale, is_decayed), members in groups.items()
    ]


def _step_in_whitened_space(optimizer: Optimizer, kernel: Tensor) -> None:
    """Precondition the steps of the kernel that reads the image, by PCA whitening of its input.

    Nearly all the variance of a small patch is in its mean brightness. Colour and texture need
    weights tens of times larger, which plain steps take most of a training to reach.
    """
    _, bands, height, width = kernel.shape
    positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)).double()
    between_pixels = _PIXEL_CORRELATION ** torch.cdist(positions, positions)
    between_bands = torch.full((bands, bands), _BAND_CORRELATION).double().fill_diagonal_(1)
    pixel_variances, patterns = (part.to(kernel) for part in torch.linalg.eigh(between_pixels))
    band_variances, colors = (part.to(kernel) for part in torch.linalg.eigh(between_bands))
    stds = (torch.outer(band_variances, pixel_variances) + _WHITENING_EPSILON).sqrt()

    @torch.no_grad()
    def to_components(*_: Any) -> None:
        for tensor, scale in ((kernel, stds), (kernel.grad, 1 / stds)):
            if tensor is not None:
                tensor.copy_((colors.T @ tensor.flatten(2) @ patterns * scale).view_as(kernel))

    @torch.no_grad()
    def to_pixels(*_: Any) -> None:
        kernel.copy_((colors @ (kernel.flatten(2) / stds) @ patterns.T).view_as(kernel))

    optimizer.register_step_pre_hook(to_components)
    optimizer.register_step_post_hook(to_pixels)


def _suits_muon(weight: Tensor) -> bool:
    """Depthwise kernels are not matrices, and a large matrix would cost more than the step."""
    short, long = sorted(weight.flatten(1).shape)
    return min(weight.shape[:2]) >= _MUON_MIN_SIDE and short**2 * long <= _MUON_MAX_MACS


def _orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring every singular value of a batch of matrices near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + _NORM_EPSILON)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        # x = a x + (b G + c G G) x, where G is the Gram matrix of x.
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x
