"""Gradual pruning, and the costs and losses that drive it."""

import math

import pytest
import torch

from rsnas.inference.model import Model
from rsnas.nets.genotype import CELL_KINDS, EDGES, INNER_NODES
from rsnas.nets.registry import NAS_HRIS, build_net
from rsnas.search.paper.arch_params import SigmoidGates
from rsnas.search.paper.costs import CostTable, resource_loss, zero_one_loss
from rsnas.search.paper.pruning import PruningController, prune_weakest
from tests.helpers.builders import stub_model


def gates_with(count):
    """Each node keeps `count` equal gates, on its first edge."""
    gates = SigmoidGates("paper")
    gates.live[:] = False
    gates.live[:, [EDGES.index((node, 0)) for node in INNER_NODES], -count:] = True
    return gates


def test_while_nothing_is_pruned_the_coefficient_rises_by_doubling_steps_to_its_cap():
    gates = gates_with(4)
    controller = PruningController()
    coefficients = []
    for _ in range(17):
        assert controller.end_round(gates, list) == 0
        coefficients.append(controller.coefficient)
    assert coefficients[:4] == pytest.approx([2e-5, 6e-5, 14e-5, 30e-5])
    assert coefficients[-3:] == [0.005] * 3


@pytest.mark.parametrize(
    ("weak", "very_weak", "removed", "after"),
    [
        (3, 0, 3, (0.0045, 0.0005)),  # too few: the increment doubles and is added
        (6, 0, 4, (0.002, 1e-5)),  # strengths under 0.85 go only until four have
        (2, 6, 6, (0.002, 1e-5)),  # strengths under 0.5 always go
    ],
)
def test_the_controller_prunes_by_a_soft_and_a_hard_threshold(weak, very_weak, removed, after):
    gates = gates_with(2)
    controller = PruningController(coefficient=0.004, increment=0.00025)
    places = [(kind, EDGES.index((node, 0)), -1) for kind in (0, 1) for node in INNER_NODES]
    # Beside one gate of 0.5, logits of -1 and -2 are 0.70 and 0.39 of the mean.
    for place, logit in zip(places, [-1] * weak + [-2] * very_weak, strict=False):
        gates.logits.data[place] = logit
    assert controller.end_round(gates, list) == removed == 16 - gates.live.sum()
    assert (controller.coefficient, controller.increment) == pytest.approx(after)


def test_the_coefficient_rises_while_the_net_is_too_large_however_much_is_pruned():
    gates = gates_with(2)
    gates.logits.data[..., -1] = -2
    controller = PruningController()
    assert controller.end_round(gates, list, is_too_large=True) == 8
    assert controller.coefficient == pytest.approx(2e-5)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_leaves_every_node_a_convolution(seed):
    torch.manual_seed(seed)
    gates = SigmoidGates("paper")
    controller = PruningController()
    gates.logits.data.normal_(std=4)
    gates.logits.data[..., :3] += 9  # pools and skips lead, as they do in a short search
    while controller.end_round(gates, list) or prune_weakest(gates):
        pass
    for kind in CELL_KINDS:
        edge_ops = gates.derive_cells()[kind]
        assert [(op.node, op.is_learned) for op in edge_ops] == [(n, True) for n in INNER_NODES]
    net = build_net(NAS_HRIS.with_cells(gates.derive_cells(), ""), 3, 2)
    assert net(torch.randn(2, 3, 8, 8)).shape == (2, 2, 8, 8)


def test_the_weakest_operation_is_pruned_first():
    gates = SigmoidGates("paper")
    gates.logits.data[1, 7, 1] = -9
    assert prune_weakest(gates)
    assert (~gates.live).nonzero().tolist() == [[1, 7, 1]]


def test_the_resource_and_zero_one_losses_match_their_formulas():
    gates = gates_with(2)
    gates.logits.data[0, 0, -1] = math.log(3)  # gates 0.5 and 0.75, so q is 0.4 and 0.6
    costs = torch.zeros_like(gates.logits)
    costs[..., -1] = 2
    even = 7 * (1 + 2) * math.log(2)
    expected = even + math.log(1 + 2 * 0.4) + (1 + 0.5 * 2) * math.log(1 + 2 * 0.6)
    assert resource_loss(gates, costs, gamma=0.5).item() == pytest.approx(expected)
    assert zero_one_loss(gates).item() == pytest.approx(-(0.25**2) / 16)


def test_the_cost_table_sums_an_operations_macs_over_the_cells_that_share_it(tmp_path):
    def unit(width):
        return 9 * width + width**2

    table = CostTable(NAS_HRIS, Model(stub_model(tmp_path / "m.onnx")).card)
    normal, reduction = table.macs[:, 0]
    assert normal[:3].tolist() == [0, 0, 0]
    assert normal[5] == pytest.approx(2 * (unit(12) + unit(24) / 4 + unit(48) / 16))
    assert reduction[3] == pytest.approx(2 * (unit(24) / 4 + unit(48) / 16))
