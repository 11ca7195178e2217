"""The segmenters that are built from a genotype: `FastNet`, `PaperNet` and their DARTS cells."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsnas.nets.base import Net
from rsnas.nets.genotype import INNER_NODES, EdgeOp, Genotype, Space
from rsnas.nets.operations import (
    OPERATION_BUILDERS,
    PREPROCESS_BUILDERS,
    conv_bn,
    conv_bn_relu,
    pixel_shuffle,
)
from rsnas.nets.spec import BuildOptions

FAST_STEM_STRIDE = 4


class CellShape(NamedTuple):
    """The place of one cell in a net.

    Attributes:
        space: The search space.
        kind: "normal" or "reduction".
        inputs: The channels of the two preceding cells.
        width: The channels of each node.
        follows_reduction: Whether the preceding cell is a reduction cell. Input 0 then has twice
            the resolution of input 1.
    """

    space: Space
    kind: str
    inputs: tuple[int, int]
    width: int
    follows_reduction: bool

    @property
    def outputs(self) -> int:
        """The channels of the cell's output."""
        return len(INNER_NODES) * self.width

    def stride(self, source: int) -> int:
        """Return the stride of an edge from `source`: 2 from the inputs of a reduction cell."""
        return 2 if self.kind == "reduction" and source not in INNER_NODES else 1


def cell_shapes(genotype: Genotype) -> Iterator[CellShape]:
    """Yield the shape of each cell of a genotype's net, from first to last."""
    inputs = (genotype.stem[-1], genotype.stem[-1])
    follows_reduction = False
    for number, stage in enumerate(genotype.stages):
        has_reduction = number > 0 or genotype.space == "fast"
        for position in range(stage.cells):
            is_reduction = has_reduction and position == 0
            shape = CellShape(
                space=genotype.space,
                kind="reduction" if is_reduction else "normal",
                inputs=inputs,
                width=stage.width,
                follows_reduction=follows_reduction,
            )
            yield shape
            inputs = (inputs[1], shape.outputs)
            follows_reduction = is_reduction


