"""The papers' nets against counts worked out from their descriptions."""

import pytest
import torch
from torch import nn

from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.dense_mobilenet import DenseMobileNet
from rsnas.nets.denseaspp import Attend, DenseHead, LearnedGroups
from rsnas.nets.factory import build_cell_net
from rsnas.nets.registry import NAS_HRIS
from rsnas.nets.spec import Head


def kernel_weights(net):
    return sum(layer.weight.numel() for layer in net.modules() if isinstance(layer, nn.Conv2d))


def test_nas_hris_has_the_published_size():
    net = build_cell_net(NAS_HRIS, 3, 2)
    on_edges = sum(count_parameters(cell.operations) for cell in net.cells)
    assert (count_parameters(net), count_parameters(net) - on_edges) == (186_806, 56_102)


def test_drop_path_grows_with_training_and_spares_inference():
    net, image = build_cell_net(NAS_HRIS, 3, 2), torch.randn(4, 3, 8, 8)
    net.drop_path = 0.2
    net.set_progress(0)
    assert torch.equal(net(image), net(image))
    net.set_progress(1)
    assert not torch.equal(net(image), net(image))
    assert torch.equal(net.eval()(image), net(image))


def test_dense_mobilenet_meets_the_papers_totals():
    net = DenseMobileNet(3, 45)
    assert count_parameters(net) == 1_654_077
    assert kernel_weights(net) + 1280 * 1001 == 2_852_496
    assert round(count_macs(net, 3, 224) * 224**2) == 261_532_208 + 1280 * 45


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
def test_each_step_of_the_dense_head_has_its_weights(design, weights):
    head = DenseHead(Head(inputs=512, **design), 5)
    head.prune(1)
    assert kernel_weights(head.condensed().blocks) == weights


@pytest.mark.parametrize("spent", [0, 0.2, 1])
@pytest.mark.parametrize(
    "design", [{}, {"permutation": "random", "attention_in_blocks": True}, {"permutation": "none"}]
)
def test_the_condensed_head_answers_as_the_masked_one(design, spent):
    torch.manual_seed(0)
    head, features = DenseHead(Head(inputs=64, **design), 5), torch.randn(2, 64, 9, 11)
    for weights in head.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    head.prune(spent)
    head(3 * features + 1)  # so that the channels' statistics differ
    torch.testing.assert_close(head.condensed()(features), head.eval()(features), atol=1e-4, rtol=0)


def test_each_group_loses_its_lightest_inputs_in_seven_stages_for_good():
    layer = LearnedGroups(8, 4, groups=2)
    rising = torch.arange(1.0, 9)
    layer.weight.data[:] = torch.stack([rising, -rising, rising.flip(0), 0 * rising])[
        ..., None, None
    ]
    counts = []
    for spent in (0.07, 0.072, 0.3):
        layer.prune(spent)
        counts.append(layer.live.sum(dim=1).tolist())
    assert counts == [[8, 8], [7, 7], [4, 4]]
    layer.weight.data[0, 0] = 100
    layer.prune(0.5)
    assert layer.live.nonzero().tolist() == [[0, 7], [1, 0]]


def test_attention_orders_differ_only_in_what_each_map_sees():
    torch.manual_seed(0)
    x, attend = torch.randn(2, 32, 8, 8), Attend(32, "channel-spatial").eval()
    channel, spatial = attend.maps
    squeezed = channel[1].weight.flatten(1) @ x.mean((2, 3)).T
    by_channel = (channel[3].weight.flatten(1) @ squeezed.relu()).T.sigmoid()[..., None, None]
    torch.testing.assert_close(attend(x), x * by_channel * spatial(x * by_channel))
    parallel = Attend(32, "parallel").eval()
    parallel.load_state_dict(attend.state_dict())
    torch.testing.assert_close(parallel(x), x * by_channel * spatial(x))
