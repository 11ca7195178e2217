"""Let the channels that pruning keeps stand in for those that it removes.

A trained net's channels are correlated, so much of a removed one is a linear function of the rest.
Each layer that read it gets that function, fitted by ridge regression, folded into its weights
(He et al., Channel Pruning, 2017). Training then has far less to recover.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rsnas.nets.narrowing import channel_axis, is_channelwise

# The positions of a layer's input that are sampled from one batch.
_MAX_SAMPLES = 2048
# The least ridge penalty, relative to each channel's variance. It rises where samples are few.
_MIN_RIDGE = 0.01
_EPSILON = 1e-8


@torch.no_grad()
def sample_inputs(
    net: nn.Module, layers: Iterable[nn.Module], batches: Iterable[Tensor]
) -> dict[nn.Module, Tensor]:
    """Run a net on images, and return the inputs of those of the layers that mix channels.

    Each is float32 of shape (samples, channels).
    """
    samples: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].movedim(channel_axis(layer), -1).flatten(0, -2)
        # An odd stride does not keep to the same columns of a feature map.
        samples[layer].append(rows[:: len(rows) // _MAX_SAMPLES | 1].to(torch.float32, copy=True))

    readers = [layer for layer in layers if not is_channelwise(layer)]
    if not readers:
        return {}
    hooks = [layer.register_forward_pre_hook(note) for layer in readers]
    for images in batches:
        net(images)
    for hook in hooks:
        hook.remove()
    return {layer: torch.cat(rows) for layer, rows in samples.items()}


@torch.no_grad()
def reconstruct_inputs(layer: nn.Module, removed: list[int], samples: Tensor) -> None:
    """Regress the removed columns of `samples` on the others, and add that to a layer's weights."""
    assert isinstance(layer, nn.Conv2d | nn.Linear)
    if not samples.isfinite().all():  # in fp16 a pass may overflow
        return
    kept = sorted(set(range(samples.shape[1])) - set(removed))
    mean = samples.mean(dim=0)
    centered = samples - mean
    covariance = (centered[:, kept].T @ centered).double()
    gram = covariance[:, kept]
    gram.diagonal().mul_(1 + _MIN_RIDGE + len(kept) / len(samples)).add_(_EPSILON)
    coefficients = torch.linalg.solve(gram, covariance[:, removed]).float()  # (kept, removed)
    lost = layer.weight[:, removed]
    layer.weight[:, kept] += torch.einsum("or...,kr->ok...", lost, coefficients)
    if layer.bias is not None:  # otherwise a BatchNorm follows, which takes out the mean
        intercepts = mean[removed] - mean[kept] @ coefficients
        layer.bias += torch.einsum("or...,r->o", lost, intercepts)
