"""Attention DenseASPP against counts and formulas from its description."""

import pytest
import torch
from torch import nn

from rsnas.nets.denseaspp import AttentionBlock, DenseHead, LearnedGroupConv
from rsnas.nets.spec import Head


def kernel_weights(net):
    return sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, nn.Conv2d))


@pytest.mark.parametrize(
    ("design", "weights"),
    [
        ({"grouping": "none", "dilations": (3, 6, 12, 18, 24)}, 778_240),
        ({"grouping": "none"}, 958_464),
        ({"grouping": "3x3"}, 626_688),
        ({"grouping": "all"}, 239_616),
        ({"grouping": "pruned"}, 175_104),
    ],
)
def test_each_ablation_of_the_dense_head_has_the_expected_number_of_weights(design, weights):
    head = DenseHead(Head(inputs=512, **design), 5)
    head.prune(1)
    assert kernel_weights(head.condensed().blocks) == weights


@pytest.mark.parametrize("progress", [0, 0.2, 1])
@pytest.mark.parametrize(
    "design", [{}, {"permutation": "random", "attention_in_blocks": True}, {"permutation": "none"}]
)
def test_the_condensed_head_gives_the_logits_of_the_masked_one(design, progress):
    torch.manual_seed(0)
    head = DenseHead(Head(inputs=64, **design), 5)
    features = torch.randn(2, 64, 9, 11)
    for weights in head.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    head.prune(progress)
    head(3 * features + 1)  # so that the channels' statistics differ
    torch.testing.assert_close(head.condensed()(features), head.eval()(features), atol=1e-4, rtol=0)


def test_learned_group_conv_prunes_its_weakest_inputs_for_good_in_seven_stages():
    layer = LearnedGroupConv(8, 4, groups=2)
    rising = torch.arange(1.0, 9)
    layer.weight.data[:] = torch.stack([rising, -rising, rising.flip(0), 0 * rising])[
        ..., None, None
    ]
    counts = []
    for progress in (0.07, 0.072, 0.3):
        layer.prune(progress)
        counts.append(layer.live.sum(dim=1).tolist())
    assert counts == [[8, 8], [7, 7], [4, 4]]
    layer.weight.data[0, 0] = 100
    layer.prune(0.5)
    assert layer.live.nonzero().tolist() == [[0, 7], [1, 0]]


def test_sequential_and_parallel_attention_differ_only_in_the_input_of_the_second_map():
    torch.manual_seed(0)
    x = torch.randn(2, 32, 8, 8)
    attend = AttentionBlock(32, "channel-spatial").eval()
    channel, spatial = attend.maps
    squeezed = channel[1].weight.flatten(1) @ x.mean((2, 3)).T
    by_channel = (channel[3].weight.flatten(1) @ squeezed.relu()).T.sigmoid()[..., None, None]
    torch.testing.assert_close(attend(x), x * by_channel * spatial(x * by_channel))
    parallel = AttentionBlock(32, "parallel").eval()
    parallel.load_state_dict(attend.state_dict())
    torch.testing.assert_close(parallel(x), x * by_channel * spatial(x))
