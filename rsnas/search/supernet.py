"""A net that holds every candidate operation, and its training."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import replace_all_batch_norm_modules_
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from rsnas.nets.base import Net
from rsnas.nets.cell_nets import Cell, CellShape
from rsnas.nets.factory import build_cell_net
from rsnas.nets.genotype import INNER_NODES, EdgeOp, Genotype
from rsnas.search.arch_params import ArchParams, Choices, Gates, Mix
from rsnas.search.spaces import Method
from rsnas.training.tasks import Batch, Segmentation
from rsnas.training.trainer import Trainer

_TEMPERATURES = (10.0, 0.1)


class MixedCell(Cell):
    """Runs only what `mix` gives it, afresh for each pass, on one in `divisor` of the channels."""

    def __init__(
        self, shape: CellShape, links: list[EdgeOp], mix: Callable[[str], Mix], divisor: int
    ) -> None:
        super().__init__(shape, links, divisor)
        self._mix, self._divisor = mix, divisor
        if shape.space == "paper":
            for index, link in enumerate(links):
                if "pool" in link.operation:
                    norm = nn.BatchNorm2d(shape.width // divisor)
                    self.operations[index] = nn.Sequential(self.operations[index], norm)
        # A learned scale after an operation would take over the gate's job.
        for layer in (self if shape.space == "paper" else self.operations).modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        mix = self._mix(self.shape.kind)
        used = {source for _, source in mix.bypasses}
        nodes = {n: self.entries[str(n)](x) for n, x in enumerate(inputs) if n in used}
        parts = {source: self._parts(x) for source, x in nodes.items()}
        for node in INNER_NODES:
            # The shuffle is linear, so once for the node equals once for each edge.
            x = self._processed(node, mix, parts)
            if self._divisor > 1:
                around = self._bypassed(node, mix, parts)
                x = F.channel_shuffle(torch.cat([x, around], dim=1), self._divisor)
            nodes[node] = self.activated(x)
            parts[node] = self._parts(nodes[node])
        return torch.cat([nodes[node] for node in INNER_NODES], dim=1)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._divisor == 1:
            return x, x
        width = self.shape.width // self._divisor
        through, around = x.split([width, x.shape[1] - width], dim=1)
        return through.contiguous(memory_format=torch.channels_last), around

    def _processed(self, node: int, mix: Mix, parts: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
        terms = [
            multiplier * self.operations[self.links.index(link)](parts[link.source][0])
            for link, multiplier in mix.operations.items()
            if link.node == node
        ]
        if not terms:  # every edge drew "none"
            stride = self.shape.stride(1)
            return 0 * parts[1][0][..., ::stride, ::stride]
        return sum(terms[1:], terms[0])

    def _bypassed(self, node: int, mix: Mix, parts: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
        def around(source: int) -> Tensor:
            x = parts[source][1]
            return F.max_pool2d(x, 2) if self.shape.stride(source) == 2 else x

        terms = [gain * around(edge[1]) for edge, gain in mix.bypasses.items() if edge[0] == node]
        return sum(terms[1:], terms[0])


class Supernet(Net):
    def __init__(self, layout: Genotype, method: Method, bands: int, outputs: int) -> None:
        super().__init__()
        self.layout, self._is_gated = layout, method.is_gated
        space, divisor = layout.space, method.divisor
        self.mixer: ArchParams = Gates(space) if method.is_gated else Choices(space, divisor > 1)
        cell = partial(MixedCell, links=self.mixer.candidates, mix=self.mixer.mix, divisor=divisor)
        self.body = build_cell_net(layout, bands, outputs, cell)
        # Statistics gathered under sampling would not fit the expectation that validation runs.
        replace_all_batch_norm_modules_(self.body)

    @property
    def is_mostly_separable(self) -> bool:
        return self.body.is_mostly_separable

    def forward(self, image: Tensor) -> Tensor:
        return self.body(image)

    def set_progress(self, spent: float) -> None:
        first, last = _TEMPERATURES
        self.mixer.temperature = first + spent * (last - first) if self._is_gated else first

    def genotype(self, origin: str) -> Genotype:
        return self.layout.with_links(self.mixer.links(), origin)


class SupernetTrainer(Trainer):
    """Gates learn from the weights' own batches. The baseline's logits learn from held-out ones."""

    net: Supernet
    task: Segmentation

    def __init__(self, net: Supernet, task: Segmentation, device: torch.device, seed: int) -> None:
        super().__init__(net, task, device, seed)
        self._is_two_level = isinstance(net.mixer, Choices)
        settings = {"betas": (0.5, 0.999), "weight_decay": 1e-3} if self._is_two_level else {}
        self._logits = Adam(net.mixer.parameters(), lr=0, **settings)  # type: ignore[arg-type]

    def set_logit_rate(self, rate: float) -> None:
        """It starts at 0, since an untrained operation says nothing of its worth."""
        self._logits.param_groups[0]["lr"] = rate

    def trainable_module(self) -> nn.Module:
        return self.net.body

    def all_optimizers(self) -> list[Optimizer]:
        return [*self.optimizers, self._logits]

    def step(self, batch: Batch) -> Tensor:
        if not self._logits.param_groups[0]["lr"]:
            return self.optimize(batch, self.optimizers)
        if not self._is_two_level:
            return self.optimize(batch, self.all_optimizers())
        loss = self.optimize(batch, self.optimizers)
        self.optimize(
            self.task.batch(self.seed, self.batch_number(self.steps), "val"), [self._logits]
        )
        return loss
