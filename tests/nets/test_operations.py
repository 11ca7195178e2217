import pytest
import torch

from rsnas.nets.genotype import OPERATIONS
from rsnas.nets.operations import BUILDERS


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", OPERATIONS)
def test_mixed_precision_gradients_follow_fp32(name, stride):
    torch.manual_seed(0)
    operation = BUILDERS[name](16, stride).to(memory_format=torch.channels_last)
    image = torch.randn(8, 16, 32, 32).to(memory_format=torch.channels_last).requires_grad_()
    direction = torch.randn(8, 16, 32 // stride, 32 // stride)
    kernels = [image, *(weight for weight in operation.parameters() if weight.ndim == 4)]

    def gradients(dtype):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = operation(image.to(dtype))
        return torch.autograd.grad((output * direction).sum(), kernels)

    for exact, mixed in zip(gradients(torch.float32), gradients(torch.bfloat16), strict=True):
        assert (mixed - exact).norm() < 0.12 * exact.norm()
