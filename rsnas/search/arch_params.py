"""Architecture weights: which operation runs on each edge of a supernet, and how strongly."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsnas.nets.genotype import CELL_KINDS, EDGES, INNER_NODES, OPERATIONS, EdgeOp, Space

# Which edges enter each inner node.
ENTERING = torch.tensor([[edge[0] == node for edge in EDGES] for node in INNER_NODES])


class Mix(NamedTuple):
    """One pass through one cell."""

    operations: dict[EdgeOp, Tensor]  # those that run, with their multipliers
    bypasses: dict[tuple[int, int], Tensor]  # each live edge's, for the channels that go around


class ArchParams(nn.Module):
    """Tensors are cell kinds by edges by operations. Flattened, a kind's follow `candidates`."""

    live: Tensor

    def __init__(self, space: Space, columns: int) -> None:
        super().__init__()
        self.operations = OPERATIONS[space]
        self.candidates = [EdgeOp(*edge, name) for edge in EDGES for name in self.operations]
        shape = (len(CELL_KINDS), len(EDGES), columns)
        self.logits = nn.Parameter(torch.zeros(shape))
        self.register_buffer("live", torch.ones(shape, dtype=torch.bool))
        self.temperature = 10.0

    def mix(self, kind: str) -> Mix:
        """In training one operation is drawn for each edge. Otherwise, their expectation runs.

        A drawn multiplier also carries the gradient of the Gumbel softmax that drew it.
        """
        index = CELL_KINDS.index(kind)
        live_edges = self.live[index].any(dim=1).nonzero()[:, 0]
        live = self.live[index, live_edges]
        preferences, gains = (values[live_edges] for values in self.preferences_and_gains(index))
        log_probs = preferences.masked_fill(~live, -torch.inf).log_softmax(dim=1)
        expected = log_probs.exp() * gains
        if self.training:
            # Drawn on the CPU, whose generator is the same on every rank.
            gumbel = -torch.empty(live.shape).exponential_().clamp(min=1e-20).log()
            scores = (log_probs + gumbel.to(live.device)) / self.temperature
            soft, columns = scores.softmax(dim=1).max(dim=1)
            rows = torch.arange(len(columns), device=live.device)
            multipliers = (1 + soft - soft.detach()) * gains[rows, columns]
        else:
            rows, columns = live.nonzero().T
            multipliers = expected[rows, columns]
        edges = [EDGES[edge] for edge in live_edges.tolist()]
        chosen = zip(rows.tolist(), columns.tolist(), multipliers.unbind(), strict=True)
        operations = {
            EdgeOp(edges[row][0], edges[row][1], self.operations[column]): multiplier
            for row, column, multiplier in chosen
            if column < len(self.operations)  # beyond them is "none"
        }
        return Mix(operations, dict(zip(edges, expected.sum(dim=1).unbind(), strict=True)))

    def preferences_and_gains(self, index: int) -> tuple[Tensor, Tensor]:
        """What an edge's softmax is taken over, and what multiplies each operation."""
        raise NotImplementedError

    def links(self) -> dict[str, list[EdgeOp]]:
        """The cells that the weights stand for."""
        raise NotImplementedError


class Gates(ArchParams):
    """RBPC-NAS: a sigmoid gate for each candidate. Weak candidates are removed for good."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, len(OPERATIONS[space]))

    def preferences_and_gains(self, index: int) -> tuple[Tensor, Tensor]:
        # A softmax of sigmoids is nearly flat: it trains all fairly, and only the gain silences.
        gates = self.logits[index].sigmoid()
        return gates, gates

    def shares(self) -> tuple[Tensor, Tensor]:
        """Each gate's share q of the live gates that enter its node, and their number n."""
        entering = ENTERING.to(self.logits)
        same_node, gates = entering.T @ entering, self.logits.sigmoid() * self.live
        totals, counts = (x.sum(dim=2) @ same_node for x in (gates, self.live.to(gates)))
        return gates / totals[..., None], counts[..., None]

    def links(self) -> dict[str, list[EdgeOp]]:
        return {
            kind: [link for link, is_live in zip(self.candidates, row, strict=True) if is_live]
            for kind, row in zip(CELL_KINDS, self.live.flatten(1).tolist(), strict=True)
        }

    def of(self, values: Tensor, kind: str, link: EdgeOp) -> Tensor:
        """One candidate's entry in a tensor shaped as the logits."""
        edge = EDGES.index((link.node, link.source))
        return values[CELL_KINDS.index(kind), edge, self.operations.index(link.operation)]

    def remove(self, kind: str, link: EdgeOp) -> None:
        self.of(self.live, kind, link).fill_(False)


class Choices(ArchParams):
    """NAS-HRIS: a softmax over each edge's operations and "none".

    With `weighs_edges`, PC-DARTS's softmax over a node's edges multiplies each.
    """

    def __init__(self, space: Space, weighs_edges: bool) -> None:
        super().__init__(space, len(OPERATIONS[space]) + 1)
        self.edge_logits = nn.Parameter(torch.zeros(self.logits.shape[:2]), weighs_edges)
        self._weighs_edges = weighs_edges

    def preferences_and_gains(self, index: int) -> tuple[Tensor, Tensor]:
        gains = torch.ones_like(self.logits[index])
        if self._weighs_edges:
            by_node = self.edge_logits[index].split(INNER_NODES)  # node n has n edges
            gains = gains * torch.cat([logits.softmax(0) for logits in by_node])[:, None]
        return self.logits[index], gains

    def links(self) -> dict[str, list[EdgeOp]]:
        return {kind: self._likeliest(index) for index, kind in enumerate(CELL_KINDS)}

    def _likeliest(self, index: int) -> list[EdgeOp]:
        """Each node keeps the two edges whose best operation is likeliest."""
        preferences, gains = self.preferences_and_gains(index)
        worth, best = (preferences.softmax(dim=1) * gains)[:, :-1].detach().cpu().max(dim=1)
        kept = (worth * ENTERING).topk(2, dim=1).indices.flatten().tolist()
        return [self.candidates[edge * len(self.operations) + int(best[edge])] for edge in kept]
