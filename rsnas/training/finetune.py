"""Transfer learning: start a net from another's weights, whatever their bands and classes.

The weights come from a checkpoint, from timm, or from an exported ONNX model.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor, nn

from rsnas.card import ModelCard
from rsnas.errors import UsageError
from rsnas.imagery.raster import RGB
from rsnas.nets.base import Net, weighted_layers
from rsnas.nets.registry import build_for, build_net
from rsnas.nets.spec import Architecture
from rsnas.training.checkpoint import Checkpoint, load_checkpoint
from rsnas.training.onnx_weights import load_onnx
from rsnas.training.recipes import Recipe
from rsnas.training.tasks import Task
from rsnas.training.validation import iou_of

# The names of bands or of outputs. An untagged band has none.
Names = Sequence[str | None]

# No hidden layer has fewer channels than this.
_MIN_HIDDEN_CHANNELS = 4
_RECALIBRATION_BATCHES = 4
_MIN_UNAVERAGED_GAIN = 0.15


def load_trained(path: Path) -> Checkpoint:
    """Load a run folder or a checkpoint, or rebuild the net of an exported model."""
    if path.suffix.lower() == ".onnx":
        return load_onnx(path)
    return load_checkpoint(path)


def net_from_pretrained(architecture: Architecture, card: ModelCard) -> Net:
    """Build a net for the card's data, with timm's published RGB weights in its backbone."""
    source = build_net(
        architecture, len(RGB), len(card.outputs), input_size=card.input_size, pretrained=True
    )
    net = build_for(architecture, card)
    _transfer(source, net, card, source_bands=RGB, source_outputs=card.outputs)
    return net


def net_from_checkpoint(source: Checkpoint, card: ModelCard) -> Net:
    """Build a net for the card's data, with a trained net's architecture and weights."""
    net = build_for(source.architecture, card)
    bands = source.card.imagery.bands
    _transfer(source.net, net, card, source_bands=bands, source_outputs=source.card.outputs)
    return net


def for_few_labels(recipe: Recipe, lr_scale: float) -> Recipe:
    """Return a recipe for a trained net whose BatchNorm is frozen, at a lower learning rate."""
    # Without BatchNorm to make up for it, weight decay would shrink what the net computes.
    return recipe.replace(
        learning_rate=recipe.learning_rate * lr_scale, weight_decay=0, max_weight_decay=None
    )


def average_with_start(net: Net, start: Mapping[str, Tensor], task: Task) -> dict[str, float]:
    """Move a fine-tuned segmenter half way back to its first weights, and return its metrics.

    That is WiSE-FT (Wortsman et al., 2022). The validation split lies beside the few labels, so it
    flatters weights that fit only them. They stay as they are only if they are far ahead.
    """
    tuned = copy.deepcopy(net.state_dict())
    tuned_scores = task.validate(net)
    with torch.no_grad():
        for name, weights in net.named_parameters():
            weights.lerp_(start[name], 0.5)
    scores = task.validate(net)
    if iou_of(tuned_scores) < iou_of(scores) + _MIN_UNAVERAGED_GAIN:
        return scores
    net.load_state_dict(tuned)
    return tuned_scores


def recalibrate_for(net: Net, task: Task) -> None:
    """Do `recalibrate_bn` with a task's first batches."""
    batches = [task.batch(seed=0, number=number) for number in range(_RECALIBRATION_BATCHES)]
    recalibrate_bn(net, torch.cat([images for images, _ in batches]))


@torch.no_grad()
def recalibrate_bn(net: Net, images: Tensor) -> None:
    """Set the BatchNorm statistics to those of `images`, without changing what the net computes.

    Each layer's weight and bias make up for the change. Training normalises by the statistics of
    the batch, which would otherwise undo the weights that came with a net.
    """

    def recalibrate(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(gain * (mean - norm.running_mean))
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(recalibrate) for norm in norms]
    net.eval()(images)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def _transfer(
    source: Net, net: Net, card: ModelCard, *, source_bands: Names, source_outputs: Names
) -> None:
    """Copy the weights of `source` into `net`, matching bands and outputs by name."""
    source_weights = source.state_dict()
    input_kernels = _input_kernel_names(source, len(source_bands))
    output_layer = weighted_layers(net)[-1]
    for name, weights in net.state_dict().items():
        old = source_weights[name]
        if name in input_kernels:
            weights.copy_(_adapt_input_kernel(old, source_bands, card.imagery.bands))
        elif name.startswith(f"{output_layer}."):
            _copy_shared_outputs(old, weights, old_names=source_outputs, new_names=card.outputs)
        elif weights.shape == old.shape:
            weights.copy_(old)
        else:
            # A transformer's position embeddings, for example, depend on the image size.
            raise UsageError(
                f"this net's weights {name} do not carry over to another image size or number of "
                "bands; drop --crop-size, or choose another net"
            )


def _input_kernel_names(net: Net, bands: int) -> set[str]:
    """Return the kernels that read the image: the first, and those of a stem's other branches."""
    names = [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d)]
    if bands >= _MIN_HIDDEN_CHANNELS:
        # Another branch cannot be told from a hidden layer by its number of input channels.
        return {f"{name}.weight" for name in names[:1]}
    leading = takewhile(lambda name: net.get_submodule(name).in_channels == bands, names)
    return {f"{name}.weight" for name in leading}


def _adapt_input_kernel(kernel: Tensor, old_bands: Names, new_bands: Names) -> Tensor:
    """Adapt a kernel of shape (channels, bands, height, width) to other bands.

    New bands start at zero, and the weights of dropped bands are spread evenly over all. If there
    are as many bands as before and any is unnamed, they are matched by position.
    """
    are_all_named = all(old_bands) and all(new_bands)
    if len(old_bands) == len(new_bands) and not are_all_named:
        return kernel
    kept = {
        index: old_bands.index(name)
        for index, name in enumerate(new_bands)
        if name and name in old_bands
    }
    dropped = [index for index in range(len(old_bands)) if index not in kept.values()]
    spread = kernel[:, dropped].sum(dim=1) / len(new_bands)
    planes = [
        spread + kernel[:, kept[index]] if index in kept else spread
        for index in range(len(new_bands))
    ]
    return torch.stack(planes, dim=1)


def _copy_shared_outputs(old: Tensor, new: Tensor, *, old_names: Names, new_names: Names) -> None:
    """Copy the output layer's rows for the outputs that both nets have. Others stay as they are."""
    # With a pixel shuffle after it, the layer has several rows for each output.
    for index, name in enumerate(new_names):
        if name in old_names:
            old_rows = old.unflatten(0, (len(old_names), -1))[old_names.index(name)]
            new.unflatten(0, (len(new_names), -1))[index] = old_rows
