"""Gradients under CPU autocast, against those in float32."""

import pytest
import torch

from rsnas.nets.denseaspp import DilatedBlock
from rsnas.nets.genotype import OPERATIONS
from rsnas.nets.operations import OPERATION_BUILDERS
from rsnas.nets.spec import Head


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("space", "name"), [(s, n) for s in OPERATIONS for n in OPERATIONS[s]])
def test_mixed_precision_gradients_of_operations_follow_fp32(space, name, stride):
    check_gradients(OPERATION_BUILDERS[space][name](16, stride), 16)


@pytest.mark.parametrize("dilation", [1, 3, 24])
def test_mixed_precision_gradients_of_grouped_dilated_blocks_follow_fp32(dilation):
    check_gradients(DilatedBlock(64, dilation, Head()).eval(), 64)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5])
def test_mixed_precision_gradients_of_undilated_depthwise_convolutions_follow_fp32(size, stride):
    check_gradients(torch.nn.Conv2d(32, 32, size, stride, size // 2, groups=32), 32)


def check_gradients(operation, channels):
    operation = operation.to(memory_format=torch.channels_last)
    image = torch.randn(8, channels, 32, 32).to(memory_format=torch.channels_last).requires_grad_()
    direction = torch.randn_like(operation(image))
    kernels = [image, *(weight for weight in operation.parameters() if weight.ndim == 4)]

    def gradients(dtype):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = operation(image.to(dtype))
        return torch.autograd.grad((output * direction).sum(), kernels)

    for exact, mixed in zip(gradients(torch.float32), gradients(torch.bfloat16), strict=True):
        assert (mixed - exact).norm() < 0.12 * exact.norm()