class Cell(nn.Module):
    """A cell whose inner nodes sum operations on its two inputs and on each other.

    Args:
        shape: Its place in the net.
        edge_ops: Its operations.
        channel_divisor: The operations are built for one in this many channels. Only a supernet
            with partial channel connections sets it.

    Attributes:
        entries: The layer that preprocesses each input that is in use, by node number.
        operations: The module of each of `edge_ops`.
        drop_path: The probability with which a training example skips an operation.
    """

    def __init__(
        self, shape: CellShape, edge_ops: Sequence[EdgeOp], channel_divisor: int = 1
    ) -> None:
        super().__init__()
        self.shape = shape
        self.edge_ops = list(edge_ops)
        self.drop_path = 0.0

        build_preprocess = PREPROCESS_BUILDERS[shape.space]
        input_strides = (2 if shape.follows_reduction else 1, 1)
        self.entries = nn.ModuleDict()
        for source, stride in enumerate(input_strides):
            if any(op.source == source for op in edge_ops):
                channels = shape.inputs[source]
                self.entries[str(source)] = build_preprocess(channels, shape.width, stride)

        builders = OPERATION_BUILDERS[shape.space]
        width = shape.width // channel_divisor
        self.operations = nn.ModuleList(
            builders[op.operation](width, shape.stride(op.source)) for op in edge_ops
        )

    @property
    def inner_nodes(self) -> list[int]:
        """The inner nodes, in the order in which the output concatenates them."""
        return sorted({op.node for op in self.edge_ops})

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map the outputs of the two preceding cells to the concatenated inner nodes."""
        nodes = {int(source): entry(inputs[int(source)]) for source, entry in self.entries.items()}
        inner_nodes = self.inner_nodes
        for node in inner_nodes:
            first, *others = self._incoming(node, nodes)
            total = sum(others, first)
            # The paper space has no ReLU here, as its operations start with one.
            nodes[node] = torch.relu(total) if self.shape.space == "fast" else total
        return torch.cat([nodes[node] for node in inner_nodes], dim=1)

    def _incoming(self, node: int, nodes: dict[int, Tensor]) -> Iterator[Tensor]:
        """Yield the output of each operation that enters a node, after drop-path."""
        for op, module in zip(self.edge_ops, self.operations, strict=True):
            if op.node != node:
                continue
            output = module(nodes[op.source])
            if self.training and self.drop_path and not isinstance(module, nn.Identity):
                per_example = output.new_ones((len(output), 1, 1, 1))
                output = output * F.dropout(per_example, self.drop_path)
            yield output


MakeCell = Callable[[CellShape], Cell]


class CellNet(Net):
    """A segmenter around a sequence of cells.

    Attributes:
        drop_path: The drop-path probability at the end of training. It rises linearly from 0.
    """

    cells: nn.ModuleList
    drop_path = 0.0

    def run_cells(self, stem: Tensor) -> Iterator[Tensor]:
        """Yield the output of each cell in turn. The stem feeds both inputs of the first."""
        inputs = (stem, stem)
        for cell in self.cells:
            output = cell(*inputs)
            inputs = (inputs[1], output)
            yield output

    def set_progress(self, progress: float) -> None:
        """Raise the drop-path probability of the cells."""
        if self.drop_path:
            for cell in self.cells:
                cell.drop_path = self.drop_path * progress  # type: ignore[assignment]


class FastNet(CellNet):
    """The net of the fast space: a stem of stride 4, stages of cells, and an FPN-style decoder.

    Attributes:
        stage_ends: The number of cells up to the end of each stage.
    """

    # Whatever its cells hold, the stem and the decoder are plain convolutions.
    is_mostly_separable = False

    def __init__(
        self, genotype: Genotype, bands: int, outputs: int, *, make_cell: MakeCell | None = None
    ) -> None:
        super().__init__()
        self.size_multiple = FAST_STEM_STRIDE * 2 ** len(genotype.stages)
        width = genotype.stem[-1]
        self.stem = _fast_stem(bands, genotype.stem)
        self.blocks = nn.ModuleList(conv_bn(width, width) for _ in range(genotype.stem_blocks))
        self.cells = _build_cells(genotype, make_cell)
        self.stage_ends = list(accumulate(stage.cells for stage in genotype.stages))
        self.laterals = nn.ModuleList(
            conv_bn_relu(len(INNER_NODES) * stage.width, width, size=1) for stage in genotype.stages
        )
        # Nothing runs finer than the stem's stride: a decoder level at half resolution takes a
        # quarter of the net's time and adds no accuracy.
        levels = len(genotype.stages) + genotype.decoder_blocks
        self.decoder = nn.ModuleList(conv_bn_relu(width, width) for _ in range(levels))
        self.head = nn.Conv2d(width, FAST_STEM_STRIDE**2 * outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        x = self.stem(image)
        for block in self.blocks:
            x = torch.relu(x + block(x))
        skips = [x]
        for count, features in enumerate(self.run_cells(x), start=1):
            if count in self.stage_ends:
                lateral = self.laterals[self.stage_ends.index(count)]
                skips.append(lateral(features))
        x = skips.pop()
        layers = list(self.decoder)
        if len(layers) > len(skips):
            x = layers.pop(0)(x)
        for layer in layers:
            x = layer(skips.pop() + F.interpolate(x, scale_factor=2.0))
        return pixel_shuffle(self.head(x), FAST_STEM_STRIDE)


class PaperNet(CellNet):
    """The net of RBPC-NAS and NAS-HRIS: cells from full resolution, and no decoder."""

    def __init__(
        self, genotype: Genotype, bands: int, outputs: int, *, make_cell: MakeCell | None = None
    ) -> None:
        super().__init__()
        self.size_multiple = 2 ** (len(genotype.stages) - 1)
        self.stem = conv_bn(bands, genotype.stem[0])
        self.cells = _build_cells(genotype, make_cell)
        self.head = nn.Conv2d(len(INNER_NODES) * genotype.stages[-1].width, outputs, 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, bands, H, W) to logits (N, outputs, H, W)."""
        # Only the last cell's output is kept, so that the others can be freed.
        (features,) = deque(self.run_cells(self.stem(image)), maxlen=1)
        return F.interpolate(self.head(features), scale_factor=self.size_multiple, mode="bilinear")


_NET_CLASSES: dict[Space, Callable[..., CellNet]] = {"fast": FastNet, "paper": PaperNet}


def build(genotype: Genotype, options: BuildOptions, make_cell: MakeCell | None = None) -> CellNet:
    """Build the net of a genotype. A supernet passes `make_cell`, to put in cells of its own."""
    net_class = _NET_CLASSES[genotype.space]
    return net_class(genotype, options.bands, options.outputs, make_cell=make_cell)


def _build_cells(genotype: Genotype, make_cell: MakeCell | None) -> nn.ModuleList:
    return nn.ModuleList(
        make_cell(shape) if make_cell else Cell(shape, genotype.cell_ops(index, shape.kind))
        for index, shape in enumerate(cell_shapes(genotype))
    )


def _fast_stem(bands: int, widths: tuple[int, ...]) -> nn.Sequential:
    if len(widths) == 2:
        return nn.Sequential(
            conv_bn_relu(bands, widths[0], stride=2), conv_bn_relu(widths[0], widths[1], stride=2)
        )
    # The patches do not overlap, so nothing is padded.
    patches = nn.Conv2d(bands, widths[0], FAST_STEM_STRIDE, stride=FAST_STEM_STRIDE, bias=False)
    return nn.Sequential(patches, nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True))
