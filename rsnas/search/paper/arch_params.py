"""The architecture parameters of a supernet: which operation runs on each edge, and how strongly.

Training runs one operation on each edge, which is drawn with the straight-through Gumbel softmax
of GDAS. For the live operations o of an edge, with the temperature tau:

    p = softmax(preferences)
    s = softmax((log p + Gumbel noise) / tau), and m = argmax s
    h = 1 + s_m - stop_gradient(s_m), which is 1 but carries the gradient of s_m
    output = h * gain_m * op_m(x)

Validation runs the expectation, the sum of p_o * gain_o * op_o(x).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsnas.nets.genotype import CELL_KINDS, EDGES, INNER_NODES, OPERATIONS, EdgeOp, Space

INITIAL_TEMPERATURE = 10.0

# Bool (inner nodes, edges): which edges enter each node.
_INCOMING = torch.tensor([[target == node for target, _ in EDGES] for node in INNER_NODES])
_EDGES_KEPT_PER_NODE = 2
_MIN_EXPONENTIAL = 1e-20  # keeps Gumbel noise finite


class Mix(NamedTuple):
    """The scalar weights for one forward pass through one cell.

    Attributes:
        operations: The operations that run, each with the multiplier of its output.
        bypasses: The strength e = sum(p * gain) of each live edge, by (node, source). It
            multiplies the channels that bypass the operation.
    """

    operations: dict[EdgeOp, Tensor]
    bypasses: dict[tuple[int, int], Tensor]


class ArchParams(nn.Module):
    """The logits that all cells of a kind share.

    Attributes:
        operations: The names of the search space's operations.
        edge_ops: Every operation on every edge, ordered by edge and then by operation.
        logits: Float32 (cell kinds, edges, choices). The choices are the operations, and perhaps
            "none" after them.
        live: Bool, in the shape of `logits`. False where a choice has been pruned.
        temperature: The tau of the Gumbel softmax. It alters the gradients, but never the draw.
    """

    live: Tensor

    def __init__(self, space: Space, choices: int) -> None:
        super().__init__()
        self.operations = OPERATIONS[space]
        self.edge_ops = [EdgeOp(*edge, name) for edge in EDGES for name in self.operations]
        shape = (len(CELL_KINDS), len(EDGES), choices)
        self.logits = nn.Parameter(torch.zeros(shape))
        self.register_buffer("live", torch.ones(shape, dtype=torch.bool))
        self.temperature = INITIAL_TEMPERATURE

    def mix(self, kind: str) -> Mix:
        """Draw an operation for each live edge of a cell, or in eval mode, weigh them all."""
        kind_index = CELL_KINDS.index(kind)
        live_edges = self.live[kind_index].any(dim=1).nonzero()[:, 0]
        live = self.live[kind_index, live_edges]
        preferences, gains = self.preferences_and_gains(kind_index)
        preferences = preferences[live_edges]
        gains = gains[live_edges]
        log_probs = preferences.masked_fill(~live, -torch.inf).log_softmax(dim=1)
        expected = log_probs.exp() * gains
        if self.training:
            columns, straight_through = self._draw(log_probs)
            rows = torch.arange(len(columns), device=live.device)
            multipliers = straight_through * gains[rows, columns]
        else:
            rows, columns = live.nonzero().T
            multipliers = expected[rows, columns]

        edges = live_edges.tolist()
        chosen = zip(rows.tolist(), columns.tolist(), multipliers.unbind(), strict=True)
        operations = {
            self._edge_op(edges[row], column): multiplier
            for row, column, multiplier in chosen
            if column < len(self.operations)  # the column after them is "none"
        }
        strengths = expected.sum(dim=1).unbind()
        bypasses = {EDGES[edge]: strength for edge, strength in zip(edges, strengths, strict=True)}
        return Mix(operations, bypasses)

    def preferences_and_gains(self, kind_index: int) -> tuple[Tensor, Tensor]:
        """Return the input of each edge's softmax, and the multiplier of each operation.

        Both have the shape (edges, choices).
        """
        raise NotImplementedError

    def derive_cells(self) -> dict[str, list[EdgeOp]]:
        """Return the discrete cells that the parameters stand for, by kind."""
        raise NotImplementedError

    def _edge_op(self, edge: int, choice: int) -> EdgeOp:
        return self.edge_ops[edge * len(self.operations) + choice]

    def _draw(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the choice m that is drawn for each edge, and its straight-through factor h."""
        # The noise is drawn on the CPU, whose generator is the same on every rank.
        exponential = torch.empty(log_probs.shape).exponential_().clamp(min=_MIN_EXPONENTIAL)
        gumbel = -exponential.log()
        scores = (log_probs + gumbel.to(log_probs.device)) / self.temperature
        soft, columns = scores.softmax(dim=1).max(dim=1)
        return columns, 1 + soft - soft.detach()


