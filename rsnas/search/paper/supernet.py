"""The supernet, which holds every candidate operation on every edge, and its trainer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import replace_all_batch_norm_modules_
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from rsnas.config.values import MethodName
from rsnas.evaluation.evaluator import SegmentationMetrics
from rsnas.inference.model import quantize
from rsnas.nets import cell_nets
from rsnas.nets.base import Net
from rsnas.nets.cell_nets import Cell, CellShape
from rsnas.nets.genotype import INNER_NODES, EdgeOp, Genotype
from rsnas.nets.spec import BuildOptions
from rsnas.search.paper.arch_params import (
    INITIAL_TEMPERATURE,
    ArchParams,
    Mix,
    SigmoidGates,
    SoftmaxAlphas,
)
from rsnas.training.data.cache import UNLABELLED
from rsnas.training.tasks import Batch, Segmentation
from rsnas.training.trainer import Trainer
from rsnas.training.validation import probabilities

_FINAL_TEMPERATURE = 0.1
# The settings of Adam for the logits of NAS-HRIS.
_BILEVEL_BETAS = (0.5, 0.999)
_BILEVEL_WEIGHT_DECAY = 1e-3
# Crops fall at random, so a validation draws enough to cover its split twice, within a limit.
_VALIDATION_EPOCHS = 2
_MAX_VALIDATION_BATCHES = 16


class Method(NamedTuple):
    """Which of the two additions of RBPC-NAS to NAS-HRIS a search method has.

    Attributes:
        is_gated: Whether it has sigmoid gates and gradual pruning, rather than a softmax whose
            argmax is taken at the end.
        channel_divisor: The k of PC-DARTS's partial channel connections: one in k channels passes
            through an operation.
    """

    is_gated: bool
    channel_divisor: int


METHODS: dict[MethodName, Method] = {
    "rbpc": Method(is_gated=True, channel_divisor=4),
    "pruning-only": Method(is_gated=True, channel_divisor=1),
    "partial-only": Method(is_gated=False, channel_divisor=4),
    "nas-hris": Method(is_gated=False, channel_divisor=1),
}


class Supernet(Net):
    """A cell net whose cells are `MixedCell`s.

    Attributes:
        layout: The genotype whose stem and stages it has.
        mixer: The architecture parameters.
        body: The net, with all the other weights.
    """

    def __init__(self, layout: Genotype, method: Method, options: BuildOptions) -> None:
        super().__init__()
        self.layout = layout
        self.method = method
        self.mixer: ArchParams
        if method.is_gated:
            self.mixer = SigmoidGates(layout.space)
        else:
            self.mixer = SoftmaxAlphas(layout.space, edge_normalization=method.channel_divisor > 1)
        make_cell = partial(
            MixedCell,
            edge_ops=self.mixer.edge_ops,
            mix=self.mixer.mix,
            channel_divisor=method.channel_divisor,
        )
        self.body = cell_nets.build(layout, options, make_cell)
        # BatchNorm always uses the statistics of the batch. Running statistics would be gathered
        # from sampled operations, and so would not fit the expectation that validation runs.
        replace_all_batch_norm_modules_(self.body)

    @property
    def is_mostly_separable(self) -> bool:
        """Whether the body is."""
        return self.body.is_mostly_separable

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        return self.body(image)

    def set_progress(self, progress: float) -> None:
        """Anneal the temperature of the gates linearly, as GDAS does. NAS-HRIS holds it fixed."""
        if self.method.is_gated:
            change = _FINAL_TEMPERATURE - INITIAL_TEMPERATURE
            self.mixer.temperature = INITIAL_TEMPERATURE + progress * change

    def genotype(self, origin: str) -> Genotype:
        """Derive the genotype that the architecture parameters now stand for."""
        return self.layout.with_cells(self.mixer.derive_cells(), origin)


class _ChannelSplit(NamedTuple):
    """A node's channels: those that pass through an operation, and those that bypass it."""

    selected: Tensor
    bypassed: Tensor


