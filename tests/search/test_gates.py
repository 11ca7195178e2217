"""Gates on channels and branches: what they estimate, and that closing one is exact."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from rsnas.nets.base import count_macs, count_parameters
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, EdgeOp, Stage
from rsnas.nets.registry import STARTER, build_net, find_architecture
from rsnas.search.branches import find_branches, pruned_architecture
from rsnas.search.channels import ChannelGraph
from rsnas.search.gates import Gates
from rsnas.search.reconstruction import reconstruct_inputs, sample_inputs

IMAGE = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def random_net(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    names = ("skip_connect", *OPERATIONS["fast"])
    cells = {
        kind: [
            EdgeOp(node, draw.randrange(node), draw.choice(names))
            for node in INNER_NODES
            for _ in range(draw.randint(1, 2))
        ]
        for kind in CELL_KINDS
    }
    stages = tuple(Stage(width=8, cells=draw.randint(1, 2)) for _ in range(draw.randint(2, 3)))
    layout = {"stem": draw.choice([(8,), (8, 8)]), "stem_blocks": seed % 3, "stages": stages}
    genotype = STARTER.model_copy(update=layout).with_cells(cells, "random")
    return genotype, lively(build_net(genotype, 3, 2))


def lively(net):
    """With BatchNorm statistics that fit, every layer has an effect on the output."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        net.train()(torch.randn(4, 3, 32, 32))
    return net.eval()


def assert_is_rebuilt(net, parent, size=None):
    architecture = pruned_architecture(net, parent, "classification" if size else "segmentation")
    stored = type(architecture).from_json(architecture.to_json(), "")
    rebuilt = build_net(stored, 3, 2, size).eval()
    rebuilt.load_state_dict(net.state_dict())
    assert torch.equal(rebuilt(IMAGE), net(IMAGE))
    assert rebuilt.size_multiple == net.size_multiple


@pytest.mark.parametrize("seed", range(8))
def test_removing_channels_equals_not_reading_them_and_costs_what_was_predicted(seed):
    genotype, net = random_net(seed)
    graph = ChannelGraph(net, IMAGE)
    draw = random.Random(seed)
    gone = {index: draw.sample(range(8), draw.randrange(5)) for index in range(len(graph.groups))}
    for index, group in enumerate(graph.groups):
        for layer, is_output, offset in group.slots:
            if not is_output:
                layer.weight.data[:, [offset + channel for channel in gone[index]]] = 0
    expected = net(IMAGE)
    parameters, macs, _ = graph.costs(graph.widths - list(map(len, gone.values())))
    graph.remove(gone)
    torch.testing.assert_close(net(IMAGE), expected, atol=1e-3, rtol=1e-3)
    assert parameters == pytest.approx(count_parameters(net))
    assert macs == pytest.approx(count_macs(net, 3) * 32**2)
    assert_is_rebuilt(net, genotype)


@pytest.mark.parametrize("seed", range(8))
def test_removing_any_branch_of_a_net_of_cells_equals_closing_its_gate(seed):
    genotype, net = random_net(seed)
    draw = random.Random(seed)
    while branches := find_branches(net, IMAGE):
        branch = draw.choice(branches)
        branch.gated.register_forward_hook(lambda module, inputs, output: 0 * output)
        expected = net(IMAGE)
        branch.remove()
        torch.testing.assert_close(net(IMAGE), expected, atol=1e-3, rtol=1e-3)
        if draw.random() < 0.2:
            assert_is_rebuilt(net, genotype)
    assert (len(net.laterals), len(net.blocks)) == (1, 0)
    assert_is_rebuilt(net, genotype)


def test_the_residual_blocks_of_mobilenet_v2_are_its_branches():
    """Its table has 17 blocks in 7 sequences, and the first of each changes the shape."""
    parent = find_architecture("timm:mobilenetv2_100")
    net = build_net(parent, 3, 2, 32).eval()
    branches = find_branches(net, IMAGE)
    assert len(branches) == 17 - 7
    branches[3].remove()
    assert_is_rebuilt(net, parent, 32)


def test_a_block_that_takes_a_list_of_feature_maps_is_no_branch_but_those_inside_it_are():
    net = build_net(find_architecture("timm:hrnet_w18_small"), 3, 2, 32).eval()
    assert {type(branch.gated).__name__ for branch in find_branches(net, IMAGE)} == {"BasicBlock"}


def two_layers():
    torch.manual_seed(0)
    widths = [(3, 48), (48, 48), (48, 2)]
    return nn.Sequential(*(nn.Conv2d(*pair, 1, bias=False) for pair in widths))


def test_the_fisher_information_is_the_squared_gradient_of_a_gate_for_each_example():
    net = two_layers()
    images = torch.randn(5, 3, 4, 4)
    gate = torch.ones(5, 48, 1, 1, requires_grad=True)
    features = net[0](images)
    mean = features.mean(dim=(0, 2, 3), keepdim=True)
    (gradient,) = torch.autograd.grad(net[1:](mean + gate * (features - mean)).square().sum(), gate)
    gates = Gates(net, IMAGE)
    net(images).square().sum().backward()
    gates.end_step()
    torch.testing.assert_close(gates.fisher[:48], gradient.square().sum(0).flatten())


@pytest.mark.parametrize(("cost", "group"), [((1, 0), 0), ((0, 1), 1)])
def test_of_equally_weak_channels_those_go_that_save_most(cost, group):
    """The second group has fewer weights than the first, but is at four times its resolution."""
    net = nn.Sequential(
        nn.Conv2d(3, 48, 2, stride=4),
        nn.Conv2d(48, 8, 1),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 48, 1),
        nn.Conv2d(48, 2, 1),
    )
    gates = Gates(net, IMAGE)
    gates.fisher[:] = torch.cat([torch.arange(48.0), torch.ones(8), torch.arange(48.0)])

    def resources(costs):
        return (costs[..., :2] @ cost)[..., None]

    limit = 0.8 * resources(gates.graph.costs(gates.graph.widths))
    cut = gates.choose(resources, np.array(limit))
    assert next(iter(cut.channels.values())) == list(range(16))
    assert list(cut.channels) == [2 * group]


@pytest.mark.parametrize("size", [1, 3])
def test_a_removed_channel_that_is_a_linear_function_of_the_others_is_not_missed(size):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, size))
    net[0].weight.data[:, :, 0, 0] = torch.tensor([[1, 0, 0], [2, -1, 1], [0, 1, 0], [0, 0, 1]])
    net[0].bias.data[1] = 5
    expected = net(IMAGE)
    graph = ChannelGraph(net, IMAGE)
    removed = graph.in_layers({0: [1]}, is_output=False)
    for layer, samples in sample_inputs(net, removed, [torch.randn(8, 3, 32, 32)]).items():
        reconstruct_inputs(layer, removed[layer], samples)
    graph.remove({0: [1]})
    # The ridge penalty shrinks the fit by about 1%.
    torch.testing.assert_close(net(IMAGE), expected, atol=0.05, rtol=0)
