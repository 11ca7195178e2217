"""The optimizers, on a regression whose answer is known."""

import torch
from torch import nn
from torch.nn import functional as F

from rsnas.training.optim import apply_schedule, make_optimizers
from rsnas.training.recipes import Recipe


def test_the_first_layer_learns_a_faint_edge_under_strong_brightness():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 1, 2, stride=2), nn.Conv2d(1, 1, 1).requires_grad_(False))
    nn.init.ones_(net[1].weight)
    recipe = Recipe(batch_size=8, crop_size=16, learning_rate=0.008)
    (optimizer,) = make_optimizers(net, recipe, torch.float32)
    # Plain AdamW cannot move a weight further than the sum of the learning rates, which is 1.6.
    kernel = torch.zeros(1, 3, 2, 2)
    kernel[0, 0, 0] = torch.tensor([2.0, -2.0])
    steps = 300
    for step in range(steps):
        images = torch.randn(8, 1, 1, 1) + 0.1 * torch.randn(8, 3, 16, 16)
        apply_schedule(optimizer, recipe, progress=step / steps, reg_strength=0)
        F.mse_loss(net(images), F.conv2d(images, kernel, stride=2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.allclose(net[0].weight, kernel, atol=0.2)
