import math
from collections import Counter

import pytest
import torch

from rsnas.nets.cell_nets import CellShape
from rsnas.nets.genotype import EDGES, OPERATIONS, EdgeOp
from rsnas.nets.registry import NAS_HRIS
from rsnas.search.arch_params import Choices, Gates
from rsnas.search.spaces import METHODS
from rsnas.search.supernet import MixedCell, Supernet

LOGITS = [2.0, -1.0, 0.5, -3.0, 0.0, 1.0, -0.5]
NAMES = OPERATIONS["paper"]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.fixture
def gates():
    torch.manual_seed(0)
    gates = Gates("paper")
    gates.logits.data[:] = torch.tensor(LOGITS)
    return gates


def drawn_shares(mixer):
    drawn = Counter(link.operation for _ in range(600) for link in mixer.mix("normal").operations)
    return [drawn[name] / (600 * len(EDGES)) for name in NAMES]


def test_live_operations_are_drawn_by_the_softmax_of_their_gates(gates):
    gates.live[..., 2] = False
    weights = [math.exp(sigmoid(logit)) * (index != 2) for index, logit in enumerate(LOGITS)]
    assert drawn_shares(gates) == pytest.approx([w / sum(weights) for w in weights], abs=0.015)


def test_the_baseline_draws_by_the_softmax_of_its_logits_and_none_runs_nothing():
    torch.manual_seed(0)
    choices, logits = Choices("paper", weighs_edges=False), [*LOGITS, 1.5]
    choices.logits.data[:] = torch.tensor(logits)
    total = sum(map(math.exp, logits))
    assert drawn_shares(choices) == pytest.approx([math.exp(a) / total for a in LOGITS], abs=0.015)


def test_the_multiplier_is_the_gate_with_the_straight_through_gradient(gates):
    gates.temperature = tau = 0.7
    torch.manual_seed(1)
    gumbel = -torch.empty(len(EDGES), len(NAMES)).exponential_().log()[0]
    torch.manual_seed(1)
    link, multiplier = next(iter(gates.mix("normal").operations.items()))
    multiplier.backward()
    g, m = torch.tensor(LOGITS).sigmoid(), NAMES.index(link.operation)
    s, d = ((g.log_softmax(0) + gumbel) / tau).softmax(0), torch.eye(len(NAMES))[m]
    assert multiplier.item() == pytest.approx(sigmoid(LOGITS[m]))
    torch.testing.assert_close(
        gates.logits.grad[0, 0], g * (1 - g) * (d + g[m] * s[m] * (d - s) / tau)
    )


def test_validation_runs_the_expectation_and_the_bypass_is_its_sum(gates):
    gates.live[..., 2:] = False
    a, b = sigmoid(2), sigmoid(-1)
    chance = math.exp(a) / (math.exp(a) + math.exp(b))
    mix = gates.eval().mix("reduction")
    assert mix.operations[EdgeOp(4, 3, NAMES[0])].item() == pytest.approx(chance * a)
    assert mix.bypasses[4, 3].item() == pytest.approx(chance * a + (1 - chance) * b)


@pytest.mark.parametrize("method", ["rbpc", "pruning-only"])
def test_only_one_operation_runs_on_each_live_edge(method):
    net, ran = Supernet(NAS_HRIS, METHODS[method], 3, 2), Counter()
    net.mixer.live[:, EDGES.index((5, 2))] = False
    for number, cell in enumerate(net.body.cells):
        for link, operation in zip(cell.links, cell.operations, strict=True):
            edge = (number, link.node, link.source)
            operation.register_forward_hook(lambda *_, edge=edge: ran.update([edge]))
    assert net(torch.randn(2, 3, 8, 8)).shape == (2, 2, 8, 8)
    assert list(ran.values()) == [1] * (8 * 13)


def test_a_quarter_of_the_channels_is_processed_and_shuffled_among_the_rest(gates):
    """With only skips from node 1, each at gate 0.5, every inner node is that node rearranged."""
    gates.logits.data[:] = 0
    gates.live[:] = False
    gates.live[:, [edge for edge, (_, source) in enumerate(EDGES) if source == 1], 2] = True
    cell = MixedCell(CellShape("paper", "normal", (8, 8), 8, False), gates.candidates, gates.mix, 4)
    cell.entries["1"] = torch.nn.Identity()
    for operation in cell.operations:
        operation.register_forward_hook(lambda _, inputs, output: 100 * output)
    x = torch.arange(1.0, 9).view(1, 8, 1, 1)
    expected = [value / 2 for value in (100, 3, 5, 7, 200, 4, 6, 8)]
    assert cell(x, x).flatten().tolist() == pytest.approx(expected * 4)


@pytest.mark.parametrize(("weighs_edges", "sources"), [(False, [0, 3]), (True, [3, 4])])
def test_the_baseline_keeps_the_two_likeliest_edges_and_never_none(weighs_edges, sources):
    choices = Choices("paper", weighs_edges)
    for source, column, logit in ((0, 3, 1.0), (1, 7, 9.0), (3, 5, 2.0), (4, 1, 0.5)):
        choices.logits.data[0, EDGES.index((5, source)), column] = logit
    choices.edge_logits.data[0, EDGES.index((5, 4))] = 1
    kept = sorted(link for link in choices.links()["normal"] if link.node == 5)
    names = {0: "sep_conv_3x3", 3: "dil_conv_3x3", 4: "avg_pool_3x3"}
    assert kept == [EdgeOp(5, source, names[source]) for source in sources]