class MixedCell(Cell):
    """A cell that runs the operations that `mix` chooses, afresh for each forward pass.

    With a `channel_divisor` k above 1, it has the partial channel connections of PC-DARTS: the
    first one in k channels pass through the operation, the rest bypass it, and a channel shuffle
    interleaves the two.
    """

    def __init__(
        self,
        shape: CellShape,
        edge_ops: Sequence[EdgeOp],
        *,
        mix: Callable[[str], Mix],
        channel_divisor: int,
    ) -> None:
        super().__init__(shape, edge_ops, channel_divisor)
        self._mix = mix
        self._channel_divisor = channel_divisor
        # As in PC-DARTS, BatchNorm follows each pooling during the search.
        for index, op in enumerate(edge_ops):
            if "pool" in op.operation:
                norm = nn.BatchNorm2d(shape.width // channel_divisor)
                self.operations[index] = nn.Sequential(self.operations[index], norm)
        # A learned scale after an operation would take over the job of its gate. NAS-HRIS also
        # has none in the layers that preprocess the inputs.
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(requires_grad=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map the outputs of the two preceding cells to the concatenated inner nodes."""
        mix = self._mix(self.shape.kind)
        used = {source for _, source in mix.bypasses}
        nodes = {
            source: self.entries[str(source)](x)
            for source, x in enumerate(inputs)
            if source in used
        }
        splits = {source: self._split(x) for source, x in nodes.items()}
        for node in INNER_NODES:
            x = self._sum_operations(node, mix, splits)
            if self._channel_divisor > 1:
                # The shuffle is linear, so one for the node equals one for each of its edges.
                bypassed = self._sum_bypasses(node, mix, splits)
                x = F.channel_shuffle(torch.cat([x, bypassed], dim=1), self._channel_divisor)
            nodes[node] = x
            splits[node] = self._split(nodes[node])
        return torch.cat([nodes[node] for node in INNER_NODES], dim=1)

    def _split(self, x: Tensor) -> _ChannelSplit:
        if self._channel_divisor == 1:
            return _ChannelSplit(x, x)
        width = self.shape.width // self._channel_divisor
        selected, bypassed = x.split([width, x.shape[1] - width], dim=1)
        return _ChannelSplit(selected.contiguous(memory_format=torch.channels_last), bypassed)

    def _sum_operations(self, node: int, mix: Mix, splits: dict[int, _ChannelSplit]) -> Tensor:
        terms = []
        for op, multiplier in mix.operations.items():
            if op.node == node:
                module = self.operations[self.edge_ops.index(op)]
                terms.append(multiplier * module(splits[op.source].selected))
        if not terms:  # every edge drew "none"
            stride = self.shape.stride(1)
            return 0 * splits[1].selected[..., ::stride, ::stride]
        return sum(terms[1:], terms[0])

    def _sum_bypasses(self, node: int, mix: Mix, splits: dict[int, _ChannelSplit]) -> Tensor:
        terms = []
        for (target, source), strength in mix.bypasses.items():
            if target == node:
                x = splits[source].bypassed
                if self.shape.stride(source) == 2:
                    x = F.max_pool2d(x, 2)
                terms.append(strength * x)
        return sum(terms[1:], terms[0])


class SupernetTrainer(Trainer):
    """Trains a supernet's weights with the recipe's optimisers, and its logits with Adam.

    Gates use one-level optimisation, as in GOLD-NAS: one backward pass updates weights and logits.
    NAS-HRIS uses first-order bilevel optimisation: its logits learn from validation batches.
    """

    net: Supernet
    task: Segmentation

    def __init__(
        self, net: Supernet, task: Segmentation, device: torch.device, *, seed: int
    ) -> None:
        super().__init__(net, task, device, seed=seed)
        self._is_bilevel = not net.method.is_gated
        logits = net.mixer.parameters()
        if self._is_bilevel:
            self._arch_optimizer = Adam(
                logits, lr=0, betas=_BILEVEL_BETAS, weight_decay=_BILEVEL_WEIGHT_DECAY
            )
        else:
            self._arch_optimizer = Adam(logits, lr=0)

    @property
    def arch_learning_rate(self) -> float:
        """The learning rate of the logits.

        It starts at 0, because an untrained operation shows nothing of its worth.
        """
        return self._arch_optimizer.param_groups[0]["lr"]

    @arch_learning_rate.setter
    def arch_learning_rate(self, learning_rate: float) -> None:
        self._arch_optimizer.param_groups[0]["lr"] = learning_rate

    def trainable_module(self) -> nn.Module:
        """Return the supernet without its architecture parameters."""
        return self.net.body

    def all_optimizers(self) -> list[Optimizer]:
        """Return the optimisers of the weights, and that of the logits."""
        return [*self.optimizers, self._arch_optimizer]

    @torch.no_grad()
    def validation_score(self) -> float:
        """Return the supernet's IoU on the validation crops.

        It gets batches of crops rather than whole images, because its BatchNorm layers use the
        statistics of the batch.
        """
        task = self.task
        sampler = task.samplers["val"]
        batches = math.ceil(_VALIDATION_EPOCHS * sampler.crops_per_epoch() / task.recipe.batch_size)
        self.net.eval()
        metrics = SegmentationMetrics(task.card)
        for number in range(min(batches, _MAX_VALIDATION_BATCHES)):
            images, targets, *_ = sampler.draw(task.recipe.batch_size, 0, number)
            logits = self.net(torch.from_numpy(images).permute(0, 3, 1, 2).to(self.device))
            probs = quantize(probabilities(logits, task.card.kind).contiguous().cpu().numpy())
            for target, prediction in zip(targets, probs, strict=True):
                metrics.add(target, target < UNLABELLED, prediction)
        return next(iter(metrics.summary().values()))

    def step(self, batch: Batch) -> Tensor:
        """Update the weights and, after the warm-up, the logits. Return the training loss."""
        if not self.arch_learning_rate:
            return self.optimize(batch, self.optimizers)
        if not self._is_bilevel:
            return self.optimize(batch, self.all_optimizers())
        loss = self.optimize(batch, self.optimizers)
        validation_batch = self.task.batch(self.seed, self.batch_number(self.steps), "val")
        self.optimize(validation_batch, [self._arch_optimizer])
        return loss
