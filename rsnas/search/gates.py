"""The architecture weights of RBPC-NAS: a sigmoid gate for each operation on each edge."""

from statistics import fmean

import torch
from torch import Tensor, nn

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, OPERATIONS, Link

EDGES = tuple((node, source) for node in INNER_NODES for source in range(node))
CANDIDATES = tuple(Link(*edge, operation) for edge in EDGES for operation in OPERATIONS)


class Gates(nn.Module):
    """Tensors are cell kinds by edges by operations. Flattened, a kind's follow CANDIDATES."""

    live: Tensor

    def __init__(self) -> None:
        super().__init__()
        shape = (len(CELL_KINDS), len(EDGES), len(OPERATIONS))
        self.logits = nn.Parameter(torch.zeros(shape))
        self.register_buffer("live", torch.ones(shape, dtype=torch.bool))
        self.temperature = 10.0

    def sample(self, kind: str) -> dict[int, Tensor]:
        """Draw one live candidate for each edge that has any. Gives each one's multiplier.

        The multiplier equals the candidate's gate, and also carries the gradient of the Gumbel
        softmax that drew it.
        """
        index = CELL_KINDS.index(kind)
        edges = self.live[index].any(dim=1).nonzero()[:, 0]
        gates, live = self.logits[index, edges].sigmoid(), self.live[index, edges]
        gumbel = -torch.empty_like(gates).exponential_().clamp(min=1e-20).log()
        # log softmax(gates) differs from the gates by a constant, which the next softmax cancels.
        scores = ((gates + gumbel) / self.temperature).masked_fill(~live, -torch.inf)
        soft, drawn = scores.softmax(dim=1).max(dim=1)
        multipliers = (1 + soft - soft.detach()) * gates.gather(1, drawn[:, None])[:, 0]
        candidates = edges * len(OPERATIONS) + drawn
        return dict(zip(candidates.tolist(), multipliers.unbind(), strict=True))

    def strengths(self, kind: str) -> dict[Link, float]:
        """Each live gate over the mean of the live gates that enter the same node."""
        index = CELL_KINDS.index(kind)
        values = self.logits[index].detach().sigmoid().flatten().tolist()
        is_live = self.live[index].flatten().tolist()
        gates = {link: values[i] for i, link in enumerate(CANDIDATES) if is_live[i]}

        def mean(node: int) -> float:
            return fmean(gate for link, gate in gates.items() if link.node == node)

        means = {node: mean(node) for node in INNER_NODES}
        return {link: gate / means[link.node] for link, gate in gates.items()}

    def remove(self, kind: str, link: Link) -> None:
        self.live[CELL_KINDS.index(kind)].view(-1)[CANDIDATES.index(link)] = False