class SigmoidGates(ArchParams):
    """The parameters of RBPC-NAS: a gate g = sigmoid(logit) for each operation on each edge.

    Operations with weak gates are pruned for good. Several may remain on one edge.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, choices=len(OPERATIONS[space]))

    def preferences_and_gains(self, kind_index: int) -> tuple[Tensor, Tensor]:
        """Return the gates as both.

        A softmax of sigmoids is nearly flat, so all operations are trained about equally, and only
        the gain can suppress one.
        """
        gates = self.logits[kind_index].sigmoid()
        return gates, gates

    def derive_cells(self) -> dict[str, list[EdgeOp]]:
        """Return the operations that have not been pruned, by kind of cell."""
        return {
            kind: [op for op, is_live in zip(self.edge_ops, row, strict=True) if is_live]
            for kind, row in zip(CELL_KINDS, self.live.flatten(1).tolist(), strict=True)
        }

    def strengths(self) -> Tensor:
        """Return each gate over the mean of the live gates that enter its node.

        This is GOLD-NAS's n q, where q is the gate's fraction of the sum of those gates, and n is
        their number. It has the shape of `logits`, and is 0 for a pruned operation.
        """
        incoming = _INCOMING.to(self.logits)
        same_node = incoming.T @ incoming  # (edges, edges)
        gates = self.logits.sigmoid() * self.live
        totals = gates.sum(dim=2) @ same_node
        counts = self.live.to(gates).sum(dim=2) @ same_node
        return counts[..., None] * (gates / totals[..., None])

    def index(self, kind: str, op: EdgeOp) -> tuple[int, int, int]:
        """Return the index of an operation in any tensor that has the shape of `logits`."""
        edge = EDGES.index((op.node, op.source))
        return CELL_KINDS.index(kind), edge, self.operations.index(op.operation)

    def remove(self, kind: str, op: EdgeOp) -> None:
        """Prune an operation."""
        self.live[self.index(kind, op)] = False


class SoftmaxAlphas(ArchParams):
    """The parameters of NAS-HRIS: a softmax over each edge's operations and "none".

    Args:
        space: The search space.
        edge_normalization: As in PC-DARTS, weigh each edge by a softmax over the edges of its node.
    """

    def __init__(self, space: Space, *, edge_normalization: bool) -> None:
        super().__init__(space, choices=len(OPERATIONS[space]) + 1)
        self.edge_logits = nn.Parameter(
            torch.zeros(self.logits.shape[:2]), requires_grad=edge_normalization
        )
        self._edge_normalization = edge_normalization

    def preferences_and_gains(self, kind_index: int) -> tuple[Tensor, Tensor]:
        """Return the logits, and gains that are 1 unless there is edge normalisation."""
        gains = torch.ones_like(self.logits[kind_index])
        if self._edge_normalization:
            by_node = self.edge_logits[kind_index].split(INNER_NODES)  # node n has n edges
            edge_weights = torch.cat([logits.softmax(0) for logits in by_node])
            gains = gains * edge_weights[:, None]
        return self.logits[kind_index], gains

    def derive_cells(self) -> dict[str, list[EdgeOp]]:
        """Keep for each node the two edges whose best operation is most probable, as DARTS does."""
        return {kind: self._derive_cell(index) for index, kind in enumerate(CELL_KINDS)}

    def _derive_cell(self, kind_index: int) -> list[EdgeOp]:
        preferences, gains = self.preferences_and_gains(kind_index)
        weights = (preferences.softmax(dim=1) * gains).detach().cpu()
        edge_scores, best_operations = weights[:, :-1].max(dim=1)  # the last column is "none"
        kept_edges = (edge_scores * _INCOMING).topk(_EDGES_KEPT_PER_NODE, dim=1).indices
        return [
            self._edge_op(edge, int(best_operations[edge]))
            for edge in kept_edges.flatten().tolist()
        ]
