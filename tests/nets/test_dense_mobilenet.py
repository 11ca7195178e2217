"""Dense MobileNetV2 against the totals in its paper."""

from torch import nn

from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.dense_mobilenet import DenseMobileNet


def kernel_weights(net):
    return sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, nn.Conv2d))


def test_dense_mobilenet_meets_the_papers_totals():
    net = DenseMobileNet(3, 45)
    assert count_parameters(net) == 1_654_077
    assert kernel_weights(net) + 1280 * 1001 == 2_852_496
    assert round(count_macs(net, 3, 224) * 224**2) == 261_532_208 + 1280 * 45
