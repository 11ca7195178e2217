"""Sampling from the architecture parameters, and the cells that run the samples."""

import math
from collections import Counter

import pytest
import torch

from rsnas.nets.cell_nets import CellShape
from rsnas.nets.genotype import EDGES, OPERATIONS, EdgeOp
from rsnas.nets.registry import NAS_HRIS
from rsnas.nets.spec import BuildOptions
from rsnas.search.paper.arch_params import SigmoidGates, SoftmaxAlphas
from rsnas.search.paper.supernet import METHODS, MixedCell, Supernet

LOGITS = [2.0, -1.0, 0.5, -3.0, 0.0, 1.0, -0.5]
NAMES = OPERATIONS["paper"]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.fixture
def gates():
    torch.manual_seed(0)
    gates = SigmoidGates("paper")
    gates.logits.data[:] = torch.tensor(LOGITS)
    return gates


def drawn_fractions(arch_params):
    drawn = Counter(op.operation for _ in range(600) for op in arch_params.mix("normal").operations)
    return [drawn[name] / (600 * len(EDGES)) for name in NAMES]


def test_live_operations_are_drawn_by_the_softmax_of_their_gates(gates):
    gates.live[..., 2] = False
    weights = [math.exp(sigmoid(logit)) * (index != 2) for index, logit in enumerate(LOGITS)]
    assert drawn_fractions(gates) == pytest.approx([w / sum(weights) for w in weights], abs=0.015)


def test_softmax_alphas_draw_by_their_softmax_and_none_runs_no_operation():
    torch.manual_seed(0)
    alphas = SoftmaxAlphas("paper", edge_normalization=False)
    logits = [*LOGITS, 1.5]
    alphas.logits.data[:] = torch.tensor(logits)
    total = sum(map(math.exp, logits))
    assert drawn_fractions(alphas) == pytest.approx(
        [math.exp(a) / total for a in LOGITS], abs=0.015
    )


def test_the_multiplier_is_the_gate_with_the_straight_through_gradient(gates):
    gates.temperature = tau = 0.7
    torch.manual_seed(1)
    gumbel = -torch.empty(len(EDGES), len(NAMES)).exponential_().log()[0]
    torch.manual_seed(1)
    op, multiplier = next(iter(gates.mix("normal").operations.items()))
    multiplier.backward()
    g, m = torch.tensor(LOGITS).sigmoid(), NAMES.index(op.operation)
    s, d = ((g.log_softmax(0) + gumbel) / tau).softmax(0), torch.eye(len(NAMES))[m]
    assert multiplier.item() == pytest.approx(sigmoid(LOGITS[m]))
    torch.testing.assert_close(
        gates.logits.grad[0, 0], g * (1 - g) * (d + g[m] * s[m] * (d - s) / tau)
    )


def test_validation_runs_the_expectation_and_the_bypass_is_its_sum(gates):
    gates.live[..., 2:] = False
    a, b = sigmoid(2), sigmoid(-1)
    prob = math.exp(a) / (math.exp(a) + math.exp(b))
    mix = gates.eval().mix("reduction")
    assert mix.operations[EdgeOp(4, 3, NAMES[0])].item() == pytest.approx(prob * a)
    assert mix.bypasses[4, 3].item() == pytest.approx(prob * a + (1 - prob) * b)


@pytest.mark.parametrize("method", ["rbpc", "pruning-only"])
def test_only_one_operation_runs_on_each_live_edge(method):
    net = Supernet(NAS_HRIS, METHODS[method], BuildOptions(bands=3, outputs=2))
    ran = Counter()
    net.mixer.live[:, EDGES.index((5, 2))] = False
    for number, cell in enumerate(net.body.cells):
        for op, operation in zip(cell.edge_ops, cell.operations, strict=True):
            edge = (number, op.node, op.source)
            operation.register_forward_hook(lambda *_, edge=edge: ran.update([edge]))
    assert net(torch.randn(2, 3, 8, 8)).shape == (2, 2, 8, 8)
    assert list(ran.values()) == [1] * (8 * 13)


def test_partial_channels_process_a_quarter_and_shuffle_it_among_the_rest(gates):
    """With only skips from node 1, each at gate 0.5, every inner node is that node rearranged."""
    gates.logits.data[:] = 0
    gates.live[:] = False
    gates.live[:, [edge for edge, (_, source) in enumerate(EDGES) if source == 1], 2] = True
    shape = CellShape("paper", "normal", inputs=(8, 8), width=8, follows_reduction=False)
    cell = MixedCell(shape, gates.edge_ops, mix=gates.mix, channel_divisor=4)
    cell.entries["1"] = torch.nn.Identity()
    for operation in cell.operations:
        operation.register_forward_hook(lambda _, inputs, output: 100 * output)
    x = torch.arange(1.0, 9).view(1, 8, 1, 1)
    expected = [value / 2 for value in (100, 3, 5, 7, 200, 4, 6, 8)]
    assert cell(x, x).flatten().tolist() == pytest.approx(expected * 4)


@pytest.mark.parametrize(("edge_normalization", "sources"), [(False, [0, 3]), (True, [3, 4])])
def test_softmax_alphas_keep_the_two_most_probable_edges_and_never_none(
    edge_normalization, sources
):
    alphas = SoftmaxAlphas("paper", edge_normalization=edge_normalization)
    for source, column, logit in ((0, 3, 1.0), (1, 7, 9.0), (3, 5, 2.0), (4, 1, 0.5)):
        alphas.logits.data[0, EDGES.index((5, source)), column] = logit
    alphas.edge_logits.data[0, EDGES.index((5, 4))] = 1
    kept = sorted(op for op in alphas.derive_cells()["normal"] if op.node == 5)
    names = {0: "sep_conv_3x3", 3: "dil_conv_3x3", 4: "avg_pool_3x3"}
    assert kept == [EdgeOp(5, source, names[source]) for source in sources]
