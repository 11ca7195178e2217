import math
from collections import Counter

import pytest
import torch

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES
from rsnas.search.gates import CANDIDATES, EDGES, Gates
from rsnas.search.pruning import prune_to, scheduled_count
from rsnas.search.supernet import build_supernet

LOGITS = [2.0, -1.0, 0.5, -3.0]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.fixture
def gates():
    torch.manual_seed(0)
    gates = Gates()
    gates.logits.data[:] = torch.tensor(LOGITS)
    return gates


def test_operations_are_drawn_by_the_softmax_of_their_gates(gates):
    gates.live[..., 2] = False
    drawn = Counter(index % 4 for _ in range(600) for index in gates.sample("normal"))
    weights = [math.exp(sigmoid(logit)) * (index != 2) for index, logit in enumerate(LOGITS)]
    shares = [drawn[index] / drawn.total() for index in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.015)


def test_the_multiplier_is_the_gate_with_the_straight_through_gradient(gates):
    gates.temperature = tau = 0.7
    torch.manual_seed(1)
    gumbel = -torch.empty(len(EDGES), 4).exponential_().log()[0]
    torch.manual_seed(1)
    m, multiplier = next(iter(gates.sample("normal").items()))
    multiplier.backward()
    g = torch.tensor(LOGITS).sigmoid()
    s, d = ((g.log_softmax(0) + gumbel) / tau).softmax(0), torch.eye(4)[m]
    assert multiplier.item() == pytest.approx(sigmoid(LOGITS[m]))
    torch.testing.assert_close(
        gates.logits.grad[0, 0], g * (1 - g) * (d + g[m] * s[m] * (d - s) / tau)
    )


def test_only_one_operation_runs_on_each_edge(gates):
    net, ran = build_supernet(gates, 3, 2), Counter()
    for number, cell in enumerate(net.cells):
        for link, operation in zip(CANDIDATES, cell.operations, strict=True):
            edge = (number, link.node, link.source)
            operation.register_forward_hook(lambda *_, edge=edge: ran.update([edge]))
    net(torch.randn(2, 3, 32, 32))
    assert list(ran.values()) == [1] * (len(net.cells) * 14)


def test_the_schedule_falls_geometrically():
    assert [scheduled_count(progress) for progress in (0, 0.5, 1)] == [112, 42, 16]


@pytest.mark.parametrize("seed", range(4))
def test_pruning_leaves_every_node_two_inputs_and_a_learned_one(seed):
    torch.manual_seed(seed)
    gates = Gates()
    gates.logits.data.normal_()
    gates.logits.data[..., 0] += 5  # skips lead, as they do in a short search
    prune_to(gates, 16)
    for kind in CELL_KINDS:
        for node in INNER_NODES:
            operations = [link.operation for link in gates.strengths(kind) if link.node == node]
            assert len(operations) == 2
            assert set(operations) != {"skip_connect"}


def test_the_weakest_goes_first(gates):
    gates.logits.data[1, 7, 1] = -9
    prune_to(gates, 111)
    assert (~gates.live).nonzero().tolist() == [[1, 7, 1]]
