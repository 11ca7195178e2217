"""Start a net from another's weights, whatever their bands and classes."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from rsnas.card import MAX_DIFFERENCE, ONNX_GENOTYPE_KEY, ModelCard
from rsnas.errors import RsnasError, UsageError
from rsnas.imagery.raster import RGB
from rsnas.inference.model import open_model
from rsnas.inference.precision import unpack_kernels
from rsnas.nets.base import Net, weighted_layers
from rsnas.nets.factory import build_for, build_net
from rsnas.nets.genotype import Genotype
from rsnas.nets.spec import Architecture
from rsnas.training.checkpoint import Checkpoint, load_checkpoint
from rsnas.training.validation import Predictor

_FEWEST_CHANNELS = 4  # of any hidden layer

Names = Sequence[str | None]


def load_trained(path: Path) -> Checkpoint:
    return _from_onnx(path) if path.suffix.lower() == ".onnx" else load_checkpoint(path)


def pretrained_net(architecture: Architecture, card: ModelCard) -> Net:
    source = build_net(architecture, len(RGB), len(card.outputs), card.input_size, pretrained=True)
    return _transfer(source, RGB, card.outputs, build_for(architecture, card), card)


def continued_net(source: Checkpoint, card: ModelCard) -> Net:
    net = build_for(source.architecture, card)
    return _transfer(source.net, source.card.imagery.bands, source.card.outputs, net, card)


@torch.no_grad()
def _transfer(source: Net, bands: Names, outputs: Names, net: Net, card: ModelCard) -> Net:
    """Bands and outputs are matched by name. Outputs that are new keep their fresh weights."""
    layers = weighted_layers(net)
    shared = [name for name in card.outputs if name in outputs]
    old, on_the_image = source.state_dict(), _kernels_on_the_image(source, len(bands))
    for name, weights in net.state_dict().items():
        if name in on_the_image:
            weights.copy_(_for_bands(old[name], bands, card.imagery.bands))
        elif name.startswith(f"{layers[-1]}."):
            # An output may have several rows, one for each pixel that a position predicts.
            rows = weights.unflatten(0, (len(card.outputs), -1))
            for output in shared:
                own = old[name].unflatten(0, (len(outputs), -1))[outputs.index(output)]
                rows[card.outputs.index(output)] = own
        elif weights.shape == old[name].shape:
            weights.copy_(old[name])
        else:  # such as a transformer's positions
            raise UsageError(
                f"this net's weights {name} do not carry over to another image size or number of "
                "bands; drop --crop-size, or choose another net"
            )
    return net


def _kernels_on_the_image(net: Net, bands: int) -> set[str]:
    """The first, and those of a stem's other branches, which follow it and read as many bands."""
    kernels = [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d)]
    alike = takewhile(lambda name: net.get_submodule(name).in_channels == bands, kernels)
    is_distinct = bands < _FEWEST_CHANNELS
    return {f"{name}.weight" for name in (alike if is_distinct else kernels[:1])}


def _for_bands(kernel: Tensor, old: Names, new: Names) -> Tensor:
    """New bands start silent, and stand in together for those that are missing."""
    if len(old) == len(new) and not (all(old) and all(new)):
        return kernel
    kept = {band: old.index(name) for band, name in enumerate(new) if name and name in old}
    missing = [band for band in range(len(old)) if band not in kept.values()]
    spread = kernel[:, missing].sum(dim=1) / len(new)
    return torch.stack(
        [spread + (kernel[:, kept[band]] if band in kept else 0) for band in range(len(new))], dim=1
    )


@torch.no_grad()
def refit_norms(net: Net, images: Tensor) -> None:
    """Move each normalisation to these images' statistics without changing what it computes.

    Training normalises by the batch, which would otherwise undo the weights that came with a net.
    """

    def refit(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(gain * (mean - norm.running_mean))
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(refit) for norm in norms]
    net.eval()(images)
    for hook in hooks:
        hook.remove()


def _from_onnx(path: Path) -> Checkpoint:
    graph, card, session = open_model(path)
    refusal = RsnasError(
        f"{path}: only an fp32 export of a net from the fast space holds enough to train on; give "
        "--init its run folder"
    )
    if ONNX_GENOTYPE_KEY not in session.metadata or card.precision != "fp32":
        raise refusal
    genotype = Genotype.from_json(session.metadata[ONNX_GENOTYPE_KEY], path)
    net = build_for(genotype, card).eval()
    noise = torch.randn(1, len(card.mean), 64, 64, generator=torch.Generator().manual_seed(0))
    try:
        _unfold(unpack_kernels(onnx.load_from_string(graph)).graph, net, noise)
    except (LookupError, ValueError, RuntimeError) as error:
        raise refusal from error
    predictor = Predictor(net, card)
    raw = (noise * predictor.std + predictor.mean).numpy()
    if not abs(predictor.run(raw) - session.run(raw)).max() <= MAX_DIFFERENCE:
        raise refusal
    return Checkpoint(net, genotype, card)


@torch.no_grad()
def _unfold(graph: onnx.GraphProto, net: Net, image: Tensor) -> None:
    """Export folded each normalisation into its convolution. It comes back as a mere bias."""
    ran: list[nn.Module] = []
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in layers]
    net(image)
    for hook in hooks:
        hook.remove()
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "Conv"]
    pairs = [pair for pair in pairwise([*ran, None]) if isinstance(pair[0], nn.Conv2d)]
    for (layer, following), node in zip(pairs, nodes, strict=True):
        assert isinstance(layer, nn.Conv2d)
        kernel, *bias = (torch.tensor(arrays[name]) for name in node.input[1:])
        layer.weight.copy_(kernel)
        if isinstance(following, nn.BatchNorm2d):
            following.weight.fill_((1 + following.eps) ** 0.5)
            following.bias.copy_(bias[0])
        elif layer.bias is not None:
            layer.bias.copy_(bias[0])
